"""Where OAuth tokens are kept. Check the SDK's version before importing this module."""

import contextlib
import os

from mcp.client.oauth import FileOAuthStore, InMemoryOAuthStore, OAuthStore, StoredTokens, StoreKey
from pydantic import ValidationError

from covey.guard.workspace import logins_folder
from covey.types.secrets import Secrets


class TokenStore:
    """Keeps a person's login on disk, and makes each token a secret before the SDK can send it.

    The SDK's file is private to this user, and lets only one process at a time use a refresh token.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._folder = logins_folder()
        # A key would have to lie beside the file, so it would protect nothing.
        self._disk = FileOAuthStore(self._folder, encryption_key=None)
        self._memory = InMemoryOAuthStore()
        self._registered: str | None = None

    async def get(self, key: StoreKey, /) -> str | None:
        store = self._store_for(key)
        # Reading would create the folder, and most servers must work without a writable home.
        if store is self._disk and not os.path.lexists(self._folder):  # noqa: ASYNC240
            return None
        self._register_secrets(key, value := await store.get(key))
        return value

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        self._register_secrets(key, value)
        return await self._store_for(key).compare_and_set(key, expected, value, ttl)

    def _store_for(self, key: StoreKey) -> OAuthStore:
        """A token from client credentials can be asked for again, so it is never written down."""
        return self._memory if key.kind == "grant_tokens" else self._disk

    def _register_secrets(self, key: StoreKey, value: str | None) -> None:
        if value is None or value == self._registered or key.kind not in ("tokens", "grant_tokens"):
            return
        self._registered = value
        with contextlib.suppress(ValidationError):  # The SDK ignores such a value too.
            if tokens := StoredTokens.model_validate_json(value).tokens:
                client_secret = tokens.client.client_secret if tokens.client else None
                id_token = str(tokens.extra.get("id_token", ""))
                for secret in (tokens.access_token, tokens.refresh_token, id_token, client_secret):
                    self._secrets.add(secret)
