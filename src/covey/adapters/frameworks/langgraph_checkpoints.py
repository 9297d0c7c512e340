"""Converts an in-memory LangGraph checkpoint to and from JSON, for the journal.

LangGraph saves values as MessagePack. That is unpacked here, and not encoded whole, so that the
journal can find and encrypt a secret in a graph's state as it does anywhere else.
"""

import base64
import math
from dataclasses import dataclass
from typing import Any

import ormsgpack
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from covey.types.errors import CoveyError
from covey.types.values import Json

_UNSAVED = "covey:unsaved"


class _LenientSerializer(JsonPlusSerializer):
    """A graph without a checkpointer may hold anything in its state, unless it pauses."""

    def dumps_typed(self, obj: Any) -> Any:
        try:
            return super().dumps_typed(obj)
        except TypeError as error:
            return _UNSAVED, str(error).encode()


@dataclass(frozen=True, slots=True)
class _Extension:
    code: int
    data: bytes


def restore_saver(original: object, checkpoint: Json) -> Any:
    """A saver that replaces `original` for one call, loaded from `export_checkpoint`."""
    serde = original.serde if isinstance(original, InMemorySaver) else _LenientSerializer()
    saver = InMemorySaver(serde=serde)
    for name, table in (checkpoint or {}).items():
        _fill(getattr(saver, name), _from_json(table))
    return saver


def export_checkpoint(saver: Any, agent: str) -> Json:
    tables = {name: each for name, each in vars(saver).items() if isinstance(each, dict)}
    try:
        return {name: _to_json(table) for name, table in tables.items()}
    except TypeError as error:
        raise CoveyError(
            f'"{agent}" paused, but its state cannot be saved: {error}. Keep such objects out of '
            "the state, and pass them as deps."
        ) from None


def _fill(table: Any, rows: dict[Any, Any]) -> None:
    """Copy row by row, since the tables are nested defaultdicts."""
    for key, row in rows.items():
        if isinstance(row, dict) and getattr(table, "default_factory", None):
            _fill(table[key], row)
        else:
            table[key] = row


def _to_json(value: Any) -> Json:
    """A scalar as it is, and anything else as a list that starts with its kind."""
    match value:
        case (str(kind), bytes(data)) if isinstance(value, tuple):
            if kind == _UNSAVED or kind.startswith("pickle"):
                raise TypeError(data.decode() if kind == _UNSAVED else "it would need pickle")
            if kind == "msgpack":
                return ["msgpack", _unpacked(data)]
            return ["tuple", kind, _to_json(data)]
        case _Extension(code, data):
            return ["extension", code, _unpacked(data)]
        case dict():
            return ["dict", *(_to_json(each) for pair in value.items() for each in pair)]
        case list() | tuple():
            return ["list" if isinstance(value, list) else "tuple", *map(_to_json, value)]
        case bytes() | bytearray():
            return ["bytes", base64.b64encode(value).decode()]
        case float() if not math.isfinite(value):
            return ["float", str(value)]
    return value


def _from_json(value: Json) -> Any:
    match value:
        case ["msgpack", content]:
            return "msgpack", _packed(content)
        case ["extension", code, content]:
            return ormsgpack.Ext(code, _packed(content))
        case ["dict", *items]:
            return dict(zip(map(_from_json, items[::2]), map(_from_json, items[1::2]), strict=True))
        case ["list", *items]:
            return list(map(_from_json, items))
        case ["tuple", *items]:
            return tuple(map(_from_json, items))
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["float", text]:
            return float(text)
    return value


def _unpacked(data: bytes) -> Json:
    return _to_json(ormsgpack.unpackb(data, ext_hook=_Extension, option=ormsgpack.OPT_NON_STR_KEYS))


def _packed(content: Json) -> Any:
    return ormsgpack.packb(_from_json(content), option=ormsgpack.OPT_NON_STR_KEYS)
