"""A runtime's MCP servers, each connected when it is first used."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from covey.execution.context import Context
from covey.execution.tool import Arguments, Tool
from covey.tools.mcp.credentials import secrets_in
from covey.tools.mcp.results import description_of, text_of, value_of
from covey.tools.mcp.sdk import require_sdk
from covey.tools.mcp.settings import McpServerSettings
from covey.types.errors import ToolError, unknown
from covey.types.schema import mismatch
from covey.types.secrets import Secrets
from covey.types.values import Json, as_text, plain

if TYPE_CHECKING:
    from covey.tools.mcp.connection import Connection


class McpServers:
    """For one event loop. Nothing is started until a server is described or a tool is called."""

    def __init__(
        self,
        settings: Mapping[str, McpServerSettings],
        env: Mapping[str, str],
        secrets: Secrets,
        folder: Path,
    ) -> None:
        self._settings = dict(settings)
        self._env = env
        self._secrets = secrets
        self._folder = folder
        self._latest: dict[str, Connection] = {}
        self._open: set[Connection] = set()
        for each in self._settings.values():
            self._learn_secrets(each)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._settings)

    async def describe(self, server: str) -> list[Json]:
        """The server's tools, each as the JSON that `tool` takes. Raises `ToolError`."""
        tools = await self._connection(server).list_tools()
        described: list[Json] = self._secrets.mask(plain([*map(description_of, tools)]))
        return described

    def tool(self, server: str, described: Json) -> Tool:
        """The tool connects only when called, so a resume can rebuild it from the journal."""
        name, parameters = described["name"], described["parameters"]
        read_only = described["read_only"]

        def check(arguments: Arguments) -> None:
            try:
                problem = mismatch(arguments, parameters)
            except Exception:  # The schema is broken, so the server must judge for itself.
                return
            if problem:
                raise ToolError(f"bad arguments: {problem}", kind="arguments")

        async def invoke(arguments: Arguments, _: Context) -> Json:
            connection = self._connection(server)
            result = await connection.call_tool(name, arguments, has_effects=not read_only)
            if result.is_error:
                said = text_of(result) or as_text(result.structured_content or "no reason given")
                raise ToolError(self._secrets.redact(f"{server}.{name} failed: {said}"))
            return value_of(result)

        settings = self._settings.get(server)
        return Tool(
            name=f"{server}.{name}",
            description=described["description"],
            parameters=parameters,
            invoke=invoke,
            check=check,
            read_only=read_only,
            idempotent=described["idempotent"],
            approval=described.get("destructive", False),  # Older journals lack the key.
            timeout=settings.timeout if settings else None,
        )

    async def aclose(self) -> None:
        """Close every connection, from any task. If cancelled, kill the servers without grace."""
        self._latest.clear()
        await asyncio.gather(*(connection.aclose() for connection in list(self._open)))

    def _connection(self, server: str) -> "Connection":
        # Nothing is awaited in here, so calls that arrive together share one connection.
        if (latest := self._latest.get(server)) and latest.usable:
            return latest
        if server not in self._settings:
            raise ToolError(unknown("MCP server", server, self._settings))
        settings = self._settings[server]
        if unset := settings.unset(self._env):
            raise ToolError(
                f'MCP server "{server}" needs {" and ".join(unset)}, which is not set. '
                "Set it in the environment or in the project's .env file."
            )
        self._learn_secrets(settings)
        require_sdk(f'MCP server "{server}"')

        from covey.tools.mcp.connection import Connection

        connection = Connection(
            server, settings.expanded(self._env), self._folder, self._secrets, self._open.discard
        )
        self._latest[server] = connection
        self._open.add(connection)
        return connection

    def _learn_secrets(self, settings: McpServerSettings) -> None:
        for secret in secrets_in(settings, self._env):
            self._secrets.add(secret)
