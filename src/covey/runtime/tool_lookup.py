"""Finds tools by name or glob, among the registered tools and those of MCP servers."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches
from fnmatch import fnmatchcase

from covey.execution.context import Context, frame_of
from covey.execution.frame import Frame
from covey.execution.tool import Tool
from covey.runtime.checks.rules import RuleChecker
from covey.runtime.registry import Registry
from covey.tools.mcp import McpServers
from covey.types.errors import (
    ConfigError,
    CoveyError,
    Failure,
    LoginRequired,
    StepError,
    ToolError,
    unknown,
)
from covey.types.messages import PROVIDER_CODE, PROVIDER_SEARCH
from covey.types.values import as_text, decode

logger = logging.getLogger("covey")


def matches(tool: str, pattern: str) -> bool:
    """A provider's tools cost money and send data out, so `*` does not include them."""
    is_implied = tool in (PROVIDER_SEARCH, PROVIDER_CODE) and not pattern.startswith("provider.")
    is_implied |= tool == "ask_user" and pattern != tool  # Most runs have no user to wait for.
    return fnmatchcase(tool, pattern) and not is_implied


def is_misspelt(name: str, tools: Iterable[str]) -> bool:
    """Whether an unknown name is nearly that of one of `tools`, from the same MCP server if any.

    Such a name is an error even in an agent's file, which may otherwise name tools that only
    another program has.
    """
    server, _, wanted = name.casefold().rpartition(".")
    parts = (each.casefold().rpartition(".") for each in tools)
    return bool(get_close_matches(wanted, [own for s, _, own in parts if s == server], cutoff=0.8))


class ToolLookup:
    """`rules` is None in a replay, which applies no policy."""

    def __init__(self, registry: Registry, mcp: McpServers, rules: RuleChecker | None) -> None:
        self._registry, self._mcp, self._rules = registry, mcp, rules
        self._warnings: set[str] = set()

    async def tool(self, name: str, ctx: Context) -> Tool:
        if name in self._registry.tools:
            return self._registry.tools[name]
        if (server := self._server_of(name)) is None:
            raise self._registry.missing("tool", name)
        offered = {tool.name: tool for tool in await self._offered(server, ctx)}
        if name not in offered:
            raise ConfigError(unknown("tool", name, offered))
        return offered[name]

    async def tools(
        self, wanted: Sequence[Tool | str], ctx: Context, *, optional: bool = False
    ) -> list[Tool]:
        found: list[Tool] = []
        for each in wanted:
            if isinstance(each, Tool):
                found.append(each)
            elif each in self._mcp.names and each not in self._registry.tools:
                found += await self._offered(each, ctx)
            elif "*" in each:
                found += await self._matching(each, ctx)
            elif not optional or await self._exists(each, ctx):
                found.append(await self.tool(each, ctx))
        return list(dict.fromkeys(found))

    async def _exists(self, name: str, ctx: Context) -> bool:
        """A misspelt tool, or a tool in a broken file, counts too, so that using it is an error."""
        if name in self._registry.tools or self._registry.is_broken(name):
            return True
        if (server := self._server_of(name)) is None:
            return False  # The preflight check has warned of it.
        offered = [tool.name for tool in await self._offered(server, ctx)]
        if name in offered or is_misspelt(name, offered):
            return True
        self.warn(f'agent "{ctx.agent}": {unknown("tool", name, offered)}')
        return False

    def warn(self, message: str) -> None:
        """Log a warning once, and not for each row of a batch."""
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)

    async def _matching(self, pattern: str, ctx: Context) -> list[Tool]:
        tools = list(self._registry.tools.values())
        for server in self._mcp.names:
            if server == self._server_of(pattern):
                tools += await self._offered(server, ctx)
            elif fnmatchcase(server, pattern.partition(".")[0]):
                try:
                    tools += await self._offered(server, ctx, optional=True)
                except StepError as error:  # The agent did not ask for this server by name.
                    logger.warning(
                        '"%s" goes on without the tools of %s: %s', ctx.agent, server, error
                    )
        return [tool for tool in tools if matches(tool.name, pattern)]

    async def _offered(self, server: str, ctx: Context, *, optional: bool = False) -> list[Tool]:
        """A server's tools. Listing them is a step, so a resume or a replay needs no server."""

        async def describe() -> str:
            try:  # Text is stored once for all runs.
                return as_text(await self._mcp.describe(server))
            except LoginRequired as error:
                if optional:  # Any other error fails this step, and does not stop the run.
                    raise ToolError(str(error)) from None
                raise

        async def list_tools() -> list[Tool]:
            described = decode(await ctx.step(name, describe, read_only=True))
            return [self._mcp.tool(server, each) for each in described]

        frame, name = frame_of(ctx), f"tools-{server}"
        tools = await frame.once(name, list_tools)
        if problem := await self._unmatched_rule(server, [tool.name for tool in tools], frame):
            # Not raised: an agent with all tools would continue without this server's.
            await frame.run.suspend_with_error(frame, Failure("config", problem))
        return tools

    async def _unmatched_rule(self, server: str, names: list[str], frame: Frame) -> str | None:
        """What is wrong with a rule that is meant for one of the server's tools, if anything."""
        if not (self._rules and self._rules.problem_on(server, names, frame.scope.restrictions)):
            return None
        with suppress(CoveyError):  # A resumed run's list may be older than the rule.
            names += await self._mcp.tool_names(server)
        return self._rules.problem_on(server, names, frame.scope.restrictions)

    def _server_of(self, tool: str) -> str | None:
        fitting = (name for name in self._mcp.names if tool.startswith(f"{name}."))
        return max(fitting, key=len, default=None)  # A server's own name may have dots.

    def may_have_tool(self, name: str) -> bool:
        """Whether a name or a glob could match a tool, without asking any MCP server."""
        servers = (fnmatchcase(server, name.partition(".")[0]) for server in self._mcp.names)
        own = (fnmatchcase(tool, name) for tool in self._registry.tools)
        return (
            name in self._registry.tools or any(servers) or any(own) or bool(self._server_of(name))
        )
