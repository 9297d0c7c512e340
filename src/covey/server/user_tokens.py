"""Verifies the JSON Web Tokens of end users (`server.jwt`)."""

import asyncio
import contextlib
import json
import logging
import math
import time
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from covey.execution.threads import invoke
from covey.models.connections import client_options, proxy_for
from covey.project.server import JwtSettings
from covey.server.access import Caller
from covey.server.problems import Refused
from covey.types.errors import ConfigError, CoveyError
from covey.types.feedback import END_USER
from covey.types.secrets import Secrets

if TYPE_CHECKING:
    from jwt import PyJWK

logger = logging.getLogger("covey")

MIN_SECRET_BYTES = 32
MAX_USER_LENGTH = 255
# Keys are fetched again after the first age. If that keeps failing, they expire at the second.
FRESH_SECONDS, USABLE_SECONDS = 300, 3600
# The least time between two fetches, however many tokens name an unknown key.
PAUSE_SECONDS = 10
FETCH_SECONDS = 5
_PUBLIC_ALGORITHMS = {"RSA": ("RS", "PS"), "EC": ("ES",), "OKP": ("Ed",)}
_MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError)


class UserTokens:
    def __init__(self, settings: JwtSettings, env: Mapping[str, str], secrets: Secrets) -> None:
        self._settings = settings
        self._keys = _KeySet(settings.jwks_url) if settings.jwks_url else None
        self._secret = env.get(settings.secret_env, "") if settings.secret_env else ""
        if not self._keys and len(self._secret.encode()) < MIN_SECRET_BYTES:
            raise ConfigError(
                f"server.jwt: {settings.secret_env} should be set to a secret of at least "
                f"{MIN_SECRET_BYTES} bytes. Make one with: openssl rand -hex 32"
            )
        secrets.add(self._secret)

    async def caller(self, token: str) -> Caller:
        import jwt

        try:
            claims = await self._claims(token)
            expires_at = float(claims["exp"])
        except jwt.ExpiredSignatureError:
            raise Refused(401, "token", "this token has expired") from None
        # PyJWT checks claims after the signature, so only a genuine token gets these reasons.
        except jwt.MissingRequiredClaimError as error:
            raise Refused(401, "token", f'this token has no "{error.claim}"') from None
        except jwt.InvalidAudienceError:
            raise Refused(401, "token", 'this token\'s "aud" is not server.jwt.audience') from None
        except jwt.InvalidIssuerError:
            raise Refused(401, "token", 'this token\'s "iss" is not server.jwt.issuer') from None
        except (jwt.PyJWTError, *_MALFORMED) as error:
            logger.debug("a user's token was refused: %r", error)
            raise Refused(401, "token", "this token is not valid") from None
        given = claims.get(self._settings.claim)
        user = str(given) if type(given) in (str, int) else ""
        if not (0 < len(user) <= MAX_USER_LENGTH and user.isprintable()):
            raise Refused(401, "token", f'this token names no user in "{self._settings.claim}"')
        agents = tuple(self._settings.agents)
        return Caller(END_USER + user, frozenset({"run"}), user, agents, expires_at)

    async def _claims(self, token: str) -> dict[str, Any]:
        """The key decides the algorithm. What the token says about that is never trusted."""
        import jwt

        key = self._keys and await self._keys.key(jwt.get_unverified_header(token).get("kid"))
        return jwt.decode(
            token,
            key or self._secret,
            algorithms=[key.algorithm_name if key else "HS256"],
            audience=self._settings.audience,
            issuer=self._settings.issuer,
            # A new token's `iat` is in the future if the issuer's clock is a little ahead.
            # PyJWT refuses a `sub` that is a number, and `caller` checks the user itself.
            options={"require": ["exp"], "verify_iat": False, "verify_sub": False},
        )


class _KeySet:
    def __init__(self, url: str) -> None:
        self._url = url
        self._keys: dict[str | None, PyJWK] = {}
        self._fetched_at = self._tried_at = -math.inf
        self._lock = asyncio.Lock()

    async def key(self, id: str | None) -> "PyJWK":
        """Raises `KeyError` if the issuer has no such key."""
        age = time.monotonic() - self._fetched_at
        is_usable = id in self._keys and age < USABLE_SECONDS
        if not is_usable or (age > FRESH_SECONDS and not self._lock.locked()):
            async with self._lock:
                if time.monotonic() - self._tried_at >= PAUSE_SECONDS:
                    await self._refresh()
        if time.monotonic() - self._fetched_at >= USABLE_SECONDS:
            raise Refused(503, "keys", "tokens cannot be checked at the moment. Try again shortly.")
        return self._keys[id]

    async def _refresh(self) -> None:
        import aiohttp

        try:
            options = client_options(await invoke(partial(proxy_for, self._url)))
            async with (
                asyncio.timeout(FETCH_SECONDS),
                aiohttp.ClientSession(**options) as client,
                client.get(self._url, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    raise ValueError(f"it answered with HTTP {response.status}")
                self._keys = _public_keys(json.loads(await response.read())["keys"])
            self._fetched_at = time.monotonic()
        except (aiohttp.ClientError, OSError, CoveyError, *_MALFORMED) as error:
            logger.warning("server.jwt.jwks_url cannot be read: %r", error)
        finally:
            self._tried_at = time.monotonic()


def _public_keys(listed: list[Any]) -> "dict[str | None, PyJWK]":
    """The usable signing keys by their ids. A token needs no id if there is only one key."""
    import jwt

    found: dict[str | None, PyJWK] = {}
    for each in listed:
        with contextlib.suppress(jwt.PyJWTError, NotImplementedError, *_MALFORMED):
            algorithms, key = _PUBLIC_ALGORITHMS[each["kty"]], jwt.PyJWK(each)
            if each.get("use", "sig") == "sig" and key.algorithm_name.startswith(algorithms):
                found[key.key_id] = key
    return {None: next(iter(found.values())), **found} if len(found) == 1 else found
