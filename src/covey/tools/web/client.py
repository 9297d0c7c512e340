"""One HTTP request, with no proxy, cookie or redirect."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING

from covey.guard.network import NetworkFilter
from covey.types.errors import ToolError
from covey.types.limits import MB
from covey.types.values import Json, clip

if TYPE_CHECKING:
    from aiohttp import ClientResponse

MAX_BODY_BYTES = 20 * MB
TIMEOUT_SECONDS = 60
# Real sites' content security policies are longer than aiohttp's 8 KB.
_MAX_HEADER_LENGTH = 64 * 1024


@contextlib.asynccontextmanager
async def request(
    url: str,
    *,
    peer: str,
    user_agent: str,
    headers: Mapping[str, str],
    params: Mapping[str, str | int] | None = None,
    body: Json = None,
    network_filter: NetworkFilter | None = None,
) -> AsyncIterator["ClientResponse"]:
    """POST `body`, or GET without one. Failures, also in reading, are `ToolError`s about `peer`."""
    import aiohttp

    try:
        async with (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    resolver=aiohttp.ThreadedResolver(),
                    socket_factory=network_filter.open_socket if network_filter else None,
                ),
                cookie_jar=aiohttp.DummyCookieJar(),
                trust_env=False,  # A proxy would connect to addresses without the network filter.
                timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
                max_field_size=_MAX_HEADER_LENGTH,
            ) as session,
            session.request(
                "GET" if body is None else "POST",
                url,
                params=params,
                json=body,
                headers={"User-Agent": user_agent, **headers},
                allow_redirects=False,
            ) as response,
        ):
            yield response
        return
    except (aiohttp.ClientError, OSError, ValueError) as error:
        problem = _describe_error(error)
    # Raised outside the handler: aiohttp's errors quote the URL and headers, which may hold a key.
    if network_filter:
        network_filter.raise_if_refused()
    raise ToolError(f"{peer} {problem}")


def _describe_error(error: Exception) -> str:
    import aiohttp

    match error:
        case TimeoutError():
            return f"did not finish answering in {TIMEOUT_SECONDS} s. Try again later."
        case aiohttp.ClientConnectorDNSError():
            return "was not found. Check the host's name, and that this machine is online."
        case aiohttp.ClientConnectorCertificateError():
            return f"has a certificate that is not trusted: {error.certificate_error}."
        case aiohttp.ClientSSLError():
            return "did not agree on a secure connection. Check that it serves https on that port."
        case aiohttp.ClientConnectorError():
            reason = clip(error.strerror or type(error.os_error).__name__, 200)
            return f"cannot be reached ({reason}). Check the address, or try again later."
        case ValueError():
            return "cannot be asked: the address or a header is malformed. Check how it is written."
        case _:
            return "sent an answer that is broken or cut short. Try again later."


async def read_body(response: "ClientResponse", peer: str) -> bytes:
    """The size limit applies to the decompressed bytes, and is checked while reading."""
    body = bytearray()
    async for piece in response.content.iter_chunked(64 * 1024):
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise ToolError(
                f"{peer} sent more than the limit of {MAX_BODY_BYTES // MB} MB. "
                "Look for a smaller page, or a part of this one."
            )
    return bytes(body)


def advice_to_wait(response: "ClientResponse") -> str:
    wait = response.headers.get("Retry-After", "")
    return f"Try again in {clip(wait, 20)} s." if wait.isdecimal() else "Try again later."
