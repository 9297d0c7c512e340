"""One connection to one server, from its start until it is lost or closed."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import anyio
from mcp import Client
from mcp.client import MCPMessage, SendNext
from mcp.shared.exceptions import MCPError, SessionNotFoundError
from mcp_types import (
    CONNECTION_CLOSED,
    HEADER_MISMATCH,
    METHOD_NOT_FOUND,
    CallToolResult,
    ElicitRequestParams,
    ElicitResult,
    InputRequiredResult,
    InputResponses,
    PaginatedResult,
    ReadResourceResult,
    Resource,
    ResourceTemplate,
    Tool,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from covey.execution.tool import Arguments
from covey.tools.mcp.attempt import Attempt, Fault, attempting, mute_libraries
from covey.tools.mcp.remote import Remote
from covey.tools.mcp.settings import McpServerSettings
from covey.tools.mcp.stdio import Stdio
from covey.types.errors import LoginRequired, ToolError
from covey.types.schema import explain
from covey.types.secrets import Secrets

logger = logging.getLogger("covey.mcp")
T = TypeVar("T")
Page = TypeVar("Page", bound=PaginatedResult)
Ask: TypeAlias = Callable[[ElicitRequestParams], Coroutine[Any, Any, ElicitResult]]

# Generous, since `uvx` and `npx` download a server before they start it.
START_SECONDS = 120
# For telling a remote server that its session is over.
CLOSE_SECONDS = 3
MAX_PAGES = 1000

# What the SDK says in place of an HTTP status.
_GENERIC_SDK_ERRORS = ("Server returned an error response", "Not Found", "Session terminated")


class Connection:
    """Each connection has its own task, since one task must enter and exit the SDK's client."""

    def __init__(
        self,
        name: str,
        settings: McpServerSettings,
        folder: Path,
        secrets: Secrets,
        on_closed: Callable[["Connection"], None],
    ) -> None:
        mute_libraries()
        self.usable = True
        """Once false, the connection finishes its current calls and then closes."""
        self._name = name
        self._secrets = secrets
        self._timeout = max(settings.timeout or 0, START_SECONDS)
        self._transport = (
            Stdio(settings, folder, secrets, self._close_when_idle)
            if settings.command
            else Remote(name, settings, secrets, self._close_when_idle, self._close)
        )
        self._client: Client | None = None
        self._failure = Fault("was closed before it had started")
        self._has_resources = False
        self._active_requests = 0
        self._askers: list[tuple[Ask, contextvars.Context]] = []
        self._start_finished = asyncio.Event()
        self._closing = asyncio.Event()
        self._scope = anyio.CancelScope()
        # An empty context, or the task would keep the first caller's context variables alive.
        self._task = asyncio.create_task(
            self._run(), name=f"mcp:{name}", context=contextvars.Context()
        )
        self._task.add_done_callback(lambda _: self._start_finished.set())
        self._task.add_done_callback(lambda _: on_closed(self))

    async def list_tools(self) -> list[Tool]:
        async def send(client: Client) -> list[Tool]:
            optional = client.server_capabilities.tools is None
            pages = await self._pages(client.list_tools, optional=optional)
            return list({tool.name: tool for page in pages for tool in page.tools}.values())

        return await self._request(send, has_effects=False)

    async def call_tool(
        self,
        name: str,
        arguments: Arguments,
        answers: InputResponses | None,
        state: str | None,
        *,
        ask: Ask,
        has_effects: bool,
    ) -> CallToolResult | InputRequiredResult:
        """One round of a call. `ask` answers what an older server asks meanwhile."""

        async def once(client: Client) -> CallToolResult | InputRequiredResult:
            return await client.session.call_tool(
                name,
                arguments,
                input_responses=answers,
                request_state=state,
                allow_input_required=True,
            )

        async def send(client: Client) -> CallToolResult | InputRequiredResult:
            try:
                return await once(client)
            except MCPError as error:
                if (
                    error.code != HEADER_MISMATCH
                    or client.protocol_version not in MODERN_PROTOCOL_VERSIONS
                ):
                    raise
            # The call was refused for its headers, which the SDK learns from the list of tools.
            await self._pages(client.list_tools, optional=False)
            return await once(client)

        with self._asking(ask):
            begun = answers is not None or state is not None
            return await self._request(send, has_effects=has_effects, begun=begun)

    async def has_resources(self) -> bool:
        """Many servers declare resources only because their SDK does so for all."""

        async def send(client: Client) -> bool:
            if client.server_capabilities.resources is None:
                return False
            async with asyncio.timeout(self._timeout):
                try:
                    if (page := await client.list_resources()).resources or page.next_cursor:
                        return True
                except MCPError as error:
                    if error.code != METHOD_NOT_FOUND:  # A server may have only templates.
                        raise
                return bool((await client.list_resource_templates()).resource_templates)

        # Asked at the start of each run, and a server with resources may be slow to list them.
        self._has_resources = self._has_resources or await self._request(send, has_effects=False)
        return self._has_resources

    async def list_resources(self) -> tuple[list[Resource], list[ResourceTemplate]]:
        async def send(client: Client) -> tuple[list[Resource], list[ResourceTemplate]]:
            fixed = await self._pages(client.list_resources, optional=True)
            templates = await self._pages(client.list_resource_templates, optional=True)
            return (
                [each for page in fixed for each in page.resources],
                [each for page in templates for each in page.resource_templates],
            )

        return await self._request(send, has_effects=False)

    async def read_resource(
        self, uri: str, answers: InputResponses | None, state: str | None, *, ask: Ask
    ) -> ReadResourceResult | InputRequiredResult:
        async def send(client: Client) -> ReadResourceResult | InputRequiredResult:
            return await client.session.read_resource(
                uri, input_responses=answers, request_state=state, allow_input_required=True
            )

        with self._asking(ask):
            return await self._request(send, has_effects=False)

    async def aclose(self) -> None:
        self._close()
        try:
            await asyncio.wait([self._task])
        except asyncio.CancelledError:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=CLOSE_SECONDS)
            raise

    @contextlib.contextmanager
    def _asking(self, ask: Ask) -> Iterator[None]:
        self._askers.append(asker := (ask, contextvars.copy_context()))
        try:
            yield
        finally:
            self._askers.remove(asker)

    async def _elicit(self, context: object, params: ElicitRequestParams) -> ElicitResult:
        """An older server does not say which call asks, and a guess could ask the wrong user."""
        if len(self._askers) != 1:
            logger.warning(
                "MCP server %s asked a question during %d calls, so it was cancelled",
                self._name,
                len(self._askers),
            )
            return ElicitResult(action="cancel")
        ask, variables = self._askers[0]
        # A task of its own, since the run cancels it, which must not close the connection.
        task = asyncio.create_task(ask(params), context=variables.copy())
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        return ElicitResult(action="cancel") if task.cancelled() else task.result()

    async def _pages(self, fetch: Callable[..., Awaitable[Page]], *, optional: bool) -> list[Page]:
        """Every page of a list. A server that lacks an `optional` list has no pages."""
        pages: list[Page] = []
        cursor = None
        async with asyncio.timeout(self._timeout):
            for _ in range(MAX_PAGES):
                try:
                    pages.append(await fetch(cursor=cursor))
                except MCPError as error:
                    if optional and error.code == METHOD_NOT_FOUND:
                        return []
                    raise
                if not (cursor := pages[-1].next_cursor):
                    return pages
        raise ToolError(f"has a list of over {MAX_PAGES} pages")

    async def _request(
        self, send: Callable[[Client], Awaitable[T]], *, has_effects: bool, begun: bool = False
    ) -> T:
        """`begun` says that the server has accepted an earlier round of the same call."""
        self._active_requests += 1
        try:
            await self._start_finished.wait()
            if self._client is None:
                fault = replace(self._failure, in_doubt=begun)
            else:
                with attempting(has_effects=has_effects) as attempt:
                    attempt.accepted = begun
                    try:
                        return await send(self._client)
                    except Exception as error:
                        fault = self._diagnose(error, attempt)
            # Raised out here so that the SDK's error, which can quote a URL, is not its context.
            if has_effects and fault.in_doubt:
                doubt = self._error(
                    Fault(f"{fault.what}. The call may or may not have taken effect")
                )
                raise ToolError(str(doubt), kind="unknown_outcome")
            raise self._error(fault)
        finally:
            self._active_requests -= 1
            if not self.usable:
                self._close_when_idle()

    async def _run(self) -> None:
        logger.debug("connecting to MCP server %s", self._name)
        transport = self._transport
        client = Client(
            transport.streams(),
            # SSE is older than the newer handshake, and its servers can hang up on it.
            mode="legacy" if isinstance(transport, Remote) and transport.is_sse else "auto",
            cache=None,
            elicitation_callback=self._elicit,
            middleware=[_complete_by_default],
            # By the time that a result fails its own schema, the effect has happened.
            validate_tool_results=False,
        )
        with attempting() as attempt:
            try:
                with self._scope:
                    self._scope.deadline = anyio.current_time() + self._timeout
                    async with client:
                        self._scope.deadline = float("inf")
                        self._client = client
                        self._start_finished.set()
                        await self._closing.wait()
                if not self._closing.is_set():
                    self._failure = Fault(f"did not start within {self._timeout:g} s")
                self._failure = attempt.fault or self._failure
            except Exception as error:
                self._failure = self._diagnose(error, attempt)
            finally:
                self.usable, self._client = False, None
                logger.debug("closed MCP server %s", self._name)

    def _close_when_idle(self) -> None:
        self.usable = False
        if not self._active_requests:
            self._close()

    def _close(self) -> None:
        self.usable = False
        if not self._closing.is_set():
            self._closing.set()
            if self._client is None:
                self._scope.cancel()
            else:
                self._scope.deadline = anyio.current_time() + CLOSE_SECONDS

    def _diagnose(self, error: BaseException, attempt: Attempt) -> Fault:
        """Describe the failure, and mark the connection unusable unless the server answered."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        lost = not isinstance(error, MCPError) or error.code == CONNECTION_CLOSED
        if isinstance(error, ValidationError):
            return Fault(f"sent an answer that is not valid MCP ({explain(error)})")
        if lost or attempt.fault:
            self.usable = False
        if isinstance(error, ToolError):
            return Fault(str(error))
        if isinstance(error, SessionNotFoundError):
            return Fault("has forgotten the session, and did nothing. Try again", in_doubt=False)
        said = "" if lost or str(error) in _GENERIC_SDK_ERRORS else str(error)
        if fault := attempt.fault:
            said = "" if fault.needs_login else said
            return replace(fault, what=f"{fault.what}. It said: {said}") if said else fault
        if not lost:
            return Fault(f"answered with an error: {error}", in_doubt=False)
        if isinstance(error, TimeoutError):
            return Fault(f"did not answer within {self._timeout:g} s")
        if isinstance(error, MCPError | anyio.ClosedResourceError | anyio.BrokenResourceError):
            return self._transport.loss()
        return Fault(f"could not be used ({type(error).__name__})")

    def _error(self, fault: Fault) -> ToolError:
        output = "" if self.usable else self._transport.last_output()
        message = f'MCP server "{self._name}" {fault.what.rstrip(".")}.{output}'
        return (LoginRequired if fault.needs_login else ToolError)(self._secrets.redact(message))


async def _complete_by_default(message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
    """The protocol takes a result without a type as complete, but the SDK refuses it."""
    result = await call_next(message)
    return {"resultType": "complete"} | result if message.method == "tools/call" else result
