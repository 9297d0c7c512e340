"""A server at a URL, over Streamable HTTP or SSE."""

import contextlib
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

import anyio
import httpx2
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from covey.tools.mcp.attempt import Fault, current
from covey.tools.mcp.oauth import NoRepeatAuth, fault_of, user_auth
from covey.tools.mcp.settings import McpServerSettings
from covey.types.errors import ToolError
from covey.types.limits import MB
from covey.types.secrets import Secrets

MAX_MESSAGE_LENGTH = 256 * MB
CONNECT_SECONDS = 30

_ADVICE = {
    401: "Check the credentials in its headers",
    403: "Check the credentials in its headers",
    404: "Check its url and type",
    405: "Check its url and type",
}


class Remote:
    """Calls `ended` when the stream ends, and `stalled` when SSE fails with callers waiting."""

    def __init__(
        self,
        name: str,
        settings: McpServerSettings,
        secrets: Secrets,
        ended: Callable[[], None],
        stalled: Callable[[], None],
    ) -> None:
        self._name, self._settings, self._secrets = name, settings, secrets
        self._url = settings.url or ""
        self._headers = {name: value.strip() for name, value in settings.headers.items()}
        self._ended = ended
        self._stalled = stalled
        path = re.split(r"[?#]", self._url)[0].rstrip("/")
        self.is_sse = settings.type == "sse" if settings.type else path.endswith("/sse")

    def loss(self) -> Fault:
        return Fault("closed the connection")

    def last_output(self) -> str:
        return ""

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        self._check()
        async with self._transport() as (source, outgoing), anyio.create_task_group() as group:
            sink, incoming = anyio.create_memory_object_stream[Any]()

            async def forward() -> None:
                # Only to notice the end: an idle SSE connection has nobody else waiting on it.
                with (
                    sink,
                    contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError),
                ):
                    async for message in source:
                        await sink.send(message)
                self._ended()

            with sink, incoming:
                group.start_soon(forward)
                yield incoming, outgoing
                group.cancel_scope.cancel()

    def _check(self) -> None:
        """The HTTP client's own complaints would quote the values."""
        try:
            url = httpx2.URL(self._url)
        except httpx2.InvalidURL:
            url = httpx2.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise ToolError("has a url that is not valid. Write it as https://host/path")
        for name, value in self._headers.items():
            if not re.fullmatch(r"[\t -~]*", value):
                raise ToolError(f"has a line break or a non-ASCII character in its header {name}")

    def _client(self, failed: Callable[[], None]) -> "_Client":
        settings = self._settings
        auth = NoRepeatAuth(user_auth(settings, self._secrets)) if settings.may_use_oauth else None
        return _Client(self._headers, auth, lambda e: fault_of(e, self._name, settings), failed)

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        if self.is_sse:
            # After one failed POST the SDK stops sending, and leaves every caller waiting.
            async with sse_client(
                self._url,
                httpx_client_factory=lambda *_, **__: self._client(self._stalled),
                max_sse_event_size=MAX_MESSAGE_LENGTH,
            ) as streams:
                yield streams
            return
        async with (
            self._client(lambda: None) as client,
            streamable_http_client(
                self._url,
                http_client=client,
                max_sse_event_size=MAX_MESSAGE_LENGTH,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


class _Client(httpx2.AsyncClient):
    """Tells the current attempt why its request failed."""

    def __init__(
        self,
        headers: dict[str, str],
        auth: httpx2.Auth | None,
        oauth_fault: Callable[[OAuthError], Fault],
        failed: Callable[[], None],
    ) -> None:
        # Middleware limits how long a call takes, and how many are made at once.
        super().__init__(
            headers=headers,
            auth=auth,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        )
        self._oauth_fault, self._failed = oauth_fault, failed

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        # Only the host is ever shown: some services put their key in the path.
        where = request.url.netloc.decode()
        try:
            response = await super().send(request, **options)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            why = str(error) or "timed out"
            self._report(request, Fault(f"cannot be reached at {where} ({why})", in_doubt=False))
            raise
        except httpx2.RequestError as error:
            self._report(request, Fault(f"dropped the connection ({type(error).__name__})"))
            raise
        except OAuthError as error:
            self._report(request, self._oauth_fault(error))
            raise
        fault = None
        if (status := response.status_code) >= 400:
            advice = f". {_ADVICE[status]}" if status in _ADVICE else ""
            answer = f"answered HTTP {status} {httpx2.codes.get_reason_phrase(status)}".strip()
            fault = Fault(answer + advice, in_doubt=status >= 500)
        self._report(request, fault, accepted=response.is_success)
        return response

    def _report(
        self, request: httpx2.Request, fault: Fault | None, *, accepted: bool = False
    ) -> None:
        # Requests that end a session or listen to it do not belong to any attempt.
        is_background = request.method != "POST" and "mcp-session-id" in request.headers
        if (attempt := current.get()) and not is_background:
            attempt.fault = replace(fault, in_doubt=True) if fault and attempt.accepted else fault
            attempt.accepted |= accepted
            if fault:
                self._failed()
