"""JSON, the one form in which values cross a step's boundary."""

import dataclasses
import hashlib
import json
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

from pydantic_core import (
    PydanticSerializationError,
    SchemaSerializer,
    from_json,
    to_json,
    to_jsonable_python,
)

Json: TypeAlias = Any
JsonValue: TypeAlias = "str | float | bool | Sequence[JsonValue] | Mapping[str, JsonValue] | None"
"""The types that are their own JSON form, for signatures that give users their type back."""
Place: TypeAlias = tuple[str | int, ...]
"""The keys and indexes that lead to a part of a value."""

_PYDANTIC_MASK = b'"**********"'
_any_serializer = SchemaSerializer({"type": "any"})
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class InexactJson(ValueError):
    """Well-formed JSON that has no single, finite meaning."""


def encode(value: object) -> bytes:
    """Compact UTF-8 JSON. Models, dataclasses, dates and decimals convert; NaN becomes null.

    Raises `TypeError` for a value with no JSON form. Only `plain` checks that the form is exact.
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


def decode_exact(text: str) -> Json:
    """Parse JSON that a model or a person wrote, with each number as `exact_number` reads it.

    Raises `InexactJson` for a duplicate key or an infinite number, and otherwise as `decode` does.
    """
    data = text.encode(errors="replace")
    decode(data)  # Stricter than the standard library, and its messages are clearer.
    return _exact_decoder.decode(data.decode())


def exact_number(written: str) -> float | int | str:
    """A JSON number with a fraction or an exponent, without losing a digit.

    If a float cannot hold the number, it stays text, which is also the JSON form of a `Decimal`.
    """
    if not math.isfinite(nearest := float(written)):
        raise InexactJson(f"the number {clip(written, 40)} is out of range")
    if (shortest := repr(nearest)) == written and abs(nearest) < 2**53:
        return nearest
    try:
        number = Decimal(written)
    except ArithmeticError:
        raise InexactJson(f"the number {clip(written, 40)} is out of range") from None
    # Here a float prints as one integer and converts to another.
    if 2**53 <= abs(nearest) <= 2**64 and number == int(number):
        return int(number)
    return nearest if number == Decimal(shortest) else written


def _unique_keys(pairs: list[tuple[str, Json]]) -> Json:
    if len(mapping := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InexactJson(f'the key "{clip(key, 60)}" appears twice')
    return mapping


_exact_decoder = json.JSONDecoder(parse_float=exact_number, object_pairs_hook=_unique_keys)


def plain(value: object) -> Json:
    """A fresh copy of `value` as the journal would give it back.

    Raises `TypeError` if the value has no JSON form, or only one that loses something: keys that
    collide, NaN, an infinity, or a Pydantic secret.
    """
    if value is None or type(value) is bool or (type(value) is str and value.isascii()):
        return value
    if hasattr(value, "__next__") and isinstance(value, Iterator):  # It can be read only once.
        value = list(value)
    data = encode(value)
    try:
        copy = decode(data)
        # Most values are JSON already, or models of JSON, and need no closer look.
        if copy != value and copy != _as_python(value):
            _require_exact(value, data)
    except ValueError as error:
        raise TypeError(str(error)) from None
    return copy


def _as_python(value: object) -> object:
    """`value` with its models and dataclasses as dicts, and nothing else converted."""
    try:
        return _any_serializer.to_python(value, by_alias=True, warnings=False)
    except (TypeError, ValueError):
        return value


def _require_exact(value: object, data: bytes) -> None:
    try:
        json.loads(data, object_pairs_hook=_unique_keys)
    except InexactJson as error:
        raise ValueError(f"{error} once all keys are text") from None
    is_masked = _PYDANTIC_MASK in data
    if not (is_masked or b"null" in data or b"NaN" in data or b"Infinity" in data):
        return
    for place, leaf in leaves(value, _serialized_parts):
        if is_nonfinite(leaf):
            raise ValueError(located(place, f"{leaf} is not a finite number"))
        if is_masked and hasattr(leaf, "get_secret_value"):
            raise ValueError(located(place, f"a {type(leaf).__name__} would become asterisks"))


def displayed(value: object) -> Json:
    """`value` as JSON to look at. Unlike `plain`, this masks Pydantic's secrets and nulls NaN."""
    return decode(encode(value))


def plain_input(value: object) -> Json:
    """As `plain`, and the same in every process, since a step is known by its input."""
    return sort_sets(value, plain(value))


def is_nonfinite(value: object) -> bool:
    if isinstance(value, Decimal):
        return not value.is_finite()
    return isinstance(value, float) and not math.isfinite(value)


def is_instance(value: object) -> bool:
    """Whether `value` is an instance of a Pydantic model or of a dataclass."""
    kind = type(value)
    return hasattr(kind, "__pydantic_fields__") or hasattr(kind, "__dataclass_fields__")


def attributes(instance: Any) -> dict[str, Any]:
    """The fields of a model or a dataclass, by their names in Python, and any extra fields."""
    if dataclasses.is_dataclass(instance):
        names = [field.name for field in dataclasses.fields(instance)]
    else:
        names = list(type(instance).__pydantic_fields__)
    fields = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    return fields | (getattr(instance, "__pydantic_extra__", None) or {})


Parts: TypeAlias = Iterable[tuple[Any, object]] | None


def parts_of(value: object) -> Parts:
    """What a container holds, each with its key or index. None for any other value."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return enumerate(value)
    return attributes(value).items() if is_instance(value) else None


def _serialized_parts(value: object) -> Parts:
    return parts_of(_dumped(value))


def _dumped(value: Any) -> object:
    """A model with its exclusions and serializers applied, and any other value as it is."""
    if not (is_instance(value) and hasattr(value, "model_dump")):
        return value
    try:
        return value.model_dump(warnings=False)
    except TypeError:  # It holds a set of models, and their dicts cannot be hashed.
        return attributes(value)


def leaves(
    value: object, parts: Callable[[object], Parts], place: Place = ()
) -> Iterator[tuple[Place, object]]:
    """Each value inside `value` that has no `parts`, with its place."""
    if isinstance(value, str | int | float | None) or (found := parts(value)) is None:
        yield place, value
    else:
        for key, part in found:
            yield from leaves(part, parts, (*place, key))


def texts_in(value: Json, *, keys: bool = False) -> Iterator[str]:
    """The strings in a JSON value, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from value if keys else ()
        yield from texts_in([*value.values()], keys=keys)
    elif isinstance(value, list):
        yield from (text for each in value for text in texts_in(each, keys=keys))


def located(place: Place, problem: str) -> str:
    return f"{'.'.join(map(str, place))}: {problem}" if place else problem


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
        if not isinstance(original, dict | list) and is_instance(original := _dumped(original)):
            original = attributes(original)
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


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Identical items are not compared, which keeps this quick for a conversation's messages."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a is not b and a != b), min(len(first), len(second)))


def tidy_lines(text: str) -> list[str]:
    """The lines that are not blank, with single spaces. An indented line starts with two."""
    lines = (line for line in text.strip().splitlines() if line.strip())
    return ["  " * line[0].isspace() + " ".join(line.split()) for line in lines]


def clip(text: str, length: int) -> str:
    """`text` on one line of at most `length` characters."""
    line = " ".join(text[: length * 4].split())
    return line if len(line) <= length and len(text) <= length * 4 else line[: length - 1] + "…"
