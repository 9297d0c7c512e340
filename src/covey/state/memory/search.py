"""Searches memory, through indexes that this process keeps and brings up to date as it goes."""

import asyncio
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from covey.execution.threads import invoke
from covey.journal.connection import Db
from covey.journal.memories import MemoryChanges, MemoryRows, Position
from covey.state.memory.api import Match
from covey.state.memory.embedders import Embedders
from covey.state.session import StateSession
from covey.types.values import Json, decode

if TYPE_CHECKING:
    from covey.state.memory.vectors import Embedding

MAX_USERS = 32
BATCH = 32
ATTEMPTS = 3


class Ranker(Protocol):
    """Ranks entries, which are identified by number and added in rising order."""

    def add(self, entries: Mapping[int, str]) -> None: ...
    def remove(self, numbers: list[int]) -> None: ...
    def clear(self) -> None: ...
    def rank(self, query: Any, limit: int) -> list[tuple[int, float]]: ...


class Index:
    """One user's entries, indexed for one embedder. Any thread may use it."""

    def __init__(self, ranker: Ranker, embedding: "Embedding | None") -> None:
        self.embedding = embedding
        self.embedder = embedding.name if embedding else None
        """The name that the vectors are stored under. None for BM25, which stores nothing."""
        self.position = Position()
        self._ranker = ranker
        self._lock = threading.Lock()

    def apply(self, changes: MemoryChanges) -> bool:
        """Apply changes. False if they are stale, since they could restore a removed entry."""
        entries = changes.vectors if self.embedder else _texts(changes.values)
        with self._lock:
            if changes.since != self.position:
                return False
            if changes.from_start:
                self._ranker.clear()
            self._ranker.remove(changes.removed)
            self._ranker.add(dict(sorted(entries.items())))
            self.position = changes.until
            return True

    def rank(self, query: object, limit: int) -> list[tuple[int, float]]:
        with self._lock:
            return self._ranker.rank(query, limit)


class MemorySearch:
    """The search indexes of one runtime, shared by all its event loops."""

    def __init__(self, embedders: Embedders) -> None:
        self.embedders = embedders
        self._indexes: dict[str | None, Index] = {}
        """The least recently used comes first."""
        self._lock = threading.Lock()

    def forget(self, user: str | None) -> None:
        with self._lock:
            self._indexes.pop(user, None)

    async def search(
        self,
        session: StateSession,
        user: str | None,
        query: str,
        limit: int,
        indexing_lock: asyncio.Lock,
    ) -> list[Match]:
        # Checked first, so that no model is downloaded for nothing.
        if not query.strip() or await session.read(lambda db: MemoryRows(db, user).is_empty()):
            return []
        index, wanted = await self._prepare(user, session.secrets.redact(query))
        for _ in range(ATTEMPTS):
            async with indexing_lock:
                await self._catch_up(session, user, index)
            scores = dict(await invoke(partial(index.rank, wanted, limit)))
            numbered = partial(MemoryRows.numbered, numbers=list(scores))
            found = await session.read_values(partial(MemoryRows, user=user), numbered)
            if len(found) == len(scores):  # Otherwise an entry was just replaced or deleted.
                break
        return [Match(**entry, score=min(1.0, scores[n])) for n, entry in found.items()]

    async def _prepare(self, user: str | None, query: str) -> tuple[Index, object]:
        """The user's index, and the query as that index takes it: as text or as a vector."""
        if (embedder := await self.embedders.chosen()) is None:
            from covey.state.memory.bm25 import Bm25
            from covey.state.memory.words import Terms

            return self._cached(user, Index(Bm25(Terms()), None)), query
        from covey.state.memory.vectors import Embedding, Vectors, embed_query

        vector = await embed_query(embedder, query)
        index = Index(Vectors(len(vector)), Embedding(embedder, len(vector)))
        return self._cached(user, index), vector

    def _cached(self, user: str | None, new: Index) -> Index:
        with self._lock:
            old = self._indexes.pop(user, new)
            index = self._indexes[user] = old if old.embedder == new.embedder else new
            if len(self._indexes) > MAX_USERS:
                del self._indexes[next(iter(self._indexes))]
            return index

    async def _catch_up(self, session: StateSession, user: str | None, index: Index) -> None:
        while True:
            changes = await session.read(
                lambda db: MemoryRows(db, user).changes_since(index.position, index.embedder)
            )
            if changes.until == changes.since:
                return
            if index.embedding and changes.values:
                changes.vectors |= await _embed(session, user, index.embedding, changes.values)
            if await invoke(partial(index.apply, changes)) and not changes.more:
                return


async def _embed(
    session: StateSession, user: str | None, embedding: "Embedding", values: Mapping[int, str]
) -> dict[int, str]:
    """Each batch is stored as it is made, so an interruption loses little."""

    def keep(vectors: dict[int, str], db: Db) -> None:
        MemoryRows(db, user).keep_vectors(embedding.name, vectors)

    texts: dict[int, str] = await invoke(partial(_texts, values))
    # Texts of like length share a batch, which then needs little padding.
    numbers = sorted((n for n in texts if texts[n].strip()), key=lambda n: len(texts[n]))
    made: dict[int, str] = {}
    for start in range(0, len(numbers), BATCH):
        batch = numbers[start : start + BATCH]
        vectors = await embedding.packed([session.secrets.redact(texts[n]) for n in batch])
        packed = dict(zip(batch, vectors, strict=True))
        await session.cache(partial(keep, packed))
        made |= packed
    return made


def _texts(values: Mapping[int, str]) -> dict[int, str]:
    return {number: "\n".join(_parts(decode(value))) for number, value in values.items()}


def _parts(value: Json) -> Iterator[str]:
    """The texts to search. Stored vectors depend on this, so a change needs a migration."""
    if isinstance(value, dict):
        yield from (f"{name}: {' '.join(_parts(each))}" for name, each in value.items())
    elif isinstance(value, list):
        yield from (part for each in value for part in _parts(each))
    elif value is not None:
        yield str(value)
