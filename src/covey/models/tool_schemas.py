"""Fits tools' schemas to what providers accept, and models' arguments to those schemas.

A rewritten schema may allow more than the original. The tool still checks its own arguments.
"""

from contextlib import suppress
from dataclasses import replace

from covey.types.messages import ToolUse
from covey.types.values import Json, decode_exact

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
# References that use each other can multiply without bound, so past this many they stay.
MAX_INLINED = 500
MAX_DEPTH = 32


def as_object(schema: Json) -> Json:
    """`schema` as one object. Anthropic and OpenAI refuse a choice of schemas at the top level."""
    schema = schema or {}
    if not any(key in schema for key in (*_COMBINATORS, "$ref", "enum", "not")):
        return {"type": "object", "properties": {}} | schema
    merged = _merged(schema, schema, 0)
    kept = {key: schema[key] for key in ("description", *_DEFINITIONS) if key in schema}
    choices = [
        ", ".join(_merged(branch, schema, 0)["required"]) or "nothing"
        for branch in schema.get("oneOf") or schema.get("anyOf") or ()
    ]
    if len(set(choices)) > 1:
        rule = f"Give {' or '.join(f'({each})' for each in dict.fromkeys(choices))}."
        kept["description"] = f"{schema.get('description', '')} {rule}".lstrip()
    return {"type": "object", **merged, **kept}


def _merged(schema: Json, root: Json, depth: int) -> dict[str, Json]:
    """The properties of all of a schema's branches, and the names that every branch requires."""
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return {"properties": {}, "required": []}
    properties, required = dict(schema.get("properties") or {}), list(schema.get("required") or ())
    referred = [_target(schema["$ref"], root)] if "$ref" in schema else []
    groups = [[each] for each in (*referred, *schema.get("allOf", ()))]
    for group in filter(None, (*groups, schema.get("anyOf"), schema.get("oneOf"))):
        branches = [_merged(each, root, depth + len(group)) for each in group]
        for name in dict.fromkeys(name for each in branches for name in each["properties"]):
            forms = [each["properties"][name] for each in branches if name in each["properties"]]
            distinct = [each for n, each in enumerate(forms) if each not in forms[:n]]
            properties.setdefault(name, distinct[0] if len(distinct) == 1 else {"anyOf": distinct})
        first, *others = (each["required"] for each in branches)
        required += [name for name in first if all(name in each for each in others)]
    return {"properties": properties, "required": list(dict.fromkeys(required))}


def _target(reference: Json, root: Json) -> Json:
    """The definition that a local reference names, or None."""
    section, _, name = str(reference).removeprefix("#/").partition("/")
    return root.get(section, {}).get(name) if section in _DEFINITIONS else None


def with_refs_inlined(root: Json) -> Json:
    """A recursive reference stays, and so do the definitions then."""
    inlined, has_refs = 0, False

    def rewrite(node: Json, inside: tuple[str, ...]) -> Json:
        nonlocal inlined, has_refs
        if isinstance(node, list):
            return [rewrite(each, inside) for each in node]
        if not isinstance(node, dict):
            return node
        if isinstance(reference := node.get("$ref"), str):
            target = _target(reference, root)
            may_inline = inlined < MAX_INLINED and len(inside) < MAX_DEPTH
            if isinstance(target, dict) and reference not in inside and may_inline:
                inlined += 1
                beside = {key: value for key, value in node.items() if key != "$ref"}
                return rewrite(target | beside, (*inside, reference))
            has_refs = True
        return {key: rewrite(value, inside) for key, value in node.items()}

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
    branches = [each for key in _COMBINATORS for each in schema.get(key, ())]
    branches = branches or [_target(schema.get("$ref"), root)]
    return {kind for each in branches for kind in _types(each, root, depth + len(branches))}
