"""Answers a trial's approvals, questions, signals and timers from its case."""

from collections import deque
from collections.abc import Iterable

from covey.runtime.evaluation.cases import Case, Turn
from covey.runtime.evaluation.recorded import step_below_root
from covey.types import events as ev
from covey.types.outcome import EXPIRED, YES, Answer, Approval, Wait
from covey.types.task import Task
from covey.types.values import Json

BY = "the case"
MAX_SKIPPED_TIMERS = 100
"""An agent that polls for ever would otherwise never end."""


class Script:
    """Each answer is used once, in the order of the journal, so a resume gives the same answers."""

    def __init__(self, case: Case, *, is_protected: bool, yes: bool) -> None:
        self.turns = deque(case.messages)
        """The user's messages that have not been sent."""
        self.answered_by_turns: dict[str, tuple[Turn, str]] = {}
        """By wait: the turn that has answered a question, and that question."""
        self._approvals, self._signals = [*case.approvals], [*case.signals]
        self._answers, self._yes = deque(case.answers), yes
        # Only without real effects: no timer should set off a test case's refund.
        self._timers_left = MAX_SKIPPED_TIMERS if is_protected and case.status != "waiting" else 0
        self._given: dict[str, Answer | None] = {}

    def next_answer(
        self, events: Iterable[ev.Event], waits: list[Wait]
    ) -> tuple[str, Answer] | None:
        """The id of one of `waits`, with its answer. Time passes only if nobody has an answer."""
        for event in events:
            if isinstance(event, ev.ApprovalAsked) and event.approval.id not in self._given:
                self._given[event.approval.id] = self._approve(event.approval)
            elif isinstance(event, ev.WaitStarted) and event.wait.id not in self._given:
                self._given[event.wait.id] = self._reply(event.wait)
        for wait in waits:
            if answer := self._given.get(wait.id):
                return wait.id, answer
        timed = [each for each in waits if each.until and each.kind in ("timer", "signal")]
        waits_for_person = any(each.kind in ("approval", "question") for each in waits)
        if waits_for_person or not (timed and self._timers_left):
            return None
        self._timers_left -= 1
        return min(timed, key=lambda each: each.until or 0).id, EXPIRED

    def _approve(self, approval: Approval) -> Answer | None:
        if approval.kind == "unknown_outcome":  # Only a person can know.
            return None
        fitting = [e for e in self._approvals if e.tool in (None, approval.tool or "approve")]
        own = [each for each in fitting if each.step == step_below_root(approval.step)]
        if fitting:
            chosen = (own or fitting)[0]
            self._approvals.remove(chosen)
            return Answer(chosen.approve, BY, chosen.note, chosen.data, chosen.arguments)
        return YES if self._yes and not approval.needs_person else None

    def _reply(self, wait: Wait) -> Answer | None:
        if wait.question and self._answers:
            return Answer(True, BY, wait.id, _as_task(self._answers.popleft()))
        if wait.question and self.turns:  # As in a session, the user's next message answers.
            turn = self.turns.popleft()
            self.answered_by_turns[wait.id] = turn, wait.question.question
            return Answer(True, BY, wait.id, task_of(turn).to_json())
        for each in self._signals:
            if wait.kind == "signal" and each.name == wait.name:
                self._signals.remove(each)
                return Answer(True, BY, wait.id, each.data)
        return None


def task_of(turn: Turn) -> Task:
    return Task.from_json({"prompt": turn.prompt, "input": turn.input, "files": turn.files})


def _as_task(answer: Json) -> Json:
    return {"prompt": answer} if isinstance(answer, str) else {"input": answer}
