"""The rules that `access` and `untrusted` of a knowledge collection add to the policy."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from covey.guard.claude_rules import PathRule
from covey.guard.rules import Rule


@dataclass(frozen=True, slots=True)
class DocumentRules:
    hidden_from: Callable[[str | None, Mapping[str, str]], Sequence[Rule]]
    """The `deny` rules for a run with this user and these labels."""
    untrusted: Sequence[Rule]
    """These count as rules of `policy.untrusted`."""


def rules_on(patterns: Iterable[str], tools: Sequence[str], where: str) -> list[Rule]:
    """For paths from the project's folder down. They hold in a separate workspace too."""
    return [
        PathRule("deny", f"{tool}({pattern})", tool, f"./{pattern}", where=where)
        for pattern in patterns
        for tool in tools
    ]
