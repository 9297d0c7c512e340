"""Finds the secrets in a server's settings."""

import base64
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote, unquote_plus

from covey.tools.mcp.settings import McpServerSettings
from covey.types.secrets import is_maskable_alone, is_plain_word

_CREDENTIAL = re.compile(
    r"(key|token|secret|passw(or)?d|passphrase|credential|cookie|authorization)s?([^a-z]|$)"
    r"|(^|[^a-z])(auth|pass|pwd|pat)$",
    re.IGNORECASE,
)
_NAMES_A_LOCATION = re.compile(r"[-_](file|path|dir|url|uri|endpoint)$|^pwd$", re.IGNORECASE)
# Hiding these values would blank ordinary words, such as application/json, in every result.
_HARMLESS = re.compile(
    r"accept(-.*)?|content-.*|user-agent|cache-control|connection|host|origin"
    r"|(.*[-_])?version|transport(type)?|format",
    re.IGNORECASE,
)
_USERINFO = re.compile(r"://(?P<user>[^/?#:\s]*)(?::(?P<password>\S*))?@")


def secrets_in(settings: McpServerSettings, env: Mapping[str, str]) -> Iterator[str]:
    yield from (each for each in _by_name(settings, env) if not is_plain_word(each))
    settings = settings.expanded(env)
    if oauth := settings.oauth:
        yield from (oauth.client_secret or "", oauth.private_key or "")
    for name, value in settings.headers.items():
        if not _HARMLESS.fullmatch(name):
            yield value
            yield from value.split()[1:]  # The token in "Bearer token".
            if name.lower() == "cookie":
                yield from (each.partition("=")[2] for each in value.split(";"))
    for flag, following in zip(settings.args, [*settings.args[1:], ""], strict=False):
        name, equals, value = flag.partition("=")
        if (equals or flag.startswith("-")) and _is_credential(name):
            yield value if equals else following
    for text in (settings.url or "", *settings.args, *settings.env.values()):
        yield from _in_userinfo(text)
    for pair in (settings.url or "").partition("?")[2].partition("#")[0].split("&"):
        name, equals, value = pair.partition("=")
        if not _HARMLESS.fullmatch(name):
            yield from (value, unquote_plus(value)) if equals else (name,)


def _by_name(settings: McpServerSettings, env: Mapping[str, str]) -> Iterator[str]:
    """The values of variables whose names suggest a credential."""
    for variable in settings.variables():
        if _is_credential(variable["name"]):
            yield env.get(variable["name"]) or variable["default"] or ""
    yield from (value for name, value in settings.expanded(env).env.items() if _is_credential(name))


def _is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name)) and not _NAMES_A_LOCATION.search(name)


def _in_userinfo(text: str) -> Iterator[str]:
    if found := _USERINFO.search(text):
        user, password = found["user"], found["password"] or ""
        # A user name without a password is a token, unless it is git@ or postgres@.
        if secret := password or (user if text.startswith("http") else ""):
            secret = secret if is_maskable_alone(secret) else found[0].removeprefix(":")
            yield from (secret, unquote(secret))
            # As HTTP sends it, and so as a server could quote it.
            yield base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
