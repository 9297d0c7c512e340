"""Carries out the requests of `api.py`."""

import asyncio
from functools import partial
from typing import Annotated
from weakref import WeakValueDictionary

from pydantic import Field, field_validator

from covey.journal.copies import Copies
from covey.journal.memories import MemoryRows
from covey.state.blackboard.commit import MAX_VALUE_BYTES, Key
from covey.state.memory.search import MemorySearch
from covey.state.operation import Operation
from covey.state.session import StateSession
from covey.types.errors import StepError
from covey.types.schema import Options
from covey.types.values import Json, encode

MAX_MATCHES = 1000

Text = Annotated[str, Field(strict=True)]


class MemoryRequest(Options):
    """The arguments of all operations. The user is not among them."""

    key: Key = ""
    value: Json = None
    prefix: Text = ""
    query: Annotated[Text, Field(max_length=MAX_VALUE_BYTES)] = ""
    limit: Annotated[int, Field(ge=1, le=MAX_MATCHES, strict=True)] = 5

    @field_validator("value")
    @classmethod
    def _fits(cls, value: Json) -> Json:
        if (size := len(encode(value))) > MAX_VALUE_BYTES:
            raise ValueError(f"has {size:,} bytes, over the limit of 1 MB. Put it in parts.")
        return value


class Memories:
    """The memory operations of one runtime, on one event loop."""

    def __init__(self, search: MemorySearch) -> None:
        self._memory_search = search
        self._indexing_locks: WeakValueDictionary[str | None, asyncio.Lock] = WeakValueDictionary()

    async def perform(self, operation: Operation, session: StateSession) -> Json:
        user = session.ctx.user if session.ctx else operation.user
        asked = MemoryRequest.of(operation.arguments, operation.name)
        user = await session.stored_as(user, Copies.memory, writes=not operation.read_only)
        rows, taint = partial(MemoryRows, user=user), session.taint
        match operation.name.removeprefix("memory_"):
            case "put":
                return await session.change(lambda db: rows(db).put(asked.key, asked.value, taint))
            case "get":
                return await session.read_values(rows, lambda found: found.get(asked.key))
            case "keys":
                return await session.read_values(rows, partial(_keys, prefix=asked.prefix))
            case "delete":
                return bool(await session.change(lambda db: rows(db).remove([asked.key])))
            case "clear":
                return await self._clear(session, user, asked.prefix)
            case "search":
                return await self._search(session, user, asked)
        raise AssertionError(operation.name)

    async def _clear(self, session: StateSession, user: str | None, prefix: str) -> Json:
        count = await session.change(
            lambda db: (rows := MemoryRows(db, user)).remove(rows.keys(prefix))
        )
        self._memory_search.forget(user)
        await session.read(lambda db: db.scrub())
        return count

    async def _search(self, session: StateSession, user: str | None, asked: MemoryRequest) -> Json:
        # Searches that start together would otherwise each embed the same new entries.
        indexing_lock = self._indexing_locks.setdefault(user, asyncio.Lock())
        try:
            async with asyncio.timeout(session.call_timeout if session.ctx else None) as scope:
                return await self._memory_search.search(
                    session, user, asked.query, asked.limit, indexing_lock
                )
        except TimeoutError:
            if not scope.expired():
                raise
        raise StepError(
            f"memory was still being indexed after {session.call_timeout:g} s "
            "(limits.call_timeout). "
            "The work so far is kept, so search again.",
            kind="call_timeout",
        )


def _keys(rows: MemoryRows, prefix: str) -> list[str]:
    """Whoever wrote a value also chose its key."""
    rows.taints += (taint for key, taint in rows.tainted().items() if key.startswith(prefix))
    return rows.keys(prefix)
