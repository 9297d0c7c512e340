"""The HTTP side: routing, the script, and the framing of streams."""

import base64
import json
import re
import socket
import struct
import threading
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from tests.emulator.anthropic import Messages
from tests.emulator.cache import Cache
from tests.emulator.chat import Chat
from tests.emulator.responses import Responses
from tests.emulator.script import Fail, Raw, RefusalError, Say, Seen, need

Answer = Say | Fail | Raw | str
Format = Messages | Responses | Chat

ROUTES = {
    r"(/anthropic)?/v1/messages": Messages,
    r"/model/[^/]+/invoke(-with-response-stream)?": Messages,
    r"(/v1)?/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/[^/]+": Messages,
    r"(/api|/openai)?/v1/responses": Responses,
    r"((/api|/openai)?/v1|/v1beta/openai)/chat/completions": Chat,
}
MAX_BYTES = 32 * 1024 * 1024


class Emulator:
    """`window` overrides every model's context window. With `key`, any other key is refused.

    Leaving the `with` block raises if a request had no answer, or if `respond` raised.
    """

    def __init__(self, *, window: int | None = None, key: str | None = None) -> None:
        self.window = window
        self.key = key
        self.respond: Callable[[Seen], Answer] | None = None
        """Decides the answer once the script is used up. Each call has a thread of its own."""
        self.requests: list[Seen] = []
        """Those that were accepted."""
        self.refusals: list[str] = []
        self.conversations: dict[str, list[dict]] = {}
        """OpenAI's, each with its items."""
        self.keep_alive = True
        """Turn it off for a client that never closes its idle connections."""
        self.is_verified = True
        """Whether OpenAI has verified the organisation."""
        self.ollama_window: int | None = None
        """If set, Ollama's own API is served, and reports this window for loaded models."""
        self.loaded: list[str] = []
        self.url = ""
        self._script: deque[Answer] = deque()
        self._cache = Cache()
        self._lock = threading.Lock()
        self._mistakes: list[BaseException] = []

    def script(self, *answers: Answer) -> None:
        """Queue answers. Text is short for `Say(text)`."""
        self._script.extend(answers)

    def __enter__(self) -> Self:
        self._server = _Server(self)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._server.stop()
        if self._mistakes and kind is None:
            raise self._mistakes[0]

    def _answer(self, exchange: Format, size: int) -> Say | Fail | Raw:
        seen = exchange.seen
        try:
            with self._lock:
                self._admit(seen, size)
                if id := seen.body.get("conversation"):
                    need(id in self.conversations, f"Conversation '{id}' not found.", 404)
                    exchange.conversation = self.conversations[id]
                writes = exchange.accept(self._cache, self.window)
                self.requests.append(seen)
                answer = self._script.popleft() if self._script else None
        except RefusalError as refusal:
            self.refusals.append(str(refusal))
            return refusal.fail
        except (LookupError, TypeError, AttributeError) as error:
            self.refusals.append(f"Malformed request: {error!r}")
            return Fail(400, self.refusals[-1])
        if answer is None:
            try:
                assert self.respond, f"unscripted request to {seen.model}: {seen.messages[-1:]}"
                answer = self.respond(seen)
                assert isinstance(answer, Answer), f"respond returned {answer!r}"
            except BaseException as error:
                self._mistakes.append(error)
                return Fail(400, f"The emulator has no answer: {error!r}")
        if not isinstance(answer, Fail):
            self._cache.write(writes)
        return Say(answer) if isinstance(answer, str) else answer

    def _admit(self, seen: Seen, size: int) -> None:
        keys = [seen.headers.get(name, "") for name in ("authorization", "x-api-key", "api-key")]
        keys[0] = keys[0].removeprefix("Bearer ")
        need(self.key is None or self.key in keys, f"Incorrect API key provided: {keys[0]}", 401)
        need(seen.headers.get("content-type") == "application/json", "Expected JSON.", 415)
        need(size <= MAX_BYTES, "Request exceeds the maximum allowed number of bytes.", 413)


class _Server(ThreadingHTTPServer):
    request_queue_size = 2048

    def __init__(self, emulator: Emulator) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.emulator = emulator
        self.stopping = threading.Event()
        self.connections: set[socket.socket] = set()

    def stop(self) -> None:
        self.stopping.set()
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        with suppress(OSError):  # The client may hang up at any time.
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path == "/api/ps" and (window := self.server.emulator.ollama_window):
            loaded = self.server.emulator.loaded
            return self._document(
                {"models": [{"name": e, "context_length": window} for e in loaded]}
            )
        found = re.fullmatch(r"/v1/conversations/(\w+)/items", url.path)
        if not found or (items := self.server.emulator.conversations.get(found[1])) is None:
            return self._document({"error": {"message": f"Not found: {url.path}"}}, 404)
        query = dict(parse_qsl(url.query))
        items = items if query.get("order") == "asc" else items[::-1]
        page = items[: int(query.get("limit", 20))]
        return self._document({"object": "list", "data": page, "has_more": page != items})

    def do_POST(self) -> None:
        emulator, path = self.server.emulator, self.path.partition("?")[0]
        size = int(self.headers.get("content-length", 0))
        if len(data := self.rfile.read(size)) < size:
            raise ConnectionResetError
        if path == "/v1/conversations":
            emulator.conversations[id := f"conv_{uuid.uuid4().hex}"] = []
            return self._document({"id": id, "object": "conversation"})
        if path == "/api/generate":
            emulator.loaded.append(json.loads(data)["model"])
            return self._document({"done": True}, 200 if emulator.ollama_window else 404)
        kind = next((each for route, each in ROUTES.items() if re.fullmatch(route, path)), None)
        try:
            need(kind, f"No such path: {path}", 404)
            body = _parsed(data)
        except RefusalError as refusal:
            emulator.refusals.append(str(refusal))
            return self._document({"error": {"message": str(refusal)}}, refusal.fail.status)
        headers = {name.lower(): value for name, value in self.headers.items()}
        exchange = kind(Seen(kind.api, self.path, headers, body))
        exchange.is_verified = emulator.is_verified
        return self._send(exchange, emulator._answer(exchange, size))

    def _send(self, exchange: Format, answer: Say | Fail | Raw) -> None:
        if isinstance(answer, Raw):
            self._stream(exchange, list(answer.chunks), answer.status, answer.headers)
        elif isinstance(answer, Fail) and answer.midstream:
            self._stream(exchange, exchange.failing_events(answer), headers=answer.headers)
        elif isinstance(answer, Fail):
            self._document(exchange.error(answer), answer.status, answer.headers)
        else:
            document, events, ending = exchange.answer(answer)
            if answer.plain or not exchange.streams:
                self._document(document)
            elif answer.cut:
                self._stream(exchange, events, delay=answer.delay, cut=True)
            else:
                self._stream(exchange, events + ending, delay=answer.delay)

    def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.send_response_only(status)
        if not self.server.emulator.keep_alive:
            self.send_header("connection", "close")
        for name, value in {name.lower(): value for name, value in headers.items()}.items():
            self.send_header(name, value)
        self.end_headers()

    def _document(self, body: object, status: int = 200, headers: Mapping | None = None) -> None:
        data = json.dumps(body).encode()
        usual = {"content-type": "application/json", "content-length": str(len(data))}
        self._start(status, usual | dict(headers or {}))
        self.wfile.write(data)

    def _stream(
        self,
        exchange: Format,
        events: list,
        status: int = 200,
        headers: Mapping | None = None,
        *,
        delay: float = 0,
        cut: bool = False,
    ) -> None:
        is_aws = exchange.cloud == "bedrock"
        media = "application/vnd.amazon.eventstream" if is_aws else "text/event-stream"
        self._start(
            status, {"content-type": media, "transfer-encoding": "chunked", **(headers or {})}
        )
        for event in events:
            if isinstance(event, dict):
                event = _aws_frame(event) if is_aws else _server_sent(event)
            if data := event.encode() if isinstance(event, str) else event:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
            if delay and self.server.stopping.wait(delay):
                break
        if cut:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")


def _parsed(data: bytes) -> dict:
    def without_repeats(pairs: list) -> dict:
        need(len(dict(pairs)) == len(pairs), "The request body repeats a key.")
        return dict(pairs)

    try:
        return json.loads(data, object_pairs_hook=without_repeats)
    except ValueError as error:
        raise RefusalError(f"The request body is not valid JSON: {error}") from None


def _server_sent(event: dict) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def _aws_frame(event: dict) -> bytes:
    if error := event.get("error"):
        throttled = error["type"] == "rate_limit_error"
        name = "throttlingException" if throttled else "modelStreamErrorException"
        headers = {":message-type": "exception", ":exception-type": name}
        payload = {"message": error["message"]}
    else:
        headers = {":message-type": "event", ":event-type": "chunk"}
        payload = {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}
    head = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack("!BH", 7, len(value)) + value.encode()
        for name, value in headers.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack("!II", 16 + len(head) + len(body), len(head))
    frame = prelude + struct.pack("!I", zlib.crc32(prelude)) + head + body
    return frame + struct.pack("!I", zlib.crc32(frame))
