"""How a call ended, and the approvals that it waits for."""

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any, Generic, Literal, TypeAlias, cast

from typing_extensions import TypeVar

from covey.types.errors import Failure, step_error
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
Risk: TypeAlias = Literal["low", "medium", "high"]

ResultT_co = TypeVar("ResultT_co", covariant=True, default=Any)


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

    def to_json(self) -> Json:
        return asdict(self) | {"expires_at": iso(self.expires_at)}


@dataclass(frozen=True, slots=True)
class Answer:
    """A reply to an `Approval`. `arguments` replaces a tool call's arguments."""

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
    """`skipped`, `retried`, `failed`, `manual_review`, `escalated` or `fell_back`."""
    reason: str
    to: str | None = None
    """The agent that took over."""


@dataclass(frozen=True, slots=True)
class Outcome(Generic[ResultT_co]):
    """Unless `status` is `completed`, `result` is any partial work, whatever its declared type."""

    run: str
    status: Status
    result: ResultT_co = field(default=cast(Any, None))
    error: Failure | None = None
    usage: Usage = NOTHING
    approvals: list[Approval] = field(default_factory=list)
    detours: list[Detour] = field(default_factory=list)
    step: str = field(default="", compare=False, repr=False)
    """The key of the step, for an outcome of `ctx.call`."""

    def check(self) -> None:
        """Raise the error that `check=False` suppressed, so that a resume retries the step."""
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
            "usage": self.usage.to_json(),
        }
        return data | {"detours": plain(self.detours)} if self.detours else data


def status_of(failure: Failure) -> Status:
    return "rejected" if failure.kind == "rejected" else "failed"


def iso(moment: float | None) -> str | None:
    if moment is None:
        return None
    return datetime.fromtimestamp(min(moment, _LAST_DATE), UTC).isoformat(timespec="milliseconds")
