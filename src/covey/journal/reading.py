"""A run's events as they are read back, and the check that nobody has changed them."""

from collections.abc import Container

from covey.core import events as ev
from covey.core.errors import JournalError
from covey.core.values import map_text
from covey.journal.codec import masked, unpack
from covey.journal.database import Database, Db
from covey.journal.entries import DAMAGE, Page, Verification
from covey.journal.listing import Selection, select
from covey.journal.verifying import Verifier

Ends = tuple[ev.RunStarted, ev.Event]
"""A run's first event and its latest."""


def ends_of(events: list[ev.Event]) -> Ends:
    assert isinstance(events[0], ev.RunStarted)
    return events[0], events[-1]


class Reader:
    def __init__(self, database: Database) -> None:
        self._database = database

    def page(self, db: Db, run: str, number: int, first: int, last: int) -> list[ev.Event]:
        """For display: masked, and not verified, so that a damaged run can still be shown."""
        page, events = Page(db, number, first, last), []
        for seq in range(first, last + 1):
            try:
                events.append(unpack(run, page.row(seq), page.text))
            except DAMAGE as error:
                raise JournalError(
                    f"the journal {self._database.name} is damaged: entry {seq} of run {run} is "
                    "missing or unreadable. Other runs are not affected. Restore a backup, or "
                    f"erase this one with: covey purge {run} --unfinished"
                ) from error
        return [masked(event, db.vault.secrets) for event in events]

    def ends(self, db: Db, run: str, number: int, last: int) -> Ends:
        return ends_of([self.page(db, run, number, seq, seq)[0] for seq in (1, last)])

    async def verified(self, run: str, wanted: Container[int] | None = None) -> list[ev.Event]:
        """True values, for a run to act on. See `Verifier` for `wanted`."""
        return await self.finish(await self._database.submit(lambda db: Verifier(db, run, wanted)))

    async def finish(self, verifier: Verifier) -> list[ev.Event]:
        while not verifier.done:
            await self._database.submit(verifier.advance)
        if verifier.problem:
            run = verifier.run
            raise JournalError(
                f"the journal {self._database.name} is damaged: in run {run}, {verifier.problem}. "
                "covey does not act on that run. Restore a backup, or see what the run did with "
                f"`covey show {run}` and erase it with: covey purge {run} --unfinished"
            )
        return verifier.events

    async def verify(self, run: str) -> Verification:
        """Check a run's entries against their signatures."""

        def begin(db: Db) -> Verifier:
            db.vault.signing_key()
            return Verifier(db, run)

        def problem_with_labels(db: Db) -> str | None:
            signed = map_text(ends_of(verifier.events)[0].labels, db.vault.secrets.redact)
            listed = select(db, Selection([run]), self._database.owners)
            if any(info.labels != signed for info in listed):
                return "the labels in the list of runs were changed"
            return None

        verifier = await self._database.submit(begin)
        while not verifier.done:
            del verifier.events[1:]  # A long run need not fit in memory.
            await self._database.submit(verifier.advance)
        problem = verifier.problem or await self._database.submit(problem_with_labels)
        if problem is None and (count := verifier.unverifiable):
            lost = f"entries 1 to {count} were signed with another key, which was lost and replaced"
            return Verification(verifier.entries, lost, key_was_lost=True)
        return Verification(verifier.entries, problem)
