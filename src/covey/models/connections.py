"""How this machine reaches a provider: through which proxy, and trusting which certificates."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from covey.types.errors import ConfigError

if TYPE_CHECKING:
    from ssl import SSLContext

    from aiohttp import ClientSession

CONNECT_SECONDS = 15
IDLE_SECONDS = 30
# The runtime limits calls in flight, so the connection pool must not add a second, hidden queue.
MAX_CONNECTIONS = 100_000
_MAX_HEADER_LENGTH = 64 * 1024
_SCHEMES = ("http", "https", "socks4", "socks4a", "socks5", "socks5h")
SOCKS_PORT = 1080


@dataclass(frozen=True, slots=True)
class Proxy:
    url: str = field(repr=False)
    variable: str
    """The environment variable that names the proxy."""

    @property
    def is_socks(self) -> bool:
        return self.url.startswith("socks")

    @property
    def address(self) -> str:
        """The URL without a login."""
        return self.without_login(self.url)

    def without_login(self, text: str) -> str:
        login = urlsplit(self.url).netloc.rpartition("@")[0]
        return text.replace(f"{login}@", "") if login else text


def client_options(proxy: Proxy | None, **connector: Any) -> dict[str, Any]:
    """The keywords of an aiohttp session that uses `proxy`. Call this on the event loop."""
    import aiohttp

    if not (proxy and proxy.is_socks):
        return {"connector": aiohttp.TCPConnector(**connector), "proxy": proxy and proxy.url}
    from aiohttp_socks import ProxyConnector

    scheme, _, rest = proxy.url.partition("://")
    resolves = scheme in ("socks4a", "socks5h")  # The proxy looks up host names itself.
    return {
        "connector": ProxyConnector.from_url(f"{scheme[:6]}://{rest}", rdns=resolves, **connector)
    }


def session_for(address: str, proxy: Proxy | None) -> Callable[[], "ClientSession"]:
    """Does the blocking setup, and returns a session factory to call on the event loop."""
    import aiohttp

    trusted: SSLContext | bool = True
    if address.startswith("https:"):
        # Unlike aiohttp's default, this finds the system's certificates on macOS and any Linux.
        from httpx2 import create_ssl_context

        trusted = create_ssl_context()

    def session() -> "ClientSession":
        # No headers here: aiohttp would show them to the proxy.
        return aiohttp.ClientSession(
            **client_options(
                proxy, limit=MAX_CONNECTIONS, keepalive_timeout=IDLE_SECONDS, ssl=trusted
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            max_field_size=_MAX_HEADER_LENGTH,
        )

    return session


def is_loopback(address: str) -> bool:
    return urlsplit(address).hostname in ("127.0.0.1", "localhost", "::1")


def proxy_for(address: str) -> Proxy | None:
    """The proxy that the environment or the system names for this address. This may block.

    aiohttp's `trust_env` would also send the credentials in `.netrc`, and knows no SOCKS.
    """
    from urllib.request import getproxies, proxy_bypass

    parts, proxies = urlsplit(address), getproxies()
    key = parts.scheme if proxies.get(parts.scheme) else "all"
    exempt = proxy_bypass(parts.netloc.rpartition("@")[2])
    if not proxies.get(key) or exempt or _in_networks(parts.hostname or "", proxies.get("no", "")):
        return None
    scheme, _, rest = proxies[key].rpartition("://")
    scheme, variable = scheme.lower() or "http", f"{key.upper()}_PROXY"
    if scheme not in _SCHEMES:
        raise ConfigError(f"{variable} should start with one of: {', '.join(_SCHEMES)}")
    if scheme.startswith("socks") and not re.search(r":\d+$", rest := rest.rstrip("/")):
        rest += f":{SOCKS_PORT}"
    return Proxy(f"{scheme}://{rest}", variable)


def _in_networks(host: str, no_proxy: str) -> bool:
    """Whether `host` is an IP address in a network that NO_PROXY lists, such as 10.0.0.0/8."""
    for entry in no_proxy.replace(",", " ").split():
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry, strict=False):
                return True
    return False
