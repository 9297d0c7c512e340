"""OAuth for a server at a URL, on the SDK's client. Check the SDK's version before importing."""

import contextlib
import math
import re
import shlex
from collections.abc import AsyncGenerator

import httpx2
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters
from mcp.client.oauth import (
    AuthorizationRequiredError,
    OAuthApp,
    OAuthError,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    UserAuth,
    client_credentials,
)

from covey.guard.workspace import logins_folder
from covey.tools.mcp.attempt import Fault, current
from covey.tools.mcp.settings import McpServerSettings, OAuthSettings
from covey.tools.mcp.token_store import TokenStore
from covey.types.errors import ToolError
from covey.types.secrets import Secrets

# A server chooses the scopes, and they end up in a command that a person will paste.
_PLAIN_SCOPE = re.compile(r"\w[\w:./@+=-]{0,199}", re.ASCII)
_ADVICE = {
    "insecure_server_url": "Use an https url",
    "issuer_not_listed": "Check oauth.issuer",
    "invalid_client": "Check the client's id and credentials under oauth",
}
# These messages of the SDK name its own arguments, which a user of covey never sees.
_REWORDED = {
    "scopes= or select_scopes": "It needs a scope that oauth.scopes lacks",
    "assertion_provider failed": "oauth.private_key is not a PEM key that fits oauth.algorithm",
    "authorize_in_browser needs": (
        "oauth.redirect_uri must be on this machine and have a port, "
        "such as http://localhost:8765/callback"
    ),
}


def user_auth(settings: McpServerSettings, secrets: Secrets, issuer: str | None = None) -> UserAuth:
    """Sends and refreshes the tokens for this server's exact url. It never asks a person.

    `issuer` is the authorization server that a login has discovered.
    """
    url, oauth = settings.url or "", settings.oauth or OAuthSettings()
    try:
        app = OAuthApp(
            "covey",
            store=TokenStore(secrets),
            client_metadata_url=oauth.client_metadata_url,
            server_settings={url: _server_settings(oauth, oauth.issuer or issuer)},
        )
        return app.auth(url, user_id="local")
    except ValueError as error:
        raise ToolError(f"has oauth settings that cannot be used: {error}") from None


def _server_settings(oauth: OAuthSettings, issuer: str | None) -> ServerSettings:
    if (oauth.client_secret or oauth.private_key) and not oauth.issuer:
        # Otherwise the MCP server would choose who receives the credentials.
        raise ToolError(
            "has a client's credentials, but no oauth.issuer. "
            "Set it to the address of the authorization server that the client is registered with"
        )
    client = None
    if oauth.client_id and issuer:
        signer = oauth.private_key and SignedJWTParameters(
            issuer=oauth.client_id,
            subject=oauth.client_id,
            signing_key=oauth.private_key,
            signing_algorithm=oauth.algorithm,
        )
        client = RegisteredClient(
            issuer=issuer,
            client_id=oauth.client_id,
            client_secret=oauth.client_secret or None,
            assertion_provider=signer.create_assertion_provider() if signer else None,
        )
    return ServerSettings(
        client=client,
        issuer=oauth.issuer,
        grant=None if oauth.needs_person else client_credentials,
        scopes=oauth.scopes if oauth.needs_person else oauth.scopes or [],
        redirect_uri=oauth.redirect_uri,
        allow_fixed_redirect_uri=bool(oauth.redirect_uri),
    )


class NoRepeatAuth(httpx2.Auth):
    """The SDK resends a refused request with a renewed token. This stops that for an effect.

    A gateway may answer 401 after the tool has run, as when it passes on another service's answer.
    """

    def __init__(self, auth: UserAuth) -> None:
        self._auth = auth

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        attempt = current.get()
        is_effect = attempt is not None and attempt.has_effects and request.method == "POST"
        async with contextlib.aclosing(self._auth.async_auth_flow(request)) as flow:
            request = await anext(flow)
            while True:
                response = yield request
                try:
                    request = await flow.asend(response)
                except StopAsyncIteration:
                    return
                if is_effect:
                    raise _NotRepeated


class _NotRepeated(OAuthError):
    """An `OAuthError`, since the SDK closes the whole connection for any other."""


def fault_of(error: OAuthError, server: str, settings: McpServerSettings) -> Fault:
    if isinstance(error, _NotRepeated):
        what = "refused its token, which is now renewed. The call was not sent again. Try again"
        return Fault(what, in_doubt=False)
    if not isinstance(error, AuthorizationRequiredError):
        return Fault(f"could not be signed in to: {reason_for(error)}", in_doubt=False)
    words, what = ["covey", "mcp", "login", server], "needs a login"
    if error.challenge and error.challenge.insufficient_scope:
        what = "needs a login that allows more"
        for scope in filter(_PLAIN_SCOPE.fullmatch, error.challenge.scopes[:20]):
            words += ["--scope", scope]
    elif error.reason != "no_tokens":
        what = "no longer accepts its login"
    what += f". Run `{shlex.join(words)}`"
    if settings.headers and not settings.oauth and error.reason == "no_tokens":
        what += ", or check the credentials in its headers"
    return Fault(what, in_doubt=False, needs_login=True)


def reason_for(error: OAuthError) -> str:
    """The SDK's message, with advice about covey's settings in place of advice about the SDK's."""
    if isinstance(error, PreRegistrationRequiredError):
        return (
            f"{error.issuer} does not let clients register themselves. Register one there, and set "
            "oauth.client_id, oauth.redirect_uri and oauth.issuer"
        )
    if error.reason == "store_failed":
        return f"{logins_folder()} cannot be used ({error.__cause__}). Repair or delete it"
    for start, reworded in _REWORDED.items():
        if str(error).startswith(start):
            return reworded
    sentences = [each for each in str(error).split(". ") if "ServerSettings" not in each]
    advice = _ADVICE.get(error.reason) or _ADVICE.get(error.error_code or "")
    if error.retry_after:  # Until then the SDK repeats this error without asking the server.
        advice = advice or f"Try again in {math.ceil(error.retry_after)} s"
    return ". ".join([*sentences, advice] if advice else sentences)
