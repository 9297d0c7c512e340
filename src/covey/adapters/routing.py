"""Resolves an agent name that is not registered directly."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from covey.adapters.catalogue import BUILT_IN
from covey.adapters.foreign import ForeignAgent
from covey.adapters.registry import AdapterRegistry
from covey.execution.protocols import Agent, traits_of
from covey.types.errors import ConfigError


class Router:
    """Tries the routes, a prefix, the default adapter and the only adapter, in that order."""

    def __init__(self, agents: Mapping[str, Agent], registry: AdapterRegistry) -> None:
        self.routes: dict[str, str] = {}
        self.default: str | None = None
        self._agents = agents
        self._registry = registry
        self._found: dict[str, Agent] = {}

    def forget(self) -> None:
        """Clear the cache. Call this after any change to the agents, adapters or routes."""
        self._found.clear()

    def find(self, name: str) -> Agent | None:
        """Raises `ConfigError` for a name that is ambiguous, or whose route leads nowhere."""
        if name not in self._found:
            if (agent := self._resolve(name)) is None:
                return None
            self._found[name] = agent
        return self._found[name]

    def candidates(self, name: str) -> list[str]:
        """The prefixed names that a bare name could mean. This builds no adapter."""
        prefixed = [each for each in self._agents if each.partition(":")[2] == name]
        built = self._registry.built.items()
        return prefixed + [f"{each}:{name}" for each, adapter in built if name in adapter.agents()]

    def _resolve(self, name: str) -> Agent | None:
        for pattern, adapter in self.routes.items():
            if fnmatchcase(name, pattern):
                self._registry.require(adapter)
                if agent := self._find_in(adapter, name, name):
                    return agent
                problem = f'the route "{pattern}" leads to {adapter}, which has no "{name}".'
                raise ConfigError(problem)
        prefix, colon, bare = name.partition(":")
        if colon and prefix != "covey" and bare:
            return self._find_in(prefix, bare, name)
        for adapter in filter(None, [self.default, self._only_adapter()]):
            if agent := self._find_in(adapter, name, name, confirmed=True):
                return agent
        _require_one(name, self.candidates(name) or [name])
        return None

    def _only_adapter(self) -> str | None:
        """The adapter that was added or that a registered agent uses, if there is just one."""
        in_use = {each.adapter for each in self._agents.values() if isinstance(each, ForeignAgent)}
        in_use.update(self._registry.added)
        return in_use.pop() if len(in_use) == 1 else None

    def _find_in(
        self, adapter: str, bare: str, full_name: str, *, confirmed: bool = False
    ) -> Agent | None:
        """The adapter's agent called `bare`. With `confirmed`, the adapter must list that name."""
        matches = [
            name
            for name, agent in self._agents.items()
            if bare in (name, name.partition(":")[2]) and _matches_prefix(agent, adapter)
        ]
        if matches:
            return self._agents[_require_one(full_name, matches)]
        if not self._registry.takes_names(adapter):
            return None
        built = self._registry.get(adapter) if confirmed else self._registry.built.get(adapter)
        known = built.agents() if built else {}
        if confirmed and bare not in known:
            return None
        return ForeignAgent(bare, name=full_name, adapter=adapter, description=known.get(bare, ""))


def _matches_prefix(agent: Agent, prefix: str) -> bool:
    kind = traits_of(agent).kind
    if kind in BUILT_IN:
        return prefix in (kind, *BUILT_IN[kind].aliases.split())
    return prefix == kind or (kind, prefix) == ("function", "custom")


def _require_one(name: str, candidates: list[str]) -> str:
    if len(candidates) > 1:
        listed = " or ".join(f'"{each}"' for each in sorted(candidates))
        raise ConfigError(f'the agent "{name}" is ambiguous. Write {listed}, or add a route.')
    return candidates[0]
