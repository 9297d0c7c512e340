"""An HTTP endpoint as an agent."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from functools import partial

import aiohttp
from aiohttp_socks import ProxyConnectionError, ProxyError, ProxyTimeoutError
from yarl import URL

from covey.adapters.base import BuiltIn
from covey.adapters.declared import HttpAgent
from covey.adapters.job import Job
from covey.adapters.protocols.payload import payload, render_template, value_at
from covey.adapters.task_parts import ALL_FILES
from covey.execution.threads import invoke
from covey.models.connections import client_options, proxy_for
from covey.types.errors import ConfigError, CoveyError
from covey.types.secrets import Secrets
from covey.types.text import DecodeError, Decoder, codec_name
from covey.types.values import Json, clip, decode, encode

CONNECT_SECONDS = 30
MAX_REDIRECTS = 5
QUOTED_BYTES = 64 * 1024
# The request was taken, or passed on by a gateway, and its result is elsewhere or lost.
_IN_DOUBT = (303, 502, 504)
_NOT_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.InvalidURL,
    aiohttp.ClientHttpProxyError,
    ProxyConnectionError,
    ProxyError,
    ProxyTimeoutError,
)


class HttpAdapter(BuiltIn):
    file_kinds = ALL_FILES
    gets_unmasked_task = True

    async def run(self, target: HttpAgent, job: Job) -> Json:
        job.may_have_effects = False
        target.register_secrets(self.env, self.secrets)
        url, headers = self._address(target)
        body = None
        if target.request is not None:
            body = encode(await render_template(target.request, job, self.env))
        elif target.method != "GET":
            body = encode(payload(job))
        else:
            job.refuse_dropped(job.task, "A GET has no body. Call it with no task, or use POST.")
        return await _Exchange(self.secrets, target, job, url).result(headers, body)

    async def check(self, target: HttpAgent | None) -> None:
        """Any request could have an effect, so this only connects."""
        if target is None:
            return
        url = self._address(target)[0]
        proxy = await invoke(partial(proxy_for, str(url)))
        first = URL(proxy.url) if proxy else url
        try:
            _, writer = await asyncio.open_connection(first.raw_host, first.port)
        except OSError:
            where = first.host_port_subcomponent
            raise CoveyError(f"nothing answers at {where}. Start it, or correct the url.") from None
        writer.close()

    def _address(self, target: HttpAgent) -> tuple[URL, dict[str, str]]:
        text, headers = target.address(self.env)
        try:
            return URL(text), headers
        except ValueError:
            raise ConfigError("this agent's url is not valid. Check its host and port.") from None


class _Exchange:
    def __init__(self, secrets: Secrets, target: HttpAgent, job: Job, url: URL) -> None:
        self._secrets, self._target, self._job, self._url = secrets, target, job, url

    async def result(self, headers: Mapping[str, str], body: bytes | None) -> Json:
        timeouts = aiohttp.ClientTimeout(total=self._target.timeout, sock_connect=CONNECT_SECONDS)
        defaults = {"Accept": "application/json, text/event-stream, */*;q=0.5"}
        defaults |= {} if body is None else {"Content-Type": "application/json"}
        proxy = await invoke(partial(proxy_for, str(self._url)))
        self._job.may_have_effects = self._target.method != "GET"
        try:
            # A session for each call, so that no cookie passes from one user's call to another's.
            async with (
                aiohttp.ClientSession(
                    timeout=timeouts, headers=defaults, **client_options(proxy)
                ) as session,
                await self._send(session, headers, body) as response,
            ):
                if 400 <= response.status < 500:
                    self._job.may_have_effects = False
                if response.status >= 300:
                    raise await self._status_error(response)
                if response.content_type == "text/event-stream":
                    return await self._read_events(response)
                return await self._read_body(response)
        except _NOT_SENT as error:
            self._job.may_have_effects = False
            why = getattr(error, "strerror", None) or type(error).__name__
            advice = (
                f"Check the proxy in {proxy.variable}" if proxy else "Start it, or correct the url"
            )
            problem = self._error(f"cannot be reached ({why}). {advice}")
        except TimeoutError:
            seconds = self._target.timeout or 0
            problem = self._in_doubt_error(f"gave no whole answer within {seconds:g} s")
        except aiohttp.ClientError as error:
            problem = self._in_doubt_error(f"dropped the connection ({type(error).__name__})")
        # Raised out here so that the client's error, which quotes the URL, is not its context.
        raise problem

    async def _send(
        self, session: aiohttp.ClientSession, headers: Mapping[str, str], body: bytes | None
    ) -> aiohttp.ClientResponse:
        """Follows only redirects that repeat the request, and only within the same origin."""
        url, method = self._url, self._target.method
        repeating = (301, 302, 303, 307, 308) if method == "GET" else (307, 308)
        for _ in range(MAX_REDIRECTS + 1):
            response = await session.request(
                method, url, headers=headers, data=body, allow_redirects=False
            )
            if response.status not in repeating or not (to := _redirect_target(url, response)):
                return response
            response.close()
            url = to
        raise self._error(f"redirects more than {MAX_REDIRECTS} times")

    async def _status_error(self, response: aiohttp.ClientResponse) -> CoveyError:
        what = f"answered HTTP {response.status} {response.reason or ''}".strip()
        if response.status < 400:
            what += ", a redirect that covey does not follow. Give the final address as its url"
        else:
            body = b""
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                while chunk := await response.content.read(QUOTED_BYTES - len(body)):
                    body += chunk
            what += f": {self._excerpt(body.decode(errors='replace'))}" * bool(body.strip())
        return self._in_doubt_error(what) if response.status in _IN_DOUBT else self._error(what)

    async def _read_body(self, response: aiohttp.ClientResponse) -> Json:
        text = "".join([piece async for piece in self._text(response)])
        value: Json = text
        is_json = bool(re.search(r"[/+]json$", response.content_type))
        if is_json or self._target.response is not None:
            try:
                value = decode(text) if text else None
            except ValueError:
                if is_json:
                    raise self._unusable("answered with JSON that is not valid", text) from None
        try:
            return await self._extract(value)
        except LookupError as error:
            pick = self._target.response
            needs = f"what its response function needs ({error})"
            wanted = needs if callable(pick) else f'"{pick}"'
            raise self._unusable(f"answered without {wanted}", text) from None

    async def _read_events(self, response: aiohttp.ClientResponse) -> Json:
        """Pieces of text are joined. An event that gives any other value is the whole result."""
        pieces: list[str] = []
        result, last = None, ""
        async with contextlib.aclosing(_events(self._text(response))) as events:
            async for name, data in events:
                if data == "[DONE]":
                    break
                last = data
                value: Json = data
                if self._target.response is not None:
                    with contextlib.suppress(ValueError):
                        value = decode(data)
                if name == "error" or (isinstance(value, dict) and value.get("error")):
                    raise self._error(f"failed: {self._excerpt(data)}", partial="".join(pieces))
                with contextlib.suppress(LookupError):  # Streams also carry roles, usage and pings.
                    if isinstance(value := await self._extract(value), str):
                        pieces.append(value)
                        self._job.say(value)
                    elif value is not None:
                        result = value
        if result is None and not pieces:
            raise self._unusable("sent no event that holds a result", last)
        return "".join(pieces) if result is None else result

    async def _text(self, response: aiohttp.ClientResponse) -> AsyncIterator[str]:
        decoder = Decoder()
        with contextlib.suppress(ValueError):  # An unknown charset declares nothing.
            decoder = Decoder(codec_name(response.charset or "utf-8"))
        size, max_bytes = 0, self._target.max_bytes
        try:
            async for chunk in response.content.iter_any():
                if (size := size + len(chunk)) > max_bytes:
                    raise self._unusable(f"answered with over {max_bytes:,} bytes. Raise max_bytes")
                yield decoder.decode(chunk)
            yield decoder.decode(b"", final=True)
        except DecodeError as error:
            advice = "It should send UTF-8, or name its charset in Content-Type"
            raise self._unusable(f"answered, but line {error.line} is {error}. {advice}") from None

    async def _extract(self, value: Json) -> Json:
        if callable(pick := self._target.response):
            return await invoke(partial(pick, value), name=self._job.ctx.key)
        return value_at(pick or ".", value)

    def _excerpt(self, text: str) -> str:
        # Redact before clipping, or the clip could leave half of a secret.
        return clip(self._secrets.redact(text), 500)

    def _unusable(self, what: str, body: str = "") -> CoveyError:
        """An error for an unusable response. Its kind stops a resume from repeating the request."""
        return self._error(f"{what}: {self._excerpt(body)}" if body else what, kind="result")

    def _in_doubt_error(self, what: str) -> CoveyError:
        if self._target.method == "GET":
            return self._error(what)
        doubt = f"{what}. The request may or may not have taken effect"
        return self._error(doubt, kind="unknown_outcome")

    def _error(self, what: str, *, kind: str | None = None, partial: str = "") -> CoveyError:
        # Only the host is shown: some services put their key in the path.
        agent = f'"{self._job.ctx.agent}" at {self._url.host_port_subcomponent}'
        message = self._secrets.redact(f"{agent} {what}")
        return CoveyError(message, kind=kind, partial=partial or None)


async def _events(pieces: AsyncIterator[str]) -> AsyncGenerator[tuple[str, str], None]:
    """The name and the data of each server-sent event."""
    data: list[str] = []
    start: list[str] = []
    name, after_cr = "", False
    async for piece in pieces:
        if not piece:
            continue
        *lines, rest = re.split(r"\r\n|\r|\n", piece.removeprefix("\n") if after_cr else piece)
        after_cr = piece.endswith("\r")
        for end in lines:
            line, start = "".join([*start, end]), []
            key, _, value = line.partition(":")
            if not line:
                if data:
                    yield name, "\n".join(data)
                name, data = "", []
            elif key == "data":
                data.append(value.removeprefix(" "))
            elif key == "event":
                name = value.strip()
        start.append(rest)
    if data or "".join(start).startswith("data"):
        raise aiohttp.ClientPayloadError("the stream ended within an event")


def _redirect_target(url: URL, response: aiohttp.ClientResponse) -> URL | None:
    try:
        to = url.join(URL(response.headers["Location"]))
    except (KeyError, ValueError):
        return None
    return to if (to.scheme, to.host, to.port) == (url.scheme, url.host, url.port) else None
