"""Rules in Claude Code's syntax, such as `Bash(git push:*)` or `Read(./secrets/**)`."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

from covey.guard.globs import escape, literal_prefix, translate
from covey.guard.rules import PATH_TOOLS, Rule, Verdict, fold, split_rule

CLAUDE_TOOLS = {
    "Read": "read",
    "LS": "list",
    "Grep": "grep",
    "Glob": "glob",
    "Write": "write",
    "Edit": "edit",
    "MultiEdit": "edit",
    "Bash": "shell",
    "PowerShell": "shell",
    "WebFetch": "web_fetch",
    "WebSearch": "web_search",
    "TodoWrite": "todowrite",
    "Agent": "delegate",
    "Task": "delegate",
    "Skill": "skill",
}
"""covey's tools by Claude Code's names. A tool's current name comes before its older names."""

MCP_PREFIX = "mcp__"

# `Agent(model:opus)` is about an argument, but `Bash(timeout:*)` is about a program.
_ARGUMENT = re.compile(
    r"(command|file_path|path|url|model|isolation|run_in_background|dangerouslyDisableSandbox)"
    r"\s*:(?!\s*\*$)"
)
_COMMA = re.compile(r",(?![^{]*\})")


@lru_cache(4096)
def parse_rules(verdict: Verdict, text: str, agent: str | None = None) -> tuple[Rule, ...]:
    """The rules that one policy entry stands for, in covey's or Claude Code's syntax.

    Raises `ValueError`, saying how to fix the entry.
    """
    name, pattern = split_rule(text)
    text = text.strip()
    if name.startswith(MCP_PREFIX):
        # `mcp__github` is a whole server. A server's own name may hold two underscores.
        is_server = verdict != "allow" or name.count("__") == 1
        tools = [name, f"{name}__*"] if is_server else [name]
        return tuple(Rule(verdict, text, tool.casefold(), pattern, agent) for tool in tools)
    if name not in CLAUDE_TOOLS:
        return (Rule.parse(verdict, text, agent),)
    if pattern and _ARGUMENT.match(pattern):
        raise ValueError(f'"{text}" is about an argument of a call, which rules cannot match')
    tool = CLAUDE_TOOLS[name]
    rules = [
        replace(rule, text=text, agent=agent)
        for each in _patterns(tool, pattern)
        for rule in _translated(verdict, tool, each)
    ]
    if name.casefold() != tool:  # A project may have a tool of its own by this name.
        rules.append(Rule(verdict, text, name.casefold(), pattern, agent))
    return tuple(rules)


def at_any_depth(pattern: str) -> str:
    """In a restriction, `*.lock` and `secrets/**` match at any depth; `./secrets` does not."""
    is_bare = re.fullmatch(r"(?!~|\*+$|\.\.?(/|$))[^/]+(/|/\*\*)?", pattern)
    return f"**/{pattern}" if is_bare else pattern


def _patterns(tool: str, pattern: str | None) -> list[str | None]:
    """`Agent(a, b)` is a list. A command or a file's name may also just hold a comma."""
    if pattern is None or pattern == "*":
        return [None]
    parts = [part.strip() for part in _COMMA.split(pattern)]
    is_list = all(re.fullmatch(r"\w.*\*" if tool == "shell" else r".+", part) for part in parts)
    if not is_list or len(parts) == 1:
        return [pattern]
    return [*parts, pattern] if tool in PATH_TOOLS else [*parts]


def _translated(verdict: Verdict, tool: str, pattern: str | None) -> Iterator[Rule]:
    if pattern and tool in ("shell", "skill"):
        pattern = re.sub(r":\s*\*$", " *", pattern)
        pattern = pattern.removesuffix(" *") if tool == "skill" else pattern
    if verdict == "allow":
        inside = pattern and re.sub(r"^/(?!/)", "", pattern) if tool in PATH_TOOLS else pattern
        yield Rule.parse(verdict, f"{tool}({inside})" if inside else tool)
        return
    tool = "write" if tool == "edit" else tool  # Rules on `write` cover both.
    if pattern is None:
        yield Rule.parse(verdict, tool)
        if tool == "shell":  # Claude Code has no other tool that starts programs.
            yield Rule.parse(verdict, "code_exec")
    elif tool == "shell":
        yield CommandRule(verdict, "", tool, pattern)
    elif tool in PATH_TOOLS:
        tools = [tool]
        if tool == "read":
            tools += ["list", "glob", "grep", *(["write"] if verdict == "deny" else [])]
        yield from (PathRule(verdict, "", each, pattern) for each in tools)
    else:
        yield Rule.parse(verdict, f"{tool}({pattern})")


@dataclass(frozen=True)
class CommandRule(Rule):
    """A restriction whose `*` stands for any text, spaces and pipes included."""

    def restricted_in(self, line: str, *, literally: bool = False) -> str | None:
        from covey.guard.possible_commands import restricted_text

        # Matched word by word, `./scripts/*` would match any program.
        has_program = bool(self.words) and not self.words[0].rpartition("/")[2].startswith("*")
        if has_program and (command := super().restricted_in(line, literally=literally)):
            return command
        return restricted_text(self.pattern or "", line)


@dataclass(frozen=True)
class PathRule(Rule):
    """A restriction on paths, with the anchors `//`, `~/`, `/` and `./`."""

    root: str = ""
    globs: tuple[str, ...] = ()
    """Absolute patterns. `within` sets `globs` and `root`."""

    def within(self, workspace: Path, project: Path | None) -> Self | None:
        """Anchor a relative pattern at both the workspace and the project folder."""
        written = self.pattern or ""
        globs = {
            posixpath.normpath(glob)
            for pattern in (written, written.replace("\\", "/"))
            for absolute in _anchored(at_any_depth(pattern), {workspace, project or workspace})
            for glob in (absolute, _without_links(absolute))
        }
        root = _posix(workspace)
        relevant = tuple(sorted(glob for glob in globs if _may_reach(glob, root)))
        return replace(self, root=root, globs=relevant) if relevant else None

    def matches_path(self, relative: str) -> bool:
        path = self.root if relative == "." else posixpath.join(self.root, relative)
        return bool(self._paths.fullmatch(fold(path)))

    @cached_property
    def _paths(self) -> re.Pattern[str]:
        # As in .gitignore, a pattern that matches a folder covers all that is in it.
        below = (fold(glob).removesuffix("/**").rstrip("/") + "/**" for glob in self.globs)
        return re.compile("|".join(map(translate, below)))


def _anchored(pattern: str, folders: set[Path]) -> list[str]:
    if pattern.startswith("//"):
        return ["/" + pattern.lstrip("/")]
    if pattern == "~" or pattern.startswith("~/"):
        pattern, folders = pattern[1:], {Path(os.path.realpath(os.path.expanduser("~")))}  # noqa: PTH111
    return [posixpath.join(escape(_posix(folder)), pattern.lstrip("/")) for folder in folders]


def _without_links(glob: str) -> str:
    """Tools work on real paths, and `/tmp` or a home folder may be a link."""
    if os.name != "posix":
        return glob
    prefix = literal_prefix(glob)
    real = escape(os.path.realpath("/".join(prefix) or "/"))
    return posixpath.join(real, *glob.split("/")[len(prefix) :])


def _may_reach(glob: str, root: str) -> bool:
    """Whether `glob` can match under `root`. Other rules would only slow the sandbox's scan."""
    pairs = zip(literal_prefix(fold(glob)), fold(root).rstrip("/").split("/"), strict=False)
    return all(ours == theirs or "\\" in ours for ours, theirs in pairs)


def _posix(path: Path) -> str:
    """Claude Code writes `C:\\Users` as `/c/Users`."""
    return re.sub(r"^(\w):", r"/\1", path.as_posix())
