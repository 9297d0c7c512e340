"""Takes apart the JSON of arguments and results."""

from collections.abc import Iterator, Sequence

from covey.types.values import Json, as_text


def values_in(value: Json) -> Iterator[str]:
    """The strings and numbers in a JSON value, as text."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from values_in(each)
    elif isinstance(value, float) and value.is_integer():
        yield str(int(value))
    elif value not in (None, "") and not isinstance(value, bool):
        yield as_text(value)


def fields_of(value: Json, names: Sequence[str]) -> Iterator[Json]:
    """The values of the fields with these names, at any depth."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from [each] if key in names else fields_of(each, names)
    elif isinstance(value, list):
        yield from (found for each in value for found in fields_of(each, names))


def without_fields(value: Json, names: Sequence[str]) -> Json:
    if isinstance(value, dict):
        return {key: without_fields(each, names) for key, each in value.items() if key not in names}
    return [without_fields(each, names) for each in value] if isinstance(value, list) else value
