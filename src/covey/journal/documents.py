"""The passages of a collection's documents, and their vectors.

A document is stored under the hash of its content, and without its path. So processes whose files
differ can share a journal, and no row can be stale. All of this can be rebuilt from the files.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from covey.journal import signed
from covey.journal.connection import Db
from covey.journal.errors import DAMAGE
from covey.types.values import Json, as_text, decode

Position = tuple[str, int]
"""A document's hash, and the number of one of its passages, from 0."""


class DocumentRows:
    def __init__(self, db: Db, collection: str) -> None:
        self._db, self._keyring, self._name = db, db.keyring, collection

    def put(self, hash: str, passages: Sequence[Json]) -> None:
        db, id = self._db, self._id(hash)
        db.lock(f"documents/{self._name}")
        self._remove([id])
        name = self._keyring.seal_name(self._name)
        db.execute("INSERT INTO documents VALUES (?, ?, ?)", (id, name, len(passages)))
        rows = (
            (id, number, *signed.seal(self._keyring, "passages", f"{id}/{number}", as_text(each)))
            for number, each in enumerate(passages)
        )
        db.executemany("INSERT INTO passages VALUES (?, ?, ?, ?)", rows)

    def passages(self, hash: str) -> list[Json] | None:
        """None unless all of the document's passages are stored, and verify."""
        if not self._keyring.has_key:
            return None
        id = self._id(hash)
        counts = self._db.execute("SELECT passages FROM documents WHERE id = ?", (id,)).fetchall()
        query = "SELECT number, content, signature FROM passages WHERE document = ? ORDER BY number"
        found = [self._opened(id, *row) for row in self._db.execute(query, (id,)).fetchall()]
        return found if counts and counts[0][0] == len(found) and None not in found else None

    def at(self, positions: Iterable[Position]) -> dict[Position, Json]:
        """Passages that are no longer stored are left out."""
        query = "SELECT content, signature FROM passages WHERE document = ? AND number = ?"
        found = {}
        for hash, number in positions:
            for row in self._db.execute(query, (id := self._id(hash), number)).fetchall():
                if (passage := self._opened(id, number, *row)) is not None:
                    found[hash, number] = passage
        return found

    def vectors(self, hash: str, embedder: str) -> dict[int, str]:
        id, name = self._id(hash), self._keyring.seal_name(embedder)
        query = "SELECT number, vectors FROM passage_vectors WHERE document = ? AND embedder = ?"
        found = {}
        for number, cell in self._db.execute(query, (id, name)).fetchall():
            with suppress(*DAMAGE):
                found[number] = self._keyring.open(cell, f"{id}/{number}/{embedder}")
        return found

    def put_vectors(self, embedder: str, vectors: Mapping[Position, str]) -> None:
        """Except for documents that were removed while they were being embedded."""
        self._db.lock(f"documents/{self._name}")
        for (hash, number), packed in vectors.items():
            id, name = self._id(hash), self._keyring.seal_name(embedder)
            self._db.execute(
                "INSERT INTO passage_vectors SELECT id, ?2, ?3, ?4 FROM documents WHERE id = ?1"
                " ON CONFLICT (document, embedder, number)"
                " DO UPDATE SET vectors = excluded.vectors",
                (id, name, number, self._keyring.seal(packed, f"{id}/{number}/{embedder}")),
            )

    def others_than(self, hashes: Collection[str]) -> list[str]:
        """The ids, for `remove`, of the collection's other documents."""
        query = "SELECT id FROM documents WHERE collection = ?"
        stored = self._db.execute(query, (self._keyring.seal_name(self._name),)).fetchall()
        return [*{id for (id,) in stored}.difference(map(self._id, hashes))] if stored else []

    def remove(self, ids: Sequence[str]) -> None:
        self._db.lock(f"documents/{self._name}")
        self._remove(ids)

    def _remove(self, ids: Sequence[str]) -> None:
        for table, key in (
            ("documents", "id"),
            ("passages", "document"),
            ("passage_vectors", "document"),
        ):
            self._db.execute(
                f"DELETE FROM {table} WHERE {key} {self._db.among}", (json.dumps(ids),)
            )

    def _opened(self, id: str, number: int, cell: str | bytes, signature: bytes) -> Json:
        with suppress(*DAMAGE):
            return decode(
                signed.verified(self._keyring, "passages", f"{id}/{number}", cell, signature)
            )
        return None

    def _id(self, hash: str) -> str:
        """Signed, so that nobody can tell from an encrypted journal whether it has a known file."""
        return self._keyring.sign(f"document {self._name} {hash}".encode())[:16].hex()


def collections(db: Db) -> list[str]:
    names = db.execute("SELECT DISTINCT collection FROM documents").fetchall()
    return [str(db.keyring.open_name(name)) for (name,) in names]
