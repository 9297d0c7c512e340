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
from covey.project.python import Importer
from covey.runtime.checks.preflight import Checker
from covey.runtime.registry import Registry
from covey.runtime.services import RuntimeServices
from covey.types.errors import ConfigError
from covey.types.events import Terms

# These configure connections and guards that running runs depend on, so they need a restart.
_SETTINGS = ("covey.yaml", "covey.yml", ".mcp.json", ".env", *JSON_SETTINGS)

Stamps = dict[Path, tuple[int, int, int]]


class Reloader:
    def __init__(self, services: RuntimeServices, project: Project) -> None:
        self._services, self._registry, self._project = services, services.registry, project
        self._folder = services.config.folder
        self._importer = project.importer
        self._stamps = self._first_stamps = self._look()
        self._own = {*self._registered(project).agents}
        """The names that came from the project, as opposed to `runtime.add`."""

    @property
    def needs_restart(self) -> list[str]:
        paths = (self._folder / name for name in _SETTINGS)
        return [p.name for p in paths if self._stamps.get(p) != self._first_stamps.get(p)]

    async def refresh(self) -> bool:
        """Reload what has changed, and return whether anything had."""
        stamps: Stamps = await invoke(self._look)
        changed = {path for path, _ in stamps.items() ^ self._stamps.items()}
        self._stamps = stamps
        if not changed:
            return False
        # Python is run again only if it was edited, since importing can have effects.
        if any(path.suffix == ".py" for path in changed):
            self._importer = Importer(self._folder)
            config = self._services.config
            config.outdated_models |= {id(each): each for each in config.own_models.values()}
        try:
            load = partial(load_project, self._folder, self._project.overrides, self._importer)
            self._adopt(await invoke(load))
            await self._services.execution_cache.aclose()
        except ConfigError as error:
            self._registry.problems = [Problem(str(error))]
        return True

    def _look(self) -> Stamps:
        paths = [self._folder / name for name in (*_SETTINGS, *CLAUDE_SETTINGS, AGENTS_FILE)]
        with contextlib.suppress(ConfigError):
            paths += agent_files(self._folder, self._project.agent_folders)
            paths += [*workflow_files(self._folder), *skill_files(self._folder)]
            paths += [*python_files(self._folder), *python_files(self._folder, nested=True)]
        stamps = {}
        for path in paths:
            with contextlib.suppress(OSError):
                status = path.stat()
                stamps[path] = (status.st_mtime_ns, status.st_size, status.st_ino)
        return stamps

    def _registered(self, project: Project) -> Registry:
        registry = Registry(self._registry.builtin_tools, self._registry.adapters)
        registry.add_all(project.keywords["agents"])
        for tool in project.keywords["tools"]:
            registry.add_tool(tool)
        return registry

    def _adopt(self, project: Project) -> None:
        """Nothing is awaited in here, so no run sees a mixture of old and new."""
        registry, new = self._registry, self._registered(project)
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
        for name, problem in self._unsound(new.agents).items():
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

    def _unsound(self, names: Iterable[str]) -> dict[str, Problem]:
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
