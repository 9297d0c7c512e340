"""A runtime's MCP servers, each connected when it is first used."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from covey.execution.context import Context
from covey.execution.tool import Arguments, Tool
from covey.tools.mcp import resources
from covey.tools.mcp.credentials import secrets_in
from covey.tools.mcp.results import (
    contents_for_model,
    description_of,
    raw,
    reason_of,
    value_for_model,
    value_of,
)
from covey.tools.mcp.sdk import require_sdk
from covey.tools.mcp.settings import McpServerSettings
from covey.types.errors import ToolError, unknown
from covey.types.schema import mismatch
from covey.types.secrets import Secrets
from covey.types.values import Json, plain

if TYPE_CHECKING:
    from covey.tools.mcp.connection import Connection
    from covey.tools.mcp.login import Login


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
            self._register_secrets(each)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._settings)

    async def describe(self, server: str) -> list[Json]:
        """The server's tools, each as the JSON that `tool` takes. Raises `ToolError`."""
        tools = [*map(description_of, await self._connection(server).list_tools())]
        with contextlib.suppress(ToolError):  # Its tools may work although its resources do not.
            if await self._connection(server).has_resources():
                taken = {each["name"] for each in tools}
                tools += [each for each in resources.TOOLS if each["name"] not in taken]
        described: list[Json] = self._secrets.mask(plain(tools))
        return described

    async def tool_names(self, server: str) -> list[str]:
        """The full names of the server's tools. Raises `ToolError`."""
        return [f"{server}.{each['name']}" for each in await self.describe(server)]

    def tool(self, server: str, described: Json) -> Tool:
        """The tool connects only when called, so a resume can rebuild it from the journal."""
        parameters = described["parameters"]

        def check(arguments: Arguments) -> None:
            if problem := _problem(_to_send(arguments, parameters), parameters):
                raise ToolError(f"bad arguments: {problem}", kind="arguments")

        settings = self._settings.get(server)
        return Tool(
            name=f"{server}.{described['name']}",
            description=described["description"],
            parameters=parameters,
            invoke=partial(self._call, server, described, by_model=False),
            invoke_for_model=partial(self._call, server, described, by_model=True),
            check=check,
            read_only=described["read_only"],
            idempotent=described["idempotent"],
            approval=described.get("destructive", False),  # Older journals lack the key.
            subject="uri" if described.get("method") == "resources/read" else None,
            timeout=settings.timeout if settings else None,
            untrusted=described.get("open_world", True) and not (settings and settings.trusted),
        )

    def login(self, server: str) -> "Login":
        """`server` is a name, or the url of a server that only Python code declares."""
        is_url = server not in self._settings
        if is_url and "://" not in server:
            problem = unknown("MCP server", server, self._settings)
            raise ToolError(f"{problem} For a server that only Python code declares, give its url.")
        settings = self._prepared(server, McpServerSettings(url=server) if is_url else None)

        from covey.tools.mcp.login import Login

        return Login(server, settings, self._secrets)

    async def aclose(self) -> None:
        """Close every connection, from any task. If cancelled, kill the servers without grace."""
        self._latest.clear()
        await asyncio.gather(*(connection.aclose() for connection in list(self._open)))

    async def _call(
        self, server: str, described: Json, arguments: Arguments, ctx: Context, *, by_model: bool
    ) -> object:
        connection, name = self._connection(server), described["name"]
        arguments = _to_send(arguments, described["parameters"])

        from covey.tools.mcp.elicitation import Questions

        questions = Questions(server, ctx, self._settings[server].timeout)
        ask, has_effects = questions.in_mid_call, not described["read_only"]
        # Each round looks for its connection, since the last may have closed during a question.
        match described.get("method"):
            case "resources/list":
                return resources.listing_of(*await connection.list_resources())
            case "resources/read":
                read = await questions.in_rounds(
                    lambda answers, state: self._connection(server).read_resource(
                        arguments["uri"], answers, state, ask=ask
                    )
                )
                return contents_for_model(read) if by_model else raw(read)["contents"]
        result = await questions.in_rounds(
            lambda answers, state: self._connection(server).call_tool(
                name, arguments, answers, state, ask=ask, has_effects=has_effects
            )
        )
        if result.is_error:
            raise ToolError(self._secrets.redact(f"{server}.{name} failed: {reason_of(result)}"))
        if by_model:
            return value_for_model(result)
        return raw(result) if self._settings[server].raw_results else value_of(result)

    def _connection(self, server: str) -> "Connection":
        # Nothing is awaited in here, so calls that arrive together share one connection.
        if (latest := self._latest.get(server)) and latest.usable:
            return latest
        settings = self._prepared(server)

        from covey.tools.mcp.connection import Connection

        connection = Connection(server, settings, self._folder, self._secrets, self._open.discard)
        self._latest[server] = connection
        self._open.add(connection)
        return connection

    def _prepared(
        self, server: str, settings: McpServerSettings | None = None
    ) -> McpServerSettings:
        """The settings with their variables filled in. Afterwards the SDK may be imported."""
        if (settings := settings or self._settings.get(server)) is None:
            raise ToolError(unknown("MCP server", server, self._settings))
        if unset := settings.unset(self._env):
            raise ToolError(
                f'MCP server "{server}" needs {" and ".join(unset)}, which is not set. '
                "Set it in the environment or in the project's .env file."
            )
        self._register_secrets(settings)
        require_sdk(f'MCP server "{server}"')
        return settings.expanded(self._env)

    def _register_secrets(self, settings: McpServerSettings) -> None:
        for secret in secrets_in(settings, self._env):
            self._secrets.add(secret)


def _to_send(arguments: Arguments, schema: Json) -> Arguments:
    """Models write null for an argument that they mean to leave out, which a schema may refuse."""
    nulls = {key for key, value in arguments.items() if value is None}
    if not (nulls and _problem(arguments, schema)):
        return arguments
    rest = {key: value for key, value in arguments.items() if key not in nulls}
    refused = {key for key in nulls if _problem(rest | {key: None}, schema | {"required": []})}
    refused -= {*schema.get("required", ())}
    return {key: value for key, value in arguments.items() if key not in refused}


def _problem(arguments: Arguments, schema: Json) -> str | None:
    try:
        return mismatch(arguments, schema)
    except Exception:  # The schema is broken, so the server must judge for itself.
        return None
