"""An agent as a Markdown file, written for covey, Claude Code or GitHub Copilot."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from covey.agents.model import INHERIT, ModelAgent, ModelOptions
from covey.guard.hooks.hook import CommandHook
from covey.guard.instruction_files import Audience
from covey.guard.settings import AgentPolicy
from covey.models.catalogue import tier_of
from covey.models.settings import TIERS
from covey.project.importers.claude_settings import Hooks, command_hooks
from covey.project.importers.frontmatter import Keys, read_frontmatter
from covey.project.importers.json_settings import AgentDefaults
from covey.project.importers.tool_names import (
    ProjectTools,
    entries_of,
    exceptions_to_all,
    negation_in,
)
from covey.project.settings import ModelNames, Name
from covey.project.source import Source
from covey.types.errors import ConfigError
from covey.types.limits import Budget, Count, Limits
from covey.types.messages import Effort
from covey.types.schema import schema_problem
from covey.types.values import Json

# These only change how another program shows or files an agent.
_LABELS = (
    *("color", "argument-hint", "target", "metadata", "user-invocable", "user-invokable"),
    *("title", "version", "author", "license", "category", "tags", "emoji", "icon", "id", "mode"),
    "arguments",
)
_SERVERS = "Put the servers in .mcp.json."
_UNSUPPORTED = {
    "mcpServers": _SERVERS,
    "mcp-servers": _SERVERS,
    "handoffs": "Copilot's buttons are not supported. List agents' names: `handoffs: [billing]`.",
    "memory": "Give it the memory_* tools.",
    "background": "Delegations in one reply run together.",
    "infer": "Any agent that does not list its `agents` may delegate to it.",
    "disable-model-invocation": "Any agent that does not list its `agents` may delegate to it.",
}
_READ_ONLY = ("readonly", "readOnly", "read-only", "read_only")
_EFFORT = ("effort", "reasoning-effort", "reasoningEffort", "reasoning_effort")
_PROSE = ("name", "description")
_TOOL_LISTS = ("tools", "allowed-tools", "allowedTools", "disallowedTools", "disallowed_tools")
_LISTS = (*_TOOL_LISTS, "agents", "skills", "knowledge")
_RESTRICTIONS = (
    *_TOOL_LISTS,
    *("agents", "limits", "budget", "policy", "model", "maxTurns", "permissionMode", *_READ_ONLY),
)
_LIMITING_KEYS = (*_RESTRICTIONS, "skills", "maxDepth", "hooks")


def _names(given: Any) -> Any:
    if given is None:  # `tools:` with nothing after it must not mean all of them.
        return []
    return re.findall(r"[^,\s](?:[^,]*[^,\s])?", given) if isinstance(given, str) else given


def _is_on(given: Any) -> bool:
    return str(given).lower() not in ("none", "false", "no")


_SWITCH = BeforeValidator(_is_on, json_schema_input_type=bool | None)
_NAMES = BeforeValidator(_names, json_schema_input_type=str | list[str] | None)
_TOOLS = BeforeValidator(entries_of, json_schema_input_type=str | list[str] | None)


def _aliased(*names: str) -> Any:
    return Field(default=None, validation_alias=AliasChoices(*names))


class Frontmatter(ModelOptions):
    name: Name | None = None
    description: str | None = None
    model: ModelNames | None = None
    tools: Annotated[list[str] | None, _TOOLS] = _aliased("tools", "allowed-tools", "allowedTools")
    disallowed_tools: Annotated[list[str] | None, _TOOLS] = _aliased(
        "disallowed_tools", "disallowedTools"
    )
    """Tools that the agent may not use, even if `tools` includes them."""
    agents: Annotated[list[str] | None, _NAMES] = None
    """The agents that this agent may delegate to: names or globs. By default, every agent."""
    handoffs: Annotated[list[str] | None, _NAMES] = None
    """The agents to which this agent may hand the conversation."""
    knowledge: Annotated[list[str] | None, _NAMES] = None
    """The collections of documents that the agent can search and cite."""
    skills: Annotated[list[str] | None, _NAMES] = None
    """The skills that the agent may load: names or globs. By default all, if it has all tools."""
    output: Any = None
    limits: Limits | None = None
    budget: Budget | None = None
    policy: AgentPolicy | None = None
    hooks: Hooks | None = None
    """Commands that run before and after the agent's tool calls, written as for Claude Code."""

    maxTurns: Count | None = None  # noqa: N815
    """The same as limits.iterations."""
    maxDepth: Annotated[int, Field(ge=0, strict=True)] | None = None  # noqa: N815
    """The same as limits.depth."""
    effort: Effort | Count | None = _aliased(*_EFFORT)
    """The same as thinking, but a number up to 100 is a point on the scale from low to high."""
    permissionMode: str | None = None  # noqa: N815
    """`plan` removes write, edit and shell. No other mode has an effect."""
    readonly: Annotated[bool | None, _SWITCH] = _aliased(*_READ_ONLY)
    """The same as `permissionMode: plan`. This key is from Cursor, which reads .claude/agents/."""
    response_format: Literal["text", "json", "json_schema"] | None = None
    """`json` asks for an object."""
    json_schema: dict[str, Any] | None = None
    """The same as output."""
    color: Any = None
    """Has no effect. Claude Code writes this key into the files that it creates."""

    @field_validator("tools")
    @classmethod
    def _has_no_negation(cls, entries: list[str] | None) -> list[str] | None:
        """Without this check, the agent would get the very tools that were to be excluded."""
        if entries and exceptions_to_all(entries) is None and (word := negation_in(entries)):
            raise ValueError(
                f'cannot say "{word}". List only what the agent may use, or write disallowedTools.'
            )
        return entries

    @field_validator("disallowed_tools")
    @classmethod
    def _brackets_close(cls, entries: list[str] | None) -> list[str] | None:
        """An unclosed bracket hides the names after it, and the agent would keep those tools."""
        if any(each.count("(") > each.count(")") for each in entries or ()):
            raise ValueError("has a bracket that is never closed. Close it.")
        return entries

    @field_validator("output", "json_schema")
    @classmethod
    def _schema_or_class(cls, output: Any) -> Any:
        if isinstance(output, str):
            if not re.fullmatch(r"[\w.]+:[\w.]+", output):
                raise ValueError("should be a JSON Schema, or a class written as module:Class")
        elif output is not None and (problem := schema_problem(output)):
            raise ValueError(problem)
        return output


@dataclass(frozen=True, slots=True)
class ProjectContext:
    """The project around an agent's file."""

    find_class: Callable[[str], Any]
    project_tools: ProjectTools = field(default_factory=ProjectTools)
    defaults: AgentDefaults = field(default_factory=AgentDefaults)
    has_instructions: bool = False
    """The agent gets the project's instruction files."""


def read_agent(path: Path, name: str) -> tuple[Source, str]:
    """The settings and the body. Keys that mean nothing here are left out, with a warning."""
    keys = Keys(
        _starts_an_entry,
        prose=_PROSE,
        lists=_LISTS,
        structured=_own_keys().difference(_PROSE, _LISTS, _LABELS, ["hooks", "handoffs"]),
        restrictions=_RESTRICTIONS,
    )
    source, body = read_frontmatter(path, name, keys)
    if not isinstance(settings := source.value, dict):
        return source, body
    is_foreign = name.startswith(".claude/") or _is_copilot_file(name)
    ignored = [key for key in settings if _is_ignored(str(key), settings, is_foreign=is_foreign)]
    warnings = [
        f'{source.at(key)}: "{key}" has no effect in covey. {_UNSUPPORTED.get(key, "")}'.strip()
        for key in ignored
        if key not in _LABELS
    ]
    kept = {key: value for key, value in settings.items() if key not in ignored}
    return replace(source, value=kept, warnings=tuple(warnings)), body


def _is_copilot_file(file: str) -> bool:
    return file.startswith(".github/") or file.lower().endswith(".agent.md")


def _audience(file: str) -> Audience:
    if file.startswith(".claude/"):
        return "claude"
    return "copilot" if _is_copilot_file(file) else "agents"


def _starts_an_entry(key: str) -> bool:
    known = key in _own_keys() or key in (*_LABELS, *_UNSUPPORTED)
    # `Model:` or `Agent:` probably starts a sentence, but any word about tools counts as a key.
    return known or "tool" in key.lower() or (key.islower() and bool(_closest_key(key)))


def _is_ignored(key: str, settings: dict[str, Json], *, is_foreign: bool) -> bool:
    """Whether to drop a key with a warning. A misspelt key is kept, so that it is refused.

    In another program's file, a misspelt key is kept only if it may be a restriction.
    """
    if key in ("allowed-tools", "allowedTools"):
        return "tools" in settings
    if key in _EFFORT[1:]:
        return "effort" in settings or settings[key] not in get_args(Effort)
    if key == "hooks":  # Other programs have hooks too, in other shapes.
        return not isinstance(settings[key], dict) and "ToolUse" not in str(settings[key])
    if key == "handoffs":
        entries = settings[key] if isinstance(settings[key], list) else [settings[key]]
        return is_foreign or any(isinstance(each, dict) for each in entries)
    if key == "agent" and settings[key] in ("agent", "ask", "edit", "plan"):
        return True  # A mode of Copilot's. Any other value may be meant for `agents`.
    if key in _own_keys():
        return False
    if key in _LABELS or key in _UNSUPPORTED:
        return True
    meant = _closest_key(key) or ("tools" if "tool" in key.lower() else None)
    return meant is None or meant in settings or (is_foreign and meant not in _LIMITING_KEYS)


@lru_cache(1024)
def _closest_key(key: str) -> str | None:
    plain = {re.sub(r"[_-]", "", each).lower(): each for each in sorted(_own_keys())}
    close = get_close_matches(re.sub(r"[_-]", "", key).lower(), plain, n=1, cutoff=0.8)
    return plain[close[0]] if close else None


@cache
def _own_keys() -> frozenset[str]:
    return frozenset(Frontmatter.known_keys())


def frontmatter(value: Any) -> Frontmatter:
    return Frontmatter.model_validate({} if value is None else value)


def agent_from(
    source: Source, body: str, stem: str, context: ProjectContext
) -> tuple[ModelAgent, Source]:
    """Returns the agent, and its source with any further warnings added."""
    settings = source.checked(frontmatter)
    access, source = _access(settings, source, context)
    output = settings.json_schema if settings.output is None else settings.output
    if output is None and settings.response_format == "json":
        output = {"type": "object"}
    bounds = {"iterations": settings.maxTurns, "depth": settings.maxDepth}
    limits = Limits(**{key: value for key, value in bounds.items() if value is not None})
    try:
        agent = ModelAgent(
            (settings.name or stem).strip(),
            body.strip(),
            description=(settings.description or "").strip(),
            model=settings.model and list(dict.fromkeys(map(_model_meant_by, settings.model))),
            output=context.find_class(output) if isinstance(output, str) else output,
            behavior=settings.behavior or context.defaults.behavior,
            temperature=settings.temperature,
            top_p=settings.top_p,
            thinking=settings.thinking or _thinking_meant_by(settings.effort),
            max_output=settings.max_output,
            extra_body=settings.extra_body,
            on_failure=settings.on_failure,
            isolation=settings.isolation,
            handoffs=settings.handoffs or (),
            knowledge=settings.knowledge or (),
            limits=limits.overlaid(settings.limits),
            budget=settings.budget,
            policy=settings.policy,
            project_instructions=_audience(source.name) if context.has_instructions else None,
            ignore_unknown_tools=True,
            **access,
        )
    except ConfigError as error:
        raise ConfigError(f"{source.at('output')}: {error}") from None
    return agent, source


def hooks_in(source: Source) -> tuple[tuple[CommandHook, ...], Source]:
    """An agent's command hooks, and its source with the warnings about its other hooks."""
    if not (written := (source.value or {}).get("hooks")):
        return (), source
    warnings: list[str] = []
    hooks = command_hooks(Hooks.model_validate(written), source, warnings)
    return tuple(hooks), source.with_warnings(*warnings)


def _access(
    settings: Frontmatter, source: Source, context: ProjectContext
) -> tuple[dict[str, Any], Source]:
    """The keywords that say what the agent may use."""
    tools = replace(context.project_tools, is_copilot_file=_is_copilot_file(source.name))
    excepted = exceptions_to_all(settings.tools or ())
    entries = ["*"] if settings.tools is None or excepted is not None else settings.tools
    given = tools.allowed(entries)
    denied = tools.disallowed([*(settings.disallowed_tools or ()), *(excepted or ())], given.tools)
    withheld = [*denied.tools, *context.defaults.disallowed_tools]
    warnings = [f"{source.mention(entry)}: {text}" for entry, text in given.errors + denied.errors]
    if settings.readonly or settings.permissionMode == "plan":
        withheld += ["write", "edit", "shell"]
    elif settings.permissionMode not in (None, "default"):
        advice = "To skip questions, write `policy.allow` in covey.yaml, or pass --yes."
        where = source.at("permissionMode")
        warnings.append(f"{where}: this mode has no effect in covey. {advice}")
    keywords = {
        "tools": given.tools,
        "disallowed_tools": list(dict.fromkeys(withheld)),
        "agents": _intersection(settings.agents, given.agents),
        "skills": _intersection(settings.skills, given.skills),
    }
    if _audience(source.name) == "claude":  # There, `skills` preloads, and limits nothing.
        keywords |= {"skills": given.skills, "preloaded_skills": settings.skills or []}
    spellings = denied.spellings | given.spellings
    return keywords, replace(source.with_warnings(*warnings), spellings=spellings)


def _intersection(listed: list[str] | None, scoped: list[str] | None) -> list[str] | None:
    if listed is None or scoped is None:
        return scoped if listed is None else listed
    return [name for name in scoped if name in listed or "*" in listed]


def _thinking_meant_by(effort: Effort | int | None) -> Effort | int | None:
    """No model can think within 100 tokens, so such a number is a level of effort."""
    if not isinstance(effort, int) or effort > 100:
        return effort
    return "low" if effort <= 33 else "medium" if effort <= 66 else "high"


def _model_meant_by(name: str) -> str:
    """A name without a provider is another program's, and maps to a tier where possible."""
    plain = name.strip().lower()
    if plain in (INHERIT, "default", "auto") or re.match(r"auto\s*\(", plain):
        return INHERIT
    if plain in TIERS:
        return plain
    return name if "/" in name else tier_of(name) or name
