"""What the protocols share over HTTP: reading a body, and streaming a reply."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Protocol, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from covey.server.chat.events import ChatEvent, Cited, Reply, Text
from covey.types.errors import ConfigError
from covey.types.schema import dotted
from covey.types.values import Json, as_text

M = TypeVar("M", bound=BaseModel)

RUN_HEADER = "covey-run"


def parse(model: type[M], body: bytes) -> M:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        problems = (f"{dotted(('body', *e['loc']))}: {e['msg']}" for e in error.errors()[:10])
        raise ConfigError("; ".join(problems)) from None


class Encoder(Protocol):
    """Each item that it yields is the data of one server-sent event."""

    def begin(self) -> Iterable[Json]: ...
    def begin_text(self, block: str) -> Iterable[Json]: ...
    def end_text(self, block: str) -> Iterable[Json]: ...
    def encode(self, event: ChatEvent) -> Iterable[Json]: ...


class ChatStream(StreamingResponse):
    """Unlike `EventStream`, it sends no `retry` field, which the `openai` package cannot read."""

    media_type = "text/event-stream"

    def __init__(
        self, run: str, reply: Reply, encoder: Encoder, headers: Mapping[str, str] | None = None
    ) -> None:
        self._reply, self._encoder = reply, encoder
        self._block: str | None = None
        headers = {RUN_HEADER: run, "x-accel-buffering": "no", **(headers or {})}
        super().__init__(self._frames(), headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._secrets = scope["state"]["service"].services.secrets
        async with contextlib.aclosing(self._reply):
            await super().__call__(scope, receive, send)

    async def _frames(self) -> AsyncIterator[str]:
        yield self._framed(self._encoder.begin())
        async for event in self._reply:
            yield ":\n\n" if event is None else self._framed(self._encoded(event))

    def _encoded(self, event: ChatEvent) -> Iterator[Json]:
        block = event.block if isinstance(event, Text) else None
        if block != self._block and not isinstance(event, Cited):
            yield from self._encoder.end_text(self._block) if self._block else ()
            yield from self._encoder.begin_text(block) if block else ()
            self._block = block
        yield from self._encoder.encode(event)

    def _framed(self, items: Iterable[Json]) -> str:
        return "".join(f"data: {as_text(self._secrets.mask(item))}\n\n" for item in items)
