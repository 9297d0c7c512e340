"""For `covey check`: the untrusted sources and the effects that can meet in each agent."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from covey.adapters.computer.ui_agent import UiAgent
from covey.adapters.declared import remote_tool
from covey.agents.model import ModelAgent
from covey.execution.protocols import Agent, traits_of
from covey.execution.tool import Tool
from covey.guard.bounds import Bounds
from covey.guard.git_credentials import GitCredentials
from covey.guard.grants.guardian import Guardian
from covey.guard.sandbox.sandbox import Sandbox
from covey.guard.taint.files import FileTaints
from covey.guard.workspace import Workspace
from covey.runtime.checks.source_graph import SourceGraph
from covey.runtime.checks.tool_risks import Effect, ToolRisks
from covey.runtime.services import RuntimeServices
from covey.types.errors import CoveyError


@dataclass(frozen=True, slots=True)
class Exposure:
    agent: str
    sources: tuple[str, ...]
    effects: tuple[Effect, ...]


async def exposures(services: RuntimeServices, servers: Iterable[str]) -> list[Exposure]:
    """The agents with both sources and effects. `servers` are the MCP servers that answer."""
    risks = ToolRisks(services, _bounds(services), await _tools_of(services, servers))
    graph, found = SourceGraph(services, risks), []
    acts_in_code: dict[int, bool] = {}
    for agent in graph.agents:
        if not (isinstance(agent, ModelAgent | UiAgent) and (sources := graph.sources_of(agent))):
            continue
        effects = await risks.effects_of(agent)
        for tool, callee in graph.callees(agent) if isinstance(agent, ModelAgent) else ():
            if id(callee) not in acts_in_code:
                acts_in_code[id(callee)] = await _may_act_in_code(callee, graph, risks)
            if acts_in_code[id(callee)]:
                effects.append(risks.effect_of_calling(tool, callee))
        if effects:
            found.append(Exposure(agent.name, tuple(sorted(sources)), (*dict.fromkeys(effects),)))
    return sorted(dict.fromkeys(found), key=lambda each: each.agent)


async def _may_act_in_code(agent: Agent, graph: SourceGraph, risks: ToolRisks) -> bool:
    """Whether calling the agent runs a function or another framework's agent, which may act."""
    waiting, seen = [agent], {id(agent)}
    for each in waiting:
        if traits_of(each).kind in ("workflow", "pool", "strategy"):
            new = {id(e): e for e in graph.members(each) if id(e) not in seen}
            seen.update(new)
            waiting += new.values()
        elif remote_tool(each):
            if await risks.effects_of(each):
                return True
        elif not isinstance(each, ModelAgent | UiAgent):
            return True
    return False


async def _tools_of(services: RuntimeServices, servers: Iterable[str]) -> dict[str, list[Tool]]:
    found = {}
    for server in servers:
        with suppress(CoveyError):  # It has stopped since it was checked.
            described = await services.mcp.describe(server)
            found[server] = [services.mcp.tool(server, each) for each in described]
    return found


def _bounds(services: RuntimeServices) -> Bounds:
    config, guards = services.config, services.registry.guards
    policy = config.settings.policy
    rules = policy.rules((), guards.rules)
    workspace = Workspace(config.workspace, config.folder, rules=rules, paths=policy.paths)
    return Bounds(
        workspace,
        partial(Sandbox, policy.sandbox, config.env, GitCredentials(config.secrets)),
        Guardian(config.settings.guardian, services.store.grants, services.trust.delegation),
        FileTaints(services.store, config.folder),
        workspace.anchored([*config.knowledge.rules.untrusted, *policy.source_rules()]),
    )
