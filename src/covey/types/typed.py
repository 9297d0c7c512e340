"""Carries a value of a declared type through JSON, so that it arrives equal or is refused.

A class's own JSON need not validate back to the same instance: an alias may work in one direction,
a field may be excluded, and a serializer or a validator may change a value. So each JSON form is
validated and compared before it is used.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    PydanticUserError,
    RootModel,
    TypeAdapter,
    ValidationError,
)

from covey.types.schema import explain
from covey.types.values import (
    Json,
    Parts,
    Place,
    attributes,
    encode,
    is_instance,
    is_nonfinite,
    leaves,
    located,
    parts_of,
    plain,
    sort_sets,
)


def validated(adapter: TypeAdapter[Any], value: Json) -> Any:
    """`value` as the adapter's type. Raises `ValueError` with each field that is wrong."""
    try:
        # As JSON, or a strict model would refuse a date or an enum that is spelt as text.
        arrived = adapter.validate_json(encode(value))
    except ValidationError as error:
        raise ValueError(explain(error)) from None
    _require_distinct_keys(value, arrived, ())
    return arrived


def _require_distinct_keys(given: Json, arrived: object, place: Place) -> None:
    """Pydantic reads the keys "1" and "01" as the same int, and keeps only the last entry."""
    if isinstance(arrived, RootModel):
        arrived = arrived.root
    if isinstance(given, dict) and isinstance(arrived, Mapping) and arrived:
        if len(arrived) < len(given) and _keys_collide(given, kind := type(next(iter(arrived)))):
            raise ValueError(located(place, f"two keys are the same {kind.__name__}"))
        if len(arrived) == len(given) and not isinstance(next(iter(arrived)), str):
            arrived = dict(zip(given, arrived.values(), strict=True))
    nested = [(key, part) for key, part in parts_of(given) or () if isinstance(part, dict | list)]
    found = _parts_by_input_key(arrived) if nested else {}
    for key, part in nested:
        _require_distinct_keys(part, found.get(str(key)), (*place, key))


def _keys_collide(given: Json, kind: Any) -> bool:
    """A validator may drop entries on purpose, so this converts the keys alone."""
    with suppress(ValidationError, PydanticUserError):
        keys = TypeAdapter(dict[kind, None]).validate_json(encode(dict.fromkeys(given)))
        return len(keys) < len(given)
    return False


def require_finite(value: object) -> None:
    """Pydantic reads the text "NaN" as a float, with which every comparison is false."""
    for place, leaf in leaves(value, _given_parts):
        if is_nonfinite(leaf):
            raise ValueError(located(place, "should be a finite number"))


def _given_parts(value: object) -> Parts:
    """Without the defaults that a class declares, such as `limit: float = math.inf`."""
    if isinstance(value, BaseModel):
        return [each for each in attributes(value).items() if each[0] in value.model_fields_set]
    if dataclasses.is_dataclass(value) and is_instance(value):
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        return [(key, part) for key, part in attributes(value).items() if part != defaults.get(key)]
    return parts_of(value)


def holds_instances(value: object) -> bool:
    """Whether `value` is or contains a Pydantic model or a dataclass."""
    if isinstance(value, str | int | float | None):
        return False
    return is_instance(value) or any(holds_instances(part) for _, part in parts_of(value) or ())


def exact_form(value: object, validate: Callable[[Json], Any]) -> Json:
    """JSON from which `validate` rebuilds every instance in `value`, or else `ValueError`.

    The classes' own JSON is preferred, since people and conditions read it.
    """
    problem = ""
    forms: tuple[Callable[[object], object], ...] = (lambda own: own, _as_input)
    for form in forms:
        try:
            source = form(value)
            data = sort_sets(source, plain(source))
            arrived = validate(data)
            require_finite(arrived)
        except Exception as error:  # A validator may fail in any way on a form it never expected.
            problem = str(error)
            continue
        if not (problem := next(_changes(value, arrived, ()), "")):
            return data
    raise ValueError(problem)


def exact_result(result: object, validate: Callable[[Json], Any]) -> Json:
    """`exact_form` for an agent's result, with the remedy in the error."""
    try:
        return exact_form(result, validate)
    except ValueError as error:
        raise ValueError(
            f"it would change when stored as JSON ({error}). Return the declared class with "
            "fields that JSON can carry, or a dict for that class to validate."
        ) from None


def normalized(given: Json, validate: Callable[[Json], Any]) -> Json:
    """`given` with its conversions and defaults applied, or `ValueError` if it is not valid.

    If validating that again would change it, `given` is kept, to be validated once per reading.
    """
    value = validate(given)
    require_finite(value)
    with suppress(Exception):  # A validator may fail in any way on a form it never expected.
        data = sort_sets(value, plain(value))
        if _is_same(value, validate(data)):
            return data
    if _is_same(value, validate(given)):
        return given
    # A default such as a new id differs with each reading, so it has to be recorded.
    with suppress(Exception):
        data = plain(_overlaid(_as_input(value), given))
        if _is_same(value, validate(data)):
            return data
    return given


def _overlaid(base: object, given: Json) -> object:
    """`given`, with the keys that only `base` has, at every level."""
    if isinstance(base, dict) and isinstance(given, dict):
        return base | {key: _overlaid(base.get(key), part) for key, part in given.items()}
    if isinstance(base, list) and isinstance(given, list) and len(base) == len(given):
        return list(map(_overlaid, base, given))
    return given


def _as_input(value: object) -> object:
    """`value` with each instance as its constructor's input: all its fields, and no others."""
    if isinstance(value, RootModel):
        return _as_input(value.root)
    if is_instance(value):
        data: dict[str, Any] = {}
        for name, part in attributes(value).items():
            _put(data, _input_paths(value, name)[0], _as_input(part))
        return data
    if isinstance(value, Mapping):
        return {key: _as_input(part) for key, part in value.items()}
    if (parts := parts_of(value)) is None:
        return value
    items = [_as_input(part) for _, part in parts]
    return sorted(items, key=encode) if isinstance(value, set | frozenset) else items


def _input_paths(instance: object, name: str) -> list[Place]:
    """Where validation looks for a field, first choice first."""
    kind = type(instance)
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    field = getattr(kind, "__pydantic_fields__", {}).get(name)
    alias = field.validation_alias if field and config.get("validate_by_alias", True) else None
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias or name]
    return [tuple(each.path) if isinstance(each, AliasPath) else (each,) for each in choices]


def _put(whole: Any, path: Place, value: object) -> None:
    key, rest = path[0], path[1:]
    if isinstance(whole, list) and isinstance(key, int):
        whole += [None] * (max(key + 1, -key) - len(whole))
    else:
        whole.setdefault(key, None)
    if not rest:
        whole[key] = value
        return
    if not isinstance(whole[key], dict | list):
        whole[key] = [] if isinstance(rest[0], int) else {}
    _put(whole[key], rest, value)


def _changes(given: object, arrived: object, place: Place) -> Iterator[str]:
    """How the instances in `given` differ on arrival. The data around them may be converted."""
    if is_instance(given):
        if is_instance(arrived):  # Otherwise the declared type asked for plain data.
            yield from _differences(given, arrived, place)
    elif holds_instances(given):
        if isinstance(arrived, RootModel):
            arrived = arrived.root
        if isinstance(given, set | frozenset):
            if holds_instances(arrived) and not all(_has(arrived, each) for each in given):
                yield located(place, "a member would arrive changed")
            return
        found = _parts_by_input_key(arrived)
        for key, part in parts_of(given) or ():
            if isinstance(arrived, set | frozenset):
                yield from _changes(frozenset([part]), arrived, place)
            elif str(key) in found:
                yield from _changes(part, found[str(key)], (*place, key))


def _parts_by_input_key(arrived: object) -> dict[str, object]:
    """The parts of a validated value, under the keys and aliases that its input may have used."""
    found = {str(key): part for key, part in parts_of(arrived) or ()}
    if is_instance(arrived):
        found |= {
            str(path[0]): part
            for name, part in attributes(arrived).items()
            for path in _input_paths(arrived, name)
            if len(path) == 1
        }
    return found


def _has(container: object, member: object) -> bool:
    if isinstance(container, set | frozenset):
        return member in container
    return any(_is_same(member, part) for _, part in parts_of(container) or ())


def _is_same(given: object, arrived: object) -> bool:
    return not any(_differences(given, arrived, ()))


def _differences(given: object, arrived: object, place: Place) -> Iterator[str]:
    """Values are left out of the messages, since they may be secret."""
    if given == arrived:
        return
    before, after = type(given).__name__, type(arrived).__name__
    if type(given) is not type(arrived):
        yield located(place, f"{before} would arrive as {after}")
        return
    ours, theirs = dict(parts_of(given) or ()), dict(parts_of(arrived) or ())
    if is_instance(given):
        ours |= getattr(given, "__pydantic_private__", None) or {}
        theirs |= getattr(arrived, "__pydantic_private__", None) or {}
    elif not ours or isinstance(given, set | frozenset):
        yield located(place, "the value would arrive changed")
        return
    if ours.keys() != theirs.keys():
        yield located(place, "the value would arrive with other keys")
        return
    for key, part in ours.items():
        yield from _differences(part, theirs[key], (*place, key))
