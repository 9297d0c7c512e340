"""Which of an agent's tools read untrusted text, and which ask once it has, without any call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from covey.adapters.computer.ui_agent import UiAgent, tools_of_ui_agent
from covey.adapters.declared import remote_tool
from covey.agents.model import ModelAgent
from covey.execution.protocols import Agent, traits_of
from covey.execution.tool import Tool
from covey.guard.bounds import Bounds
from covey.guard.rules import Rule
from covey.guard.taint.rule import can_act_outside
from covey.runtime.services import RuntimeServices
from covey.runtime.tool_lookup import matches
from covey.types.errors import ToolError
from covey.types.messages import PROVIDER_SEARCH
from covey.types.passages import SEARCH_KNOWLEDGE


@dataclass(frozen=True, slots=True)
class Effect:
    name: str
    """A tool, or `delegate(NAME)` or `handoff(NAME)` for an agent whose code may have effects."""
    targets: tuple[str, ...] = ()
    allowed_by: tuple[str, ...] = ()
    """The `allow` rules that lift the question for some or all of its calls."""
    asks: bool = True
    """False if those rules lift the question for every call."""


class ToolRisks:
    """`servers` has the tools of each MCP server that could list them."""

    def __init__(
        self, services: RuntimeServices, bounds: Bounds, servers: Mapping[str, Sequence[Tool]]
    ) -> None:
        self._services, self._bounds, self._servers = services, bounds, servers
        tools = [*services.registry.tools.values(), *(t for e in servers.values() for t in e)]
        self._tools = {tool.name: tool for tool in tools}
        self._tools_by_agent: dict[int, list[Tool]] = {}
        self._can_act: dict[Tool, bool] = {}

    def tools_of(self, agent: Agent) -> list[Tool]:
        """Without those that a rule denies whatever their arguments."""
        if id(agent) not in self._tools_by_agent:
            self._tools_by_agent[id(agent)] = self._not_denied(
                agent, dict.fromkeys(self._given_to(agent))
            )
        return self._tools_by_agent[id(agent)]

    def _not_denied(self, agent: Agent, tools: Iterable[Tool]) -> list[Tool]:
        denials = [e for e in self._rules_of(agent) if e.verdict == "deny" and not e.pattern]
        return [tool for tool in tools if not any(e.covers(tool.name) for e in denials)]

    def _given_to(self, agent: Agent) -> Iterator[Tool]:
        if isinstance(agent, UiAgent):
            yield from tools_of_ui_agent(agent)
        elif isinstance(agent, ModelAgent):
            found = (tool for wanted in agent.toolset.wanted for tool in self._tools_named(wanted))
            yield from (tool for tool in found if not agent.toolset.withholds(tool.name))
        elif name := remote_tool(agent):
            yield from self._tools_named(name)

    def _tools_named(self, wanted: Tool | str) -> Sequence[Tool]:
        if isinstance(wanted, Tool):
            return [wanted]
        if wanted in self._servers and wanted not in self._tools:
            return self._servers[wanted]
        return [tool for name, tool in self._tools.items() if matches(name, wanted)]

    def sources_read_by(self, agent: Agent) -> Iterator[str]:
        """Tools' names, and the `policy.untrusted` rules that name only some of a tool's calls."""
        bounds = self._bounds
        for tool in self.tools_of(agent):
            if tool.subject == "agent" or (tool.subject == "path" and not tool.read_only):
                continue
            rules = [rule for rule in bounds.source_rules if rule.covers(tool.name)]
            is_trusted = any(not (rule.restricts or rule.pattern) for rule in rules)
            if tool.subject == "path" or (tool.sandboxed and not is_trusted):
                rules += (rule for rule in bounds.source_rules if rule.covers("read"))
            yield from (e.text if e.pattern else tool.name for e in rules if e.restricts)
            has_network = tool.sandboxed and bounds.sandbox.settings.network
            if (tool.untrusted or has_network or tool.name == PROVIDER_SEARCH) and not is_trusted:
                yield tool.name
        if isinstance(agent, ModelAgent):
            yield from self._sources_in_collections(agent)

    def _sources_in_collections(self, agent: ModelAgent) -> Iterator[str]:
        """A rule on `read` also applies to a search. An untrusted collection has such rules."""
        declared = self._services.config.settings.knowledge
        names = [name for name in agent.collections if name in declared]
        tools = self._services.knowledge.tools(names) if names else []
        if not self._not_denied(agent, tools):
            return
        rules = [
            e for e in self._bounds.source_rules if e.covers("read") or e.covers(SEARCH_KNOWLEDGE)
        ]
        yield from (e.text if e.pattern else SEARCH_KNOWLEDGE for e in rules if e.restricts)

    def is_source(self, agent: Agent) -> bool:
        """Whether the agent's own result is untrusted, whatever it has read."""
        rules = (rule for rule in self._bounds.source_rules if rule.covers("delegate"))
        verdicts = (rule.restricts for rule in rules if rule.matches_name(agent.name))
        return next(verdicts, traits_of(agent).is_remote)

    def is_denied(self, tool: str, agent: str) -> bool:
        denials = (rule for rule in self._bounds.workspace.rules if rule.verdict == "deny")
        return any(rule.covers(tool) and rule.matches_name(agent) for rule in denials)

    async def effects_of(self, agent: Agent) -> list[Effect]:
        tools = [tool for tool in self.tools_of(agent) if await self._acts(tool)]
        rules = self._rules_of(agent)
        return [_effect(tool, [e for e in rules if e.covers(tool.name)]) for tool in tools]

    def effect_of_calling(self, tool: str, agent: Agent) -> Effect:
        rules = (e for e in self._bounds.workspace.rules if not e.restricts and e.covers(tool))
        lifting = tuple(rule.text for rule in rules if rule.matches_name(agent.name))
        return Effect(f"{tool}({agent.name})", (), lifting, asks=not lifting)

    async def _acts(self, tool: Tool) -> bool:
        if tool not in self._can_act:
            try:
                self._can_act[tool] = await can_act_outside(tool, self._bounds)
            except ToolError:  # This system cannot run commands.
                self._can_act[tool] = False
        return self._can_act[tool]

    def _rules_of(self, agent: Agent) -> list[Rule]:
        policy, guards = self._services.config.settings.policy, self._services.registry.guards
        rules = policy.rules(traits_of(agent).restrictions, guards.rules)
        return self._bounds.workspace.anchored(rules)


def _effect(tool: Tool, rules: Sequence[Rule]) -> Effect:
    """`ask` beats `allow`. Without a subject, a pattern allows no call and restricts every call."""
    asking = [rule for rule in rules if rule.verdict == "ask"]
    allowing = [e for e in rules if not e.restricts and (tool.subject or not e.pattern)]
    if any(not (tool.subject and rule.pattern) for rule in asking):
        allowing = []
    asks = bool(asking) or all(rule.pattern for rule in allowing)
    texts = tuple(dict.fromkeys(rule.text for rule in allowing))
    return Effect(tool.name, tuple(tool.targets), texts, asks)
