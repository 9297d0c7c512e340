"""The checks that every request passes before it reaches any route."""

import asyncio
import ipaddress
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from urllib.parse import urlsplit

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from covey.server.access import USER_ROUTES, Tokens
from covey.server.identity import (
    SAFE_METHODS,
    Identity,
    KeyNeeded,
    cookie_header,
    identify,
    path_of,
    sign_in,
)
from covey.server.pages.rendering import error_response, wants_page
from covey.server.problems import Refused
from covey.server.user_tokens import UserTokens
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
        app: FastAPI,
        tokens: Tokens,
        users: UserTokens | None,
        hosts: Sequence[str],
        max_bytes: int,
    ) -> None:
        self._app = app
        self._tokens, self._users = tokens, users
        self._hosts = ["localhost", "*.localhost", *(host.lower() for host in hosts)]
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        request, cookie = Request(scope, receive), None
        cors = _cors_headers(request)

        async def guarded_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = list(message.get("headers", ()))
                headers = MutableHeaders(scope=message)
                headers.update({k: v for k, v in _HEADERS.items() if k not in headers})
                headers.update(cors)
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
                receive = replaying(await self._body(request), receive)
            elif cors and request.method == "OPTIONS":
                self._require_own_host(request)
                app = _preflight(request)
            elif path_of(request) != HEALTH or request.method not in SAFE_METHODS:
                self._require_own_host(request)
                _require_known_origin(request, is_listed=bool(cors))
                request.state.identity = identity = await self._identify(request)
                if identity and identity.new_key:
                    cookie = cookie_header(request, identity.session)
                receive = replaying(await self._body(request), receive)
        except CoveyError as refusal:
            app = error_response(request, refusal)
        try:
            async with asyncio.timeout(None) as deadline:
                await app(scope, receive, guarded_send)
        except TimeoutError:
            if not deadline.expired():
                raise

    def _require_own_host(self, request: Request) -> None:
        """With DNS rebinding, the Host header still names the other site."""
        name = _hostname(request.headers.get("host", "").lower())
        if not (_is_address(name) or any(fnmatchcase(name, each) for each in self._hosts)):
            message = f'"{name}" is not among the names of this server. Add it to server.hosts.'
            raise Refused(403, "host", message)

    async def _identify(self, request: Request) -> Identity | None:
        """Who is calling, or None if a browser asks for a static file with only its cookie."""
        sessions = request.state.service.sessions
        try:
            identity = await identify(request, self._tokens, sessions, self._users)
        except KeyNeeded:
            if path_of(request).startswith(STATIC) and request.method in SAFE_METHODS:
                return None
            raise
        if identity.caller.user is not None and self._route_of(request) not in USER_ROUTES:
            identity.caller.refuse_user("use this route")
        has_url_token = request.method in SAFE_METHODS and request.query_params.get("token")
        if has_url_token and wants_page(request):
            return await sign_in(request, identity.caller, self._tokens, sessions)
        return identity

    def _route_of(self, request: Request) -> str | None:
        """The route that will answer, so that a new `/runs/export` is not taken for `/runs/{}`."""
        for methods, pattern, template in self._routes:
            if (not methods or request.method in methods) and pattern.match(path_of(request)):
                return f"{request.method} {template}"
        return None

    @cached_property
    def _routes(self) -> list[tuple[set[str] | None, re.Pattern[str], str]]:
        return [
            (each.methods, compile_path(each.path)[0], re.sub(r"{[^}]*}", "{}", each.path))
            for each in iter_route_contexts(self._app.routes)
            if each.path
        ]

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


def _require_known_origin(request: Request, *, is_listed: bool) -> None:
    origin, host = request.headers.get("origin"), request.headers.get("host", "")
    if origin is None or origin.lower().partition("://")[2] == host.lower():
        return
    if not is_listed:
        advice = "To allow a site, list it under server.origins in covey.yaml."
        raise Refused(403, "origin", f"requests from other sites' pages are refused. {advice}")
    scheme = request.headers.get("authorization", "").partition(" ")[0]
    if scheme.lower() != "bearer" or "token" in request.query_params:
        raise Refused(403, "origin", "another site's page must send Authorization: Bearer TOKEN")


def _cors_headers(request: Request) -> dict[str, str]:
    """Empty unless the origin is in `server.origins`. Credentials (cookies) are never allowed."""
    origin = request.headers.get("origin", "")
    if origin not in request.state.service.settings.origins:
        return {}
    return {
        "access-control-allow-origin": origin,
        "access-control-expose-headers": "*",
        "vary": "origin",
    }


def _preflight(request: Request) -> Response:
    """Any header may be sent, since chat clients add their own."""
    headers = {
        "access-control-allow-methods": "GET, POST, PUT, PATCH, DELETE",
        "access-control-allow-headers": request.headers.get("access-control-request-headers", ""),
        "access-control-max-age": "600",
    }
    return Response(status_code=204, headers=headers)


def replaying(body: bytes, receive: Receive) -> Receive:
    """Gives the app a body that has been read already, and then the client's later messages."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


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
