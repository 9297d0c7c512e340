"""How this machine reaches a provider: through which proxy, and trusting which certificates."""

from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from ssl import SSLContext

    from aiohttp import ClientSession

CONNECT_SECONDS = 15
IDLE_SECONDS = 30
# The runtime limits calls in flight, so the connection pool must not add a second, hidden queue.
MAX_CONNECTIONS = 100_000
_MAX_HEADER_LENGTH = 64 * 1024


def session_for(address: str) -> Callable[[], "ClientSession"]:
    """Does the blocking setup, and returns a session factory to call on the event loop."""
    import aiohttp

    proxy = None if is_loopback(address) else proxy_for(address)
    trusted: SSLContext | bool = True
    if address.startswith("https:"):
        # Unlike aiohttp's default, this finds the system's certificates on macOS and any Linux.
        from httpx2 import create_ssl_context

        trusted = create_ssl_context()

    def session() -> "ClientSession":
        # No headers here: aiohttp would show them to the proxy.
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=MAX_CONNECTIONS, keepalive_timeout=IDLE_SECONDS, ssl=trusted
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            proxy=proxy,
            max_field_size=_MAX_HEADER_LENGTH,
        )

    return session


def is_loopback(address: str) -> bool:
    return urlsplit(address).hostname in ("127.0.0.1", "localhost", "::1")


def proxy_for(address: str) -> str | None:
    """The proxy that the environment or the system names for this address. This may block.

    aiohttp's `trust_env` would also send the credentials in `.netrc`.
    """
    from urllib.request import getproxies, proxy_bypass

    parts, proxies = urlsplit(address), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
