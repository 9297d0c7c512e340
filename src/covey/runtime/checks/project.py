"""`covey check`: every mistake in a project at once, however broken its files are."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from covey.adapters.declared import target_of
from covey.agents.model import ModelAgent
from covey.execution.middleware.budget import require_price
from covey.execution.protocols import traits_of
from covey.execution.tool import Tool
from covey.guard.workspace import Workspace
from covey.knowledge import files as knowledge_files
from covey.models.catalogue import successor
from covey.models.providers import Provider, resolve
from covey.project.load import load_with_recovery
from covey.project.problems import Diagnostic, Severity, diagnostics_of
from covey.project.source import Source
from covey.runtime.checks import access as access_checks, claude_files as guard_checks
from covey.runtime.checks.context import CheckContext
from covey.runtime.checks.exposure import Exposure, exposures
from covey.runtime.checks.instructions import instruction_warnings
from covey.runtime.checks.preflight import Checker
from covey.runtime.checks.rules import Entry
from covey.runtime.checks.variables import unset_variables
from covey.runtime.config import readable
from covey.runtime.runtime import Runtime, manager_of
from covey.runtime.services import RuntimeServices, is_relative, model_names
from covey.types.errors import ConfigError, CoveyError, unknown
from covey.types.events import Terms

# Other providers serve whatever their user has deployed, or models that change daily.
_CATALOGUED = ("anthropic", "openai", "gemini", "minimax")
_NO_MODEL = "no model is set. Set a provider's key, or `model:` in covey.yaml; see `covey doctor`."

Mistake = tuple[Severity, str]
ServerTools = dict[str, list[str] | CoveyError]
"""By MCP server: the full names of its tools, or why they could not be listed."""


@asynccontextmanager
async def inspecting(folder: Path, *, needs_keys: bool = False) -> AsyncIterator["Inspection"]:
    """With `needs_keys`, it is an error if a model that an agent names cannot be called."""
    project, settings = load_with_recovery(folder)
    # This runtime has only the readable parts of the project, so it must never run anything.
    async with Runtime(**project.keywords) as runtime:
        services = (await manager_of(runtime)).services
        services.registry.learn(project)
        servers = await list_server_tools(services)
        chains = await access_checks.chain_mistakes(services, settings)
        yield Inspection(services, settings, servers, chains, needs_keys=needs_keys)


async def list_server_tools(services: RuntimeServices) -> ServerTools:
    async def tools_of(server: str) -> list[str] | CoveyError:
        try:
            return await services.mcp.tool_names(server)
        except CoveyError as error:
            return error

    listings = await asyncio.gather(*map(tools_of, services.mcp.names))
    return dict(zip(services.mcp.names, listings, strict=True))


class Inspection(Checker):
    """Checks more than `preflight` does, but only warns of what this machine alone lacks."""

    def __init__(
        self,
        services: RuntimeServices,
        settings: Source,
        servers: ServerTools,
        chain_mistakes: list[Diagnostic],
        *,
        needs_keys: bool,
    ) -> None:
        config = services.config
        terms = Terms(default_model=services.default_model(), budget=config.settings.budget.given())
        super().__init__(services, terms, services.agents.values())
        self.servers = servers
        self._listed = {name: each for name, each in servers.items() if isinstance(each, list)}
        self._unreachable = [name for name in servers if name not in self._listed]
        self._server_tools = [tool for each in self._listed.values() for tool in each]
        self._settings = settings
        self._chain_mistakes = chain_mistakes
        self._needs_keys = needs_keys
        self._providers = resolve(config.settings.providers, config.env, config.api_keys)
        self._model_name_problem: Callable[[str], Mistake | None] = cache(self._check_model_name)
        self._uncallable: set[str] = set()
        self.machine_specific = {_NO_MODEL}
        """Messages about what another machine may have, such as a key, a variable or a program."""

    async def exposures(self) -> list[Exposure]:
        return await exposures(self.services, self._listed)

    def findings(self, *, strict: bool = False) -> list[Diagnostic]:
        """Every diagnostic, without duplicates, sorted by file and line.

        With `strict`, warnings about the files become errors. Those about this machine do not.
        """
        found: list[Diagnostic] = []
        for problem in self.services.registry.problems:
            found += diagnostics_of(problem.message)
        for warning in self._settings.warnings:
            found += diagnostics_of(warning, "warning")
        for name in self._settings.value["model"]:
            if verdict := self._model_name_problem(name):
                found.append(self._in_settings(name, "model", *verdict))
        for name, offered in self.servers.items():
            if isinstance(offered, CoveyError):
                message = f"the tools of {name} were not checked: {offered}"
                self.machine_specific.add(message)
                found.append(self._in_settings(name, "mcp_servers", "warning", message))
        found += self._unset_variables()
        found += self._trigger_mistakes()
        found += self._unmatched_documents()
        found += self._ineffective_guards()
        found += self._rules_hiding_git()
        reported = {each.file for each in found if each.severity == "error"}
        found += [each for each in instruction_warnings(self.services) if each.file not in reported]
        found += self._chain_mistakes
        found += access_checks.judge_mistakes(self.services, self._settings)
        found += access_checks.board_mistakes(self.services, self._settings)
        found += access_checks.route_mistakes(self.services, self._settings)
        tools = self.services.registry.tools.values()
        found += access_checks.declaration_mistakes(self.services, tools, self._settings.lost)
        found += self.mistakes()
        if strict:
            excused = self.machine_specific
            found = [e if e.message in excused else replace(e, severity="error") for e in found]
        return sorted(dict.fromkeys(found), key=lambda each: (each.file or "", each.line or 0))

    def _unset_variables(self) -> Iterator[Diagnostic]:
        config = self.services.config
        for variable in unset_variables(config.settings, config.env):
            self.machine_specific.add(str(variable))
            yield self._in_settings(variable.name, variable.setting, "warning", str(variable))
        for name, agent in self.services.agents.items():
            try:
                if target := target_of(agent):
                    target.require_variables(config.env)
            except ConfigError as error:
                context = CheckContext(agent, self.services.registry.sources.get(name))
                self.machine_specific.add(str(error))
                yield context.mistake(name, str(error), severity="warning")

    def _trigger_mistakes(self) -> Iterator[Diagnostic]:
        config, registry = self.services.config, self.services.registry
        for trigger in config.settings.triggers.values():
            if trigger.run and registry.find(registry.entry(trigger.run)) is None:
                problem = registry.unknown_agent(trigger.run)
                yield self._in_settings(trigger.run, "triggers", "error", problem)

    def _unmatched_documents(self) -> Iterator[Diagnostic]:
        config = self.services.config
        for name, settings in config.settings.knowledge.items():
            try:
                unmatched = knowledge_files.find(settings, readable(config)).unmatched
            except ConfigError as error:
                yield self._in_settings(name, "knowledge", "error", str(error))
                continue
            for pattern, problem in unmatched.items():
                message = f'knowledge "{name}": {pattern}: {problem}'
                yield self._in_settings(pattern, "knowledge", "warning", message)

    def _ineffective_guards(self) -> Iterator[Diagnostic]:
        """Claude Code's files name many tools that covey lacks, so these are only warnings."""
        services = self.services
        tools = [*services.rules.names(services.agents.values()), *self._server_tools]
        for text in guard_checks.ineffective_guards(
            services.registry, tools, self.servers, self._unreachable, services.config.folder
        ):
            yield from diagnostics_of(text, "warning")

    def _rules_hiding_git(self) -> Iterator[Diagnostic]:
        config, registry = self.services.config, self.services.registry
        own = [r for agent in self.services.agents.values() for r in traits_of(agent).restrictions]
        rules = config.settings.policy.rules(own, registry.guards.rules)
        workspace = Workspace(config.workspace, config.folder, rules=rules)
        for rule, warning in guard_checks.rules_hiding_git(workspace):
            if rule.where:
                yield from diagnostics_of(f"{rule.where}: {warning}", "warning")
            elif rule.agent:
                agent, source = self.services.agents[rule.agent], registry.sources.get(rule.agent)
                context = CheckContext(agent, source)
                yield context.mistake(rule.text, warning, severity="warning")
            else:
                yield self._in_settings(rule.text, rule.verdict, "warning", warning)

    def rule(self, entry: Entry) -> Iterator[Mistake]:
        if self._is_lost(entry.text.removeprefix("mcp__").partition("__")[0]):
            return
        yield from super().rule(entry)
        if problem := guard_checks.unknown_delegate(entry.rules, self.services.registry):
            yield "warning", problem
        for server, offered in self._listed.items():
            if offered and (message := self.services.rules.unmatched_on(server, offered, entry)):
                yield "error", message

    def in_policy(self, entry: Entry, severity: Severity, message: str) -> Diagnostic:
        return self._in_settings(entry.text, entry.verdict, severity, message)

    def missing(self, context: CheckContext, what: str, name: str) -> Iterator[Diagnostic]:
        registry = self.services.registry
        if registry.is_broken(name) or self._is_lost(name):
            return
        tools = [*registry.tools, *self.servers, *self._server_tools]
        problem = registry.unknown_agent(name) if what == "agent" else unknown(what, name, tools)
        yield context.unknown(what, name, problem)

    def tool(self, context: CheckContext, name: str) -> Iterator[Diagnostic]:
        server = next((each for each in self.servers if name.startswith(f"{each}.")), None)
        offered = self.servers[server] if server else []
        if isinstance(offered, CoveyError) or name in self.services.registry.tools:
            return
        if "*" not in name:
            if name not in offered and name not in self.servers:
                yield from self.missing(context, "tool", name)
        elif not self._may_match(name):
            message = f'"{name}" matches no tool. See `covey tools`.'
            yield context.mistake(name, message, ["tools"], "warning")

    def project_tools(self) -> list[str]:
        return [*super().project_tools(), *self._server_tools]

    def unknown_tool(self, context: CheckContext, name: str) -> Iterator[Diagnostic]:
        if self.services.tool_lookup.may_have_tool(name):  # Its server has been asked by now.
            yield from self.tool(context, name)
        elif not self._is_lost(name):
            yield from super().unknown_tool(context, name)

    def access(self, context: CheckContext, agent: ModelAgent) -> Iterator[Diagnostic]:
        own = [tool for tool in agent.toolset.wanted if isinstance(tool, Tool)]
        yield from access_checks.declaration_mistakes(self.services, own, self._settings.lost)
        yield from access_checks.grant_mistakes(self.services, context, agent, self._server_tools)

    def behavior(self, context: CheckContext, agent: ModelAgent) -> Iterator[Diagnostic]:
        if agent.behavior not in self._settings.lost:
            yield from super().behavior(context, agent)

    def models(self, context: CheckContext, agent: ModelAgent) -> Iterator[Diagnostic]:
        named = model_names(agent.model, self.services.config)
        own = [name for name in named if not is_relative(name)]
        if not (own or self.terms.default_model or "model" in self._settings.lost):
            yield Diagnostic(None, None, "warning", _NO_MODEL)
        for name in own or self.terms.default_model:
            problems = self._model_problems(name, own=bool(own), capped=context.capped)
            for severity, message in problems:
                if own:
                    yield context.mistake(name, message, ["model"], severity)
                else:
                    yield self._in_settings(name, "model", severity, message)

    def _model_problems(self, name: str, *, own: bool, capped: bool) -> Iterator[Mistake]:
        if verdict := self._model_name_problem(name):
            yield verdict
        if (verdict and verdict[0] == "error") or self._is_lost(name):
            return
        model = self.services.model(name)
        caps = [cap for cap in self.services.config.settings.budgets if cap.usd is not None]
        try:
            if capped or caps:
                require_price(model)
        except ConfigError as error:
            # A cap with `per` stops only the runs that have a user, a session or that label.
            stops_every_run = capped or any(cap.per is None for cap in caps)
            yield "error" if stops_every_run else "warning", str(error)
        try:
            self.services.require(model)
        except ConfigError as error:
            if name not in self._uncallable:  # Report each model once, not once per agent.
                self._uncallable.add(name)
                self.machine_specific.add(str(error))
                yield "error" if own and self._needs_keys else "warning", str(error)

    def _check_model_name(self, name: str) -> Mistake | None:
        """What is wrong with a model's name, on any machine."""
        if name in self.services.config.own_models or self._is_lost(name):
            return None
        try:
            model = self.services.model(name)
        except ConfigError as error:
            return "error", str(error)
        head, _, short = name.partition("/")
        provider = self._providers[head]
        if short in provider.models:
            return None
        if newer := successor(head, short):
            return "error", f"{name} is retired. Use {head}/{newer} instead."
        if head in _CATALOGUED and model.price is None:
            return _uncatalogued(provider, short)
        return None

    def _may_match(self, pattern: str) -> bool:
        if any(fnmatchcase(server, pattern.partition(".")[0]) for server in self._unreachable):
            return True
        tools = [*self.services.registry.tools, *self._server_tools]
        return self._is_lost(pattern) or any(fnmatchcase(tool, pattern) for tool in tools)

    def _is_lost(self, name: str) -> bool:
        """Whether `name`, or its provider or server, is in settings that could not be read."""
        return re.split(r"[/.]", name)[0] in self._settings.lost

    def _in_settings(self, word: str, key: str, severity: Severity, message: str) -> Diagnostic:
        settings = self._settings
        if key == "model" and word not in settings.value["model"]:  # From the environment.
            return Diagnostic(None, None, severity, message)
        if file := settings.value["elsewhere"].get((key, word)):
            return Diagnostic(file, None, severity, message)
        return next(diagnostics_of(f"{settings.mention(word, [key])}: {message}", severity))


def _uncatalogued(provider: Provider, name: str) -> Mistake | None:
    """A name that differs from a known name only in its numbers may be a newer model."""
    from genai_prices.data_snapshot import get_snapshot

    listed = (each for each in get_snapshot().providers if each.id == provider.price_list)
    known = [provider.default_model, *(model.id for each in listed for model in each.models)]
    current = [each for each in known if not successor(provider.name, each)]
    close = get_close_matches(name, current, n=1, cutoff=0.8)
    if name in known or (provider.has_custom_url and not close):
        return None
    guess = f' Did you mean "{provider.name}/{close[0]}"?' if close else ""
    message = (
        f'unknown model "{provider.name}/{name}".{guess} '
        f"If it is new, list it under providers.{provider.name}.models."
    )
    misspelt = close and not provider.has_custom_url and _letters(name) not in map(_letters, known)
    return "error" if misspelt else "warning", message


def _letters(name: str) -> str:
    return re.sub(r"[\d.-]+", "", name)
