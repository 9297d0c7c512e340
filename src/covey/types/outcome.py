"""How a call ended, and what it waits for."""

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any, Generic, Literal, TypeAlias, cast

from typing_extensions import TypeVar

from covey.types.errors import Failure, step_error
from covey.types.passages import Passage
from covey.types.usage import NOTHING, Usage
from covey.types.values import Json, displayed, plain

Status: TypeAlias = Literal[
    "running", "completed", "failed", "waiting", "rejected", "cancelled", "interrupted"
]
FINAL: tuple[Status, ...] = ("completed", "rejected", "cancelled")
"""A run in any other status can be resumed."""
UNFINISHED: tuple[Status, ...] = ("running", "waiting", "interrupted")

# A journal of format 2 may hold an expiry that no date can express.
_LAST_DATE = datetime(9999, 1, 1, tzinfo=UTC).timestamp()

ApprovalKind: TypeAlias = Literal["tool", "gate", "unknown_outcome"]
WaitKind: TypeAlias = Literal["approval", "timer", "signal", "question"]
Risk: TypeAlias = Literal["low", "medium", "high"]

ResultT_co = TypeVar("ResultT_co", covariant=True, default=Any)


@dataclass(frozen=True, slots=True)
class Question:
    """What a run asks its user. An `Approval` is for an approver, who may be someone else."""

    question: str
    options: tuple[str, ...] = ()
    """Suggested answers. The user may give any other."""
    schema: Json = None
    problem: str | None = None
    """Why the previous answer could not be used."""

    def __str__(self) -> str:
        problem = f"That answer cannot be used: {self.problem}\n" if self.problem else ""
        return problem + self.question + "".join(f"\n- {each}" for each in self.options)


@dataclass(frozen=True, slots=True)
class Wait:
    """Something that a step is blocked on."""

    id: str
    kind: WaitKind
    step: str
    name: str
    """The signal's name, the tool that an approval is about, or else the step's name."""
    until: float | None = None
    """When the wait ends by itself, in seconds since the epoch."""
    question: Question | None = None

    def to_json(self) -> Json:
        data = {key: getattr(self, key) for key in ("id", "kind", "step", "name")}
        return data | {"until": iso(self.until)} | (asdict(self.question) if self.question else {})

    def __str__(self) -> str:
        about = {"approval": f"approval {self.id}", "signal": f'the signal "{self.name}"'}
        about["question"] = "the user's answer"
        until = f" until {(iso(self.until) or '')[:19].replace('T', ' ')} UTC"
        return about.get(self.kind, "a timer") + until * (self.until is not None)


@dataclass(frozen=True, slots=True)
class Approval:
    """A question that a run waits on. For a tool, `data` holds its exact arguments."""

    id: str
    run: str
    step: str
    agent: str
    kind: ApprovalKind
    question: str
    data: Json = None
    tool: str | None = None
    expires_at: float | None = None
    """Seconds since the epoch."""
    risk: Risk | None = None
    """The policy's estimate, for a tool."""
    needs_person: bool = False
    """`--yes` does not answer this question, and neither should an automatic callback."""

    @property
    def wait(self) -> Wait:
        return Wait(self.id, "approval", self.step, self.tool or "approve", self.expires_at)

    def to_json(self) -> Json:
        return asdict(self) | {"expires_at": iso(self.expires_at)}


@dataclass(frozen=True, slots=True)
class Answer:
    """A reply to an `Approval`. `arguments` replaces a tool call's arguments.

    Every other wait ends with one too: a timer with `EXPIRED`, and a signal with its `data`.
    """

    approved: bool
    by: str | None = None
    note: str = ""
    data: Json = None
    arguments: dict[str, Json] | None = None
    expired: bool = False

    def repeats(self, earlier: "Answer") -> bool:
        """Whether this approves, and adds nothing to the `earlier` answer."""
        same_data = self.data in (None, earlier.data)
        return self.approved and same_data and self.arguments in (None, earlier.arguments)

    @property
    def verdict(self) -> str:
        """Who said what, such as "rejected by ops: too much"."""
        if self.expired:
            return "not answered in time"
        verdict = "approved" if self.approved else "rejected"
        by = f" by {self.by}" if self.by else ""
        return f"{verdict}{by}: {self.note}" if self.note else verdict + by


EXPIRED = Answer(approved=False, expired=True)
YES = Answer(approved=True, by="--yes")


@dataclass(frozen=True, slots=True)
class Detour:
    """A step of a workflow that was skipped, tried again or replaced."""

    step: str
    action: str
    """`skipped`, `retried`, `failed`, `manual_review`, `escalated` or `fell_back`.

    For an isolated call, `left_unmerged`.
    """
    reason: str
    to: str | None = None
    """The agent that took over."""


@dataclass(frozen=True, slots=True)
class Outcome(Generic[ResultT_co]):
    """How a run or a call ended, or what it waits for."""

    run: str
    """The run's id."""
    status: Status
    """Such as `completed`, `failed` or `waiting`."""
    result: ResultT_co = field(default=cast(Any, None))
    """The agent's result if `status` is `completed`. Otherwise any partial work, of any type."""
    error: Failure | None = None
    """Why the run did not complete."""
    usage: Usage = NOTHING
    """The tokens and dollars that were used."""
    approvals: list[Approval] = field(default_factory=list)
    """The requests for approval that the run waits for."""
    detours: list[Detour] = field(default_factory=list)
    """The steps that a workflow skipped or replaced."""
    step: str = field(default="", compare=False, repr=False)
    """The key of the step, for an outcome of `ctx.call`."""
    waits: list[Wait] = field(default_factory=list)
    """All that the run waits for: each of `approvals`, and its other waits."""
    undo: str | None = None
    """The id of the run that undoes this run's effects, if this ending began one."""
    next_turn: str | None = None
    """The id of the run that answers the steering messages which came too late for this run."""
    citations: list[Passage] = field(default_factory=list)
    """The passages that the result cites, as they were when they were retrieved."""

    def __post_init__(self) -> None:
        if self.approvals or self.waits:
            others = (each for each in self.waits if each.kind != "approval")
            object.__setattr__(self, "waits", [*(each.wait for each in self.approvals), *others])

    @property
    def questions(self) -> list[Question]:
        """What the run asks its user. The session's next message answers the first."""
        return [wait.question for wait in self.waits if wait.question]

    @property
    def is_final(self) -> bool:
        """Whether the run has ended for good. A failed run has not, unless it is being undone."""
        return self.status in FINAL or self.undo is not None

    def check(self) -> None:
        """Raise the error of an outcome that did not complete.

        After `ctx.call(..., check=False)`, this makes a resume retry the failed step.
        """
        if self.error:
            raise step_error(self.step, self.error, self.result)

    def to_json(self) -> Json:
        """The form that `--json` prints."""
        data = {
            "run": self.run,
            "status": self.status,
            "result": displayed(self.result),
            "error": self.error and asdict(self.error),
            "approvals": [approval.to_json() for approval in self.approvals],
            "waits": [wait.to_json() for wait in self.waits],
            "usage": self.usage.to_json(),
        }
        optional = {"detours": plain(self.detours), "undo": self.undo, "next_turn": self.next_turn}
        optional["citations"] = [each.to_json() for each in self.citations]
        return data | {key: value for key, value in optional.items() if value}


def status_of(failure: Failure) -> Status:
    return "rejected" if failure.kind == "rejected" else "failed"


def iso(moment: float | None) -> str | None:
    if moment is None:
        return None
    return datetime.fromtimestamp(min(moment, _LAST_DATE), UTC).isoformat(timespec="milliseconds")
