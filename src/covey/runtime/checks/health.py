"""Whether foreign agents and adapters could be used right now."""

import asyncio
from collections.abc import Iterable

from covey.adapters.computer.ui_agent import UiAgent
from covey.adapters.declared import remote_tool
from covey.adapters.foreign import ForeignAgent
from covey.runtime.inventory import list_agents
from covey.runtime.services import RuntimeServices
from covey.types.errors import ConfigError, Failure, unknown
from covey.types.values import Json

CHECK_SECONDS = 20


async def health(services: RuntimeServices, names: Iterable[str] = ()) -> dict[str, str | None]:
    """Each name's problem, or None. By default, checks every foreign agent and added adapter."""
    own = (
        name for name, agent in services.agents.items() if isinstance(agent, ForeignAgent | UiAgent)
    )
    names = [*names] or [*own, *(f"{each}:*" for each in services.registry.adapters.added)]
    problems = await asyncio.gather(*(_problem(services, name) for name in names))
    return dict(zip(names, problems, strict=True))


async def with_problems(services: RuntimeServices) -> list[Json]:
    """The list of agents, each with what is wrong with it or with its adapter."""
    problems = await health(services)
    return [
        each | {"problem": problems.get(each["name"], problems.get(f"{each['kind']}:*"))}
        for each in await list_agents(services)
    ]


async def _problem(services: RuntimeServices, name: str) -> str | None:
    try:
        async with asyncio.timeout(CHECK_SECONDS) as scope:
            if name.endswith(":*"):
                await (await services.adapter(name.removesuffix(":*"))).check(None)
            elif tool := remote_tool(agent := services.agent(name)):
                await _require_offered(services, tool)
            elif isinstance(agent, ForeignAgent):
                await (await services.adapter(agent.adapter)).check(agent.target)
            elif isinstance(agent, UiAgent):
                await agent.check()
    except Exception as error:
        slow = f"it did not answer within {CHECK_SECONDS} s"
        return slow if scope.expired() else services.secrets.redact(Failure.of(error).message)
    return None


async def _require_offered(services: RuntimeServices, tool: str) -> None:
    servers = (each for each in services.mcp.names if tool.startswith(f"{each}."))
    server = next(servers, tool.partition(".")[0])
    offered = await services.mcp.tool_names(server)
    if tool not in offered:
        raise ConfigError(unknown("tool", tool, offered))
