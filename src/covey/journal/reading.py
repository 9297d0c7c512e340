"""A run's events as they are read back, and the check that nobody has changed them."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field

from covey.journal import inbox, signed
from covey.journal.codec import masked, unpack
from covey.journal.connection import Db
from covey.journal.database import Database
from covey.journal.entries import Page, Verification, cells_between
from covey.journal.errors import DAMAGE, Damaged
from covey.journal.listing import Selection, row_of, select
from covey.journal.passphrase import holds_anything
from covey.journal.shared_cache import SharedValueCache
from covey.journal.verifying import Verifier, verifiers
from covey.types import events as ev
from covey.types.errors import NotFound
from covey.types.outcome import Approval
from covey.types.values import map_text

Ends = tuple[ev.RunStarted, ev.Event]
"""A run's first event and its latest."""


@dataclass(slots=True)
class SignatureReport:
    """What a check of every signature in the journal found."""

    problems: list[str] = field(default_factory=list)
    unverifiable: int = 0
    """How many runs have entries that were signed with a key that is lost."""


def ends_of(events: list[ev.Event]) -> Ends:
    assert isinstance(events[0], ev.RunStarted)
    return events[0], events[-1]


class Reader:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.shared = SharedValueCache()
        """Spares a conversation's next turn from reading all earlier messages again."""

    def page(self, db: Db, run: str, number: int, first: int, last: int) -> list[ev.Event]:
        """For display: masked, and not verified, so that a damaged run can still be shown."""
        page, events = Page(db, number, cells_between(db, number, first, last)), []
        for seq in range(first, last + 1):
            try:
                events.append(unpack(run, page.row(seq), page.texts))
            except DAMAGE as error:
                raise Damaged(
                    f"the journal {self._database.name} is damaged: entry {seq} of run {run} is "
                    "missing or unreadable. Other runs are not affected. Restore a backup, or "
                    f"erase this one with: covey purge {run} --unfinished"
                ) from error
        return [masked(event, db.keyring.secrets) for event in events]

    def ends(self, db: Db, run: str, number: int, last: int) -> Ends:
        return ends_of([self.page(db, run, number, seq, seq)[0] for seq in (1, last)])

    async def verified(self, run: str, *, ends_only: bool = False) -> list[ev.Event]:
        """Verified, unmasked events, for a run to act on."""
        verifier = await self._database.submit_together(self.verifiers, (run, ends_only))
        return await self.finish(verifier)

    def verifiers(self, db: Db, wanted: list[tuple[str, bool]]) -> list[Verifier | NotFound]:
        return verifiers(db, wanted, self.shared)

    async def finish(self, verifier: Verifier) -> list[ev.Event]:
        while not verifier.done:
            await self._database.submit(verifier.advance)
        if verifier.problem:
            raise self._refusal(verifier.run, verifier.problem)
        return verifier.events

    def question(self, db: Db, id: str) -> Approval:
        """An approval for display: masked, and not verified."""
        asked = inbox.asked(db, id)
        return self._question(
            id, asked, self.page(db, asked.run, asked.number, asked.seq, asked.seq)
        )

    async def verified_question(self, id: str, known: Container[str]) -> Approval:
        """Verifies the whole run, so that no answer is wasted on a run that cannot continue.

        A run that is `known`, or has a live owner or an answer, was verified already, and repeating
        that for each of many answers would take quadratic time. Then only the question's own
        signature is checked.
        """

        def alone(db: Db) -> tuple[inbox.WaitRow, list[ev.Event] | None]:
            asked = inbox.asked(db, id)
            (owner,) = row_of(db, asked.run, "owner")
            is_known = asked.run in known or self._database.owners.alive(db, owner)
            if (is_known or inbox.has_answers(db, asked.number)) and db.keyring.has_key:
                with suppress(*DAMAGE):
                    page = Page(
                        db, asked.number, cells_between(db, asked.number, asked.seq, asked.seq)
                    )
                    event = unpack(asked.run, page.row(asked.seq), page.texts)
                    if isinstance(event, ev.ApprovalAsked) and (
                        inbox.question_signature(db, event.approval) == asked.question_signature
                    ):
                        return asked, [event]
            return asked, None

        asked, events = await self._database.submit(alone)
        events = events or (await self.verified(asked.run))[asked.seq - 1 : asked.seq]
        approval = self._question(id, asked, events)
        if approval.expires_at != asked.expires_at:
            raise self._refusal(asked.run, f"the expiry of approval {id} was changed")
        return approval

    def _question(self, id: str, asked: inbox.WaitRow, entry: list[ev.Event]) -> Approval:
        match entry:
            case [ev.WaitStarted()]:  # Nobody can answer for a timer or a signal.
                raise inbox.unknown_approval(id)
            case [ev.ApprovalAsked(approval=approval)] if approval.id == id:
                return approval
        raise self._refusal(asked.run, f"entry {asked.seq} was changed: it is not approval {id}")

    def _refusal(self, run: str, problem: str) -> Damaged:
        return Damaged(
            f"the journal {self._database.name} is damaged: in run {run}, {problem}. "
            "covey does not act on that run. Restore a backup, or see what the run did with "
            f"`covey show {run}` and erase it with: covey purge {run} --unfinished"
        )

    async def verify_all(self) -> SignatureReport:
        """Check every signature. Raises if the key file is missing, and does not replace it."""

        def runs(db: Db) -> list[str]:
            if holds_anything(db):
                db.keyring.signing_key()
            return [run for (run,) in db.execute("SELECT id FROM runs ORDER BY number")]

        found = SignatureReport()
        for run in await self._database.submit(runs):
            with suppress(NotFound):  # It has just been purged.
                checked = await self.verify(run)
                if checked.key_was_lost:
                    found.unverifiable += 1
                elif checked.problem:
                    found.problems.append(f"in run {run}, {checked.problem}")
        found.problems += await self._database.submit(signed.problems)
        return found

    async def verify(self, run: str) -> Verification:
        """Check a run's entries against their signatures."""

        def begin(db: Db) -> Verifier:
            db.keyring.signing_key()
            if isinstance(found := verifiers(db, [(run, False)], SharedValueCache())[0], NotFound):
                raise found
            return found

        def problem_with_labels(db: Db) -> str | None:
            labels = map_text(ends_of(verifier.events)[0].labels, db.keyring.secrets.redact)
            listed = select(db, Selection([run]), self._database.owners)
            if any(info.labels != labels for info in listed):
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
