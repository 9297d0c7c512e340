"""A runtime's agents and tools, as lists show them."""

import logging
from fnmatch import fnmatchcase

from covey.agents.model import ModelAgent
from covey.execution.protocols import Agent, traits_of
from covey.execution.tool import Tool
from covey.runtime.services import RuntimeServices
from covey.types.errors import CoveyError
from covey.types.values import Json
from covey.workflows.graph import chart_of

logger = logging.getLogger("covey")


async def list_agents(host: RuntimeServices) -> list[Json]:
    """Starts no MCP server and builds no adapter. Those stand as `server.*` and `adapter:*`."""
    listed = {
        name: (agent.description, traits_of(agent).kind, _tool_names(host, agent))
        for name, agent in host.agents.items()
    }
    roster = host.registry.roster
    for name in roster.added:
        offered = roster.built[name].agents() if name in roster.built else {"*": "(deferred)"}
        for each, about in (offered or {"*": ""}).items():
            listed.setdefault(f"{name}:{each}", (about, name, []))
    keys = ("name", "description", "kind", "tools")
    return [dict(zip(keys, (name, *facts), strict=True)) for name, facts in sorted(listed.items())]


async def list_tools(host: RuntimeServices) -> list[Json]:
    builtin = host.registry.builtin_tools()
    found = [
        _described(tool, "covey" if builtin.get(name) is tool else "project")
        for name, tool in host.registry.tools.items()
    ]
    for server in host.mcp.names:
        try:
            described = await host.mcp.describe(server)
        except CoveyError as error:
            logger.warning("%s", error)
        else:
            found += [_described(host.mcp.tool(server, each), "mcp") for each in described]
    return found


def draw(host: RuntimeServices, name: str) -> str:
    agent = host.agent(host.registry.entry(name))
    return chart_of(agent, host.registry.find, _delegates(host, agent)).mermaid()


def _delegates(host: RuntimeServices, root: Agent) -> dict[str, list[str]]:
    """Whom `root` may delegate to, and so on down through the agents that name their own."""
    teams: dict[str, list[str]] = {}
    waiting: list[Agent | None] = [root]
    for agent in waiting:
        if not isinstance(agent, ModelAgent) or agent.name in teams:
            continue
        if "delegate" in _tool_names(host, agent) and (agent is root or agent.team):
            others = sorted(name for name in host.agents if name != agent.name)
            wanted = ["*"] if agent.team is None else agent.team
            found = ([n for n in others if fnmatchcase(n, w)] if "*" in w else [w] for w in wanted)
            teams[agent.name] = list(dict.fromkeys(name for names in found for name in names))
            waiting += map(host.registry.find, teams[agent.name])
    return teams


def _described(tool: Tool, source: str) -> Json:
    return {
        "name": tool.name,
        "description": tool.description,
        "source": source,
        "read_only": tool.read_only,
        "approval": bool(tool.approval),
        "parameters": tool.parameters,
    }


def _tool_names(host: RuntimeServices, agent: Agent) -> list[str]:
    if not isinstance(agent, ModelAgent):
        return []
    known = [*host.registry.tools, *(f"{server}.*" for server in host.mcp.names)]
    names: list[str] = []
    for wanted in agent.toolset.names:
        matching = [name for name in known if fnmatchcase(name, wanted)]
        # No server is asked here, so the name of a server's tool is taken on trust.
        may_exist = "." in wanted or wanted in host.mcp.names or not agent.ignore_unknown_tools
        names += matching or [wanted] * may_exist
    return [name for name in dict.fromkeys(names) if not agent.toolset.withholds(name)]
