"""An evaluation: several variants on the same cases."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from covey.agents.output import values_in
from covey.execution.context import Context, frame_of, with_validated_json
from covey.execution.frame import Frame
from covey.execution.protocols import Traits, traits_of
from covey.runtime.batch.cases import Case, read_cases
from covey.runtime.batch.child_runs import Child, ChildRuns
from covey.runtime.batch.comparison import Trial, compare, mismatch_with
from covey.runtime.batch.file_format import FileFormat
from covey.runtime.checks.preflight import preflight
from covey.runtime.engine import Engine
from covey.runtime.inbox import cancel_run
from covey.types import events as ev
from covey.types.defaults import with_defaults
from covey.types.errors import ConfigError, CoveyError
from covey.types.outcome import Outcome
from covey.types.task import Task
from covey.types.values import InexactJson, Json, as_text, clip, digest, plain
from covey.workflows.expression import ConditionError, Expression
from covey.workflows.scope import Scope

NAME = "covey:eval"
_WAITED = "it waited for a person during an evaluation"
JUDGE_PROMPT = (
    "Judge whether `result` is a good answer to `prompt` and `input`, going by `expected` if there "
    'is one. Answer with JSON: {"pass": true or false, "reason": "one sentence"}.'
)


@dataclass(frozen=True, slots=True)
class EvaluationPlan:
    """An evaluation's task."""

    agents: list[str]
    models: list[str]
    expect: str | None = None
    judge: str | None = None
    cases: str = ""
    """A hash of the cases, so that an id cannot be reused for others."""

    @property
    def variants(self) -> dict[str, tuple[str, list[str]]]:
        """Each agent with each model, by the name that the report gives them."""
        if not self.models:
            return {agent: (agent, []) for agent in self.agents}
        return {f"{a} @ {m}": (a, [m]) for a in self.agents for m in self.models}

    def checked_cases(self, engine: Engine, how: Mapping[str, Json], terms: ev.Terms) -> list[Case]:
        """Raises for whatever would spoil the evaluation, before any of it is paid for."""
        services = engine.services
        for agent, model in self.variants.values():
            preflight(services, services.agent(agent), replace(terms, model=model))
        if self.judge:
            preflight(services, services.agent(self.judge), terms)
        try:
            _ = self.expect and Expression.parse(self.expect)
        except ValueError as error:
            raise ConfigError(f"--expect: {error}") from None
        schemas = (traits_of(services.agent(agent)).input_schema for agent in self.agents)
        most = engine.config.settings.limits.input_bytes
        path, schema = Path(how["file"]), next(filter(None, schemas), None)
        cases = read_cases(path, schema=schema, most_bytes=most, format=FileFormat.of(how))
        for case in () if self.expect or self.judge else cases:
            if not (case.has_expected or case.expect or "status" in case.model_fields_set):
                raise ConfigError(
                    f'{path.name}: nothing says when the case "{case.id}" passes. '
                    "Give it `expected` or `expect`, or use --expect or --judge."
                )
        return cases


class Evaluation:
    """Its task is a `EvaluationPlan`. The file of cases is in the run's options."""

    name = NAME
    description = "Compares agents or models on the same cases."
    traits = Traits(kind="evaluation")

    def __init__(self, engine: Callable[[], Engine]) -> None:
        self._engine = engine

    async def run(self, task: Task, ctx: Context) -> Json:
        frame, engine = frame_of(ctx), self._engine()
        run, terms = frame.run, frame.run.state.terms
        if "file" not in terms.options:
            raise ConfigError("start an evaluation with: covey eval NAME... --cases FILE")
        plan = EvaluationPlan(**task.input)
        cases = plan.checked_cases(engine, terms.options, terms)
        trials: dict[str, dict[str, Trial]] = {variant: {} for variant in plan.variants}
        total = len(cases) * len(trials)

        async def work(pair: tuple[Case, str]) -> None:
            case, variant = pair
            if trial := await examiner.trial(case, variant):
                trials[variant][case.id] = trial
                done = sum(map(len, trials.values()))
                run.writer.announce(ev.Progress(run=run.id, done=done, total=total))

        async with ChildRuns(engine, frame) as children:
            examiner = _Examiner(engine, frame, children, plan)
            # Case by case, so that no variant has the provider's quiet hours to itself.
            await children.each([(case, variant) for case in cases for variant in trials], work)
        children.raise_if_out_of_budget(None)
        if examiner.trouble:
            raise CoveyError(examiner.trouble, kind="evaluation")
        return compare([case.id for case in cases], trials)


class _Examiner:
    def __init__(
        self, engine: Engine, frame: Frame, children: ChildRuns, plan: EvaluationPlan
    ) -> None:
        self._engine, self._run, self._family, self._plan = engine, frame.run, children, plan
        self.trouble: str | None = None
        """Why some trial has no verdict. That is no variant's fault, and a resume can mend it."""

    async def trial(self, case: Case, variant: str) -> Trial | None:
        agent, model = self._plan.variants[variant]
        task = Task.build(self._engine.config.secrets, case.prompt, case.input)
        labels = {"eval": self._run.id, "variant": variant, "case": case.id}
        id = f"{self._run.id}:{digest([variant, case.id, task.to_json()])}"
        outcome = await self._first_outcome(Child(id, agent, task.to_json(), labels, model))
        if outcome.status == "interrupted":
            self.trouble = f'the case "{case.id}" was interrupted'
            return None
        ends = await self._run.journal_call(self._engine.config.store.ends(id))
        assert ends is not None
        examined = self._engine.services.agent(agent)
        outcome = with_validated_json(outcome, examined)
        task = replace(task, input=with_defaults(task.input, traits_of(examined).input_schema))
        trial = Trial(outcome, ends[1].at - ends[0].at, self._fault(case, task, outcome))
        if trial.fault or not self._plan.judge:
            return trial
        shown = {"prompt": case.prompt, "input": case.input, "expected": case.expected}
        question = Task.build(
            self._engine.config.secrets, JUDGE_PROMPT, shown | {"result": outcome.result}
        )
        # A reply that was no verdict is recorded, so each resume may ask once more.
        for attempt in range(self._run.state.step(NAME).reopenings + 1):
            judge = Child(f"{id}.judge-{attempt + 1}", self._plan.judge, question.to_json(), labels)
            ends = await self._run.journal_call(
                self._engine.config.store.ends(judge.id, verified=True)
            )
            judgement = await self._family.outcome(judge, ends)
            if judged := _judged(trial, judgement):
                return judged
        said = clip(as_text(plain(judgement.result)), 100)
        why = judgement.error or f"it said {said}, not true or false"
        self.trouble = f'the judge gave no verdict on the case "{case.id}": {why}'
        return None

    async def _first_outcome(self, child: Child) -> Outcome:
        """A failure counts against its variant. Retrying on a resume would flatter that one."""
        ends = await self._run.journal_call(self._engine.config.store.ends(child.id, verified=True))
        outcome = ends[1].outcome if ends and isinstance(ends[1], ev.RunEnded) else None
        if not (outcome and outcome.error and outcome.error.kind not in ("budget", "journal")):
            outcome = await self._family.outcome(child, ends)
        if outcome.status == "waiting":  # Nobody should approve a test case's refund by mistake.
            outcome = await cancel_run(self._engine, child.id, _WAITED)
        if outcome.error and outcome.error.message == _WAITED:
            return replace(outcome, status="waiting", error=None)
        return outcome

    def _fault(self, case: Case, task: Task, outcome: Outcome) -> str | None:
        if outcome.status != case.status:
            return f"it ended {outcome.status}" + f": {outcome.error}" * bool(outcome.error)
        result = plain(outcome.result)
        conditions = [Expression.parse(each) for each in (case.expect, self._plan.expect) if each]
        # To a judge, or a condition that reads it, `expected` is a reference and not the answer.
        is_read = any(path[0] == "expected" for each in conditions for path in each.paths())
        exact = case.has_expected and not (is_read or self._plan.judge)
        if exact and (difference := mismatch_with(case.expected, result)):
            return difference
        extras = {"result": result, "expected": case.expected}
        for condition in conditions:
            try:
                if not condition.holds(Scope(task, {}, extras=extras, fallbacks=[result])):
                    return f"{condition.text} does not hold"
            except ConditionError as error:
                return str(error)
        return None


def _judged(trial: Trial, judgement: Outcome) -> Trial | None:
    said = plain(judgement.result)
    if isinstance(said, str):
        with suppress(InexactJson):
            said = next(iter(values_in(said)), said)
    verdict, reason = (
        (said.get("pass"), said.get("reason")) if isinstance(said, dict) else (said, "")
    )
    if judgement.status != "completed" or not isinstance(verdict, bool):
        return None
    return (
        trial
        if verdict
        else replace(trial, fault="the judge said no" + f": {reason}" * bool(reason))
    )
