"""Logs a person in to a server, and out. Check the SDK's version before importing this."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence

from mcp.client.oauth import Challenge, OAuthError, authorize_in_browser

from covey.tools.mcp.oauth import reason_for, user_auth
from covey.tools.mcp.settings import McpServerSettings
from covey.types.errors import ConfigError, ToolError
from covey.types.secrets import Secrets

LOGIN_SECONDS = 300


class Login:
    def __init__(self, name: str, settings: McpServerSettings, secrets: Secrets) -> None:
        self._name, self._settings, self._secrets = name, settings, secrets

    async def start(
        self, scopes: Sequence[str], open_url: Callable[[str], Awaitable[object]]
    ) -> tuple[str, ...]:
        """Send a person to `open_url`'s address, store the tokens, and return the granted scopes.

        `scopes` are asked for in addition to those of the current login.
        """
        settings, oauth = self._settings, self._settings.oauth
        if oauth and not oauth.needs_person:
            raise ConfigError(
                f'MCP server "{self._name}" has client credentials, so needs no login.'
            )
        if not settings.may_use_oauth:
            raise ConfigError(
                f'MCP server "{self._name}" takes no login, since it has a command, or an '
                "Authorization header or a password of its own."
            )
        with self._explained("cannot log in to"):
            auth = user_auth(settings, self._secrets)
            if oauth and oauth.client_id and not oauth.issuer:
                issuer = (await auth.discover()).authorization_server.issuer
                auth = user_auth(settings, self._secrets, issuer)
            params = {"error": "insufficient_scope", "scope": " ".join(scopes)}
            challenge = Challenge(server_url=auth.server_url, params=params) if scopes else None
            await authorize_in_browser(auth, challenge, open_url=open_url, timeout=LOGIN_SECONDS)
            return (await auth.status()).scopes

    async def end(self) -> bool | None:
        """Delete the tokens, and return whether they were revoked too. None if there were none."""
        settings = self._settings
        if not settings.url:
            return None
        with self._explained("cannot log out of"):
            # Other oauth settings than those of the login would hide its tokens.
            stored = user_auth(McpServerSettings(url=settings.url), self._secrets)
            if await stored.get_tokens() is None:
                return None
            auth = stored
            if settings.oauth and settings.oauth.needs_person:
                with contextlib.suppress(ToolError):  # A mistake in them must not keep the login.
                    auth = user_auth(settings, self._secrets)
            return await auth.delete_tokens()

    @contextlib.contextmanager
    def _explained(self, failed: str) -> Iterator[None]:
        try:
            yield
        except (OAuthError, ToolError) as error:
            why = reason_for(error) if isinstance(error, OAuthError) else f"it {error}"
            message = f'{failed} MCP server "{self._name}": {why}.'
            raise ToolError(self._secrets.redact(message), kind="login") from None
