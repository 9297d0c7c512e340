"""Validates what users and models give, and formats the errors."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import unquote

from pydantic import (
    BaseModel,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import CoreSchema, InitErrorDetails, PydanticCustomError, core_schema

from covey.types.errors import ConfigError, unknown
from covey.types.values import Json, Place as Place, as_text, clip, exact_number, located

if TYPE_CHECKING:
    from jsonschema import ValidationError as SchemaViolation

MAX_PROBLEMS = 10


class Options(BaseModel):
    """A frozen group of settings in which an unknown key is an error with a suggestion."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, validate_by_name=True
    )

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(given, Mapping) or given.keys() <= (known := cls.known_keys()):
            return validate(given)
        found: list[tuple[Place, str]] = [
            ((key if isinstance(key, int) else str(key),), unknown("key", str(key), known))
            for key in given
            if key not in known
        ]
        try:
            validate({key: value for key, value in given.items() if key in known})
        except ValidationError as error:
            # A misspelt key is reported once, and not again as the one that is missing.
            meant = " ".join(message for _, message in found)
            found += [
                (place, message)
                for place, message in problems(error)
                if not (message == "is required" and f'mean "{place[-1]}"' in meant)
            ]
        raise invalid(found)

    @classmethod
    def known_keys(cls) -> set[str]:
        keys = set(cls.model_fields)
        for field in cls.model_fields.values():
            keys.update(getattr(field.validation_alias, "choices", ()))
        return keys

    @classmethod
    def of(cls, given: "Self | Mapping[str, Any] | None", what: str) -> Self:
        """Accept an instance or its keys from Python. `what` names the argument in errors."""
        try:
            return given if isinstance(given, cls) else cls.model_validate(given or {})
        except ValidationError as error:
            raise ConfigError(f"{what}: {explain(error)}") from None

    def given(self) -> dict[str, Any]:
        """Only the values that were set."""
        return {key: getattr(self, key) for key in self.model_fields_set}


def one_or_more(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class BuiltOnUse:
    """Annotates a field whose schema is built only if the field is given. That shortens a start."""

    def __get_pydantic_core_schema__(self, source: Any, _: object) -> CoreSchema:
        self._adapter = cache(lambda: TypeAdapter(source))

        def validate(given: object, info: ValidationInfo) -> object:
            return self._adapter().validate_python(given, context=info.context)

        return core_schema.with_info_plain_validator_function(validate)

    def __get_pydantic_json_schema__(self, _: object, handler: Any) -> Json:
        return handler.generate_json_schema.generate_inner(self._adapter().core_schema)


def invalid(found: Iterable[tuple[Place, str]]) -> ValidationError:
    """For a validator to raise: mistakes at places below the value that it was given."""
    details: list[InitErrorDetails] = [
        {"type": PydanticCustomError("mistake", "{what}", {"what": what}), "loc": at, "input": None}
        for at, what in found
    ]
    return ValidationError.from_exception_data("covey", details)


def problems(error: ValidationError) -> Iterator[tuple[Place, str]]:
    """Each mistake with the path to it. Values are left out, since they may be secret."""
    for each in error.errors(include_url=False):
        place, message = each["loc"], each["msg"].removeprefix("Value error, ")
        if each["type"] in ("model_type", "dict_type"):
            message = "should be a mapping of keys to values"
        elif each["type"] == "missing":
            message = "is required"
        yield place, message.removeprefix("Input ")


def dotted(place: Place) -> str:
    return ".".join(map(str, place))


def explain(error: ValidationError) -> str:
    return _summary(list(problems(error)))


def schema_problem(schema: Json) -> str | None:
    """What is wrong with a JSON Schema itself, if anything."""
    from jsonschema import SchemaError, validators

    if not isinstance(schema, dict):
        return "a JSON Schema should be a mapping, such as {type: object}"
    validator = validators.validator_for(schema)
    try:
        validator.check_schema(schema)
    except SchemaError as error:
        return f"not a valid JSON Schema: {_summary([(tuple(error.path), error.message)])}"
    if schema and not schema.keys() & validator.VALIDATORS.keys():
        field = next(iter(schema))
        return (
            "this JSON Schema would accept anything. Write it as "
            f"{{type: object, properties: {{{field}: {{type: string}}}}, required: [{field}]}}"
        )
    broken = (each for each in _references(schema) if not _resolves(each, schema))
    return next((f'the $ref "{each}" leads to nothing within the schema' for each in broken), None)


def referenced(reference: Json, root: Json) -> Json:
    """The schema that a local reference points to, or None."""
    start, *path = unquote(str(reference)).split("/")
    target = root if start == "#" else None
    with suppress(LookupError, TypeError, ValueError):
        for key in path:
            name = key.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]  # type: ignore[index]
        return target
    return None


def _references(part: Json) -> Iterator[str]:
    if isinstance(part, dict) and isinstance(part.get("$ref"), str):
        yield part["$ref"]
    if isinstance(part, dict | list):
        for each in part.values() if isinstance(part, dict) else part:
            yield from _references(each)


def _resolves(reference: str, schema: Json) -> bool:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        Registry().resolver_with_root(DRAFT202012.create_resource(schema)).lookup(reference)
    except Unresolvable:
        return False
    return True


def mismatch(value: Json, schema: Json) -> str | None:
    """How `value` fails a JSON Schema, naming each field; None if it passes."""
    from jsonschema import validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # An empty registry, or a `$ref` to a URL would be fetched.
    validator = validators.validator_for(schema)(schema, registry=Registry())
    try:
        found = [(tuple(e.absolute_path), _message_of(e)) for e in validator.iter_errors(value)]
    except Unresolvable as error:
        raise ConfigError(f"the schema refers to {as_text(error.ref)}, outside itself") from None
    return _summary(found) if found else None


def _message_of(error: "SchemaViolation") -> str:
    """A number that `exact_number` kept as text must not be reported as a string."""
    given = error.instance
    wants_number = any(
        each.validator == "type" and "'number'" in each.message
        for each in (error, *(error.context or ()))
    )
    digits = isinstance(given, str) and re.fullmatch(r"-?\d{1,300}\.\d+", given)
    if wants_number and digits and exact_number(digits[0]) == given:
        return f"{given} has more digits than a float can hold. Use at most 15"
    return error.message


def _summary(found: list[tuple[Place, str]]) -> str:
    lines = [located(place, clip(message, 400)) for place, message in found[:MAX_PROBLEMS]]
    if len(found) > MAX_PROBLEMS:
        lines.append(f"and {len(found) - MAX_PROBLEMS} more")
    return "; ".join(lines)
