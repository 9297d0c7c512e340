"""The API of long-term memory. `operations.py` executes its requests."""

from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from covey.execution.tool import Arguments
from covey.state.operation import Operation, Operator
from covey.types.errors import ConfigError
from covey.types.values import Json


@dataclass(frozen=True, slots=True)
class Match:
    key: str
    value: Json
    score: float
    """Above 0 and at most 1. Scores of different embedders are not comparable."""


@runtime_checkable
class Embedder(Protocol):
    @property
    def name(self) -> str:
        """Stored with each vector, so it must change whenever the vectors would."""

    def embed(self, texts: list[str]) -> Iterable[Any] | Awaitable[Iterable[Any]]:
        """For each text a vector, or one for each of its parts. Calls may overlap."""


class Memory:
    """One user's JSON values by key, which outlast runs and are found by their text."""

    def __init__(self, operate: Operator, user: str | None = None) -> None:
        if not isinstance(user, str | None):
            raise ConfigError(f"memory: the user should be text, not {user!r}")
        self._operate = operate
        self._user = user

    async def put(self, key: str, value: object) -> None:
        """Store a value, replacing any value that the key had."""
        await self._request("put", {"key": key, "value": value})

    async def get(self, key: str, default: Any = None) -> Json:
        """Return the key's value, or `default`."""
        found = await self._read("get", {"key": key})
        return default if found is None else found["value"]

    async def delete(self, key: str) -> bool:
        """Delete a key, and return whether the key existed."""
        return bool(await self._request("delete", {"key": key}))

    async def search(self, query: str, limit: int = 5) -> list[Match]:
        """The entries whose values are most like `query`, best first."""
        found = await self._read("search", {"query": query, "limit": limit})
        return [Match(**each) for each in found]

    async def keys(self, prefix: str = "") -> list[str]:
        """The keys that start with `prefix`, sorted."""
        return list(await self._read("keys", {"prefix": prefix}))

    async def clear(self, prefix: str = "") -> int:
        """Erase the keys that start with `prefix`, and return how many there were."""
        count: int = await self._request("clear", {"prefix": prefix})
        return count

    async def _read(self, verb: str, arguments: Arguments) -> Json:
        return await self._request(verb, arguments, read_only=True)

    async def _request(self, verb: str, arguments: Arguments, *, read_only: bool = False) -> Json:
        operation = Operation(f"memory_{verb}", arguments, read_only, user=self._user)
        return await self._operate(operation)
