"""Runs one trial: each turn of a case as a child run, and then the case's checks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile

from covey.execution.execution import Execution
from covey.execution.protocols import traits_of
from covey.execution.run_state import RunState
from covey.execution.typed_results import with_validated_json
from covey.journal.codec import masked
from covey.journal.copies import Copies
from covey.journal.reading import Ends
from covey.runtime.batch.child_runs import Child, ChildRuns
from covey.runtime.caps import CAP_REACHED
from covey.runtime.evaluation.cases import Case, Turn
from covey.runtime.evaluation.checks import Transcript, failures
from covey.runtime.evaluation.plan import EvaluationPlan
from covey.runtime.evaluation.recorded import calls_left
from covey.runtime.evaluation.report import TrialResult
from covey.runtime.evaluation.scoring import (
    JUDGE_PROMPT,
    NoVerdict,
    Scorer,
    question_for_judge,
    score,
    verdict_in,
)
from covey.runtime.evaluation.script import Script, task_of
from covey.runtime.manager import RunManager
from covey.runtime.undo.requests import cancel_and_undo
from covey.types import events as ev
from covey.types.defaults import with_defaults
from covey.types.evaluation import EVALUATION, USER_LABEL
from covey.types.outcome import Outcome
from covey.types.task import Task
from covey.types.usage import NOTHING
from covey.types.values import as_text, clip, digest, encode, plain

_ASKED = "it waited for a person during an evaluation"
_WAITED = "it waited for a timer or a signal during an evaluation"


class TrialRunner:
    def __init__(
        self,
        manager: RunManager,
        run: Execution,
        children: ChildRuns,
        plan: EvaluationPlan,
        scorers: Sequence[Scorer],
        case: Case,
        variant: str,
        repeat: int,
    ) -> None:
        self._manager, self._run, self._children, self._plan = manager, run, children, plan
        self._store, self._scorers = manager.services.store, scorers
        self._case, self._variant = case, variant
        self._agent = manager.services.agent(plan.variants[variant][0])
        first = task_of(case.messages[0]).to_json()
        self._id = f"{run.id}:{digest([variant, case.id, first])}" + f".{repeat}" * (repeat > 1)
        self._labels = {"eval": run.id, "variant": variant, "case": case.id}
        self._labels |= {USER_LABEL: case.user} if case.user else {}
        self._script = Script(case, is_protected=plan.protects(case), yes=run.waits.approver.yes)
        self._turns: list[RunState] = []
        self._seconds = 0.0
        self._mask = manager.services.secrets.mask

    async def result(self) -> TrialResult:
        case = self._case
        outcome, failure = await self._run_turns()
        usage = sum((each.top.usage for each in self._turns[:-1]), NOTHING) + outcome.usage
        transcript = Transcript.of(case, self._variant, replace(outcome, usage=usage), self._turns)
        if not failure and outcome.status != case.status:
            failure = self._status_failure(outcome)
        failure = failure or self._check_failure(
            case, case.messages[-1], transcript, self._plan.expect
        )
        scores: dict[str, float] = {}
        if outcome.status == case.status:
            scores, scorer_failure = await score(self._scorers, transcript)
            failure = failure or scorer_failure
        if self._plan.judge and not failure:
            failure = await self._judge(self._plan.judge, transcript)
        if not _is_resumable(outcome):
            await self._erase_copies(self._id)
        return TrialResult(transcript.outcome, self._seconds, failure, scores, transcript.stubbed)

    async def _run_turns(self) -> tuple[Outcome, str | None]:
        """The outcome of the last turn that ran, and the first failure of a turn's own checks."""
        case, script = self._case, self._script
        calls = self._plan.recorded_calls(case)
        is_protected = self._plan.protects(case)
        trial = ev.Trial(
            self._id,
            case.user,
            case.labels,
            is_protected=is_protected,
            original=case.run,
            handoffs=case.handoffs,
            is_scripted=is_protected or bool(case.approvals),
        )
        for number in count(1):
            turn = script.turns.popleft()
            task = task_of(turn).to_json() | ({"history": case.history} if number == 1 else {})
            child = Child(
                self._id + f".turn-{number}" * (number > 1),
                self._agent.name,
                Task.from_json(task).to_json(),
                self._labels,
                self._plan.variants[self._variant][1],
                self._id if len(case.turns) > 1 else None,
                replace(trial, tools=encode(calls).decode()),
            )
            script.answered_by_turns.clear()
            outcome = with_validated_json(await self._run_turn(child), self._agent)
            outcome = replace(outcome, result=self._mask(outcome.result))
            calls, trial = calls_left(calls, self._turns[-1]), replace(trial, handoffs={})
            failure = self._turn_failure(turn, outcome)
            if script.turns and outcome.status != "completed":
                failure = self._status_failure(outcome)
            if failure or not script.turns:
                return outcome, failure and f"turn {len(case.turns) - len(script.turns)}: {failure}"
        raise AssertionError

    def _turn_failure(self, turn: Turn, outcome: Outcome) -> str | None:
        """A question that the next turn has answered counts as the result of the turn before."""
        replies = []
        for answering, question in self._script.answered_by_turns.values():
            replies.append((turn, replace(outcome, result=question)))
            turn = answering
        for each, reply in (*replies, (turn, outcome)):
            transcript = Transcript.of(self._case, self._variant, reply, self._turns[-1:])
            if failure := self._check_failure(each, each, transcript, None):
                return failure
        return None

    def _check_failure(
        self, checks: Turn, message: Turn, transcript: Transcript, common_condition: str | None
    ) -> str | None:
        input = with_defaults(message.input, traits_of(self._agent).input_schema)
        has_judge = checks is self._case and bool(self._plan.judge)
        task = Task(message.prompt, self._mask(input))
        # Results are masked before a message clips them, and so is what they are compared with.
        given = {key: self._mask(getattr(checks, key)) for key in ("expected", "unexpected")}
        checks = checks.model_copy(update={k: v for k, v in given.items() if checks.has(k)})
        reasons = failures(
            checks, task, transcript, common_condition=common_condition, has_judge=has_judge
        )
        return next(reasons, None)

    def _status_failure(self, outcome: Outcome) -> str:
        ended = f"it ended {outcome.status}"
        if outcome.status != "waiting":
            return f"{ended}: {outcome.error}" if outcome.error else ended
        for step in self._turns[-1].top.walk():
            if step.status == "open" and not step.children:
                return f"{ended}: the case has no answer for {step.name}"
        return ended

    async def _run_turn(self, child: Child) -> Outcome:
        """Run a turn. A resume does not retry a failed one, which would inflate the score."""
        ends = await self._ends(child.id)
        outcome = ends[1].outcome if ends and isinstance(ends[1], ev.RunEnded) else None
        if not (outcome and outcome.error) or _is_resumable(outcome):
            outcome = await self._children.outcome(child, ends)
        while True:
            if outcome.status == "interrupted":
                raise NoVerdict(f'the case "{self._case.id}" was interrupted')
            events = await self._run.journal_call(self._store.verified_events(child.id))
            # Also for a turn that has ended, so that the script knows what that turn has used.
            answer = self._script.next_answer(events, outcome.waits)
            if outcome.status != "waiting":
                break
            if answer:
                outcome = await self._children.run(child, await self._ends(child.id), answer)
            else:  # No later answer or timer should set off a test case's refund.
                reason = _ASKED if outcome.approvals or outcome.questions else _WAITED
                outcome = await cancel_and_undo(self._manager, child.id, reason, self._run.deps)
        if outcome.error and _has_reached_a_cap(events):
            raise NoVerdict(outcome.error.message)
        secrets = self._manager.services.secrets
        self._turns.append(RunState([masked(each, secrets) for each in events]))
        self._seconds += events[-1].at - events[0].at
        if outcome.error and outcome.error.message in (_ASKED, _WAITED):
            return replace(outcome, status="waiting", error=None)
        return outcome

    async def _judge(self, judge: str, transcript: Transcript) -> str | None:
        secrets = self._manager.services.secrets
        question = Task.build(secrets, JUDGE_PROMPT, question_for_judge(transcript)).to_json()
        # A resume replays a reply that had no verdict, so each resume adds one attempt.
        for attempt in range(self._run.state.step(EVALUATION).reopenings + 1):
            id = f"{self._id}.judge-{attempt + 1}"
            # The judge reads what the variant wrote, and must not act on that either.
            trial = ev.Trial(id, is_protected=self._plan.protects(self._case))
            child = Child(id, judge, question, self._labels, trial=trial)
            judgement = await self._children.outcome(child, await self._ends(id))
            await self._erase_copies(id)
            if verdict := verdict_in(judgement):
                passed, reason = verdict
                return None if passed else "the judge said no" + f": {reason}" * bool(reason)
        answer = clip(as_text(plain(judgement.result)), 100)
        why = judgement.error or f"it said {answer}, not true or false"
        raise NoVerdict(f'the judge gave no verdict on the case "{self._case.id}": {why}')

    async def _erase_copies(self, trial: str) -> None:
        if await self._run.journal_call(self._store.read(lambda db: Copies(db, trial).names())):
            await self._run.journal_call(self._store.change(lambda db: Copies(db, trial).erase()))

    async def _ends(self, run: str) -> Ends | None:
        return await self._run.journal_call(self._store.ends(run, verified=True))


def _has_reached_a_cap(events: Sequence[ev.Event]) -> bool:
    latest = takewhile(lambda each: not isinstance(each, ev.RunResumed), reversed(events))
    return any(isinstance(each, ev.Noted) and each.name == CAP_REACHED for each in latest)


def _is_resumable(outcome: Outcome) -> bool:
    """Whether the run failed through no fault of its variant, so that a resume goes on with it."""
    return outcome.error is not None and outcome.error.kind in ("budget", "journal")
