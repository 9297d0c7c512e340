"""One collection: searches it, and makes sure that no passage of a result is stale."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial

from covey import documents
from covey.execution.threads import invoke
from covey.guard.document_rules import DocumentRules
from covey.guard.workspace import Place, Workspace
from covey.journal.documents import DocumentRows
from covey.journal.store import Store
from covey.knowledge import files
from covey.knowledge.files import Readable, Visibility
from covey.knowledge.index import Hit, Index, IndexedFile, text_of
from covey.knowledge.settings import CollectionSettings
from covey.knowledge.sync import Progress, Syncer, SyncReport
from covey.state.memory.bm25 import FEEDBACK_TEXTS
from covey.state.memory.embedders import Embedders
from covey.types.errors import ConfigError
from covey.types.passages import Passage
from covey.types.secrets import Secrets
from covey.types.values import Json

logger = logging.getLogger("covey")

MAX_RESULTS, MAX_QUERY_LENGTH = 1000, 10_000
# A larger collection is not listed for every search. Its results' own files are always checked.
MAX_FILES_ALWAYS_LISTED, LISTING_SECONDS = 1000, 30
MAX_WARNINGS = 10
ATTEMPTS = 3

Found = tuple[Passage, Place]


class Collection:
    """Shared by all the event loops of a runtime."""

    def __init__(
        self,
        name: str,
        settings: CollectionSettings,
        store: Store,
        embedders: Embedders,
        secrets: Secrets,
        readable: Callable[[], Readable],
        rules: DocumentRules,
    ) -> None:
        self.name, self.settings = name, settings
        self._store, self._embedders, self._secrets = store, embedders, secrets
        self._readable, self._rules = readable, rules
        self._syncer: Syncer | None = None
        self._lock_holder: dict[None, Future[None]] = {}
        self._listed_at: float | None = None
        self._warned_of: set[tuple[str, str]] = set()

    async def sync(self, progress: Progress | None = None) -> SyncReport:
        async with self._lock():
            return await self._sync(progress)

    def visibility_for(self, user: str | None, labels: Mapping[str, str]) -> Visibility:
        """For a search outside a run. In a run, the policy has the same rules."""
        root, hidden = self._readable().project.root, self._rules.hidden_from(user, labels)
        return files.visibility_in(Workspace(root, root, rules=hidden))

    async def search(self, query: str, limit: int, is_visible: Visibility) -> list[Found]:
        if not isinstance(query, str) or len(query) > MAX_QUERY_LENGTH:
            raise ConfigError(f"a query should be text of up to {MAX_QUERY_LENGTH:,} characters")
        if not (isinstance(limit, int) and 1 <= limit <= MAX_RESULTS):
            raise ConfigError(f"a search's limit should be from 1 to {MAX_RESULTS:,}")
        if not query.strip():
            return []

        async def find(syncer: Syncer) -> list[tuple[Hit, float]]:
            index = syncer.index
            by_words = await invoke(partial(index.by_words, query, limit, is_visible))
            best = await self._stored(index.hits(n for n, _ in by_words[:FEEDBACK_TEXTS]))
            texts = {hit.number: text_of(passage) for hit, passage in best.items()}
            vector = None
            if syncer.embedding and len(index):
                vector = await syncer.embedding.query_vector(self._secrets.redact(query))
            rank = partial(index.final_ranking, by_words, texts, vector, limit, is_visible)
            scores = dict(await invoke(rank))
            return [(hit, scores[hit.number]) for hit in index.hits(scores)]

        return await self._fresh_passages(find)

    async def around(self, id: str, before: int, after: int, is_visible: Visibility) -> list[Found]:
        """A passage with its neighbours. Empty if its file has changed, or is not visible."""
        key, _, number = id.rpartition("-")

        async def find(syncer: Syncer) -> list[tuple[Hit, float]]:
            named = (each for each in [*syncer.index.files.values()] if each.key == key)
            file = next((each for each in named if is_visible(each.place)), None)
            if file is None or not number.isdecimal() or int(number) >= len(file.numbers):
                return []
            wanted = file.numbers[max(int(number) - before, 0) : int(number) + after + 1]
            return [(hit, 0) for hit in syncer.index.hits(wanted)]

        return await self._fresh_passages(find)

    async def _fresh_passages(
        self, find: Callable[[Syncer], Awaitable[list[tuple[Hit, float]]]]
    ) -> list[Found]:
        """The passages of `find`'s hits. If one of their files has changed, sync and try again."""
        stale: set[IndexedFile] = set()
        for _ in range(ATTEMPTS):
            syncer = await self._synced(must_sync=bool(stale))
            index, removals = syncer.index, syncer.index.removals
            hits = await find(syncer)
            may_lack_hits = index.removals != removals  # Another search has synced meanwhile.
            stored = await self._stored([hit for hit, _ in hits])
            stale = {hit.file for hit, _ in hits if hit not in stored}
            stale |= await invoke(partial(self._changed, {hit.file for hit, _ in hits}))
            if not (stale or may_lack_hits):
                break
            await invoke(partial(index.remove, [each.place.written for each in stale]))
        return [_found(hit, stored[hit], score) for hit, score in hits if hit.file not in stale]

    def _changed(self, indexed: set[IndexedFile]) -> set[IndexedFile]:
        readable = self._readable()

        def has_changed(file: IndexedFile) -> bool:
            if readable.has_moved(file.place):
                return True
            if file.stamp and file.stamp == files.stamp_of(file.place.path):
                return False
            try:
                data = files.read(file.place)
            except documents.Unreadable:
                return True
            return files.content_hash(file.place.written, data, self.settings.encoding) != file.hash

        return {*filter(has_changed, indexed)}

    async def _stored(self, hits: Sequence[Hit]) -> dict[Hit, Json]:
        """The hits' passages. Another process, whose files differ, may have removed some."""
        positions = [hit.position for hit in hits]
        found = await self._store.read(lambda db: DocumentRows(db, self.name).at(positions))
        return {hit: found[hit.position] for hit in hits if hit.position in found}

    async def _synced(self, *, must_sync: bool) -> Syncer:
        asked_at = time.monotonic()
        async with self._lock():
            is_large = self._syncer and len(self._syncer.index.files) > MAX_FILES_ALWAYS_LISTED
            allowed_age = LISTING_SECONDS if is_large and not must_sync else 0
            # Searches that start together share one listing.
            if must_sync or self._listed_at is None or self._listed_at < asked_at - allowed_age:
                self._warn_of(await self._sync(None))
        assert self._syncer is not None
        return self._syncer

    async def _sync(self, progress: Progress | None) -> SyncReport:
        if self._syncer is None:
            self._syncer = await self._new_syncer()
        began = time.monotonic()
        report = await self._syncer.sync(self._readable(), progress)
        is_large = report.files > MAX_FILES_ALWAYS_LISTED  # Its first sync may take many minutes.
        self._listed_at = time.monotonic() if is_large else began
        return report

    async def _new_syncer(self) -> Syncer:
        embedding, vectors = None, None
        if embedder := await self._embedders.chosen():
            from covey.state.memory.vectors import Embedding, Vectors, embed_query

            width = len(await embed_query(embedder, "width"))
            embedding, vectors = Embedding(embedder, width), Vectors(width)
        index = await invoke(partial(Index, self.settings, vectors))
        return Syncer(self.name, self.settings, self._store, self._secrets, index, embedding)

    def _warn_of(self, report: SyncReport) -> None:
        """Warn of each unreadable document once. Only `sync` reports the skipped file types."""
        unreported = report.unreadable.items() - self._warned_of
        new = sorted((path, cause) for path, cause in unreported if files.SKIPPED not in cause)
        self._warned_of.update(new)
        for path, cause in new[:MAX_WARNINGS]:
            logger.warning("%s", self._secrets.redact(f'knowledge "{self.name}": {path}: {cause}'))
        if len(new) > MAX_WARNINGS:
            logger.warning("more files cannot be read. See: covey knowledge sync %s", self.name)

    @asynccontextmanager
    async def _lock(self) -> AsyncIterator[None]:
        """One sync at a time. An `asyncio.Lock` would hold within one event loop only."""
        released: Future[None] = Future()
        released.set_running_or_notify_cancel()  # So that a cancelled waiter does not cancel it.
        while (other := self._lock_holder.setdefault(None, released)) is not released:  # Atomic.
            await asyncio.wrap_future(other)
        try:
            yield
        finally:
            self._lock_holder.clear()
            released.set_result(None)


def _found(hit: Hit, stored: Json, score: float) -> Found:
    id, place = f"{hit.file.key}-{hit.position[1]}", hit.file.place
    heading, page = stored.get("heading", ""), stored.get("page")
    lines = stored.get("lines") and tuple(stored["lines"])
    return Passage(id, place.written, stored["text"], heading, page, lines, score), place
