"""Brings an index, and the journal's passages, up to date with a collection's files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from covey import documents
from covey.execution.threads import invoke
from covey.journal.connection import Db
from covey.journal.documents import DocumentRows, Position
from covey.journal.store import Store
from covey.knowledge import files
from covey.knowledge.files import FoundFile, Readable
from covey.knowledge.index import Index, IndexedFile, text_of
from covey.knowledge.settings import CollectionSettings
from covey.types.errors import ConfigError
from covey.types.limits import MB
from covey.types.secrets import Secrets
from covey.types.values import Json, plain

if TYPE_CHECKING:
    from covey.state.memory.vectors import Embedding

MAX_PASSAGES = 1_000_000
# Each batch is committed by itself, so an interruption loses little.
BATCH_FILES, BATCH_BYTES, BATCH_TEXTS = 100, 2 * MB, 32

Progress = Callable[[int, int], object]
"""Gets how many files are done, and how many there are to do."""


@dataclass(frozen=True, slots=True)
class SyncReport:
    files: int
    passages: int
    indexed: int
    """How many files were new to the journal."""
    removed: int
    """How many documents were dropped, because their files changed or left the collection."""
    unreadable: dict[str, str]
    """The cause, by path, or by a pattern of the settings that matches no file."""


@dataclass(slots=True)
class _ChangedFile:
    file: IndexedFile
    data: bytes = b""
    passages: list[Json] | None = None
    vectors: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Syncer:
    name: str
    settings: CollectionSettings
    store: Store
    secrets: Secrets
    index: Index
    embedding: "Embedding | None"

    async def sync(self, readable: Readable, progress: Progress | None) -> SyncReport:
        index, before = self.index, self._hashes()
        listing = await invoke(partial(files.find, self.settings, readable))
        found, problems = listing.files, listing.problems | listing.unmatched
        await invoke(partial(index.remove, index.files.keys() - found.keys()))
        todo = [each for each in found.values() if not self._is_current(each)]
        left, indexed, done = iter(todo), 0, 0
        while done < len(todo):
            count, batch = await invoke(partial(self._next_batch, left))
            indexed += await self._add(batch)
            done += count
            if progress:
                progress(done, len(todo))
            if len(index) > MAX_PASSAGES:
                problem = f'"{self.name}" has over {MAX_PASSAGES:,} passages'
                raise ConfigError(f"knowledge: {problem}. Narrow its paths.")
        hashes = self._hashes()
        removed = await self._remove_others(hashes) if hashes != before or not before else 0
        problems |= {path: each.problem for path, each in [*index.files.items()] if each.problem}
        readable_files = len(found.keys() - problems.keys())
        return SyncReport(
            readable_files, len(index), indexed, removed, dict(sorted(problems.items()))
        )

    def _hashes(self) -> set[str]:
        return {each.hash for each in [*self.index.files.values()]}

    def _is_current(self, found: FoundFile) -> bool:
        known = self.index.files.get(found.place.written)
        return bool(
            known and found.stamp and (known.stamp, known.place) == (found.stamp, found.place)
        )

    def _next_batch(self, left: Iterator[FoundFile]) -> tuple[int, list[_ChangedFile]]:
        """Reads some files. Returns how many, and those whose content is new to the index."""
        changed: list[_ChangedFile] = []
        count = size = 0
        for found in islice(left, BATCH_FILES):
            count, path = count + 1, found.place.written
            try:
                data = files.read(found.place)
            except documents.Unreadable as error:
                self.index.put(IndexedFile(found.place, found.stamp, "", str(error)), [], {})
                continue
            hash = files.content_hash(path, data, self.settings.encoding)
            known = self.index.files.get(path)
            if known and (known.hash, known.place) == (hash, found.place):
                known.stamp = found.stamp
                continue
            changed.append(_ChangedFile(IndexedFile(found.place, found.stamp, hash), data))
            if (size := size + len(data)) > BATCH_BYTES:
                break
        return count, changed

    async def _add(self, batch: Sequence[_ChangedFile]) -> int:
        """Returns how many of the files were new to the journal."""
        if not batch:
            return 0
        await self.store.read(partial(self._load, batch))
        new = await invoke(partial(self._split, [each for each in batch if each.passages is None]))
        if new:
            await self.store.change(partial(self._save, new))
        if self.embedding:
            await self._embed(batch, self.embedding)

        def put() -> None:
            for each in batch:
                self.index.put(each.file, each.passages or [], each.vectors)

        await invoke(put)
        return len(new)

    def _load(self, batch: Sequence[_ChangedFile], db: Db) -> None:
        rows = DocumentRows(db, self.name)
        for each in batch:
            each.passages = rows.passages(each.file.hash)
            if each.passages and self.embedding:
                each.vectors = rows.vectors(each.file.hash, self.embedding.name)

    def _split(self, batch: Sequence[_ChangedFile]) -> list[_ChangedFile]:
        """Returns the files that could be read."""
        for each in batch:
            try:
                found = documents.passages(
                    each.file.place.written, each.data, self.settings.encoding
                )
                each.passages = [plain({k: v for k, v in asdict(p).items() if v}) for p in found]
            except documents.Unreadable as error:
                each.file.problem = str(error)
        return [each for each in batch if each.passages is not None]

    def _save(self, batch: Sequence[_ChangedFile], db: Db) -> None:
        for hash, passages in {each.file.hash: each.passages for each in batch}.items():
            DocumentRows(db, self.name).put(hash, passages or [])

    async def _embed(self, batch: Sequence[_ChangedFile], embedding: "Embedding") -> None:
        def save(vectors: dict[Position, str], db: Db) -> None:
            DocumentRows(db, self.name).put_vectors(embedding.name, vectors)

        missing = [
            (each, number, self.secrets.redact(text_of(passage)))
            for each in batch
            for number, passage in enumerate(each.passages or ())
            if number not in each.vectors
        ]
        for start in range(0, len(missing), BATCH_TEXTS):
            part = missing[start : start + BATCH_TEXTS]
            made = await embedding.packed([text for _, _, text in part])
            vectors: dict[Position, str] = {}
            for (each, number, _), packed in zip(part, made, strict=True):
                each.vectors[number] = vectors[each.file.hash, number] = packed
            await self.store.change(partial(save, vectors))

    async def _remove_others(self, hashes: set[str]) -> int:
        others = await self.store.read(lambda db: DocumentRows(db, self.name).others_than(hashes))
        if others:
            await self.store.change(lambda db: DocumentRows(db, self.name).remove(others))
        return len(others)
