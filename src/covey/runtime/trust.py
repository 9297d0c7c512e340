"""Verifies APS delegation chains, in whichever way the settings choose."""

import asyncio
import contextlib
import logging
import pkgutil
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING, cast

from covey.execution.context import Context
from covey.execution.threads import invoke
from covey.guard.grants.aps import LOCAL, Delegation
from covey.runtime.config import RuntimeConfig
from covey.tools.mcp import McpServers
from covey.types.errors import ConfigError, Failure, unknown
from covey.types.values import Json, decode

if TYPE_CHECKING:
    from covey.guard.grants.aps_links import Link

logger = logging.getLogger("covey")


class Trust:
    def __init__(self, config: RuntimeConfig, mcp: McpServers) -> None:
        self._config = config
        self._mcp = mcp
        self._settings = config.settings.guardian.aps
        self._verifying: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._logged: set[str] = set()

    async def accept(self, chain: object) -> Delegation:
        """Verify a chain and use it. On a `ConfigError`, the agent keeps its earlier delegation."""
        delegation = await self._verified(chain)
        self._config.delegations[delegation.agent] = delegation
        return delegation

    async def delegation(self, agent: str) -> Delegation | None:
        """A chain that fails is verified again next time, since its verifier may recover."""
        accepted = self._config.delegations
        if agent in accepted or agent not in self._settings.chains:
            return accepted.get(agent)
        async with self._verifying[agent]:
            try:
                return accepted.get(agent) or accepted.setdefault(
                    agent, await self.configured(agent)
                )
            except ConfigError as error:
                problem = self._config.secrets.redact(str(error))
        if (
            warning := f"the APS chain of {agent} was rejected, and grants no access: {problem}"
        ) not in self._logged:
            self._logged.add(warning)
            logger.warning("%s", warning)
        return Delegation(agent, 0, (), (), (), problem=problem)

    async def configured(self, agent: str) -> Delegation:
        """Verify the agent's chain in the settings. Raises `ConfigError`."""
        from covey.project.source import parse_json, parse_yaml, read_text

        if isinstance(chain := self._settings.chains[agent], str):
            parse = parse_json if chain.casefold().endswith(".json") else parse_yaml
            chain = parse(read_text(self._config.folder / chain, chain), chain).value
        delegation = await self._verified(chain)
        if delegation.agent != agent:
            raise ConfigError(
                f"the chain leads to {delegation.agent}, not to {agent}. "
                "Correct guardian.aps.chains."
            )
        return delegation

    async def _verified(self, chain: object) -> Delegation:
        from covey.guard.grants.aps_links import broken, links_of, messages_of, require_narrowing

        settings, links = self._settings, links_of(chain)
        require_narrowing(links)
        # Another verifier may know the roots itself.
        checks_root = settings.roots or settings.verify == LOCAL
        if checks_root and links[0].delegator not in settings.roots:
            remedy = "Give the chain from its root on, or add the root to guardian.aps.roots."
            raise broken(links, 0, f"{links[0].delegator} is not a root. {remedy}")
        for index, message in enumerate(messages_of(links)):
            if problem := await self._signature_problem(links[index], message):
                raise broken(links, index, problem)
        if (delegation := settings.delegation(links[-1])).expired:
            raise broken(links, len(links) - 1, "it has expired. Have a new one signed.")
        return delegation

    async def _signature_problem(self, link: "Link", message: bytes) -> str | None:
        from covey.guard.grants.aps_keys import is_signed

        verify, seconds = self._settings.verify, self._config.settings.limits.call_timeout
        if verify == LOCAL:
            if (key := self._settings.keys.get(link.delegator)) is None:
                return f"{link.delegator} has no public key. Add it to guardian.aps.keys."
            if is_signed(message, link.signature, key):
                return None
            return (
                f"its signature is not by {link.delegator}, or the chain has changed since. "
                "Have it signed again."
            )
        name = verify if isinstance(verify, str) else getattr(verify, "__name__", "the verifier")
        try:
            async with asyncio.timeout(seconds):
                accepted = await self._ask(link.model_dump(), message)
        except Exception as error:
            why = self._config.secrets.redact(Failure.of(error).message)
            return f"{name} could not check its signature (see guardian.aps.verify): {why}"
        if accepted is True:
            return None
        return f"{name} did not accept its signature. Only an answer of true does."

    async def _ask(self, link: dict[str, Json], message: bytes) -> object:
        verify = self._settings.verify
        if isinstance(verify, str) and ":" not in verify:
            return await self._ask_server(verify, {"link": link, "message": message.decode()})
        function = pkgutil.resolve_name(verify) if isinstance(verify, str) else verify
        return await invoke(partial(function, link, message))

    async def _ask_server(self, name: str, arguments: dict[str, Json]) -> object:
        mcp = self._mcp
        servers = (each for each in mcp.names if name.startswith(f"{each}."))
        server = next(servers, name.partition(".")[0])
        tools = (mcp.tool(server, described) for described in await mcp.describe(server))
        offered = {tool.name: tool for tool in tools}
        if name not in offered:
            raise ConfigError(unknown("tool", name, offered))
        # This is not a step of a run, so there is no context, and no user for the server to ask.
        said = await offered[name].invoke(arguments, cast(Context, None))
        if isinstance(said, str):
            with contextlib.suppress(ValueError):
                said = decode(said)
        return said.get("valid") if isinstance(said, dict) else said
