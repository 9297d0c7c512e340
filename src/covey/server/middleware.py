"""The checks that every request passes before it reaches any route."""

import asyncio
import ipaddress
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from covey.server.access import Tokens
from covey.server.identity import (
    SAFE_METHODS,
    Identity,
    KeyNeeded,
    cookie_header,
    identify,
    path_of,
    sign_in,
)
from covey.server.problems import Refused
from covey.types.errors import CoveyError

HEALTH = "/healthz"
HOOKS = "/hooks/"
STATIC = "/static/"
# A client is dropped if it stops reading the response, or sending its body, for this long.
STALL_SECONDS = 30

_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class RequestGuard:
    """Checks the host, origin, credentials and body size, and sets `request.state.identity`."""

    def __init__(
        self,
        app: ASGIApp,
        tokens: Tokens,
        hosts: Sequence[str],
        max_bytes: int,
        explain: Callable[[Request, CoveyError], Response],
        wants_page: Callable[[Request], bool],
    ) -> None:
        self._app = app
        self._tokens = tokens
        self._hosts = ["localhost", "*.localhost", *(host.lower() for host in hosts)]
        self._max_bytes = max_bytes
        self._explain = explain
        self._wants_page = wants_page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        request, cookie = Request(scope, receive), None

        async def guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = list(message.get("headers", ()))
                headers = MutableHeaders(scope=message)
                headers.update({k: v for k, v in _HEADERS.items() if k not in headers})
                if cookie:
                    headers.append("set-cookie", cookie)
            if not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
            await send(message)
            if not deadline.expired():
                deadline.reschedule(None)

        app: ASGIApp = self._app
        try:
            if path_of(request).startswith(HOOKS) and request.method == "POST":
                # The route checks the request's signature, which no other site can make.
                receive = _replaying(await self._body(request), receive)
            elif path_of(request) != HEALTH or request.method not in SAFE_METHODS:
                self._require_own_site(request)
                request.state.identity = identity = await self._identify(request)
                if identity and identity.new_key:
                    cookie = cookie_header(request, identity.session)
                receive = _replaying(await self._body(request), receive)
        except CoveyError as refusal:
            app = self._explain(request, refusal)
        try:
            async with asyncio.timeout(None) as deadline:
                await app(scope, receive, guarded)
        except TimeoutError:
            if not deadline.expired():
                raise

    def _require_own_site(self, request: Request) -> None:
        """Refuse other sites. With DNS rebinding, the Host header still names the other site."""
        host = request.headers.get("host", "").lower()
        name = _hostname(host)
        if not (_is_address(name) or any(fnmatchcase(name, each) for each in self._hosts)):
            message = f'"{name}" is not among the names of this server. Add it to server.hosts.'
            raise Refused(403, "host", message)
        origin = request.headers.get("origin")
        if origin is not None and origin.lower().partition("://")[2] != host:
            raise Refused(403, "origin", "requests from other sites' pages are refused")

    async def _identify(self, request: Request) -> Identity | None:
        """Who is calling, or None if a browser asks for a static file with only its cookie."""
        sessions = request.state.service.sessions
        try:
            identity = await identify(request, self._tokens, sessions)
        except KeyNeeded:
            if path_of(request).startswith(STATIC) and request.method in SAFE_METHODS:
                return None
            raise
        has_url_token = request.method in SAFE_METHODS and request.query_params.get("token")
        if has_url_token and self._wants_page(request):
            return await sign_in(request, identity.caller, self._tokens, sessions)
        return identity

    async def _body(self, request: Request) -> bytes:
        limit = f"{self._max_bytes:,} bytes (limits.input_bytes)"
        too_large = Refused(413, "too_large", f"the request is over the limit of {limit}")
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and (len(declared) > 18 or int(declared) > self._max_bytes):
            raise too_large
        body, more = bytearray(), True
        while more:
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    message = await request.receive()
            except TimeoutError:
                message = {"type": "http.disconnect"}
            if message["type"] == "http.disconnect":
                raise Refused(408, "stalled", "the request's body did not arrive")
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > self._max_bytes:
                raise too_large
        return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return again


def _hostname(host: str) -> str:
    if "@" in host:
        return ""
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
