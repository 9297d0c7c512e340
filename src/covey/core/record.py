"""A run's events, folded into a tree of steps. Resume and every report read this."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from covey.core import events as ev
from covey.core.errors import Failure
from covey.core.outcome import Answer, Approval, Detour, Outcome
from covey.core.usage import NOTHING, Usage
from covey.core.values import Json

E = TypeVar("E", bound=ev.Event)


@dataclass(slots=True, eq=False)
class StepRecord:
    key: str
    parent: "StepRecord | None" = None
    children: dict[str, "StepRecord"] = field(default_factory=dict)

    state: Literal["new", "open", "completed", "failed", "cancelled"] = "new"
    action: ev.Action = "agent"
    name: str = ""
    digest: str | None = None
    input: Json = None
    changed_input: Json = None
    definition: str | None = None
    value: Json = None
    """The result, or the partial work of a step that failed."""
    error: Failure | None = None
    traceback: str | None = None
    causes: tuple[str, ...] = ()

    latest_child: "StepRecord | None" = None
    concurrent: bool = False
    """Some of its children ran at the same time."""
    first_seq: int = 0
    last_seq: int = 0
    started_at: float = 0.0
    restarted_at: float = 0.0
    ended_at: float | None = None

    usage: Usage = NOTHING
    """Of this step and everything below it, like `lost`."""
    lost: Usage = NOTHING
    """Reserved for attempts that a crash cut off. The provider may have charged for them."""
    attempts: tuple[ev.Spent, ...] = ()
    retries: tuple[Failure, ...] = ()
    reopenings: int = 0
    """How often it was tried again after it failed, by a retry or by a resume."""
    delegation: int = 0
    """Which of the run's delegations by models this is, from 1."""
    effects: int = 0
    """How often the effect was started."""
    in_doubt: bool = False
    asking: Approval | None = None
    answers: tuple[tuple[Approval, Answer], ...] = ()
    notes: dict[str, Json] | None = None
    adopted: ev.Adopted | None = None

    @property
    def finished(self) -> bool:
        return self.state in ("completed", "failed")

    @property
    def exact_input(self) -> Json:
        return self.input if self.changed_input is None else self.changed_input

    def lineage(self) -> Iterator["StepRecord"]:
        step: StepRecord | None = self
        while step is not None:
            yield step
            step = step.parent

    def walk(self) -> Iterator["StepRecord"]:
        """Everything below this step, parents first."""
        for child in self.children.values():
            yield child
            yield from child.walk()


class Record:
    """The state of one run.

    An owner passes `forget=True` to drop whatever lies below a completed step: it will never be
    asked for again, and a long run's memory stays flat.
    """

    def __init__(self, events: Iterable[ev.Event] = (), *, forget: bool = False) -> None:
        self.top = StepRecord("")
        self.steps = {"": self.top}
        self.started: ev.RunStarted
        self.terms = ev.Terms()
        self.outcome: Outcome | None = None
        self.has_waited = False
        self.given_up: list[str] = []
        """Child runs whose steps have ended without them. The log takes these, to cancel them."""
        self._has_parts = False
        self.approvals: dict[str, Approval] = {}
        """Those still open."""
        self.detours: list[Detour] = []
        self.messages: dict[str, ev.Published] = {}
        self.spend: dict[tuple[str, str], Usage] = {}
        """By agent and model."""
        self._delegations = 0
        self.seq = 0
        self._reserved: dict[StepRecord, Usage] = {}
        self._forget = forget
        for event in events:
            self.apply(event)

    @property
    def root(self) -> StepRecord | None:
        """The step of the agent that was run."""
        return next(iter(self.top.children.values()), None)

    @property
    def waiting_parent(self) -> str | None:
        """The run that may have been parked for this one, and must hear when it goes on."""
        return self.started.parent if self.started.origin and self.has_waited else None

    def give_up(self, step: StepRecord) -> None:
        for each in (step, *step.walk()) if self._has_parts else ():
            if each.adopted and each.state == "open":
                self.given_up.append(each.adopted.child)

    @property
    def held(self) -> Usage:
        """What would count against a budget, beyond the usage, if the owner died now."""
        return sum(self._reserved.values(), self.top.lost)

    def step(self, key: str) -> StepRecord:
        if (step := self.steps.get(key)) is None:
            above, _, name = key.rpartition("/")
            parent = self.step(above)
            step = self.steps[key] = parent.children[name] = StepRecord(key, parent)
        return step

    def stamped(self, event: E) -> E:
        """Make `event` this run's next one."""
        event.run, event.seq, event.at = self.started.run, self.seq + 1, time.time()
        return event

    def apply(self, event: ev.Event) -> None:
        self.seq = event.seq
        step = self.step(event.step)
        match event:
            case ev.StepStarted():
                self._start(step, event)
            case ev.StepCompleted() | ev.StepFailed() | ev.StepCancelled():
                self._end(step, event)
            case ev.Reserved() | ev.Spent() | ev.Adopted():
                self._account(step, event)
            case ev.EffectIntended() | ev.EffectFailed() | ev.EffectPostponed():
                step.in_doubt = isinstance(event, ev.EffectIntended)
                step.effects += step.in_doubt - isinstance(event, ev.EffectPostponed)
            case ev.ApprovalAsked() | ev.ApprovalAnswered() | ev.ApprovalWithdrawn():
                self._consult(step, event)
            case ev.StepChanged():
                step.changed_input = event.input
            case ev.StepRetried():
                step.retries += (event.error,)
                step.reopenings += 1
                self._reopen(event.causes)
            case ev.Noted():
                step.notes = step.notes or {}
                step.notes[event.name] = event.data
                if event.topic == "detour":
                    self.detours.append(Detour(**event.data))
            case ev.Published():
                self.messages[event.key] = event
            case ev.RunStarted():
                self.started, self.terms = event, event.terms
            case ev.RunResumed():
                self._resume(event)
            case ev.RunEnded():
                self.outcome = event.outcome
                self.has_waited |= event.outcome.status == "waiting"

    def _start(self, step: StepRecord, event: ev.StepStarted) -> None:
        if step.state == "new":
            step.first_seq, step.started_at = event.seq, event.at
            if event.action == "tool" and event.name == "delegate":
                step.delegation = self._delegations = self._delegations + 1
        if parent := step.parent:
            before, parent.latest_child = parent.latest_child, step
            parent.concurrent |= (
                before is not None and before is not step and before.state == "open"
            )
        step.state, step.restarted_at, step.ended_at = "open", event.at, None
        step.action, step.name, step.digest = event.action, event.name, event.digest
        if event.input is not None:
            step.input, step.changed_input = event.input, None
        step.definition = event.definition or step.definition

    def _end(
        self, step: StepRecord, event: ev.StepCompleted | ev.StepFailed | ev.StepCancelled
    ) -> None:
        step.last_seq, step.ended_at = event.seq, event.at
        if not step.adopted or isinstance(event, ev.StepCancelled):
            self.give_up(step)
        match event:
            case ev.StepCompleted():
                step.state, step.value, step.in_doubt = "completed", event.value, False
                # The root keeps its own steps, for a `reject_if` to read.
                if self._forget and step.children and step.parent is not self.top:
                    for below in step.walk():
                        del self.steps[below.key]
                    step.children, step.latest_child = {}, None
            case ev.StepFailed():
                step.state, step.value, step.error = "failed", event.partial, event.error
                step.causes, step.traceback = event.causes, event.traceback
            case ev.StepCancelled():
                step.state = "cancelled"
                step.causes = tuple(c.key for c in step.children.values() if c.state == "cancelled")

    def _account(self, step: StepRecord, event: ev.Reserved | ev.Spent | ev.Adopted) -> None:
        if isinstance(event, ev.Adopted):
            more = event.usage - step.adopted.usage if step.adopted else event.usage
            step.adopted, self._has_parts = event, True
            for each in step.lineage():
                each.usage += more
            return
        if isinstance(event, ev.Reserved):
            self._reserved[step] = event.usage
            return
        self._reserved.pop(step, None)
        step.attempts += (event,)
        agent = None
        for each in step.lineage():
            each.usage += event.usage
            if agent is None and each.action == "agent":
                agent = each.name
        spender = agent or "", event.model
        self.spend[spender] = self.spend.get(spender, NOTHING) + event.usage

    def _consult(
        self, step: StepRecord, event: ev.ApprovalAsked | ev.ApprovalAnswered | ev.ApprovalWithdrawn
    ) -> None:
        if isinstance(event, ev.ApprovalAsked):
            step.asking = self.approvals[event.approval.id] = event.approval
            return
        approval, step.asking = self.approvals.pop(event.id), None
        if isinstance(event, ev.ApprovalAnswered):
            step.answers += ((approval, event.answer),)

    def _resume(self, event: ev.RunResumed) -> None:
        for step, usage in self._reserved.items():
            for each in step.lineage():
                each.lost += usage
        self._reserved.clear()
        # If the owner died before it could end the run, nobody has seen the failure yet. It is
        # reported first, as it would have been without the crash.
        if self.outcome and self.outcome.status == "failed" and self.root:
            self._reopen((self.root.key,))
        self.terms, self.outcome = event.terms, None

    def _reopen(self, keys: Iterable[str]) -> None:
        for step in map(self.step, keys):
            # A refusal is an answer, not a fault: trying again must not ask until it gets a yes.
            refused = step.error is not None and step.error.kind == "rejected"
            if step.state in ("failed", "cancelled") and not refused:
                causes = step.causes
                step.state, step.error, step.value, step.traceback = "open", None, None, None
                step.causes, step.retries = (), ()
                step.reopenings += 1
                self._reopen(causes)
