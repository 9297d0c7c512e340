"""Translates the tool names of Claude Code and GitHub Copilot to covey's."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from covey.guard.claude_rules import at_any_depth
from covey.guard.rules import PATH_TOOLS, Rule
from covey.tools import delegate, skill
from covey.tools.builtin import BUILTIN_NAMES

MAPPING = {
    "read": "readFile view NotebookRead",
    "list": "LS listDirectory",
    "grep": "textSearch usages",
    "glob": "fileSearch",
    "read list grep glob": "search codebase",
    "write": "createFile create",
    "edit": "MultiEdit",
    "write edit": "editFiles",
    "shell": "Bash PowerShell execute runCommands runInTerminal terminal terminalCommand",
    "web_fetch": "WebFetch fetch",
    "web_search": "WebSearch",
    "web_fetch web_search": "web",
    "todowrite": "todo todos TaskCreate TaskUpdate",
    "delegate": "Task Agent runSubagent custom-agent",
    "skill": "Skill",
    # In covey these are part of another tool, or need no tool.
    "": "BashOutput KillBash KillShell TaskOutput TaskStop TaskGet TaskList TodoRead think "
    "getTerminalOutput awaitTerminal killTerminal terminalLastCommand terminalSelection "
    "createDirectory",
}
"""Other programs' tool names, keyed by covey's. No name maps to a more powerful tool."""

# Copilot names a tool alone or after its set: `codebase` is `search/codebase`. A name never grants
# more than its set can do, or `web/search` would search files.
_SETS = {
    **dict.fromkeys(("read", "search"), "read list grep glob"),
    **dict.fromkeys(("execute", "runcommands"), "shell"),
    "edit": "write edit",
    "web": "web_fetch web_search",
    "agent": "delegate",
    "todo": "todowrite",
    "vscode": "",
}
# Claude Code tools that have no equivalent in covey. Disallowing them is not a mistake.
_ABSENT = (
    *("NotebookEdit", "AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "SlashCommand", "LSP"),
    *("EnterWorktree", "ExitWorktree", "SendMessage", "TeamCreate", "TeamDelete", "ToolSearch"),
    *("CronCreate", "CronDelete", "CronList", "RemoteTrigger", "Artifact"),
    *("ListMcpResourcesTool", "ReadMcpResourceTool"),
)
_ALL_TOOLS = re.compile(r"(?is)all,? tools(?:,? except:?,? (?P<rest>.+))?")
_NEGATIONS = ("except", "excluding", "without", "but", "not", "no")


def _plain(name: str) -> str:
    return re.sub(r"[_-]", "", name).lower()


_COVEY_TOOLS = {_plain(name): [name] for name in BUILTIN_NAMES} | {
    _plain(name): ours.split() for ours, theirs in MAPPING.items() for name in theirs.split()
}


def entries_of(given: Any) -> Any:
    """Accepts a list, or text split at commas or else spaces. Rejoins YAML's `[Agent(a, b)]`."""
    if given is None:  # `tools:` with nothing after it must not mean all of them.
        return []
    if isinstance(given, str):
        parts, words = list(_split(given, ",")), list(_split(given, " \t\n"))
        # Split from its pattern, the name in `Bash (git diff:*)` would grant the whole tool.
        return parts if len(parts) != 1 or any(word[0] == "(" for word in words) else words
    if isinstance(given, list) and all(isinstance(each, str) for each in given):
        return list(_split(",".join(given), ","))
    return given


def exceptions_to_all(entries: Iterable[str]) -> list[str] | None:
    """The exceptions in Claude Code's `All tools except Edit, Write`. None for any other list."""
    found = _ALL_TOOLS.fullmatch(", ".join(entries))
    if not found or found[0].count("(") > found[0].count(")"):
        return None
    return list(_split(found["rest"] or "", ","))


def negation_in(entries: Iterable[str]) -> str | None:
    return next((word for word in _words(entries) if word.lower().strip(":") in _NEGATIONS), None)


def _words(entries: Iterable[str]) -> Iterator[str]:
    return (word for entry in entries for word in _split(entry, " \t\n"))


def _split(text: str, separators: str, brackets: str = "()") -> Iterator[str]:
    """Splits at separators that are outside brackets."""
    depth = start = 0
    for found in re.finditer(f"[{brackets}{separators}]", text):
        depth = max(0, depth + (found[0] in "({") - (found[0] in ")}"))
        if not depth and found[0] in separators:
            yield from filter(None, [text[start : found.start()].strip()])
            start = found.end()
    yield from filter(None, [text[start:].strip()])


@dataclass(slots=True)
class Translation:
    tools: list[str] = field(default_factory=list)
    agents: list[str] | None = None
    """From `Agent(a, b)`."""
    skills: list[str] | None = None
    """From `Skill(a)`."""
    spellings: dict[str, str] = field(default_factory=dict)
    errors: list[tuple[str, str]] = field(default_factory=list)
    """Each entry that could not be read, with a warning that says how it was handled."""


@dataclass(frozen=True, slots=True)
class ProjectTools:
    """A project's own tools and servers keep their names, whatever those mean elsewhere."""

    tools: Collection[str] = ()
    servers: Collection[str] = ()
    is_copilot_file: bool = False
    """In Copilot's files `edit` is a set of tools, which can also create a file."""

    def allowed(self, entries: Iterable[str]) -> Translation:
        """Translates allowed tools. An entry with an unreadable pattern grants nothing."""
        found = Translation()
        for entry, tool, patterns in self._read(entries, found, _pattern):
            if any(patterns) and tool == delegate.NAME:
                found.agents = [*(found.agents or ()), *patterns]
            elif any(patterns) and tool == skill.NAME:
                found.skills = [*(found.skills or ()), *(p.removesuffix(" *") for p in patterns)]
            elif patterns:
                found.tools += _rules(entry, tool, patterns, found, f"so it gives no {tool}")
                continue
            found.tools.append(tool)
        found.tools = list(dict.fromkeys(found.tools))
        return found

    def disallowed(self, entries: Iterable[str], given: Collection[str]) -> Translation:
        """Translates disallowed tools. An unreadable pattern disallows the whole tool."""
        found = Translation()
        own = (*self.tools, *self.servers)
        words = (word for word in _words(entries) if word in own or word not in _ABSENT)
        for entry, tool, patterns in self._read(words, found, _denied_pattern):
            # A path that is closed to `edit` must be closed to `write`, whose rules cover both.
            ruled = "write" if tool == "edit" else tool
            rules = _rules(entry, ruled, patterns, found, f"so all of {tool} is disallowed")
            found.tools += rules or [tool]
            # In other programs only the shell runs code, so the author meant to forbid that.
            is_their_shell = tool == "shell" and not rules and not entry.startswith("shell")
            if is_their_shell and "code_exec" not in given:
                found.tools.append("code_exec")
        return found

    def _read(
        self, entries: Iterable[str], found: Translation, pattern: Callable[[str, str], str]
    ) -> Iterator[tuple[str, str, list[str]]]:
        """Yields each entry, a tool that it names, and its patterns ("" if unreadable)."""
        for entry in entries:
            name, bracket, rest = entry.partition("(")
            inside = list(_split(rest[:-1], ",", "(){}")) if rest.endswith(")") else []
            for tool in self._tools_named(name.strip()):
                if bracket and tool in self.servers and tool not in (*self.tools, *BUILTIN_NAMES):
                    tool += ".*"  # A rule on the bare server name would match no tool.
                found.spellings.setdefault(tool, entry)
                patterns = [pattern(tool, each) for each in inside] or [""]
                yield entry, tool, patterns if bracket and patterns != ["*"] else []

    def _tools_named(self, name: str) -> list[str]:
        if name in self.tools or name in self.servers:
            return [name]
        if name.startswith("mcp__"):
            return [self._server_tool(name.removeprefix("mcp__"))]
        group, slash, member = name.rpartition("/")
        if slash and (group in self.servers or group.lower() not in _SETS):
            return [f"{group}.{member}"]
        called = group if member == "*" and slash else member
        if called == "edit" and (slash or self.is_copilot_file):
            called = "editFiles"
        if any(name.startswith(f"{server}__") for server in self.servers):
            return [self._server_tool(name)]
        tools = _COVEY_TOOLS.get(_plain(called), [name])
        return [name] if slash and not {*tools} <= {*_SETS[group.lower()].split()} else tools

    def _server_tool(self, name: str) -> str:
        for server in sorted(self.servers, key=len, reverse=True):
            spelt = re.sub(r"[^\w-]", "_", server)
            if name == spelt or name.startswith(f"{spelt}__"):
                return f"{server}.{name[len(spelt) + 2 :] or '*'}"
        server, _, tool = name.partition("__")
        return f"{server}.{tool or '*'}"


def _pattern(tool: str, written: str) -> str:
    if tool == "web_fetch":
        return written.removeprefix("domain:")
    if tool in ("shell", skill.NAME):
        return re.sub(r":\s*\*$", " *", written).strip()
    # One leading slash means the project's root, and two mean the file system's root.
    return re.sub(r"^/(?!/)", "", written)


def _denied_pattern(tool: str, written: str) -> str:
    """To Claude Code, as to git, a name without a folder is that name in any folder."""
    return _pattern(tool, at_any_depth(written) if tool in PATH_TOOLS else written)


def _rules(
    entry: str, tool: str, patterns: list[str], found: Translation, outcome: str
) -> list[str]:
    try:
        if "" in patterns:
            raise ValueError("it should be a name with a pattern, such as Bash(git diff:*)")
        return [Rule.parse("allow", f"{tool}({each})").text for each in patterns]
    except ValueError as error:
        found.errors.append((entry, f'"{entry}" cannot be read, {outcome}: {error}'))
        return []
