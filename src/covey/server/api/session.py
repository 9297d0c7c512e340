"""Signing out."""

from fastapi import APIRouter, Request, Response

from covey.server.depends import ServiceDep
from covey.server.identity import cookie_header
from covey.types.errors import ConfigError

router = APIRouter(tags=["project"])


@router.delete("/session", status_code=204)
async def sign_out(request: Request, response: Response, service: ServiceDep) -> None:
    """Ends the browser's session, and its event streams. The token stays valid."""
    if (session := request.state.identity.session) is None:
        raise ConfigError("only a browser has a session to end. To revoke a token, replace it.")
    await service.sessions.end(session)
    service.feed.changed()
    response.headers["set-cookie"] = cookie_header(request, None)
