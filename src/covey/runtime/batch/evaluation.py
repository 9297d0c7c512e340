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
from covey.runtime.manager import RunManager
from covey.runtime.services import RuntimeServices
from covey.runtime.undo.requests import cancel_and_undo
from covey.types import events as ev
from covey.types.defaults import with_defaults
from covey.types.errors import ConfigError, CoveyError
from covey.types.outcome import Outcome
from covey.types.task import Task
from covey.types.values import InexactJson, Json, as_text, clip, digest, plain
from covey.workflows.expression import ConditionError, Expression
from covey.workflows.namespace import Namespace

NAME = "covey:eval"
_ASKED = "it waited for a person during an evaluation"
_WAITED = "it waited for a timer or a signal during an evaluation"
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
    """A hash of the cases, so that an evaluation's id cannot be reused with different cases."""

    @property
    def variants(self) -> dict[str, tuple[str, list[str]]]:
        """Each agent with each model, by the name that the report gives them."""
        if not self.models:
            return {agent: (agent, []) for agent in self.agents}
        return {f"{a} @ {m}": (a, [m]) for a in self.agents for m in self.models}

    def checked_cases(
        self, services: RuntimeServices, options: Mapping[str, Json], terms: ev.Terms
    ) -> list[Case]:
        """Read the cases. Raises for any mistake in the evaluation before it costs anything."""
        for agent, model in self.variants.values():
            preflight(services, services.agent(agent), replace(terms, model=model))
        if self.judge:
            preflight(services, services.agent(self.judge), terms)
        try:
            _ = self.expect and Expression.parse(self.expect)
        except ValueError as error:
            raise ConfigError(f"--expect: {error}") from None
        schemas = (traits_of(services.agent(agent)).input_schema for agent in self.agents)
        max_bytes = services.config.settings.limits.input_bytes
        path, schema = Path(options["file"]), next(filter(None, schemas), None)
        cases = read_cases(path, schema=schema, max_bytes=max_bytes, format=FileFormat.of(options))
        for case in () if self.expect or self.judge else cases:
            if not (case.has_expected or case.expect or "status" in case.model_fields_set):
                raise ConfigError(
                    f'{path.name}: nothing says when the case "{case.id}" passes. '
                    "Give it `expected` or `expect`, or use --expect or --judge."
                )
        return cases


class Evaluation:
    """Runs an evaluation. Its task is an `EvaluationPlan`; the run's options name the file."""

    name = NAME
    description = "Compares agents or models on the same cases."
    traits = Traits(kind="evaluation")

    def __init__(self, manager: Callable[[], RunManager]) -> None:
        self._manager = manager

    async def run(self, task: Task, ctx: Context) -> Json:
        frame, manager = frame_of(ctx), self._manager()
        run, terms = frame.run, frame.run.state.terms
        if "file" not in terms.options:
            raise ConfigError("start an evaluation with: covey eval NAME... --cases FILE")
        plan = EvaluationPlan(**task.input)
        cases = plan.checked_cases(manager.services, terms.options, terms)
        trials: dict[str, dict[str, Trial]] = {variant: {} for variant in plan.variants}
        total = len(cases) * len(trials)

        async def work(pair: tuple[Case, str]) -> None:
            case, variant = pair
            if trial := await trial_runner.trial(case, variant):
                trials[variant][case.id] = trial
                done = sum(map(len, trials.values()))
                run.writer.announce(ev.Progress(run=run.id, done=done, total=total))

        async with ChildRuns(manager, frame) as children:
            trial_runner = _TrialRunner(manager, frame, children, plan)
            # Interleave the variants, so that changes in the provider's load affect all equally.
            await children.each([(case, variant) for case in cases for variant in trials], work)
        children.raise_if_out_of_budget(None)
        if trial_runner.problem:
            raise CoveyError(trial_runner.problem, kind="evaluation")
        return compare([case.id for case in cases], trials)


class _TrialRunner:
    def __init__(
        self, manager: RunManager, frame: Frame, children: ChildRuns, plan: EvaluationPlan
    ) -> None:
        self._manager, self._run, self._children, self._plan = manager, frame.run, children, plan
        self.problem: str | None = None
        """Why a trial has no verdict. This counts against no variant, and a resume can fix it."""

    async def trial(self, case: Case, variant: str) -> Trial | None:
        agent, model = self._plan.variants[variant]
        task = Task.build(self._manager.services.secrets, case.prompt, case.input)
        labels = {"eval": self._run.id, "variant": variant, "case": case.id}
        id = f"{self._run.id}:{digest([variant, case.id, task.to_json()])}"
        outcome = await self._first_outcome(Child(id, agent, task.to_json(), labels, model))
        if outcome.status == "interrupted":
            self.problem = f'the case "{case.id}" was interrupted'
            return None
        ends = await self._run.journal_call(self._manager.services.store.ends(id))
        assert ends is not None
        evaluated = self._manager.services.agent(agent)
        outcome = with_validated_json(outcome, evaluated)
        task = replace(task, input=with_defaults(task.input, traits_of(evaluated).input_schema))
        trial = Trial(outcome, ends[1].at - ends[0].at, self._failure(case, task, outcome))
        if trial.failure or not self._plan.judge:
            return trial
        shown = {"prompt": case.prompt, "input": case.input, "expected": case.expected}
        question = Task.build(
            self._manager.services.secrets, JUDGE_PROMPT, shown | {"result": outcome.result}
        )
        # A resume replays a reply that had no verdict, so each resume adds one attempt.
        for attempt in range(self._run.state.step(NAME).reopenings + 1):
            judge = Child(f"{id}.judge-{attempt + 1}", self._plan.judge, question.to_json(), labels)
            ends = await self._run.journal_call(
                self._manager.services.store.ends(judge.id, verified=True)
            )
            judgement = await self._children.outcome(judge, ends)
            if judged := _judged(trial, judgement):
                return judged
        answer = clip(as_text(plain(judgement.result)), 100)
        why = judgement.error or f"it said {answer}, not true or false"
        self.problem = f'the judge gave no verdict on the case "{case.id}": {why}'
        return None

    async def _first_outcome(self, child: Child) -> Outcome:
        """Run a trial. A resume does not retry a failed trial, which would inflate the score."""
        ends = await self._run.journal_call(
            self._manager.services.store.ends(child.id, verified=True)
        )
        outcome = ends[1].outcome if ends and isinstance(ends[1], ev.RunEnded) else None
        if not (outcome and outcome.error and outcome.error.kind not in ("budget", "journal")):
            outcome = await self._children.outcome(child, ends)
        if outcome.status == "waiting":  # No answer or timer should set off a test case's refund.
            reason = _ASKED if outcome.approvals else _WAITED
            outcome = await cancel_and_undo(self._manager, child.id, reason, self._run.deps)
        if outcome.error and outcome.error.message in (_ASKED, _WAITED):
            return replace(outcome, status="waiting", error=None)
        return outcome

    def _failure(self, case: Case, task: Task, outcome: Outcome) -> str | None:
        if outcome.status != case.status:
            return f"it ended {outcome.status}" + f": {outcome.error}" * bool(outcome.error)
        result = plain(outcome.result)
        conditions = [Expression.parse(each) for each in (case.expect, self._plan.expect) if each]
        # With a judge, or a condition that reads `expected`, the result need not equal `expected`.
        is_read = any(path[0] == "expected" for each in conditions for path in each.paths())
        exact = case.has_expected and not (is_read or self._plan.judge)
        if exact and (difference := mismatch_with(case.expected, result)):
            return difference
        extras = {"result": result, "expected": case.expected}
        for condition in conditions:
            try:
                if not condition.holds(Namespace(task, {}, extras=extras, fallbacks=[result])):
                    return f"{condition.text} does not hold"
            except ConditionError as error:
                return str(error)
        return None


def _judged(trial: Trial, judgement: Outcome) -> Trial | None:
    answer = plain(judgement.result)
    if isinstance(answer, str):
        with suppress(InexactJson):
            answer = next(iter(values_in(answer)), answer)
    verdict, reason = (
        (answer.get("pass"), answer.get("reason")) if isinstance(answer, dict) else (answer, "")
    )
    if judgement.status != "completed" or not isinstance(verdict, bool):
        return None
    return (
        trial
        if verdict
        else replace(trial, failure="the judge said no" + f": {reason}" * bool(reason))
    )
