"""One rule of a policy, such as `github.*` or `write(out/**)`."""

import re
import unicodedata
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Literal, Self, TypeAlias

from covey.execution.tool import wire_name
from covey.guard.commands import pattern_words
from covey.guard.globs import literal_prefix, translate
from covey.guard.hosts import Site, host_and_port
from covey.types.messages import PROVIDER_CODE, PROVIDER_SEARCH

Verdict: TypeAlias = Literal["allow", "ask", "deny"]

NAVIGATE = "browser.navigate"
_SYNTAX = re.compile(r"(?P<tool>[^\s(),]+)\s*(?:\((?P<pattern>.*\S.*)\))?")
PATH_TOOLS = ("read", "list", "grep", "glob", "write", "edit")
# A rule on reading or writing shared state covers every way of doing that.
_BOARD_READS = ("list", "wait", "propose", "validate")
_BOARD_WRITES = ("delete", "clear", "update", "commit", "control")
_KINDS = {
    **{f"blackboard_{verb}": "blackboard_read" for verb in _BOARD_READS},
    **{f"blackboard_{verb}": "blackboard_write" for verb in _BOARD_WRITES},
    "memory_clear": "memory_delete",
}
# A provider's tool must not be a way round a rule on covey's own tool for the same thing.
_PROVIDER_EQUIVALENTS = {
    PROVIDER_SEARCH: ("web_search", "web_fetch"),
    PROVIDER_CODE: ("code_exec",),
}
STATE_TOOLS = (*_KINDS, "blackboard_controls", "memory_keys")
"""The names, besides the built-in tools', that rules see for `ctx.blackboard` and `ctx.memory`."""
_PATTERN_READERS = {"shell": pattern_words, "web_fetch": host_and_port, NAVIGATE: host_and_port}


def fold(name: str) -> str:
    """Normalize case and Unicode form, which some file systems ignore when comparing names."""
    return unicodedata.normalize("NFC", name).casefold()


def mcp_name(server: str, tool: str) -> str:
    """What Claude Code calls a server's tool."""
    return "mcp__" + re.sub(r"[^\w-]", "_", f"{server}__{tool}")


def split_rule(text: str) -> tuple[str, str | None]:
    """The tool's name and the pattern, as written. Raises `ValueError`, saying how to fix it."""
    if not (found := _SYNTAX.fullmatch(text.strip())):
        raise ValueError(
            f'"{text}" is not a rule. Write one tool\'s name, such as refund or github.*, or a '
            "name with a pattern, such as write(out/**)"
        )
    return found["tool"], found["pattern"] and found["pattern"].strip()


@dataclass(frozen=True)
class Rule:
    verdict: Verdict
    text: str
    tool: str
    pattern: str | None
    agent: str | None = None
    """The agent that declares this rule. None for a rule of the run's policy."""
    where: str | None = None
    """The file and line of a rule from Claude Code's settings, or the setting that implies it."""

    def __str__(self) -> str:
        if self.where:
            return f'rule "{self.text}" at {self.where}'
        return f'rule "{self.text}" of {self.agent}' if self.agent else f'policy rule "{self.text}"'

    @classmethod
    def parse(cls, verdict: Verdict, text: str, agent: str | None = None) -> Self:
        """Raises `ValueError`, saying how to fix the rule."""
        name, pattern = split_rule(text)
        tool = name.casefold()
        if pattern and tool in PATH_TOOLS and re.search(r"^(/|~/|\w:)|\\|(^|/)\.\.(/|$)", pattern):
            raise ValueError(
                f'"{text}" would match nothing. Write the path from the workspace down, with '
                f"forward slashes, such as {tool}(out/**)"
            )
        try:
            if pattern and (read := _PATTERN_READERS.get(tool)):
                read(pattern)
        except ValueError as error:
            raise ValueError(f'the pattern of "{text}" {error}') from None
        return cls(verdict, text.strip(), tool, pattern, agent)

    @property
    def restricts(self) -> bool:
        return self.verdict != "allow"

    def within(self, workspace: Path, project: Path | None) -> Self | None:
        """The rule as it applies in this workspace. None if it is about paths elsewhere."""
        return self

    def covers(self, tool: str) -> bool:
        """Whether the rule is about this tool, whatever the arguments."""
        names = [tool, wire_name(tool)]
        if self.tool.startswith("mcp__"):  # A server's own name may have dots.
            dots = (at for at, character in enumerate(tool) if character == ".")
            names += [mcp_name(tool[:at], tool[at + 1 :]) for at in dots]
        if tool == "edit":
            # Whether an edit finds its text tells what the file holds, so it counts as a read.
            names += ["write", "read"] if self.restricts else ["write"]
        if tool == NAVIGATE and self.restricts:
            names.append("web_fetch")  # Otherwise a browser could bypass a rule on `web_fetch`.
        if self.restricts:
            names += _PROVIDER_EQUIVALENTS.get(tool, ())
        if kind := _KINDS.get(tool):
            names.append(kind)
        if tool == "blackboard_update" and self.restricts:
            names.append("blackboard_read")
        return any(fnmatchcase(name.casefold(), self.tool) for name in names)

    def matches_name(self, name: str) -> bool:
        if self.pattern is None:
            return True
        return fnmatchcase(self._normalized(name), self._normalized(self.pattern))

    def matches_path(self, relative: str) -> bool:
        return self.pattern is None or bool(self._paths.fullmatch(self._normalized(relative)))

    def restricted_in(self, line: str, *, literally: bool = False) -> str | None:
        """For an ask or deny rule: the part of a shell line that may match it."""
        from covey.guard.possible_commands import restricted_command

        if self.pattern is None:
            return line
        return restricted_command(self.words, line, literally=literally)

    def matches_site(self, site: Site) -> bool:
        try:
            return self.pattern is None or site.matches(self.pattern)
        except ValueError:  # A pattern for other tools, under a name such as `*`.
            return False

    @cached_property
    def words(self) -> list[str]:
        try:
            return pattern_words(self.pattern or "*")
        except ValueError:  # As above.
            return []

    @property
    def named_depth(self) -> int:
        """How many leading segments of a path the rule spells out."""
        return len(literal_prefix(self._path_pattern))

    def _normalized(self, text: str) -> str:
        # On a file system that ignores case, SECRETS/x must not get past a rule on secrets/**.
        return fold(text) if self.restricts else text

    @cached_property
    def _path_pattern(self) -> str:
        segments = [each for each in (self.pattern or "").split("/") if each not in ("", ".")]
        # A name without a wildcard may be a folder's, and then stands for all that is in it.
        if not segments or literal_prefix(segments[-1]) or (self.pattern or "").endswith("/"):
            segments.append("**")
        return "/".join(segments)

    @cached_property
    def _paths(self) -> re.Pattern[str]:
        return re.compile(translate(self._normalized(self._path_pattern)))
