"""What a test tells the emulator to answer, and what it learns about each request."""

import base64
import json
import math
import re
import struct
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

CHARACTERS_PER_TOKEN = 4


@dataclass
class Say:
    """A reply, in whichever format was asked for.

    A call is `(name, arguments)` or `(name, arguments, id)`. Arguments given as text are sent as
    they are. `stop` is "length", "refusal", "pause", or a stop reason of the format's own.
    """

    text: str = ""
    calls: Sequence[tuple] = ()
    thinking: str = ""
    stop: str | None = None
    usage: tuple[int, int] | None = None
    """Input and output tokens to report, in place of the counted ones."""
    delay: float = 0
    """Seconds between events."""
    cut: bool = False
    """Drop the connection after the content, before the events that end the reply."""
    plain: bool = False
    """Answer with one JSON document, even if a stream was asked for."""
    searches: Sequence[tuple[str, str]] = ()
    """Web searches that the provider runs first: each a query, and a URL that the text cites."""
    code: Sequence[tuple[str, str]] = ()
    """Code that the provider runs first: each a program and its output."""


@dataclass
class Fail:
    """An error in the format's own shape. With `midstream`, it follows an HTTP 200."""

    status: int
    message: str = "Something went wrong."
    headers: Mapping[str, str] = field(default_factory=dict)
    code: str | None = None
    midstream: bool = False


@dataclass
class Raw:
    """A response as given: a dict becomes one event, and text or bytes go out unchanged."""

    chunks: Sequence[dict | str | bytes]
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


class Call(NamedTuple):
    id: str
    name: str
    arguments: Any


@dataclass
class Said:
    """One message of a request. `files` holds media types."""

    role: str
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""
    is_error: bool = False
    files: list[str] = field(default_factory=list)


@dataclass
class Seen:
    """A request, the same way in every format. Header names are in lower case."""

    api: str
    path: str
    headers: dict[str, str]
    body: dict[str, Any] = field(repr=False)
    model: str = ""
    system: str = ""
    messages: list[Said] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    may_call: bool = True
    schema: Any = None
    max_output: int | None = None
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    """Of its reply."""


class RefusalError(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.fail = Fail(status, message, code=code)


def need(condition: object, message: str, status: int = 400, code: str | None = None) -> None:
    if not condition:
        raise RefusalError(message, status, code)


def tokens(value: Any) -> int:
    text = value if isinstance(value, str) else json.dumps(value)
    return math.ceil(len(text) / CHARACTERS_PER_TOKEN)


def check_images(body: dict, problem: str) -> None:
    """Refuse a PNG with a side of over 8,000 pixels."""
    for start in re.findall(r"iVBORw0KGgo[A-Za-z0-9+/]{21}", json.dumps(body)):
        need(max(struct.unpack("!II", base64.b64decode(start)[16:24])) <= 8000, problem)


def pieces(text: str) -> list[str]:
    size = max(7, len(text) // 50)
    return [text[i : i + size] for i in range(0, len(text), size)]


@dataclass
class Output:
    """A `Say` within the request's output cap. The calls' arguments are text."""

    thinking: str
    text: str
    calls: list[Call]
    stop: str | None
    input_tokens: int
    output_tokens: int

    @classmethod
    def of(cls, say: Say, seen: Seen, cap: int | None, id_prefix: str) -> "Output":
        room = math.inf if cap is None else cap * CHARACTERS_PER_TOKEN
        wanted = 0

        def fit(text: str) -> str:
            nonlocal wanted
            kept = text[: int(max(0, min(len(text), room - wanted)))]
            wanted += len(text)
            return kept

        thinking, text, calls = fit(say.thinking), fit(say.text), []
        for name, arguments, *id in say.calls:
            if wanted <= room:
                written = fit(arguments if isinstance(arguments, str) else json.dumps(arguments))
                calls.append(
                    Call(id[0] if id else id_prefix + uuid.uuid4().hex[:20], name, written)
                )
        used = max(1, math.ceil(min(wanted, room) / CHARACTERS_PER_TOKEN))
        seen.output_tokens = used
        counts = say.usage or (seen.input_tokens, used)
        return cls(thinking, text, calls, "length" if wanted > room else say.stop, *counts)
