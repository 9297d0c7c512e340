"""Finds out who sent a request: the holder of a token, or a browser that has signed in."""

import hmac
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response

from covey.server.access import Caller, Tokens
from covey.server.problems import Refused
from covey.server.sessions import SESSION_SECONDS, Session, Sessions
from covey.server.user_tokens import UserTokens
from covey.types.values import digest

KEY_HEADER = "covey-session-key"
SAFE_METHODS = ("GET", "HEAD")
_PROTOCOLS = ("/mcp", "/a2a/", "/.well-known/", "/v1/", "/ag-ui/", "/ai-sdk/")
_HINT = (
    "Open the address that `covey serve` printed, or send the header Authorization: Bearer TOKEN."
)


class KeyNeeded(Refused):
    """The request has a session's cookie without its key, as when a browser follows a link."""

    def __init__(self) -> None:
        super().__init__(401, "token", f"a cookie alone is not enough. {_HINT}")


@dataclass(frozen=True, slots=True)
class Identity:
    caller: Caller
    session: Session | None = None
    new_key: str | None = None
    """Set when this request signs in. The response hands the key to the page."""


async def identify(
    request: Request, tokens: Tokens, sessions: Sessions, users: UserTokens | None
) -> Identity:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    url_token = request.query_params.get("token") if request.method in SAFE_METHODS else None
    if url_token or scheme.lower() == "bearer":
        caller = tokens.caller((url_token or bearer).strip())
        if caller is None and users and not url_token:  # A user's token never signs a browser in.
            caller = await users.caller(bearer.strip())
        if caller is None:
            raise Refused(401, "token", f"this token is not valid. {_HINT}")
        return Identity(caller)

    is_for_programs = path_of(request).startswith(_PROTOCOLS)
    session = None if is_for_programs else await _session_of(request, sessions)
    if session is None or (key := tokens.session_key(session.name, session.id)) is None:
        raise Refused(401, "token", f"a token is needed. {_HINT}")
    if (given := request.headers.get(KEY_HEADER)) is None:
        raise KeyNeeded
    if not hmac.compare_digest(given.encode(), key.encode()):
        raise Refused(401, "token", f"this session has ended. {_HINT}")
    return Identity(tokens.named(session.name), session)


async def sign_in(request: Request, caller: Caller, tokens: Tokens, sessions: Sessions) -> Identity:
    """A browser has one session at a time, so that signing out leaves none behind."""
    session = await _session_of(request, sessions)
    if session and session.name != caller.name:
        await sessions.end(session)
        session = None
    session = session or await sessions.begin(caller.name)
    return Identity(caller, session, tokens.session_key(caller.name, session.id))


def cookie_header(request: Request, session: Session | None) -> str:
    """The `Set-Cookie` value that sets the session's cookie, or removes it if `session` is None."""
    (holder := Response()).set_cookie(
        _cookie_name(request),
        session.id if session else "",
        SESSION_SECONDS if session else 0,
        path=request.scope.get("root_path") or "/",
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="lax",
    )
    return holder.headers["set-cookie"]


def path_of(request: Request) -> str:
    """The request's path, without the prefix at which the server is mounted."""
    return str(request.scope["path"]).removeprefix(request.scope.get("root_path", ""))


async def _session_of(request: Request, sessions: Sessions) -> Session | None:
    id = request.cookies.get(_cookie_name(request))
    return await sessions.find(id) if id else None


def _cookie_name(request: Request) -> str:
    # Cookies ignore ports, so two servers on one machine must not use the same name.
    return f"covey-{digest([request.headers.get('host'), request.scope.get('root_path', '')], 4)}"
