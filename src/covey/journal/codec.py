"""Converts events to rows and back. Each distinct long text is stored once, by its hash."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from numbers import Number
from typing import Any, TypeVar

from pydantic import TypeAdapter

from covey.types import events as ev
from covey.types.errors import Failure
from covey.types.secrets import Secrets
from covey.types.values import Json, as_text, decode, encode, plain

E = TypeVar("E", bound=ev.Event)

LONG_TEXT = 200
# In a stored event, a string that starts with NUL refers to a text by hash. A user's string that
# starts with NUL is stored by hash whatever its length, so the two cannot be confused.
_REFERENCE = "\0"
_ENCODED_REFERENCE = "\\u0000"
# Each turn of a conversation repeats the messages before it. Those messages are stored by hash in
# blocks, and each block is replaced in the list by one reference with this prefix.
_BLOCK_REFERENCE = "\0*"
_BLOCK = 16
_CONVERSATIONS = ("history", "messages")
_ENVELOPE = {"run", "step", "seq", "at"}
# Fields that hold a run's id or one of a few fixed words. Code depends on their exact values.
_NEVER_MASKED = {"run", "status", "action", "kind", "topic", "phase"}
# Journals of format 2 have this error in place of `RunEnded.cancelled_by_parent`.
_CANCELLED_BY_PARENT = Failure("cancelled", "the step that it stands for was cancelled")
_TYPES = {
    name: kind
    for name, kind in vars(ev).items()
    if isinstance(kind, type) and issubclass(kind, ev.Event)
}


@dataclass(slots=True)
class Row:
    seq: int
    at: float
    type: str
    step: str
    data: str
    texts: dict[str, str] = field(default_factory=dict)
    """The long texts that `data` refers to, by hash."""

    def holds_secret(self, secrets: Secrets) -> bool:
        return bool(secrets.found_in("\0".join((self.step, self.data, *self.texts.values()))))


adapter: Callable[[type], TypeAdapter[Json]] = cache(TypeAdapter)


def body(event: ev.Event) -> bytes:
    """The event's own fields, without those that have their default."""
    serializer = adapter(type(event)).serializer
    return serializer.to_json(event, exclude=_ENVELOPE, exclude_defaults=True)


def name_of(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def masked(event: E, secrets: Secrets) -> E:
    """`event` for screens and subscribers: a masked copy if it holds a secret, or else itself."""
    if not (secrets.appear_in(body(event)) or secrets.found_in(event.step)):
        return event
    copy: E = _masked(event, secrets)
    return copy


def _masked(value: Any, secrets: Secrets) -> Any:
    """covey's dataclasses keep their types. A user's value that holds a secret becomes JSON."""
    if is_dataclass(type(value)) and type(value).__module__.startswith("covey."):
        names = (each.name for each in fields(value) if each.name not in _NEVER_MASKED)
        return replace(value, **{name: _masked(getattr(value, name), secrets) for name in names})
    if type(value) in (list, tuple):
        return type(value)(_masked(item, secrets) for item in value)
    if isinstance(value, Number) or not secrets.appear_in(encode(value)):
        return value
    return secrets.mask(plain(value))


def pack(event: ev.Event) -> Row:
    data = body(event)
    row = Row(event.seq, event.at, type(event).__name__, event.step, data.decode())
    if _may_have_long_parts(data) or _ENCODED_REFERENCE in row.data:
        row.data = as_text(_packed(decode(data), row.texts))
    return row


def _may_have_long_parts(data: bytes) -> bool:
    """False for most events, which then need no decoding to look for long texts and blocks."""
    if len(data) < LONG_TEXT:
        return False
    if data.count(b"},{") >= _BLOCK - 1:
        return True
    return max(map(len, data.replace(b'\\"', b"__").split(b'"'))) >= LONG_TEXT


def _packed(value: Json, texts: dict[str, str], key: str = "") -> Json:
    """`value` with references in place of its long texts, which are added to `texts`."""
    if type(value) is str:
        stays = len(value) < LONG_TEXT and not value.startswith(_REFERENCE)
        return value if stays else _REFERENCE + _store_text(value, texts)
    if type(value) is dict:
        return {_packed(key, texts): _packed(item, texts, key) for key, item in value.items()}
    if type(value) is not list:
        return value
    items = [_packed(item, texts) for item in value]
    if key not in _CONVERSATIONS or len(items) < _BLOCK:
        return items
    whole = len(items) - len(items) % _BLOCK
    blocks = [as_text(items[start : start + _BLOCK]) for start in range(0, whole, _BLOCK)]
    return [_BLOCK_REFERENCE + _store_text(block, texts) for block in blocks] + items[whole:]


def _store_text(text: str, texts: dict[str, str]) -> str:
    hash = name_of(text)
    texts[hash] = text
    return hash


def unpack(run: str, row: Row, text_of: Callable[[str], str]) -> ev.Event:
    """Raises `ValueError` or `LookupError` if the row is damaged."""
    data = decode(row.data)
    if _ENCODED_REFERENCE in row.data:
        data = _unpacked(data, text_of)
    return event_from(row.type, data | {"run": run, "step": row.step, "seq": row.seq, "at": row.at})


def _unpacked(value: Json, text_of: Callable[[str], str]) -> Json:
    if type(value) is str:
        return text_of(value.removeprefix(_REFERENCE)) if value.startswith(_REFERENCE) else value
    if type(value) is dict:
        return {_unpacked(key, text_of): _unpacked(item, text_of) for key, item in value.items()}
    if type(value) is not list:
        return value
    items: list[Json] = []
    for item in value:
        is_block = type(item) is str and item.startswith(_BLOCK_REFERENCE)
        items += decode(text_of(item.removeprefix(_BLOCK_REFERENCE))) if is_block else [item]
    return [_unpacked(item, text_of) for item in items]


def event_from(type: str, values: Json) -> ev.Event:
    event: ev.Event = adapter(_TYPES[type]).validate_python(values)
    if isinstance(event, ev.RunEnded) and event.outcome.error == _CANCELLED_BY_PARENT:
        event.cancelled_by_parent = True
    return event
