"""Reloads a project's files into a runtime. A broken file keeps its last working version."""

import contextlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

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
from covey.runtime.checks.reloaded import Listings, failing_checks, listings_for, missing_tools
from covey.runtime.registry import Registry
from covey.runtime.services import RuntimeServices
from covey.types.errors import ConfigError

# These configure connections and guards that running runs depend on, so they need a restart.
_SETTINGS = ("covey.yaml", "covey.yml", ".mcp.json", ".env", *JSON_SETTINGS)

Stamps = dict[Path, tuple[int, int, int] | None]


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
        self._registry.problems += failing_checks(self._services, self._own).values()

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
            self._adopt(project, new, await listings_for(self._services, new.agents))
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
        failing = failing_checks(self._services, new.agents)
        for name in new.agents:
            if problem := missing_tools(
                self._services, name, before.get(name), listings, self._earlier_tools
            ):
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


def _stamps_of(paths: Iterable[Path]) -> Stamps:
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with contextlib.suppress(OSError):
            status = path.stat()
            stamps[path] = (status.st_mtime_ns, status.st_size, status.st_ino)
    return stamps
