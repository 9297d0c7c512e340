"""OpenAI's own client, for an adapter that uses more of the API than the model loop does."""

import asyncio
import logging
import os
from importlib import import_module
from typing import Any

from covey.models.connections import CONNECT_SECONDS, MAX_CONNECTIONS, is_loopback, proxy_for
from covey.models.endpoints import Endpoint
from covey.models.providers import Provider, parse_headers
from covey.types.secrets import Secrets

_LOGGERS = ("httpx", "httpx2", "openai._base_client")


class OpenAISdk:
    def __init__(self, provider: Provider, secrets: Secrets) -> None:
        self._provider = provider
        self._secrets = secrets
        self._opening = asyncio.Lock()
        self._client: Any = None
        self._headers: dict[str, Any] = {}

    async def client(self) -> tuple[Any, dict[str, Any]]:
        """The client, and the keywords that each of its calls must be given."""
        async with self._opening:
            if self._client is None:
                # The import takes a second or two, which other runs should not wait for.
                await asyncio.to_thread(self._open)
        return self._client, {"extra_headers": self._headers, "extra_query": self._provider.query}

    async def aclose(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            for name in _LOGGERS:
                logging.getLogger(name).removeFilter(self._redact)
            await client.close()

    def _open(self) -> None:
        import openai

        provider = self._provider
        # Some frameworks, such as CrewAI, pin `openai` to version 2.
        is_old = openai.__version__.startswith("2.")
        httpx = import_module("httpx" if is_old else "httpx2")
        timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
        proxy = None if is_loopback(provider.address) else proxy_for(provider.address)
        # The SDK's aiohttp client knows no SOCKS.
        is_socks = proxy is not None and proxy.is_socks
        http_client = openai.DefaultAsyncHttpxClient if is_socks else openai.DefaultAioHttpClient
        client = openai.AsyncOpenAI(
            api_key=provider.key or "none",  # With no key, the SDK would read the environment.
            base_url=provider.address,
            timeout=timeout,
            http_client=http_client(
                timeout=timeout,
                limits=httpx.Limits(max_connections=MAX_CONNECTIONS),
                follow_redirects=False,  # A redirect would take the key to another host.
                trust_env=not is_loopback(provider.address),
            ),
        )
        own = Endpoint(provider, provider.address).headers
        # The SDK reads these headers from the environment, whichever provider it is calling.
        ambient = parse_headers(os.environ.get("OPENAI_CUSTOM_HEADERS", ""))
        vetoed = [*ambient, "OpenAI-Organization", "OpenAI-Project", "Authorization"]
        if is_old:  # That version replaces a header only if the case of the name matches.
            vetoed += [name for name in client.default_headers if name.lower() in own]
        self._headers = {name: openai.Omit() for name in vetoed} | own
        for name in _LOGGERS:  # They log each URL, whose path or query may hold a secret.
            logging.getLogger(name).addFilter(self._redact)
        self._client = client

    def _redact(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self._secrets.redact(record.getMessage()), None
        return True
