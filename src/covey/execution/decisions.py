"""What the policy decides about a tool call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from covey.types.outcome import Risk
from covey.types.values import Json


@dataclass(frozen=True, slots=True)
class _Decision:
    rule: str
    """The text of the rule that decided, or the name of the guard that did."""
    risk: Risk | None = None
    facts: Mapping[str, Json] = field(default_factory=dict)
    """More details for the audit trail."""


@dataclass(frozen=True, slots=True)
class Allow(_Decision):
    """The call may run without an approval."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Ask(_Decision):
    """The call may run once `question` has been approved."""

    question: str
    needs_person: bool = False
    """`--yes` does not answer the question."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Deny(_Decision):
    """The call must not run."""

    reason: str


Decision: TypeAlias = Allow | Ask | Deny
