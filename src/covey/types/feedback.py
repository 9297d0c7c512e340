"""What people thought of a run."""

from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias

from covey.types.outcome import iso
from covey.types.values import Json

Verdict: TypeAlias = Literal["good", "bad"]
END_USER = "user:"
"""Followed by the user's id, the name of a caller with an end user's token."""


@dataclass(frozen=True, slots=True)
class Feedback:
    verdict: Verdict
    note: str = ""
    expected: Json = None
    """The result that the run should have had."""
    by: str | None = None
    at: float = 0.0
    step: str | None = None
    """For an approver's correction or rejection: the step that the approver was asked about."""

    def to_json(self) -> Json:
        return asdict(self) | {"at": iso(self.at)}

    def __str__(self) -> str:
        return (
            self.verdict + f", from {self.by}" * bool(self.by) + f": {self.note}" * bool(self.note)
        )
