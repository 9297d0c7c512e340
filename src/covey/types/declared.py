"""A type that a user declares for a value: a JSON Schema or a Python type."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from pydantic import PydanticUserError, TypeAdapter

from covey.types.errors import ConfigError
from covey.types.schema import mismatch, schema_problem
from covey.types.typed import exact_result, holds_instances, normalized, validated
from covey.types.values import Json, plain

TypeLike: TypeAlias = Mapping[str, Any] | type[Any]


class DeclaredType:
    def __init__(self, declared: TypeLike, what: str) -> None:
        self._adapter: TypeAdapter[Any] | None = None
        if isinstance(declared, Mapping):
            self.schema: Json = plain(declared)
            if problem := schema_problem(self.schema):
                raise ConfigError(f"{what}: {problem}")
            return
        try:
            self._adapter = TypeAdapter(declared)
            self.schema = self._adapter.json_schema()
        except PydanticUserError:
            problem = f"should be a JSON Schema or a Pydantic class, not {declared!r}"
            raise ConfigError(f"{what} {problem}") from None

    def checked(self, result: object) -> Json:
        """The JSON to record for `result`, which `typed` turns into the validated value.

        Raises `ValueError` if the result does not match, or would change when stored as JSON.
        """
        if self._adapter and holds_instances(result):
            return exact_result(result, self.typed)
        try:
            value = plain(result)
        except TypeError as error:
            raise ValueError(str(error)) from None
        if self._adapter:
            return normalized(value, self.typed)
        if problem := mismatch(value, self.schema):
            raise ValueError(problem)
        return value

    def typed(self, value: Json) -> Any:
        return value if self._adapter is None else validated(self._adapter, value)
