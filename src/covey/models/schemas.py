"""Rewrites a JSON Schema in the subset that a provider can enforce.

The result may allow more than the original, since the agent loop checks every answer against the
original. If a rewrite would rule out a field or value of the original, the result is None.
"""

from dataclasses import dataclass

from covey.types.values import Json

# These keywords decide which fields and items exist, and neither provider supports them.
_INEXPRESSIBLE = frozenset(
    {"allOf", "not", "if", "patternProperties", "prefixItems", "minProperties", "$dynamicRef"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "propertyNames", "contains"}
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


@dataclass(frozen=True, slots=True)
class Dialect:
    recursion: bool
    max_optional: int
    max_unions: int
    max_depth: int


CLAUDE = Dialect(recursion=False, max_optional=24, max_unions=16, max_depth=100)
GPT = Dialect(recursion=True, max_optional=0, max_unions=5000, max_depth=10)


class _InexpressibleError(Exception):
    pass


def is_object(schema: Json) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object"


def strict(schema: Json, dialect: Dialect) -> Json:
    if not is_object(schema):
        return None
    rewrite = _Rewrite(schema, dialect)
    try:
        result = rewrite.node(schema, ("#",), 0)
    except _InexpressibleError:
        return None
    if rewrite.optional > dialect.max_optional or rewrite.unions > dialect.max_unions:
        return None
    return result | {"$defs": rewrite.definitions} if rewrite.definitions else result


class _Rewrite:
    def __init__(self, root: Json, dialect: Dialect) -> None:
        self._root = root
        self._dialect = dialect
        self.definitions: dict[str, Json] = {}
        self.optional = 0
        self.unions = 0

    def node(self, schema: Json, inside: tuple[str, ...], depth: int) -> dict[str, Json]:
        """`inside` holds the references being followed, to detect recursion."""
        if not isinstance(schema, dict) or not _INEXPRESSIBLE.isdisjoint(schema):
            raise _InexpressibleError
        shapes = {"$ref", "anyOf", "oneOf", "properties", "items"}.intersection(schema)
        if len(shapes) > 1 or depth > self._dialect.max_depth:
            raise _InexpressibleError
        if "$ref" in schema:
            return {"$ref": self._reference(schema["$ref"], inside, depth)}
        result = {key: schema[key] for key in ("description",) if key in schema}
        if options := schema.get("anyOf") or schema.get("oneOf"):
            self.unions += 1
            return result | {"anyOf": [self.node(each, inside, depth) for each in options]}
        result |= _scalar(schema)
        types = result["type"] if isinstance(result["type"], list) else [result["type"]]
        self.unions += len(types) > 1
        if "array" in types:
            result["items"] = self.node(schema.get("items"), inside, depth + 1)
        if "object" in types:
            result |= self._object(schema, inside, depth + 1)
        return result

    def _object(self, schema: Json, inside: tuple[str, ...], depth: int) -> dict[str, Json]:
        fields, required = schema.get("properties", {}), schema.get("required", [])
        is_open = schema.get("additionalProperties", not fields) is not False
        if is_open or not set(required) <= set(fields):
            raise _InexpressibleError
        self.optional += len(set(fields) - set(required))
        properties = {name: self.node(each, inside, depth) for name, each in fields.items()}
        return {"properties": properties, "required": required, "additionalProperties": False}

    def _reference(self, target: str, inside: tuple[str, ...], depth: int) -> str:
        if target in inside and not self._dialect.recursion:
            raise _InexpressibleError
        if target == "#":
            return target
        section, _, name = target.removeprefix("#/").partition("/")
        if section not in ("$defs", "definitions") or name not in self._root.get(section, {}):
            raise _InexpressibleError
        if name not in self.definitions:
            self.definitions[name] = None  # Claimed first, so that a cycle ends here.
            self.definitions[name] = self.node(self._root[section][name], (*inside, target), depth)
        return f"#/$defs/{name}"


def _scalar(schema: Json) -> dict[str, Json]:
    result = {"type": schema.get("type")}
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        kinds = {_TYPES.get(type(value), "") for value in values}
        if "" in kinds:
            raise _InexpressibleError
        inferred = sorted(kinds) if len(kinds) > 1 else kinds.pop()
        result = {"type": result["type"] or inferred, "enum": values}
    if not result["type"]:
        raise _InexpressibleError
    if schema.get("format") in _FORMATS:
        result["format"] = schema["format"]
    return result
