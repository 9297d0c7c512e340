"""Splits a response's bytes into JSON events."""

import base64
import json
import re
from typing import Protocol

from covey.types.limits import MB
from covey.types.values import Json, decode, encode, plain

DONE = {"type": "[DONE]"}
MAX_EVENT_BYTES = 64 * MB
_REPLY_KEYS = frozenset({"choices", "content", "output", "error"})
_ARGUMENTS_OBJECT = re.compile(rb'"(?:input|arguments)"\s*:\s*(?=\{\s*")')


class Framing(Protocol):
    def feed(self, chunk: bytes) -> list[Json]: ...

    def end(self) -> list[Json]: ...


def parse(data: bytes) -> Json:
    try:
        return decode(data)
    except ValueError:
        # If a server splits a character's bytes or surrogates, lose that character, not the reply.
        return plain(json.loads(data.decode(errors="replace"), parse_constant=lambda _: None))


def parse_event(data: bytes) -> Json:
    """As `parse`, but a call's arguments that come as an object become the text of that object.

    `ToolUse.parse` needs the text to find duplicate keys and to keep every digit.
    """
    event = parse(data)
    if not _ARGUMENTS_OBJECT.search(data) or not isinstance(event, dict) or event.get("error"):
        return event
    parts = []
    while found := _ARGUMENTS_OBJECT.search(data):
        rest = data[found.end() :].decode(errors="replace")
        _, end = json.JSONDecoder().raw_decode(rest)
        parts += [data[: found.end()], encode(rest[:end])]
        data = rest[end:].encode()
    return parse(b"".join([*parts, data]))


class ServerSentEvents:
    """Parses server-sent events, or one plain JSON document if the server ignores `stream`."""

    def __init__(self) -> None:
        self._is_document: bool | None = None
        self._pending = bytearray()
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[Json]:
        if self._is_document is None:
            if not (chunk := chunk.removeprefix(b"\xef\xbb\xbf").lstrip()):
                return []
            self._is_document = chunk[:1] in b"{[<"
        self._pending += chunk
        if len(self._pending) > MAX_EVENT_BYTES:
            raise ValueError("one event is over the limit of 64 MB")
        if self._is_document or b"\n" not in chunk:
            return []
        *lines, rest = bytes(self._pending).split(b"\n")
        self._pending = bytearray(rest)
        return self._events(lines)

    def end(self) -> list[Json]:
        if self._is_document:
            if self._pending.startswith(b"<"):
                raise ValueError("it is a web page")
            try:
                document = parse_event(bytes(self._pending))
            except ValueError:
                return []
            if isinstance(document, dict) and _REPLY_KEYS.isdisjoint(document):
                raise ValueError("it holds neither an answer nor an error")
            return [document]
        try:
            return self._events([bytes(self._pending), b""])
        except ValueError:
            return []  # Half an event: the reader will see that the reply never ended.

    def _events(self, lines: list[bytes]) -> list[Json]:
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif line.startswith(b"error:"):  # Older llama.cpp.
                events.append({"error": parse(line[6:])})
            elif not line.strip() and self._data:
                data, self._data = b"\n".join(self._data).strip(), []
                if data:
                    events.append(DONE if data == b"[DONE]" else parse_event(data))
        return events


class AwsEvents:
    """Bedrock's binary frames."""

    def __init__(self) -> None:
        from botocore.eventstream import EventStreamBuffer  # type: ignore[import-untyped]

        self._buffer = EventStreamBuffer()

    def feed(self, chunk: bytes) -> list[Json]:
        from botocore.eventstream import ParserError

        self._buffer.add_data(chunk)
        try:
            return [event for frame in self._buffer if (event := self._event(frame))]
        except ParserError as error:
            raise ValueError(str(error)) from None

    def end(self) -> list[Json]:
        return []

    @staticmethod
    def _event(frame: Json) -> Json:
        headers = frame.headers
        payload = parse(frame.payload) if frame.payload else {}
        if name := headers.get(":exception-type") or headers.get(":error-code"):
            message = payload.get("message") or headers.get(":error-message")
            return {"error": {"type": name, "message": message}}
        return parse_event(base64.b64decode(payload["bytes"])) if "bytes" in payload else None
