"""Reads a run's events and checks their signatures, in one pass."""

from collections.abc import Sequence
from typing import Any

from covey.journal import key_changes
from covey.journal.codec import unpack
from covey.journal.connection import Db
from covey.journal.entries import NO_HEAD, PAGE, Page, cells_between, cells_of_runs, signature_of
from covey.journal.errors import DAMAGE, Tampered
from covey.journal.listing import listed_name, row_of, rows_of, unknown_run
from covey.journal.shared_cache import SharedValueCache
from covey.types import events as ev
from covey.types.errors import NotFound
from covey.types.secrets import MARK

_NAMES = ("agent", "user", "session")
# One query, so that the values are consistent even while the run's owner is writing.
_COLUMNS = (
    "number, seq, head, (SELECT max(seq) FROM events WHERE run = number),"
    " EXISTS (SELECT 1 FROM key_changes WHERE run = number), status, parent, " + ", ".join(_NAMES)
)
MAX_SHORT_RUN = 50


def verifiers(
    db: Db, wanted: Sequence[tuple[str, bool]], shared: SharedValueCache
) -> "list[Verifier | NotFound]":
    """One for each run and its `ends_only`. Short runs are read together, and are done already."""
    rows = rows_of(db, [run for run, _ in wanted], _COLUMNS)
    short = [row[0] for row in rows.values() if max(row[1], row[3] or 0) <= MAX_SHORT_RUN]
    cells = cells_of_runs(db, short)

    def begun(run: str, ends_only: bool) -> Verifier | NotFound:
        if run not in rows:
            return unknown_run(run)
        verifier = Verifier(db, run, rows[run], shared, ends_only=ends_only)
        try:
            if (number := rows[run][0]) in cells:
                verifier.advance(db, cells[number])
        except NotFound as purged:
            return purged
        return verifier

    return [begun(*each) for each in wanted]


class Verifier:
    """Goes through one run, a page at a time, until it is `done`.

    Every signature is checked. `events` gets all entries, or the first and the last. Only their
    long texts are read and checked, apart from the values that `shared` has from an earlier check.
    """

    def __init__(
        self, db: Db, run: str, row: Sequence[Any], shared: SharedValueCache, *, ends_only: bool
    ) -> None:
        self.run, self._shared, self._ends_only = run, shared, ends_only
        self.events: list[ev.Event] = []
        self.problem: str | None = None
        """What is wrong with the first entry that does not verify."""
        self._has_key = db.keyring.has_key
        self._number, self._signed, self._signed_head, stored, key_changed, *self._listed = row
        self.entries: int = max(self._signed, stored or 0)
        has_change = key_changed and self._has_key
        self._change = key_changes.find(db, run, self._number) if has_change else None
        self._seq, self._head = 0, NO_HEAD

    @property
    def done(self) -> bool:
        return self.problem is not None or self._seq == self.entries

    @property
    def unverifiable(self) -> int:
        """How many entries, from the first on, were signed with a key that is lost."""
        if not self._has_key:
            return self.entries
        return self._change.seq if self._change else 0

    def advance(self, db: Db, cells: Sequence[Any] | None = None) -> None:
        """May be called again after a database error, so `_read` changes nothing until its end."""
        first, last = self._seq + 1, min(self._seq + PAGE, self.entries)
        cells = cells_between(db, self._number, first, last) if cells is None else cells
        page = Page(db, self._number, cells, self._shared)
        for seq in range(first, last + 1):
            if problem := self._read(db, page, seq):
                row_of(db, self.run, "number")  # Raises if the run has just been purged.
                self.problem = problem
                return
        if self.done:
            self.problem = self._problem_with_end() or self._problem_with_index(db)

    def _read(self, db: Db, page: Page, seq: int) -> str | None:
        if seq not in page:
            return f"entry {seq} was removed"
        head, change = self._head, self._change
        try:
            row = page.row(seq)
            if self._has_key:
                head = signature_of(db, head, self.run, row)
            if change and seq == change.seq:
                if key_changes.digest_of(head) != change.digest:
                    return f"one of entries 1 to {seq} was changed after the key was replaced"
                head = change.head
            elif seq > self.unverifiable and not page.is_signed(seq, head):
                return f"entry {seq} was changed, moved or signed with another key"
            if not self._ends_only or seq in (1, self.entries):
                self.events.append(unpack(self.run, row, page.texts))
        except Tampered as error:
            return f"entry {seq} was changed, or needs another key ({error})"
        except DAMAGE:
            return f"entry {seq} was changed, and is unreadable"
        self._seq, self._head = seq, head
        return None

    def _problem_with_end(self) -> str | None:
        is_last = self._head == self._signed_head or not self._has_key
        if is_last and self.entries == self._signed and self.entries:
            return None
        return f"entry {self.entries} is not the run's last: the end was cut off"

    def _problem_with_index(self, db: Db) -> str | None:
        """The row in `runs` is not signed, but it decides what is resumed, and for whom."""
        started, latest = self.events[0], self.events[-1]
        status, parent, *names = self._listed
        if status != (latest.outcome.status if isinstance(latest, ev.RunEnded) else "running"):
            return "the status in the list of runs was changed"
        opened = (listed_name(db, name) for name in names)
        listed = dict(zip(_NAMES, opened, strict=True), parent=parent)
        for key, value in listed.items():
            signed = getattr(started, key)
            if value != signed and MARK not in (signed or ""):  # Older formats masked events.
                return f"the {key} in the list of runs was changed"
        return None
