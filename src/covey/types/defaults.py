"""Fills in the defaults that a JSON Schema declares."""

import re
from typing import Any

from covey.types.values import Json, plain


def with_defaults(value: Json, schema: Json) -> Json:
    """A copy of `value` in which each missing property has its `default`, at every level.

    A missing object is not created unless it has a default of its own. A missing input counts as
    an empty object, if that has any defaults to receive.
    """
    if not _declares_defaults(schema):
        return value
    filler = _Filler(schema)
    if value is not None:
        return filler.filled(plain(value), schema)
    if defaults := filler.defaults(schema):
        return filler.filled(plain(defaults[0]), schema)
    return filler.filled({}, schema) or None


def _declares_defaults(part: Json) -> bool:
    if isinstance(part, dict):
        return "default" in part or any(map(_declares_defaults, part.values()))
    return isinstance(part, list) and any(map(_declares_defaults, part))


class _Filler:
    def __init__(self, root: Json) -> None:
        from jsonschema import validators
        from referencing import Registry
        from referencing.jsonschema import DRAFT202012

        # An empty registry, or a `$ref` to a URL would be fetched.
        self._validator: Any = validators.validator_for(root)(root, registry=Registry())
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        self._expanding: set[int] = set()

    def defaults(self, schema: Json) -> list[Json]:
        return [each["default"] for each in self._combined(schema) if "default" in each]

    def filled(self, value: Json, schema: Json) -> Json:
        """Changes `value` in place where it can."""
        if not isinstance(value, dict | list):
            return value
        for each in self._combined(schema):
            if isinstance(value, dict):
                self._fill_object(value, each)
            else:
                self._fill_array(value, each)
            for keyword in ("anyOf", "oneOf"):
                trials = ((self.filled(plain(value), b), b) for b in each.get(keyword, ()))
                value = next((trial for trial, b in trials if self._fits(trial, b)), value)
            if "if" in each:
                branch = "then" if self._fits(value, each["if"]) else "else"
                value = self.filled(value, each.get(branch))
        return value

    def _fill_object(self, value: dict[str, Json], schema: Json) -> None:
        properties, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        for key in value:
            described = [each for pattern, each in patterns.items() if re.search(pattern, key)]
            described += [properties[key]] if key in properties else []
            for each in described or [schema.get("additionalProperties")]:
                value[key] = self.filled(value[key], each)
        for key, each in properties.items():
            # A recursive schema could otherwise expand one default inside itself for ever.
            if key in value or id(each) in self._expanding or not (found := self.defaults(each)):
                continue
            self._expanding.add(id(each))
            value[key] = self.filled(plain(found[0]), each)
            self._expanding.remove(id(each))

    def _fill_array(self, value: list[Json], schema: Json) -> None:
        first, rest = schema.get("prefixItems", ()), schema.get("items")
        if isinstance(rest, list):  # As drafts before 2020 write a tuple.
            first, rest = rest, schema.get("additionalItems")
        for index, item in enumerate(value):
            value[index] = self.filled(item, first[index] if index < len(first) else rest)

    def _combined(self, schema: Json) -> list[Json]:
        """`schema` and those that always apply with it, through `$ref` and `allOf`."""
        if not isinstance(schema, dict):
            return []
        others = list(schema.get("allOf", ()))
        if "$ref" in schema:
            others.append(self._resolver.lookup(schema["$ref"]).contents)
        return [schema, *(each for other in others for each in self._combined(other))]

    def _fits(self, value: Json, schema: Json) -> bool:
        return bool(self._validator.evolve(schema=schema).is_valid(value))
