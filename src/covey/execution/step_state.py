"""One step's state, as `RunState` folds it from a run's events."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from covey.types import events as ev
from covey.types.effects import Effect, TaskDigest
from covey.types.errors import Failure
from covey.types.outcome import Answer, Approval, Wait
from covey.types.taint import CLEAN, Taint
from covey.types.usage import NOTHING, Usage
from covey.types.values import Json

USER_CODE = ("function", "custom")
"""The kinds of agent that can do anything between their steps, which covey cannot see."""
WRITES_STATE = "state"
"""The kind of a step that changes a blackboard or memory."""


@dataclass(slots=True, eq=False)
class StepState:
    key: str
    parent: "StepState | None" = None
    children: dict[str, "StepState"] = field(default_factory=dict)

    status: Literal["new", "open", "completed", "failed", "cancelled"] = "new"
    action: ev.Action = "agent"
    name: str = ""
    kind: str = ""
    digest: str | None = None
    input: Json = None
    changed_input: Json = None
    definition: str | None = None
    value: Json = None
    """The result, or the partial work of a step that failed."""
    withheld: ev.Withheld = ""
    error: Failure | None = None
    traceback: str | None = None
    timed_out: bool = False
    """The step failed by its own timeout."""
    causes: tuple[str, ...] = ()
    cleanup_steps: tuple[str, ...] = ()

    latest_child: "StepState | None" = None
    concurrent: bool = False
    """Some of this step's children ran at the same time."""
    overlapped: bool = False
    """This step ran at the same time as its previous or next sibling."""
    first_seq: int = 0
    restarted_seq: int = 0
    last_seq: int = 0
    started_at: float = 0.0
    restarted_at: float = 0.0
    ended_at: float | None = None
    cancelled_after: float = 0.0
    """How many seconds the caller had been running when it cancelled this step."""

    usage: Usage = NOTHING
    """The usage of this step and its descendants. `lost` includes the descendants too."""
    lost: Usage = NOTHING
    """Reserved for attempts that a crash cut off. The provider may have charged for them."""
    attempts: tuple[ev.Spent, ...] = ()
    retries: tuple[Failure, ...] = ()
    reopenings: int = 0
    """How often the step was tried again after it failed, by a retry or by a resume."""
    delegation: int = 0
    """This step's number among the delegations that the run's models made, from 1."""
    effects: int = 0
    """How often the effect was started."""
    in_doubt: bool = False
    asking: Approval | None = None
    answers: tuple[tuple[Approval, Answer], ...] = ()
    wait: Wait | None = None
    """The timer or the signal that a step of the action `wait` began, until it is withdrawn."""
    wait_end: ev.WaitEnded | None = None
    answered_seq: int = 0
    """The position of the latest answer to this step's question, timer or signal."""
    handed_to: ev.HandedOff | None = None
    notes: dict[str, Json] | None = None
    adopted: ev.Adopted | None = None

    input_taint: Taint = CLEAN
    taint: Taint = CLEAN
    """All that the step has seen: its input, its sources and its children's results."""
    reply_taint: Taint | None = None
    """`taint` as of the latest model reply among the children."""
    parent_taint: Taint = CLEAN
    """The parent's `taint` just after this step ended."""
    is_choice: bool = False

    effect: Effect | None = None
    all_effects: Sequence[Effect] = ()
    """The effects of this step and its descendants."""
    late_result: tuple[Json] | None = None
    hooks_changed_result: bool = False
    """Hooks changed or refused what an agent or a model returned, in this step or a descendant."""
    ran_user_code: bool = False
    """This step or a descendant is a function agent that completed."""
    has_interactions: bool = False
    """This step or a descendant waited, changed shared state or started another run."""
    abandoned: Sequence["StepState"] = ()
    """Children with effects that failed, were cancelled or were replaced by a fallback."""
    replacements: Sequence["StepState"] = ()
    """The fallbacks and revisions that a workflow has run in place of this step."""
    replacement_prefix: str = ""
    """The prefix of the keys in `replacements`. Empty if the step was not replaced."""
    compensations: tuple[str, ...] = ()
    """The children with effects that ran after a failure which has since been reopened."""
    may_be_skipped: bool = False
    """This step followed a failure that has been reopened, so the code need not make it again."""
    beside_failure: bool = False
    kept: bool = False
    revised: bool = False
    """The step was started again with other input."""
    generation: int = 0
    """How often a person has had this step, or an ancestor, redone."""
    _task_digest: TaskDigest | None = None

    @property
    def unique_key(self) -> str:
        """Like `key`, but different once the step is redone."""
        return f"{self.key}~{self.generation}" if self.generation else self.key

    @property
    def agent(self) -> str:
        """The name of the nearest agent, at or above this step."""
        if self.action == "agent" and self.name:
            return self.name
        return self.parent.agent if self.parent else ""

    @property
    def is_user_code(self) -> bool:
        return self.kind in USER_CODE or self.action in ("tool", "step")

    @property
    def may_have_acted(self) -> bool:
        return self.ran_user_code or any(each.may_have_happened for each in self.all_effects)

    @property
    def has_consequences(self) -> bool:
        """Whether running the step afresh would repeat more than model calls and reads."""
        return self.has_interactions or self.may_have_acted

    @property
    def finished(self) -> bool:
        return self.status in ("completed", "failed")

    @property
    def is_waiting(self) -> bool:
        return bool(self.asking or (self.wait and not self.wait_end))

    def withdrawals(self) -> Iterator[ev.Event]:
        """The events that withdraw this step's question, or its wait and an unused signal."""
        if self.asking:
            yield ev.ApprovalWithdrawn(step=self.key, id=self.asking.id)
        if self.wait and not self.finished:
            yield ev.WaitWithdrawn(step=self.key, id=self.wait.id)

    @property
    def exact_input(self) -> Json:
        return self.input if self.changed_input is None else self.changed_input

    def task_digest(self) -> TaskDigest | None:
        """The digest of the task of the nearest agent, at or above this step."""
        agent = next((e for e in self.lineage() if e.action == "agent" and e.input), None)
        if agent and agent._task_digest is None:
            agent._task_digest = TaskDigest.of(agent.input)
        return agent._task_digest if agent else None

    def began_during(self, others: Iterable["StepState"]) -> bool:
        return any(each.first_seq < self.first_seq < each.last_seq for each in others)

    def steps_after(self, failed: Collection["StepState"]) -> list["StepState"]:
        """The children that began after one of `failed` had ended, or while handling an error."""
        since = min((each.last_seq for each in failed), default=float("inf"))
        return [
            child
            for child in self.children.values()
            if (child.first_seq > since and not child.beside_failure)
            or child.key in self.cleanup_steps
        ]

    def compensations_for(self, failed: Collection["StepState"]) -> tuple[str, ...]:
        """The `steps_after` that have effects. A workflow never reopens a handled failure."""
        steps_after = self.steps_after(failed) if self.is_user_code else ()
        return tuple(each.key for each in steps_after if each.may_have_acted)

    def drop_children(self) -> None:
        self.children, self.latest_child, self.abandoned = {}, None, ()

    def lineage(self) -> Iterator["StepState"]:
        step: StepState | None = self
        while step is not None:
            yield step
            step = step.parent

    def walk(self) -> Iterator["StepState"]:
        """The descendants of this step, parents first."""
        for child in self.children.values():
            yield child
            yield from child.walk()
