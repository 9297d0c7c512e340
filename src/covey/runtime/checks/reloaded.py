"""Finds the agents that an edit has broken, although their files are valid."""

import asyncio
import contextlib
from collections.abc import Container, Iterable, Mapping

from covey.agents.model import ModelAgent
from covey.execution.protocols import Agent
from covey.project.problems import Problem
from covey.runtime.checks.context import CheckContext
from covey.runtime.checks.preflight import Checker
from covey.runtime.services import RuntimeServices
from covey.runtime.tool_lookup import is_misspelt
from covey.tools import skill
from covey.types.errors import CoveyError, unknown
from covey.types.events import Terms

# How long a reload waits for MCP servers to list their tools. After that, runs find the mistakes.
LISTING_SECONDS = 10

Listings = Mapping[str, list[str]]
"""The tools of some MCP servers, by server."""


async def listings_for(services: RuntimeServices, agents: Mapping[str, Agent]) -> Listings:
    """Asks only the servers whose tools an edit has added to an agent."""
    mcp, found = services.mcp, {}
    added = {
        tool
        for name, agent in agents.items()
        for tool in _named_tools(agent) - _named_tools(services.registry.agents.get(name))
    }
    for server in mcp.names:
        if any(tool.startswith(f"{server}.") for tool in added):
            with contextlib.suppress(CoveyError, TimeoutError):
                found[server] = await asyncio.wait_for(mcp.tool_names(server), LISTING_SECONDS)
    return found


def failing_checks(services: RuntimeServices, names: Iterable[str]) -> dict[str, Problem]:
    """The agents whose files are valid, but name something that does not exist."""
    terms, found = Terms(default_model=services.default_model()), {}
    for name in names:
        source = services.registry.sources.get(name)
        mistakes = Checker(services, terms, [services.registry.agents[name]]).mistakes()
        own = [m for m in mistakes if m.severity == "error" and source and m.file == source.name]
        if own:
            found[name] = Problem("\n".join(map(str, own)))
    return found


def missing_tools(
    services: RuntimeServices,
    name: str,
    before: Agent | None,
    listings: Listings,
    earlier_tools: Container[str],
) -> Problem | None:
    """The tools that an agent names, but lacks because of an edit to any file.

    A file may name another program's tools from the start, so other unknown tools only get a
    warning. The problem has the tools' names, which stops every run that needs those tools.
    """
    registry, agent = services.registry, services.registry.agents[name]
    context = CheckContext(agent, registry.sources.get(name), capped=False)
    mistakes = {}
    for tool in sorted(_named_tools(agent)):
        offered = next((listings[e] for e in listings if tool.startswith(f"{e}.")), [])
        exists = tool in offered if offered else services.tool_lookup.may_have_tool(tool)
        if exists or registry.is_broken(tool):
            continue
        was_added = before is not None and tool not in _named_tools(before)
        if was_added or tool in earlier_tools or is_misspelt(tool, offered):
            message = unknown("tool", tool, offered or registry.tools, lists_choices=False)
            mistakes[tool] = str(context.unknown("tool", tool, message))
    return Problem("\n".join(mistakes.values()), frozenset(mistakes)) if mistakes else None


def _named_tools(agent: Agent | None) -> set[str]:
    """The tools that an agent asks for by their exact names."""
    wanted = agent.toolset.wanted if isinstance(agent, ModelAgent) else ()
    return {each for each in wanted if isinstance(each, str) and "*" not in each} - {skill.NAME}
