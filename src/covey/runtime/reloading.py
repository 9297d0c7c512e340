"""Reloads a project's files into a runtime. A broken file keeps its last working version."""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from covey.agents.model import ModelAgent
from covey.execution.protocols import Agent
from covey.execution.threads import invoke
from covey.guard.instruction_files import AGENTS_FILE
from covey.project.discovery import (
    agent_files,
    python_files,
    skill_files,
    workflow_files,
)
from covey.project.importers.claude_settings import CLAUDE_SETTINGS
from covey.project.importers.json_settings import JSON_SETTINGS
from covey.project.load import Project, load_project
from covey.project.problems import Problem, diagnostics_of
from covey.project.python import Importer, helper_files
from covey.runtime.checks.context import CheckContext
from covey.runtime.checks.preflight import Checker
from covey.runtime.registry import Registry
from covey.runtime.services import RuntimeServices
from covey.runtime.tool_lookup import is_misspelt
from covey.tools import skill
from covey.types.errors import ConfigError, CoveyError, unknown
from covey.types.events import Terms

# These configure connections and guards that running runs depend on, so they need a restart.
_SETTINGS = ("covey.yaml", "covey.yml", ".mcp.json", ".env", *JSON_SETTINGS)
# How long a reload waits for MCP servers to list their tools. After that, runs find the mistakes.
LISTING_SECONDS = 10

Stamps = dict[Path, tuple[int, int, int] | None]
Listings = Mapping[str, list[str]]
"""The tools of some MCP servers, by server."""


class Reloader:
    def __init__(self, services: RuntimeServices, project: Project) -> None:
        self._services, self._registry, self._project = services, services.registry, project
        self._folder = services.config.folder
        self._importer = project.importer
        self._stamps = self._stamps_of_sources()
        self._first_stamps = _stamps_of(self._folder / name for name in _SETTINGS)
        """Each file that is read only once, as the file was when this process read it."""
        self.needs_restart: list[str] = self._outdated_files()
        self._earlier_tools = {*self._registry.own_tools}
        self._own = {*self._registered(project).agents}
        """The names that came from the project, as opposed to `runtime.add`."""
        self._registry.problems += self._failing_checks(self._own).values()

    async def refresh(self) -> bool:
        """Reload what has changed, and return whether anything had."""
        outdated: list[str] = await invoke(self._outdated_files)
        is_newly_outdated, self.needs_restart = outdated != self.needs_restart, outdated
        stamps: Stamps = await invoke(self._stamps_of_sources)
        changed = {path for path, _ in stamps.items() ^ self._stamps.items()}
        self._stamps = stamps
        if not changed:
            return is_newly_outdated
        # Python is run again only if it was edited, since importing can have effects.
        if any(path.suffix == ".py" for path in changed):
            self._importer = Importer(self._folder)
            config = self._services.config
            config.outdated_models |= {id(each): each for each in config.own_models.values()}
        try:
            load = partial(load_project, self._folder, self._project.overrides, self._importer)
            project: Project = await invoke(load)
            new = self._registered(project)
            self._adopt(project, new, await self._listings(new.agents))
            await self._services.execution_cache.aclose()
        except ConfigError as error:
            # Nothing was adopted, so the agents and tools that were missing still are.
            missing = (each for each in self._registry.problems if each.names)
            self._registry.problems = [Problem(str(error)), *missing]
        return True

    def _outdated_files(self) -> list[str]:
        # A function may import a module at any time, so the modules are looked up afresh.
        stamps = _stamps_of({*self._first_stamps, *helper_files(self._folder)})
        self._first_stamps = stamps | self._first_stamps
        changed = (path for path, stamp in stamps.items() if stamp != self._first_stamps[path])
        return sorted(path.relative_to(self._folder).as_posix() for path in changed)

    def _stamps_of_sources(self) -> Stamps:
        paths = [self._folder / name for name in (*_SETTINGS, *CLAUDE_SETTINGS, AGENTS_FILE)]
        with contextlib.suppress(ConfigError):
            paths += agent_files(self._folder, self._project.agent_folders)
            paths += [*workflow_files(self._folder), *skill_files(self._folder)]
            paths += [*python_files(self._folder), *python_files(self._folder, nested=True)]
        return _stamps_of(paths)

    async def _listings(self, agents: Mapping[str, Agent]) -> Listings:
        """Asks only the servers whose tools an edit has added to an agent."""
        mcp, found = self._services.mcp, {}
        added = {
            tool
            for name, agent in agents.items()
            for tool in _named_tools(agent) - _named_tools(self._registry.agents.get(name))
        }
        for server in mcp.names:
            if any(tool.startswith(f"{server}.") for tool in added):
                with contextlib.suppress(CoveyError, TimeoutError):
                    described = await asyncio.wait_for(mcp.describe(server), LISTING_SECONDS)
                    found[server] = [f"{server}.{each['name']}" for each in described]
        return found

    def _registered(self, project: Project) -> Registry:
        registry = Registry(self._registry.builtin_tools, self._registry.adapters)
        registry.add_all(project.keywords["agents"])
        for tool in project.keywords["tools"]:
            registry.add_tool(tool)
        return registry

    def _adopt(self, project: Project, new: Registry, listings: Listings) -> None:
        """Nothing is awaited in here, so no run sees a mixture of old and new."""
        registry = self._registry
        before, sources = dict(registry.agents), dict(registry.sources)
        broken = {each.file for p in project.problems for each in diagnostics_of(p.message)}
        lost = {name for problem in project.problems for name in problem.names}
        kept = {
            name: agent
            for name, agent in before.items()
            if name not in self._own
            or name in lost
            or (name in sources and sources[name].name in broken)
        }
        self._own = {*new.agents} | self._own & kept.keys()
        python_is_broken = any(str(file).endswith(".py") for file in broken)
        registry.replace(
            kept | new.agents, (registry.own_tools if python_is_broken else {}) | new.own_tools
        )
        aliases = {alias: names for alias, names in registry.aliases.items() if names[0] in kept}
        guards = project.guards.keeping(registry.guards, kept.keys() - new.agents.keys())
        registry.learn(project)
        registry.guards = guards
        registry.sources = {n: s for n, s in sources.items() if n in kept} | project.sources
        registry.aliases = aliases | project.aliases
        self._swap_hooks(project)
        self._project = project
        failing = self._failing_checks(new.agents)
        for name in new.agents:
            if problem := self._missing_tools(name, before.get(name), listings):
                failing[name] = problem
        self._earlier_tools.update(registry.own_tools)
        for name, problem in failing.items():
            registry.problems.append(problem)
            if name in before:
                registry.agents[name] = before[name]
            else:
                # Otherwise a later reload would take it for a working version.
                del registry.agents[name]
        registry.router.forget()

    def _swap_hooks(self, project: Project) -> None:
        old, middleware = self._project.keywords["middleware"], self._services.config.middleware
        middleware[:] = [
            *((getattr(each, "priority", 0), each) for each in project.keywords["middleware"]),
            *(entry for entry in middleware if entry[1] not in old),
        ]

    def _failing_checks(self, names: Iterable[str]) -> dict[str, Problem]:
        """The agents whose files are valid, but name something that does not exist."""
        terms, found = Terms(default_model=self._services.default_model()), {}
        for name in names:
            source = self._registry.sources.get(name)
            mistakes = Checker(self._services, terms, [self._registry.agents[name]]).mistakes()
            own = [
                m for m in mistakes if m.severity == "error" and source and m.file == source.name
            ]
            if own:
                found[name] = Problem("\n".join(map(str, own)))
        return found

    def _missing_tools(self, name: str, before: Agent | None, listings: Listings) -> Problem | None:
        """The tools that an agent names, but lacks because of an edit to any file.

        A file may name another program's tools from the start, so other unknown tools only get a
        warning. The problem has the tools' names, which stops every run that needs those tools.
        """
        registry, agent = self._registry, self._registry.agents[name]
        context = CheckContext(agent, registry.sources.get(name), capped=False)
        mistakes = {}
        for tool in sorted(_named_tools(agent)):
            offered = next((listings[e] for e in listings if tool.startswith(f"{e}.")), [])
            exists = tool in offered if offered else self._services.tool_lookup.may_have_tool(tool)
            if exists or registry.is_broken(tool):
                continue
            was_added = before is not None and tool not in _named_tools(before)
            if was_added or tool in self._earlier_tools or is_misspelt(tool, offered):
                message = unknown("tool", tool, offered or registry.tools, lists_choices=False)
                mistakes[tool] = str(context.unknown("tool", tool, message))
        return Problem("\n".join(mistakes.values()), frozenset(mistakes)) if mistakes else None


def _named_tools(agent: Agent | None) -> set[str]:
    """The tools that an agent asks for by their exact names."""
    wanted = agent.toolset.wanted if isinstance(agent, ModelAgent) else ()
    return {each for each in wanted if isinstance(each, str) and "*" not in each} - {skill.NAME}


def _stamps_of(paths: Iterable[Path]) -> Stamps:
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with contextlib.suppress(OSError):
            status = path.stat()
            stamps[path] = (status.st_mtime_ns, status.st_size, status.st_ino)
    return stamps
