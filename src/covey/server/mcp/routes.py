"""MCP over HTTP. No state is kept between requests."""

import asyncio
import contextlib
import importlib
import sys

from fastapi import APIRouter, Request, Response
from starlette.types import Message, Receive, Scope, Send

from covey.server.access import Caller
from covey.server.depends import CanRun, ServiceDep
from covey.server.middleware import replaying
from covey.server.problems import Refused
from covey.server.service import Service
from covey.tools.mcp.sdk import require_sdk
from covey.types.errors import ToolError

_SERVER_MODULE = "covey.server.mcp.server"

router = APIRouter(include_in_schema=False)


def require_sdk_to_serve() -> None:
    try:
        require_sdk("serving MCP", instead="use the JSON API or A2A of `covey serve`")
    except ToolError as error:
        raise Refused(501, "unavailable", str(error)) from None


@router.api_route("/mcp", methods=["GET", "POST", "DELETE"])
async def mcp(request: Request, caller: CanRun, service: ServiceDep) -> Response:
    require_sdk_to_serve()
    if _SERVER_MODULE not in sys.modules:  # The import takes a second, and must not block runs.
        await asyncio.to_thread(importlib.import_module, _SERVER_MODULE)
    return _Exchange(service, caller, await request.body())


class _Exchange(Response):
    """Handles one request with a new MCP server that is bound to the caller."""

    def __init__(self, service: Service, caller: Caller, request_body: bytes) -> None:
        super().__init__()
        self._service, self._caller, self._request_body = service, caller, request_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
        from mcp_types.version import MODERN_PROTOCOL_VERSIONS

        from covey.server.mcp.server import Call, Tools, exact_request

        body, disconnected = self._request_body, False
        with contextlib.suppress(UnicodeError):  # The SDK reports the error.
            body = exact_request(body.decode("utf-8-sig")).encode()
        receive = replaying(body, receive)

        async def receive_noting_disconnect() -> Message:
            nonlocal disconnected
            message = await receive()
            disconnected |= message["type"] == "http.disconnect"
            return message

        def client_cancelled(call: Call) -> bool:
            """A disconnect cancels the call, except in older revisions of the protocol."""
            return disconnected and call.protocol_version in MODERN_PROTOCOL_VERSIONS

        server = Tools(self._service, self._caller, client_cancelled).server()
        # `RequestGuard` has checked the size, the Host and the Origin.
        manager = StreamableHTTPSessionManager(
            server, stateless=True, max_request_body_size=sys.maxsize
        )
        async with manager.run():
            await manager.handle_request(scope, receive_noting_disconnect, send)
