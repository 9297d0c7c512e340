"""Fits tools' schemas to what providers accept, and models' arguments to those schemas.

A rewritten schema may allow more than the original. The tool still checks its own arguments.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from covey.types.messages import ToolUse
from covey.types.schema import referenced
from covey.types.values import Json, decode_exact

T = TypeVar("T")

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
# References that use each other can multiply without bound, so only this many are followed.
MAX_REFERENCES = 500
MAX_DEPTH = 32


class _CannotInline(Exception):
    """Leaves the outermost reference as it is."""


def as_object(schema: Json) -> Json:
    """`schema` as one object. Anthropic and OpenAI refuse a choice of schemas at the top level."""
    schema = schema or {}
    if not any(key in schema for key in (*_COMBINATORS, "$ref", "enum", "not")):
        return schema | {"type": "object", "properties": _part(schema, "properties", dict)}
    # A reference into a branch would lose its target.
    schema = with_refs_inlined(schema, only_into=_COMBINATORS)
    parts = ("description", "additionalProperties", *_DEFINITIONS)
    kept = {key: schema[key] for key in parts if key in schema}
    known: dict[str, Json] = {}
    choices = [
        ", ".join(_merged(branch, schema, known)["required"]) or "nothing"
        for branch in _part(schema, "oneOf", list) or _part(schema, "anyOf", list)
    ]
    if len(set(choices)) > 1:
        rule = f"Give {' or '.join(f'({each})' for each in dict.fromkeys(choices))}."
        kept["description"] = f"{schema.get('description', '')} {rule}".lstrip()
    return {"type": "object", **_merged(schema, schema, known), **kept}


def _merged(schema: Json, root: Json, known: dict[str, Json], depth: int = 0) -> dict[str, Json]:
    """The properties of all of a schema's branches, and the names that every branch requires.

    `known` has the result for each reference, so that each is followed only once.
    """
    properties = dict(_part(schema, "properties", dict))
    required = list(_part(schema, "required", list))
    groups = [[each] for each in _part(schema, "allOf", list)]
    if (reference := _part(schema, "$ref", str)) and depth < MAX_DEPTH:
        if reference not in known:
            known[reference] = {}  # A recursive reference adds nothing.
            known[reference] = _merged(referenced(reference, root), root, known, depth + 1)
        groups.insert(0, [known[reference]])
    for group in filter(None, (*groups, *(_part(schema, key, list) for key in ("anyOf", "oneOf")))):
        branches = [_merged(each, root, known, depth) for each in group]
        for name in dict.fromkeys(name for each in branches for name in each["properties"]):
            forms = [each["properties"][name] for each in branches if name in each["properties"]]
            distinct = [each for n, each in enumerate(forms) if each not in forms[:n]]
            properties.setdefault(name, distinct[0] if len(distinct) == 1 else {"anyOf": distinct})
        first, *others = (each["required"] for each in branches)
        required += [name for name in first if all(name in each for each in others)]
    return {"properties": properties, "required": list(dict.fromkeys(required))}


def _part(schema: Json, keyword: str, kind: type[T]) -> T:
    """A keyword's value, or an empty value if it is missing or of the wrong type."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def with_refs_inlined(root: Json, *, only_into: Sequence[str] = ()) -> Json:
    """A reference stays if it is recursive or expands too far, and so do the definitions then.

    `only_into` limits the change to the references that point into those keywords of the root.
    """
    prefixes = tuple(f"#/{keyword}/" for keyword in only_into) or ""
    inlined, has_refs = 0, bool(only_into)

    def rewrite(node: Json, inside: tuple[str, ...]) -> Json:
        nonlocal inlined, has_refs
        if isinstance(node, list):
            return [rewrite(each, inside) for each in node]
        if (reference := _part(node, "$ref", str)) and reference.startswith(prefixes):
            inlined += 1
            target = referenced(reference, root)
            is_too_far = inlined > MAX_REFERENCES or len(inside) > MAX_DEPTH
            if isinstance(target, dict) and reference not in inside and not is_too_far:
                beside = {key: value for key, value in node.items() if key != "$ref"}
                with suppress(_CannotInline):
                    return rewrite(target | beside, (*inside, reference))
            if inside:
                raise _CannotInline
            has_refs = True
        if isinstance(node, dict):
            return {key: rewrite(value, inside) for key, value in node.items()}
        return node

    result = rewrite({key: value for key, value in root.items() if key not in _DEFINITIONS}, ())
    return root | result if has_refs else result


def with_json_text_decoded(use: ToolUse, schema: Json) -> ToolUse:
    """Some models write an object or a list as JSON text. Text stays where text is allowed."""
    arguments = use.arguments
    for name, value in use.arguments.items():
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            allowed = _types(as_object(schema)["properties"].get(name), schema, 0)
            wanted = "object" if value.lstrip().startswith("{") else "array"
            if wanted in allowed and "string" not in allowed:
                with suppress(ValueError):
                    arguments = arguments | {name: decode_exact(value)}
    return use if arguments is use.arguments else replace(use, arguments=arguments)


def _types(schema: Json, root: Json, depth: int) -> set[str]:
    """The JSON types that a schema allows. One that names no type allows text."""
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return {"string"}
    if named := schema.get("type") or ("object" if "properties" in schema else None):
        return set(named) if isinstance(named, list) else {named}
    branches = [each for key in _COMBINATORS for each in _part(schema, key, list)]
    branches = branches or [referenced(schema.get("$ref"), root)]
    return {kind for each in branches for kind in _types(each, root, depth + len(branches))}
