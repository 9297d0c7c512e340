"""Which tools a model agent has, and which calls of each tool it may make."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from covey.execution.protocols import Restriction
from covey.execution.tool import Tool
from covey.guard.rules import Rule


@dataclass(frozen=True, slots=True)
class Toolset:
    """A name may have a pattern as in a rule, such as `shell(git diff *)`."""

    wanted: Sequence[Tool | str]
    """Tools, names and globs, without patterns."""
    withheld: Sequence[str]
    restrictions: Sequence[Restriction]
    """The patterns as policy rules. Like the list of tools, they do not apply to delegates."""

    @classmethod
    def of(cls, agent: str, given: Sequence[Tool | str], disallowed: Sequence[str]) -> Self:
        """Raises `ValueError` for a pattern that is not well formed."""
        wanted = [each if isinstance(each, Tool) else _bare(each) for each in given]
        withheld = [each for each in disallowed if _bare(each) == each]
        rules = [
            Restriction(agent, "only", text, inherited=False) for text in _argument_patterns(given)
        ]
        denied = [Rule.parse("deny", each).text for each in disallowed if each not in withheld]
        if all(_is_among(name, withheld) for name in ("write", "edit", "shell")):
            denied.append("write")  # Otherwise `code_exec` could write instead.
        rules += [Restriction(agent, "deny", text, inherited=False) for text in denied]
        return cls(list(dict.fromkeys(wanted)), withheld, rules)

    @property
    def names(self) -> list[str]:
        return [each if isinstance(each, str) else each.name for each in self.wanted]

    def withholds(self, tool: str) -> bool:
        return _is_among(tool, self.withheld)


def _bare(entry: str) -> str:
    return entry.partition("(")[0].strip() if "(" in entry else entry


def _argument_patterns(given: Sequence[Tool | str]) -> Iterator[str]:
    """A tool that is also listed without a pattern may be called with any arguments."""
    for entry in given:
        if isinstance(entry, str) and "(" in entry and _bare(entry) not in given:
            yield Rule.parse("allow", entry).text


def _is_among(tool: str, globs: Sequence[str]) -> bool:
    """A server's name stands for all its tools."""
    return any(fnmatchcase(tool, each) or tool.startswith(f"{each}.") for each in globs)
