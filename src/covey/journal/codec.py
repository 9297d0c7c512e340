"""Converts events to rows and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from numbers import Number
from typing import Any, TypeVar

from pydantic import TypeAdapter

from covey.journal.references import ENCODED_REFERENCE, LONG_TEXT, Unpacker, packed
from covey.types import events as ev
from covey.types.blocks import MIN_BLOCK
from covey.types.errors import Failure
from covey.types.secrets import Secrets
from covey.types.shared import MIN_SHARED_BYTES, Shared, map_input, shared_in
from covey.types.values import Json, as_text, decode, displayed, encode, plain

E = TypeVar("E", bound=ev.Event)

_ENVELOPE = {"run", "step", "seq", "at"}
# Fields that hold a run's id or one of a few fixed words. Code depends on their exact values.
_NEVER_MASKED = {"run", "status", "action", "kind", "topic", "phase"}
# Journals of format 2 have this error in place of `RunEnded.cancelled_by_parent`.
_CANCELLED_BY_PARENT = Failure("cancelled", "the step that it stands for was cancelled")
# The fields that may have shared values.
_INPUT_FIELDS: dict[type, str] = {
    ev.RunStarted: "task",
    ev.StepStarted: "input",
    ev.StepChanged: "input",
}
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


adapter: Callable[[type], TypeAdapter[Json]] = cache(TypeAdapter)


def body(event: ev.Event) -> bytes:
    """The event's own fields, without those that have their default."""
    serializer = adapter(type(event)).serializer
    return serializer.to_json(event, exclude=_ENVELOPE, exclude_defaults=True)


def _own_body(event: ev.Event) -> tuple[bytes, Sequence[Shared]]:
    """The event's `body` with null for each shared value, and those values."""
    name = _INPUT_FIELDS.get(type(event))
    if not (name and (shared := shared_in(input := getattr(event, name)))):
        return body(event), ()
    without: Any = {name: map_input(input, lambda own: own, lambda _: None)}
    return body(replace(event, **without)), shared


def _holds_secret(step: str, data: bytes, shared: Sequence[Shared], secrets: Secrets) -> bool:
    if secrets.appear_in(data) or secrets.found_in(step):
        return True
    return bool(shared) and any(each.masked(secrets) is not each for each in shared)


def masked(event: E, secrets: Secrets) -> E:
    """`event` for screens and subscribers: a masked copy if it holds a secret, or else itself."""
    if not (secrets.are_known and _holds_secret(event.step, *_own_body(event), secrets)):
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
    return _row(event, *_own_body(event))


def pack_and_mask(event: E, secrets: Secrets) -> tuple[Row, E]:
    """`pack` and `masked`, for which the event is serialized only once."""
    data, shared = _own_body(event)
    has_secret = secrets.are_known and _holds_secret(event.step, data, shared, secrets)
    return _row(event, data, shared), _masked(event, secrets) if has_secret else event


def _row(event: ev.Event, data: bytes, shared: Sequence[Shared]) -> Row:
    row = Row(event.seq, event.at, type(event).__name__, event.step, data.decode())
    if (
        shared
        or (len(data) >= LONG_TEXT and _may_have_long_parts(data))
        or ENCODED_REFERENCE in row.data
    ):
        values = decode(data)
        if shared:
            name = _INPUT_FIELDS[type(event)]
            values[name] = map_input(getattr(event, name), displayed)
        row.data = as_text(packed(values, row.texts))
    return row


def _may_have_long_parts(data: bytes) -> bool:
    """False for most events, which then need no decoding to look for long texts and blocks."""
    if len(data) >= MIN_SHARED_BYTES or data.count(b"},{") >= MIN_BLOCK - 1:
        return True
    return max(map(len, data.replace(b'\\"', b"__").split(b'"'))) >= LONG_TEXT


def unpack(run: str, row: Row, texts: Unpacker) -> ev.Event:
    """Raises `ValueError` or `LookupError` if the row is damaged."""
    data = decode(row.data)
    if ENCODED_REFERENCE in row.data:
        input = _INPUT_FIELDS.get(_TYPES[row.type])
        data = {k: texts.input(v) if k == input else texts.value(v) for k, v in data.items()}
    return event_from(row.type, data | {"run": run, "step": row.step, "seq": row.seq, "at": row.at})


def event_from(type: str, values: Json) -> ev.Event:
    event: ev.Event = adapter(_TYPES[type]).validate_python(values)
    if isinstance(event, ev.RunEnded) and event.outcome.error == _CANCELLED_BY_PARENT:
        event.cancelled_by_parent = True
    return event
