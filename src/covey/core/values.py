"""JSON, the one form in which values cross a step's boundary."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

Json: TypeAlias = Any

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def encode(value: object) -> bytes:
    """Compact UTF-8 JSON. Models, dataclasses, dates and decimals convert; NaN becomes null.

    Raises `TypeError` for a value with no JSON form.
    """
    try:
        return to_json(value, inf_nan_mode="null")
    except (PydanticSerializationError, UnicodeError):
        pass
    try:
        # The usual cause is a lone surrogate, from a file name or an argument that is not UTF-8.
        text = json.dumps(value, default=to_jsonable_python, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise TypeError(str(error)) from None
    return text.encode(errors="replace")


def decode(data: bytes | str) -> Json:
    """Parse JSON. Raises `ValueError`, also past about 200 levels of nesting."""
    return from_json(data, allow_inf_nan=False)


def plain(value: object) -> Json:
    """A fresh copy of `value` as the journal would give it back."""
    if value is None or type(value) is bool or (type(value) is str and value.isascii()):
        return value
    return decode(encode(value))


def plain_input(value: object) -> Json:
    """As `plain`, and the same in every process, since a step is known by its input."""
    return sort_sets(value, plain(value))


def as_text(value: Json) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else encode(value).decode()


def digest(value: Json, size: int = 8) -> str:
    """A hash of `size` bytes, in hex, that ignores the order of keys.

    Step keys and approval ids are made from it, so it must never change.
    """
    return hashlib.blake2b(_canonical(value).encode(), digest_size=size).hexdigest()


def sort_sets(original: object, copy: Json) -> Json:
    """Sort the lists in `copy` that were sets in `original`: their order differs by process."""
    if not (copy and isinstance(copy, dict | list)):
        return copy
    if isinstance(original, set | frozenset) and isinstance(copy, list):
        copy.sort(key=encode)
    else:
        if hasattr(original, "model_dump"):
            original = original.model_dump(warnings=False)
        elif dataclasses.is_dataclass(original):
            original = [getattr(original, field.name) for field in dataclasses.fields(original)]
        parts = original.values() if isinstance(original, Mapping) else original
        copies = copy.values() if isinstance(copy, dict) else copy
        if isinstance(parts, Collection) and len(parts) == len(copies):
            for part, its_copy in zip(parts, copies, strict=True):
                sort_sets(part, its_copy)
    return copy


def map_text(value: Json, change: Callable[[str], str]) -> Json:
    """Apply `change` to every string in a JSON value, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): map_text(item, change) for key, item in value.items()}
    return value


def with_integers(value: Json) -> Json:
    """Protocol Buffers make every number a float."""
    if isinstance(value, dict):
        return {key: with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_integers(item) for item in value]
    whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if whole else value


def clip(text: str, length: int) -> str:
    """`text` on one line of at most `length` characters."""
    line = " ".join(text[: length * 4].split())
    return line if len(line) <= length and len(text) <= length * 4 else line[: length - 1] + "…"
