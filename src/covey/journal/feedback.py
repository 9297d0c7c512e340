"""The feedback that people gave on runs. Each run has one row, with the latest of each person."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from covey.journal.connection import Db
from covey.journal.errors import DAMAGE, Damaged
from covey.journal.listing import row_of
from covey.types.feedback import Feedback
from covey.types.values import decode, encode


def add(db: Db, run: str, feedback: Feedback) -> None:
    (number,) = row_of(db, run, "number", lock=True)
    kept = [*(each for each in of_run(db, run) if each.by != feedback.by), feedback]
    db.execute(
        "INSERT INTO feedback VALUES (?, ?)"
        " ON CONFLICT (run) DO UPDATE SET content = excluded.content",
        (number, db.keyring.seal(encode(kept).decode(), str(number))),
    )


def of_run(db: Db, run: str) -> list[Feedback]:
    """Oldest first."""
    (number,) = row_of(db, run, "number")
    rows = db.execute("SELECT content FROM feedback WHERE run = ?", (number,)).fetchall()
    try:
        texts = [db.keyring.open(cell, str(number)) for (cell,) in rows]
        return [Feedback(**each) for text in texts for each in decode(text)]
    except DAMAGE as error:
        raise Damaged(f"the journal is damaged: the feedback on run {run} is unreadable") from error


def masked(db: Db, run: str) -> list[Feedback]:
    mask = db.keyring.secrets.mask
    return [replace(e, note=mask(e.note), expected=mask(e.expected)) for e in of_run(db, run)]


def candidates(db: Db) -> set[str]:
    """The runs that have feedback, or an approval that was rejected or corrected."""
    given = db.execute("SELECT id FROM feedback JOIN runs ON run = number").fetchall()
    return {*(run for (run,) in given), *_with_objections(db)}


def _with_objections(db: Db) -> Iterator[str]:
    for run, id, cell in db.execute(
        "SELECT runs.id, approvals.id, answer FROM approvals JOIN runs ON run = number"
        " WHERE kind = 'approval' AND answer IS NOT NULL"
    ).fetchall():
        with suppress(*DAMAGE):  # `covey doctor` reports the damage.
            answer = decode(db.keyring.open(cell, id))
            if not answer["approved"] or answer.get("arguments") is not None:
                yield run
