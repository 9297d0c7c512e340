"""A run's events as they are read back, and the check that nobody has changed them."""

from functools import partial
from typing import Any

from covey.core import events as ev
from covey.core.errors import JournalError
from covey.journal.database import Database, Db
from covey.journal.entries import DAMAGE, NO_HEAD, Page, Verification
from covey.journal.listing import Selection, row_of, select

Ends = tuple[ev.RunStarted, ev.Event]
"""A run's first event and its latest."""
PAGE = 1000


class Reader:
    def __init__(self, database: Database) -> None:
        self._database = database

    def page(self, db: Db, run: str, number: int, first: int, last: int) -> list[ev.Event]:
        page, events = Page(db, run, number, first, last), []
        for seq in range(first, last + 1):
            try:
                events.append(page.event(seq))
            except DAMAGE as error:
                raise JournalError(
                    f"the journal {self._database.name} is damaged: entry {seq} of run {run} is "
                    "missing or unreadable. Other runs are not affected. Restore a backup, or "
                    f"erase this one with: covey purge {run} --unfinished"
                ) from error
        return events

    def ends(self, db: Db, run: str, number: int, last: int) -> Ends:
        started, latest = (self.page(db, run, number, seq, seq)[0] for seq in (1, last))
        assert isinstance(started, ev.RunStarted)
        return started, latest

    async def verify(self, run: str) -> Verification:
        """Check a run's entries against their signatures."""

        def extent(db: Db) -> tuple[Any, ...]:
            db.vault.signing_key()
            return row_of(
                db, run, "number, seq, head, (SELECT max(seq) FROM events WHERE run = number)"
            )

        def check(db: Db, first: int, head: bytes) -> bytes | str:
            return Page(db, run, number, first, min(first + PAGE - 1, last)).verify(head)

        number, signed, signed_head, stored = await self._database.submit(extent)
        last, head = max(signed, stored or 0), NO_HEAD
        for first in range(1, last + 1, PAGE):
            checked = await self._database.submit(partial(check, first=first, head=head))
            if isinstance(checked, str):
                return Verification(last, checked)
            head = checked
        if head != signed_head or last != signed or not last:
            return Verification(last, f"entry {last} is not the run's last: the end was cut off")
        return Verification(last, await self._database.submit(partial(self._listed, run=run)))

    def _listed(self, db: Db, run: str) -> str | None:
        """What is wrong with a run's row in the index, which lists read and which is not signed."""
        with db.transaction():  # Its owner may be writing.
            number, last, status = row_of(db, run, "number, seq, status")
            started, latest = self.ends(db, run, number, last)
            (info,) = select(db, Selection([run]), self._database.owners)
        keys = ("agent", "user", "session", "labels", "parent")
        wrong = [key for key in keys if getattr(info, key) != getattr(started, key)]
        if status != (latest.outcome.status if isinstance(latest, ev.RunEnded) else "running"):
            wrong.append("status")
        return f"the {wrong[0]} in the list of runs was changed" if wrong else None
