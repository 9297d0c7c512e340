"""A runtime's agents and tools, as lists show them."""

import logging
from fnmatch import fnmatchcase

from covey.agents.model import ModelAgent
from covey.execution.protocols import Agent, traits_of
from covey.execution.tool import Tool
from covey.runtime.services import RuntimeServices
from covey.runtime.tool_lookup import matches
from covey.types.errors import CoveyError
from covey.types.values import Json
from covey.workflows.graph import chart_of

logger = logging.getLogger("covey")


async def list_agents(services: RuntimeServices) -> list[Json]:
    """Starts no MCP server and builds no adapter. Those appear as `server.*` and `adapter:*`."""
    listed = {
        name: (agent.description, traits_of(agent).kind, _tool_names(services, agent))
        for name, agent in services.agents.items()
    }
    registry = services.registry.adapters
    for name in registry.added:
        offered = registry.built[name].agents() if name in registry.built else {"*": "(deferred)"}
        for each, about in (offered or {"*": ""}).items():
            listed.setdefault(f"{name}:{each}", (about, name, []))
    keys = ("name", "description", "kind", "tools")
    return [dict(zip(keys, (name, *facts), strict=True)) for name, facts in sorted(listed.items())]


async def list_tools(services: RuntimeServices) -> list[Json]:
    found, failures = await tools_and_failures(services)
    for message in failures.values():
        logger.warning("%s", message)
    return found


async def tools_and_failures(services: RuntimeServices) -> tuple[list[Json], dict[str, str]]:
    """The tools, and for each MCP server that could not list its tools, the reason."""
    builtin, failures = services.registry.builtin_tools(), {}
    found = [
        _described(tool, "covey" if builtin.get(name) is tool else "project")
        for name, tool in services.registry.tools.items()
    ]
    for server in services.mcp.names:
        try:
            described = await services.mcp.describe(server)
        except CoveyError as error:
            failures[server] = str(error)
        else:
            found += [_described(services.mcp.tool(server, each), "mcp") for each in described]
    return found, failures


def draw(services: RuntimeServices, name: str) -> str:
    agent = services.agent(services.registry.entry(name))
    return chart_of(agent, services.registry.find, _delegates(services, agent)).mermaid()


def _delegates(services: RuntimeServices, root: Agent) -> dict[str, list[str]]:
    """The agents that `root` may delegate to, directly or through delegates that name theirs."""
    teams: dict[str, list[str]] = {}
    waiting: list[Agent | None] = [root]
    for agent in waiting:
        if not isinstance(agent, ModelAgent) or agent.name in teams:
            continue
        if "delegate" in _tool_names(services, agent) and (agent is root or agent.team):
            others = sorted(name for name in services.agents if name != agent.name)
            wanted = ["*"] if agent.team is None else agent.team
            found = ([n for n in others if fnmatchcase(n, w)] if "*" in w else [w] for w in wanted)
            teams[agent.name] = list(dict.fromkeys(name for names in found for name in names))
            waiting += map(services.registry.find, teams[agent.name])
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


def _tool_names(services: RuntimeServices, agent: Agent) -> list[str]:
    if not isinstance(agent, ModelAgent):
        return []
    known = [*services.registry.tools, *(f"{server}.*" for server in services.mcp.names)]
    names: list[str] = []
    for wanted in agent.toolset.names:
        matching = [name for name in known if matches(name, wanted)]
        # No server is asked here, so the name of a server's tool is assumed to exist.
        may_exist = "." in wanted or wanted in services.mcp.names or not agent.ignore_unknown_tools
        names += matching or [wanted] * may_exist
    return [name for name in dict.fromkeys(names) if not agent.toolset.withholds(name)]
