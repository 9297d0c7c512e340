"""Sends a request's bytes to a provider, and reads the events of the reply."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from covey.models.connections import Proxy, is_loopback, proxy_for, session_for
from covey.models.endpoints import Endpoint, endpoint_of
from covey.models.failures import ProviderError
from covey.models.framing import AwsEvents, Framing, ServerSentEvents, parse
from covey.models.openai_sdk import OpenAISdk
from covey.models.providers import Provider
from covey.system.collector import importing
from covey.types.limits import MB
from covey.types.secrets import Secrets
from covey.types.values import Json

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

# How long a finished reply may take to end its response, which frees the connection for reuse.
LINGER_SECONDS = 0.5
MAX_SMALL_BODY_BYTES = MB
_preparing = threading.Lock()


class Transport:
    def __init__(self, provider: Provider, env: Mapping[str, str], secrets: Secrets) -> None:
        self.sdk = OpenAISdk(provider, secrets)
        self._provider = provider
        self._env = env
        self._opening = asyncio.Lock()
        self._proxy: Proxy | None = None
        self._connection: tuple[Endpoint, ClientSession] | None = None

    async def post(
        self, path: str, body: bytes | None, headers: dict[str, str]
    ) -> "ClientResponse":
        """Return once a successful response starts. The caller releases it. No `body` means GET."""
        endpoint, session = self._connection or await self._open()
        url = endpoint.url(path)
        signed = await endpoint.signed(url, headers, body or b"")
        try:
            # A redirect would take the key to another host.
            response = await session.request(
                "GET" if body is None else "POST",
                url,
                data=body,
                headers=signed,
                allow_redirects=False,
            )
        except Exception as error:
            raise self._unreachable(error) from None
        if response.status < 300:
            return response
        async with response:
            raise ProviderError(await _small_body(response), response.status, response.headers)

    async def json(self, path: str, body: bytes | None) -> Json:
        async with await self.post(path, body, {}) as response:
            return await _small_body(response)

    async def read(self, response: "ClientResponse", take: Callable[[Json], bool]) -> None:
        """Pass each event to `take`, until `take` returns True or the response ends."""
        is_aws = "amazon.eventstream" in response.headers.get("content-type", "")
        framing: Framing = AwsEvents() if is_aws else ServerSentEvents()
        while chunk := await _next_chunk(response):
            if any(map(take, framing.feed(chunk))):
                break
        else:
            for event in framing.end():
                take(event)
        if chunk and not response.content.is_eof():
            with suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    while await _next_chunk(response):
                        pass

    async def aclose(self) -> None:
        connection, self._connection = self._connection, None
        try:
            await self.sdk.aclose()
        finally:
            if connection:
                await connection[1].close()

    async def _open(self) -> tuple[Endpoint, "ClientSession"]:
        async with self._opening:
            if self._connection is None:
                # Imports and certificates take a while, which other runs should not wait for.
                endpoint, session = await asyncio.to_thread(self._prepare)
                self._connection = endpoint, session()
        return self._connection

    def _prepare(self) -> tuple[Endpoint, Callable[[], "ClientSession"]]:
        try:
            with _preparing, importing():
                endpoint = endpoint_of(self._provider, self._env)
                self._proxy = None if is_loopback(endpoint.address) else proxy_for(endpoint.address)
                return endpoint, session_for(endpoint.address, self._proxy)
        except Exception as error:
            raise ProviderError(f"cannot set up its client: {error}", 400) from None

    def _unreachable(self, cause: BaseException) -> ProviderError:
        provider = self._provider
        advice = "Check your connection"
        if provider.name == "ollama":
            advice = "Start it with `ollama serve`"
        elif provider.has_custom_url:
            advice = "Check that the server is running at that address"
        where, why = provider.address or provider.name, str(cause) or type(cause).__name__
        if proxy := self._proxy:
            where += f" through the proxy {proxy.address}"
            advice, why = f"Check the proxy, or {proxy.variable}", proxy.without_login(why)
        return ProviderError(f"cannot reach {where} ({why}). {advice}")


async def _next_chunk(response: "ClientResponse") -> bytes:
    """Empty at the end or on a broken connection. The `Reader` knows if the reply is complete."""
    try:
        return await response.content.readany()
    except Exception:
        return b""


async def _small_body(response: "ClientResponse") -> Json:
    body = b""
    while len(body) < MAX_SMALL_BODY_BYTES and (chunk := await _next_chunk(response)):
        body += chunk
    try:
        return parse(body)
    except ValueError:
        is_page = body.lstrip().startswith(b"<")
        text = "" if is_page else body.decode(errors="replace")
        return text or response.reason or "no reason given"
