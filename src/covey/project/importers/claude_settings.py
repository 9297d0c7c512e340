"""`.claude/settings.json`, `.claude/settings.local.json`, and `hooks` in an agent's frontmatter.

Only restrictions are imported. Any other setting becomes a warning in `covey check`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from covey.guard.claude_rules import CLAUDE_TOOLS, parse_rules
from covey.guard.hooks.hook import DEFAULT_TIMEOUT, CommandHook, HookEvent
from covey.guard.rules import Rule, Verdict
from covey.project.importers.mcp_file import is_comment
from covey.project.source import Source
from covey.types.limits import Seconds
from covey.types.schema import Place, dotted

CLAUDE_SETTINGS = (".claude/settings.json", ".claude/settings.local.json")
"""The rules and hooks of both files apply. For other keys, the later file wins."""

_VERDICTS: tuple[Verdict, ...] = ("deny", "ask")
_ENTRY = re.compile(r"(?P<name>[^()]+?)\s*(?:\((?P<pattern>.*)\))?", re.DOTALL)
_ADVICE = {
    "permissions.allow": "To skip questions, write `policy.allow` in covey.yaml.",
    "sandbox": "See `policy.sandbox` in covey.yaml.",
    "model": "Set `model` in covey.yaml.",
}


def _is_a_rule(entry: str) -> str:
    if not _ENTRY.fullmatch(entry.strip()):
        raise ValueError(f'"{entry}" is not a rule. Write Tool or Tool(pattern).')
    return entry.strip()


_RuleText = Annotated[str, AfterValidator(_is_a_rule)]


class _Part(BaseModel):
    """Keys that covey does not use are kept, for `covey check` to warn about."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}

    def ignored_key_warnings(self, source: Source, *place: str | int) -> Iterator[str]:
        for key, value in (self.model_extra or {}).items():
            if value not in ([], {}) and not is_comment(key):
                name = dotted((*place, key))
                problem = f'"{name}" has no effect in covey. {_ADVICE.get(name, "")}'
                yield f"{source.at(*place, key)}: {problem}".strip()


class Handler(_Part):
    type: str = "command"
    """The kind of hook. Only `command` hooks run."""
    command: str | None = None
    """The command line for bash, or the program if there are `args`."""
    args: list[str] | None = None
    """The program's arguments. With this key, no shell is used."""
    condition: _RuleText | None = Field(default=None, alias="if")
    """A permission rule, such as `Bash(git push *)`. The hook runs only for calls that match."""
    timeout: Seconds = DEFAULT_TIMEOUT
    """The seconds that the hook may take."""
    in_background: bool = Field(default=False, alias="async")
    """If true, covey waits for the hook, but ignores its decision."""
    shell: str = "bash"
    """The shell for `command`. A hook that needs a shell other than bash does not run."""

    @model_validator(mode="after")
    def _has_a_command(self) -> Self:
        if self.type == "command" and not self.command:
            raise ValueError('needs a "command"')
        return self


class MatcherGroup(_Part):
    matcher: str = ""
    """Tools' names, as in `Edit|Write`, or a regular expression. By default, every tool."""
    hooks: list[Handler]
    """The hooks to run for those tools."""


class Hooks(_Part):
    PreToolUse: list[MatcherGroup] = []
    """Hooks that run before a tool call, and can block the call."""
    PostToolUse: list[MatcherGroup] = []
    """Hooks that run after a tool call."""


class _Permissions(_Part):
    deny: list[_RuleText] = []
    ask: list[_RuleText] = []


class _File(_Part):
    permissions: _Permissions = Field(default_factory=_Permissions)
    hooks: Hooks = Field(default_factory=Hooks)
    disableAllHooks: bool | None = None  # noqa: N815
    env: dict[str, str | int | float | bool] = {}


def claude_file(value: Any) -> _File:
    return _File.model_validate(value)


@dataclass(slots=True)
class ClaudeSettings:
    rules: list[Rule] = field(default_factory=list)
    hooks: list[CommandHook] = field(default_factory=list)
    hooks_disabled_at: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """Warnings about settings that have no effect. Each starts with its file and line."""

    def add(self, source: Source) -> None:
        """Raises `ConfigError` for an invalid file, since the file may hold a restriction."""
        file = source.checked(claude_file)
        self.warnings += file.ignored_key_warnings(source)
        self.warnings += file.permissions.ignored_key_warnings(source, "permissions")
        for verdict in _VERDICTS:
            for index, entry in enumerate(getattr(file.permissions, verdict)):
                where = source.at("permissions", verdict, index)
                self.rules += _rules(verdict, entry, where, self.warnings)
        self.hooks += command_hooks(file.hooks, source, self.warnings)
        if file.disableAllHooks is not None:
            self.hooks_disabled_at = source.at("disableAllHooks") if file.disableAllHooks else None
        self.env |= {name: _variable(value) for name, value in file.env.items()}
        if file.env:
            self.warnings.append(f'{source.at("env")}: "env" is only for hooks in covey. Use .env.')


def command_hooks(hooks: Hooks, source: Source, warnings: list[str]) -> list[CommandHook]:
    """The command hooks under `hooks` in `source`. Ignored settings are added to `warnings`."""
    warnings += hooks.ignored_key_warnings(source, "hooks")
    found = []
    for event in get_args(HookEvent):
        for number, group in enumerate(getattr(hooks, event)):
            place: Place = ("hooks", event, number)
            warnings += group.ignored_key_warnings(source, *place)
            for index, handler in enumerate(group.hooks):
                where = source.at(*place, "hooks", index)
                try:
                    found.append(_hook(event, group.matcher, handler, where, warnings))
                    warnings += handler.ignored_key_warnings(source, *place, "hooks", index)
                except ValueError as error:
                    warnings.append(f"{where}: this hook has no effect in covey: {error}.")
    return found


def _hook(
    event: HookEvent, matcher: str, handler: Handler, where: str, warnings: list[str]
) -> CommandHook:
    """Raises `ValueError` for a hook that cannot run."""
    if handler.type != "command" or not handler.command:
        raise ValueError(f'its type is "{handler.type}", and only command hooks run')
    if handler.shell != "bash" and handler.args is None:
        raise ValueError(f'its shell is "{handler.shell}", and only bash is used')
    condition = None
    if handler.condition:
        # In a hook's condition, unlike in a rule, `Edit(src/**)` means only the top-level `src`.
        entry = re.sub(r"^((?:Read|Edit|Write)\()(?=[^/~*]+/\*\*\))", r"\1./", handler.condition)
        rules = _rules("ask", entry, where, warnings)
        condition = tuple(replace(rule, where=None) for rule in rules)
    hook = CommandHook(
        event,
        handler.command,
        None if handler.args is None else tuple(handler.args),
        condition,
        handler.timeout,
        decides=not handler.in_background,
        matcher=matcher.strip(),
        where=where,
    )
    try:
        hook.matches([""])
    except re.error as error:
        raise ValueError(f'its matcher "{matcher}" is not a valid regex ({error})') from None
    return hook


def _rules(verdict: Verdict, entry: str, where: str, warnings: list[str]) -> list[Rule]:
    found = _ENTRY.fullmatch(entry)
    assert found is not None
    name, pattern = found["name"], (found["pattern"] or "").strip()
    if name == "PowerShell" or pattern.startswith("!"):
        # People deny PowerShell to have Bash used. And no rule can make an exception to another.
        warnings.append(f'{where}: "{entry}" has no effect in covey.')
        return []
    globbed = [each for each in CLAUDE_TOOLS if name.strip("*") and fnmatchcase(each, name)]
    rules: list[Rule] = []
    for tool in dict.fromkeys([name, *globbed]):
        try:
            rules += parse_rules(verdict, f"{tool}({pattern})" if pattern else tool)
        except ValueError as error:
            # The author meant to restrict some calls of this tool, and it is not clear which.
            takes_all = tool == "WebFetch"
            outcome = "so it applies to every call" if takes_all else "so it has no effect"
            warnings.append(f'{where}: "{entry}" cannot be read, {outcome}: {error}')
            rules += parse_rules(verdict, tool) if takes_all else ()
    return [replace(rule, text=entry, where=where) for rule in rules]


def _variable(value: str | float | bool) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
