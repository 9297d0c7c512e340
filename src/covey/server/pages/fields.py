"""Builds a form from a JSON Schema. The form only assists; the run validates the input."""

from dataclasses import dataclass, replace
from typing import Literal

from covey.types.schema import referenced
from covey.types.values import Json, as_text, encode

# A schema can refer to itself. Beyond these limits, the user enters raw JSON.
MAX_DEPTH = 4
MAX_PROPERTIES = 60


@dataclass(frozen=True, slots=True)
class Field:
    path: tuple[str, ...]
    """Where the value goes in the request."""
    kind: Literal["text", "number", "integer", "choice", "group", "json"]
    required: bool
    label: str
    description: str = ""
    default: str = ""
    minimum: float | None = None
    maximum: float | None = None
    choices: tuple[tuple[str, str], ...] = ()
    """Pairs of a value as JSON and its label."""
    fields: tuple["Field", ...] = ()


def form_of(schema: Json) -> Field:
    return _field(schema, schema, ("input",), required=True)


def _field(schema: Json, root: Json, path: tuple[str, ...], *, required: bool) -> Field:
    schema = _resolved(schema, root)
    default = schema.get("default")
    field = Field(
        path,
        "json",
        required and "default" not in schema,
        str(schema.get("title") or path[-1].replace("_", " ").capitalize()),
        str(schema.get("description") or ""),
        "" if default is None else as_text(default),
    )
    kind, properties = schema.get("type"), schema.get("properties")
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values or kind == "boolean":
        choices = tuple((encode(v).decode(), as_text(v)) for v in values or (True, False))
        return replace(field, kind="choice", choices=choices)
    if kind == "string":
        return replace(field, kind="text")
    if kind in ("number", "integer"):
        minimum, maximum = schema.get("minimum"), schema.get("maximum")
        return replace(field, kind=kind, minimum=minimum, maximum=maximum)
    if properties and len(path) <= MAX_DEPTH and len(properties) <= MAX_PROPERTIES:
        # An object that may be left out must not insist on its own fields.
        needed = schema.get("required", ()) if field.required else ()
        inner = (
            _field(each, root, (*path, name), required=name in needed)
            for name, each in properties.items()
        )
        return replace(field, kind="group", fields=tuple(inner))
    return field


def _resolved(schema: Json, root: Json) -> dict[str, Json]:
    """The schema with local references resolved, and "X or null" reduced to X."""
    for _ in range(MAX_DEPTH):
        if not isinstance(schema, dict):
            return {}
        own = dict(schema)
        if isinstance(kinds := own.get("type"), list) and len({*kinds} - {"null"}) == 1:
            (own["type"],) = {*kinds} - {"null"}
        options = [each for each in own.pop("anyOf", ()) if each != {"type": "null"}]
        if "$ref" in own:
            inner = referenced(own.pop("$ref"), root)
        elif len(options) == 1:
            inner = options[0]
        else:
            return own
        # The title of a shared definition names its type, and not this field.
        schema = inner | {"title": None} | own if isinstance(inner, dict) else own
    return {}
