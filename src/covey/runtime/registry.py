"""The agents and tools of a runtime, by name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from covey.adapters.base import Adapter
from covey.adapters.catalogue import Factory
from covey.adapters.computer.ui_agent import UiAgent
from covey.adapters.declared import Declaration
from covey.adapters.foreign import ForeignAgent, foreign
from covey.adapters.registry import AdapterRegistry
from covey.adapters.routing import Router
from covey.agents.function import FunctionAgent
from covey.agents.general import GENERAL, ONE_TOOL
from covey.agents.model import ModelAgent
from covey.execution.protocols import Agent, Traits, traits_of
from covey.execution.tool import Tool
from covey.guard.project_guards import ProjectGuards
from covey.project.built_in import CODER, ROLES, SUPERVISOR, built_in_agent
from covey.tools.function import function_tool
from covey.types.errors import ConfigError, unknown
from covey.types.values import decode

if TYPE_CHECKING:
    from covey.project.load import Project
    from covey.project.problems import Problem
    from covey.project.source import Source

AgentLike = Any
"""An `Agent`, a function, or an object of a framework that has an adapter."""


class Registry:
    def __init__(
        self, builtin_tools: Callable[[], dict[str, Tool]], adapters: AdapterRegistry
    ) -> None:
        self.builtin_tools = cache(builtin_tools)
        self.agents: dict[str, Agent] = {}
        self.adapters = adapters
        self.router = Router(self.agents, adapters)
        self.built_in: dict[str, Agent] = {each.name: each for each in (GENERAL, ONE_TOOL)}
        """Found by name, with the prefix `covey:`, but not listed or offered as delegates."""
        self.problems: list[Problem] = []
        """Files that could not be loaded. Each stops only the runs that need that file."""
        self.sources: dict[str, Source] = {}
        """Where the agents that came from files are defined, by name."""
        self.aliases: dict[str, list[str]] = {}
        """The agents that an alias may refer to. An alias with several is ambiguous."""
        self.own_tools: dict[str, Tool] = {}
        self.guards = ProjectGuards()
        self._has_project = False

    @cached_property
    def tools(self) -> dict[str, Tool]:
        return self.builtin_tools() | self.own_tools

    def learn(self, project: "Project") -> None:
        """Take over a project's problems, aliases and guards, and apply its instructions."""
        self.problems, self.sources = project.problems, project.sources
        self.aliases, self.guards = project.aliases, project.guards
        self.built_in[GENERAL.name], self._has_project = _in_a_project(GENERAL.name), True

    def add(self, given: AgentLike, name: str | None = None) -> Agent:
        """Register an agent, and the delegates that it was given as objects."""
        if isinstance(given, Tool):
            raise ConfigError(f'"{given.name}" is a tool, not an agent. Pass it in tools=.')
        if name and isinstance(given, Mapping):
            given = Declaration.of(given, f'agent "{name}"').agent(name)
        agent: Agent
        # First, since other frameworks' objects can look like agents or functions.
        if adapted := self._foreign(given, name):
            agent = adapted
        elif isinstance(given, UiAgent):
            agent = given.called(name or given.name)
        elif isinstance(given, Agent) and not isinstance(given, type):
            agent = given
        elif callable(given) and not isinstance(given, type):
            agent = FunctionAgent(given, name=name) if name else FunctionAgent(given)
        else:
            raise ConfigError(
                f"{given!r} is not an agent. Give a function, a ModelAgent, another framework's "
                "agent, or an object with name, description and `async def run(task, ctx)`."
            )
        name = name or agent.name
        if (known := self.agents.get(name)) is not None and _is_same(known, agent):
            return known
        if known is not None:
            raise ConfigError(f'there are two agents called "{name}". Rename one.')
        self.agents[name] = agent
        self.adapters.learn_secrets(agent)
        self.router.forget()
        self._add_delegates(agent)
        return agent

    def add_all(self, given: Iterable[AgentLike] | Mapping[str, AgentLike]) -> None:
        named = given.items() if isinstance(given, Mapping) else ((None, each) for each in given)
        for name, agent in named:
            self.add(agent, name)

    def replace(self, agents: Mapping[str, Agent], tools: Mapping[str, Tool]) -> None:
        self.agents.clear()  # In place, since other objects hold this dict.
        self.agents.update(agents)
        self.own_tools = dict(tools)
        self.__dict__.pop("tools", None)
        self.router.forget()

    def add_adapter(self, name: str, adapter: Adapter | Factory) -> None:
        self.adapters.add(name, adapter)
        self.router.forget()

    def _foreign(self, given: object, name: str | None) -> ForeignAgent | None:
        if not isinstance(given, ForeignAgent):
            own = (each for each, built in self.adapters.built.items() if built.recognises(given))
            if adapter := next(own, None):
                given = ForeignAgent(given, adapter=adapter)
        return foreign(given, name)

    def _add_delegates(self, agent: Agent) -> None:
        """Register a model agent's delegates. A workflow calls its objects without names."""
        for member in traits_of(agent).members:
            if not isinstance(member, str):
                by_name = isinstance(agent, ModelAgent) or traits_of(member).kind == "pool"
                (self.add if by_name else self._add_delegates)(member)

    def add_tool(self, given: Tool | Callable[..., Any]) -> None:
        tool = given if isinstance(given, Tool) else function_tool(given)
        if self.own_tools.setdefault(tool.name, tool) is not tool:
            raise ConfigError(f'there are two tools called "{tool.name}". Rename one.')
        self.__dict__.pop("tools", None)

    def name_for(self, given: AgentLike, *, may_replace: bool = False) -> str:
        """The name of an agent or a function, which is registered now with its delegates.

        With `may_replace`, they replace other agents of their names, unless files define those.
        """
        name = next((name for name, agent in self.agents.items() if _wraps(agent, given)), None)
        if name and not traits_of(self.agents[name]).members:
            return name
        # A registry of their own, so that two of them with one name are still an error.
        team = Registry(self.builtin_tools, self.adapters)
        root = team.add(self.agents[name] if name else given, name)
        for each, agent in team.agents.items():
            if may_replace and each not in self.sources:
                self.agents[each] = agent
                self.adapters.learn_secrets(agent)
                self.router.forget()
            self.add(agent, each)
        return name or root.name

    def find(self, name: str) -> Agent | None:
        if found := self.agents.get(name) or self.built_in.get(name):
            return found
        if name == CODER and self._has_project:
            return _in_a_project(name)
        if name in (SUPERVISOR, *ROLES):
            return built_in_agent(name)
        if self.is_broken(name):
            return None
        if meanings := self.aliases.get(name):
            return self.agents.get(meanings[0]) if len(meanings) == 1 else None
        try:
            return self.router.find(name)
        except ConfigError:  # `missing` says why.
            return None

    def is_broken(self, name: str) -> bool:
        return any(name in problem.names for problem in self.problems)

    def entry(self, name: str) -> str:
        """Resolve a name that a user typed. Unlike in a file, `supervisor` needs no prefix."""
        if name in self.agents or self.is_broken(name):
            return name
        if meanings := self.aliases.get(name):
            return meanings[0] if len(meanings) == 1 else name
        return SUPERVISOR if f"covey:{name}" == SUPERVISOR else name

    def agent(self, wanted: Agent | str, definition: str | None = None) -> Agent:
        today = self.find(wanted) if isinstance(wanted, str) else self._adapted(wanted)
        if definition is None or (today and traits_of(today).definition == definition):
            if today is None:
                raise self.missing("agent", str(wanted))
            return today
        stored = decode(definition)
        if "pattern" in stored:
            from covey.workflows.patterns import restored

            return restored(stored, today)
        return ModelAgent.restored(stored, today)

    def _adapted(self, given: Agent) -> Agent:
        if isinstance(getattr(given, "traits", None), Traits):
            return given
        known = (each for each in self.agents.values() if _is_same(each, given))
        if not isinstance(agent := next(known, None) or self._foreign(given, None) or given, Agent):
            raise ConfigError(f"{given!r} is not an agent. Give a name, or use @covey.agent.")
        return agent

    def unknown_agent(self, name: str) -> str:
        if len(meanings := self.aliases.get(name, ())) > 1:
            from covey.project.naming import ambiguous

            return ambiguous(name, meanings)
        try:
            self.router.find(name)
        except ConfigError as error:
            return str(error)
        if meant := self.router.candidates(name):
            return f'unknown agent "{name}". Did you mean "{meant[0]}"?'
        ours = (SUPERVISOR, *ROLES)
        problem = unknown("agent", name, [*self.agents, *ours * name.startswith("covey:")])
        return problem + f' The built-in one is called "covey:{name}".' * (f"covey:{name}" in ours)

    def missing(self, what: str, name: str) -> ConfigError:
        """Why there is no such agent or tool. A file that failed to load may be the reason."""
        if own := [str(problem) for problem in self.problems if name in problem.names]:
            return ConfigError("\n".join(own))
        message = self.unknown_agent(name) if what == "agent" else unknown(what, name, self.tools)
        if self.problems:
            listed = "\n".join(f"  {problem}" for problem in self.problems)
            message += f"\nIt may be in a file that could not be loaded:\n{listed}"
        return ConfigError(message)


@cache
def _in_a_project(name: str) -> Agent:
    """The general agent or the coder, with all the project's instruction files."""
    agent = GENERAL if name == GENERAL.name else built_in_agent(name)
    assert isinstance(agent, ModelAgent)
    return replace(agent, project_instructions="all")


def _is_same(known: Agent, given: object) -> bool:
    return known.stands_for(given) if isinstance(known, ForeignAgent) else known is given


def _wraps(known: Agent, given: object) -> bool:
    return _is_same(known, given) or (isinstance(known, FunctionAgent) and known.function == given)
