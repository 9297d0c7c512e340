"""The `texts` table, which has each distinct long text once, and what keeps a text there.

A text is kept while a run uses it (`text_uses`), or while a kept text refers to it (`text_parts`).
"""

from collections.abc import Iterator, Mapping, Sequence

from covey.journal.connection import Db
from covey.journal.errors import DAMAGE, Tampered
from covey.journal.keyring import Cell
from covey.journal.references import Texts, TextWithParts, name_of

_NAMES_PER_QUERY = 100


def keep(db: Db, number: int, texts: Mapping[str, str]) -> None:
    """Store texts by hash. Uses are written first, so that a concurrent purge keeps the texts."""
    uses = [(number, db.keyring.seal_name(hash)) for hash in texts]
    db.executemany("INSERT INTO text_uses VALUES (?, ?) ON CONFLICT DO NOTHING", uses)
    while texts:
        texts = _store(db, texts)


def _store(db: Db, texts: Mapping[str, str]) -> Texts:
    """Returns the parts that these texts refer to, unless the parts are known to be stored."""
    keyring = db.keyring
    hashes = {keyring.seal_name(hash): hash for hash in texts}
    stored, new, links = dict(_bodies(db, list(hashes))), [], []
    parts: Texts = {}
    for name, hash in hashes.items():
        text = texts[hash]
        is_intact = name in stored and _opens_as(db, stored[name], hash, text)
        if name not in stored:
            new.append((name, keyring.seal_long(str(text), hash)))
        elif not is_intact:
            # Repair the text. Runs share texts, so it would damage every later run that uses it.
            body = keyring.seal_long(str(text), hash)
            db.execute("UPDATE texts SET body = ? WHERE hash = ?", (body, name))
        if type(text) is TextWithParts and text.parts and not (is_intact and _has_parts(db, name)):
            links += [(name, keyring.seal_name(part)) for part in text.parts]
            parts |= text.parts
    db.executemany("INSERT INTO texts VALUES (?, ?) ON CONFLICT DO NOTHING", new)
    if links:
        db.executemany("INSERT INTO text_parts VALUES (?, ?) ON CONFLICT DO NOTHING", links)
    return parts


def _has_parts(db: Db, name: Cell | None) -> bool:
    return bool(db.execute("SELECT 1 FROM text_parts WHERE hash = ? LIMIT 1", (name,)).fetchall())


def _bodies(db: Db, names: Sequence[Cell | None]) -> Iterator[tuple[Cell | None, Cell]]:
    for start in range(0, len(names), _NAMES_PER_QUERY):
        some = names[start : start + _NAMES_PER_QUERY]
        marks = ", ".join("?" * len(some))
        yield from db.execute(f"SELECT hash, body FROM texts WHERE hash IN ({marks})", some)


def _opens_as(db: Db, body: Cell, hash: str, expected: str) -> bool:
    try:
        return db.keyring.open(body, hash) == expected
    except DAMAGE:
        return False


def read(db: Db, hash: str) -> str:
    found = db.execute("SELECT body FROM texts WHERE hash = ?", (db.keyring.seal_name(hash),))
    return db.keyring.open(found.fetchall()[0][0], hash)


def read_verified(db: Db, hash: str) -> str:
    if name_of(found := read(db, hash)) != hash:
        raise Tampered("a text in it was changed")
    return found


def erase_unused(db: Db) -> None:
    db.lock_table("text_uses")
    db.execute(
        "WITH RECURSIVE used (hash) AS (SELECT hash FROM text_uses"
        " UNION SELECT part FROM used JOIN text_parts ON text_parts.hash = used.hash)"
        " DELETE FROM texts WHERE hash IN (SELECT hash FROM texts EXCEPT SELECT hash FROM used)"
    )
    db.execute(
        "DELETE FROM text_parts"
        " WHERE hash IN (SELECT hash FROM text_parts EXCEPT SELECT hash FROM texts)"
    )
