"""The journal: events, who owns each run, and the inbox."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from covey.journal import (
    appending,
    erasing,
    inbox,
    leases,
    receipts,
    signals,
    spend,
    texts,
)
from covey.journal.appending import Append, EventBatch, NewRun
from covey.journal.boards import OF_A_RUN, BoardRows, Change
from covey.journal.codec import adapter
from covey.journal.connection import Db
from covey.journal.database import Database, Operation
from covey.journal.entries import PAGE, Verification
from covey.journal.errors import Damaged, Tampered
from covey.journal.forks import survive_forks
from covey.journal.grants import Grants
from covey.journal.inbox import CAN_CONTINUE, InboxItems
from covey.journal.leases import Claim, Lease, is_next_in_session
from covey.journal.ledger import Ledger
from covey.journal.listing import RunInfo, RunPage, Selection, row_of, select, select_page
from covey.journal.notifications import Notifications
from covey.journal.outbox import Outbox
from covey.journal.rates import RateCounter
from covey.journal.reading import Ends, Reader, SignatureReport, ends_of
from covey.journal.schedules import Schedules
from covey.journal.sessions import EarlierTurns, turns_before
from covey.journal.shared_cache import SharedValueCache
from covey.journal.verifying import Verifier
from covey.journal.watchers import Watchers
from covey.types import events as ev
from covey.types.errors import CoveyError, JournalError, NotFound
from covey.types.outcome import EXPIRED, YES, Answer, Approval, Outcome, Status, Wait
from covey.types.usage import NOTHING, Usage
from covey.types.values import Json, as_text, encode, plain

logger = logging.getLogger("covey")

T = TypeVar("T")


class Store:
    def __init__(self, database: Database, *, has_cluster: bool = False) -> None:
        self.has_cluster = has_cluster
        self.name, self.path, self.clock = database.name, database.path, database.clock
        self.is_watcher = False
        """This process is a server or wakes runs, so the next such process recovers its runs."""
        self.grants, self.rate_counter = Grants(database), RateCounter(database)
        self.notifications, self.schedules = Notifications(database), Schedules(database)
        self.watchers = Watchers(database)
        self.ledger, self.outbox = Ledger(database), Outbox(database)
        self.database, self._owners = database, database.owners
        self._reader = Reader(database)
        survive_forks(database)

    @property
    def exists(self) -> bool:
        return self.database.exists

    def close(self) -> None:
        self.database.close()

    # Owning a run.

    async def create(self, batch: EventBatch, board: Sequence[Change] = ()) -> Lease | None:
        """Start a run with these events, the first a `RunStarted`. None if its id is taken."""
        started = batch.events[0]
        assert isinstance(started, ev.RunStarted)

        def work(db: Db, token: str) -> Lease | None:
            self._owners.enrol()
            (lease,) = appending.create(db, [NewRun(batch, token, served=self.is_watcher)])
            if lease and board:
                BoardRows(db, OF_A_RUN + started.run).restore(board)
            return lease

        submit = partial(self.database.submit, run=started.run, alone=started.session is not None)
        return await self._take(lambda token: submit(lambda db: work(db, token), "write"))

    async def claim(self, run: str, *, queued: bool = False, reopen: bool = False) -> Lease | None:
        """Become a run's owner. Raises `Busy` if it has one.

        Returns None if the run's status is final, or with `queued`, if the run is not queued.
        """

        def submit(token: str) -> Awaitable[Lease | None]:
            claim = Claim(run, token, self.is_watcher, queued, reopen)
            if queued:  # Unqueued claims lock conversations, so a group of them could deadlock.
                return self.database.submit_together(self._claim_all, claim, "write")
            return self.database.submit(partial(claim_one, claim), "write", run=run, alone=True)

        def claim_one(claim: Claim, db: Db) -> Lease | None:
            if isinstance(lease := self._claim_all(db, [claim])[0], CoveyError):
                raise lease
            return lease

        return await self._take(submit)

    def _claim_all(self, db: Db, claims: list[Claim]) -> Sequence[Lease | CoveyError | None]:
        return leases.claim(db, claims, self._owners)

    async def _take(self, submit: Callable[[str], Awaitable[Lease | None]]) -> Lease | None:
        token, lease = self._owners.new_token(), None
        try:
            lease = await submit(token)
            return lease
        except JournalError:
            self._owners.abandon(token)  # The claim may have been committed despite the error.
            raise
        finally:
            if lease is None:
                self._owners.held.discard(token)

    def append(
        self,
        lease: Lease,
        batch: EventBatch,
        report: Callable[[Operation], None],
        *,
        sync: bool = False,
    ) -> None:
        """Queue a batch after earlier batches. `report` is called when it commits or fails."""
        self.database.queue(
            Append(lease, batch),
            report,
            "sync" if sync else "write",
            run=lease.run,
            alone=batch.reaches_others,
        )

    async def attach(self, lease: Lease, attached: Mapping[str, str]) -> None:
        """Store texts for as long as the run is kept. Each key is `references.name_of` its text."""
        work = partial(texts.keep, number=lease.number, texts=attached)
        await self.database.submit(work, "write", run=lease.run)

    async def attachment(self, name: str) -> str:
        def work(db: Db) -> str:
            try:
                return texts.read_verified(db, name)
            except LookupError:
                raise Tampered("a text in it was removed") from None

        return await self.database.submit(work)

    async def end(self, lease: Lease, batch: EventBatch, status: Status) -> bool:
        """Write the last events and release the run, unless the inbox has something that
        this ending would leave unread.
        """
        work = Append(lease, batch, end_status=status, has_cluster=self.has_cluster)
        return await self.database.submit(work, "write", run=lease.run, alone=batch.reaches_others)

    def release(self, lease: Lease) -> None:
        """Give up a lease, whether or not the run was ended. Needs no write, so it cannot fail."""
        self._owners.held.discard(lease.token)

    async def disown(self, lease: Lease) -> None:
        """Show other processes that a lease was given up before the run was ended."""
        query = "UPDATE runs SET owner = NULL WHERE number = ? AND owner = ?"
        try:
            await self.database.submit(
                lambda db: db.execute(query, (lease.number, lease.token)).rowcount,
                "write",
                run=lease.run,
            )
        except JournalError:
            self._owners.abandon(lease.token)

    async def is_next_in_session(self, lease: Lease) -> bool:
        """Whether no run with a live owner is ahead of this run in its conversation's queue."""
        return await self.database.submit(
            lambda db: is_next_in_session(db, lease.number, self._owners)
        )

    # Shared state.

    async def read(self, work: Callable[[Db], T]) -> T:
        return await self.database.submit(work)

    async def change(self, work: Callable[[Db], Json]) -> Json:
        return plain(await self.database.submit(work, "write"))

    async def once(self, lease: Lease, seq: int, id: str, work: Callable[[Db], Json]) -> Json:
        """Change shared state for a run whose events up to `seq` have been queued."""

        def fenced(db: Db) -> Json:
            appending.lock(db, lease, seq)
            return receipts.once(db, lease.run, lease.number, id, work)

        return await self.database.submit(fenced, "write", run=lease.run, alone=True)

    async def require(self, run: str) -> None:
        await self.database.submit(lambda db: row_of(db, run, "number"))

    # The inbox.

    async def post(self, id: str, answer: Answer) -> Answer:
        """Answer a wait, and return its first answer. A late answer counts as expiry."""
        work = partial(inbox.post, id=id, answer=answer)
        return await self.database.submit(work, "write" if answer in (YES, EXPIRED) else "sync")

    async def post_signal(self, run: str, name: str, signal: Answer) -> str | None:
        """Returns the id of the wait that has the signal. None if the signal is kept for later."""
        work = partial(signals.post, run=run, name=name, signal=signal)
        return await self.database.submit(work, "sync")

    async def post_answer(self, run: str, message: Answer, question: str | None) -> str | None:
        """Returns the id of the question that has the message, or None if the run asks nothing."""
        work = partial(signals.post_answer, run=run, message=message, question=question)
        return await self.database.submit(work, "sync")

    async def has_signal(self, run: str, name: str, id: str) -> bool:
        return await self.database.submit(partial(signals.is_known, run=run, name=name, id=id))

    async def signal_schema(self, run: str, name: str) -> Json:
        """The schema of the wait that the next signal of this name would go to, if any."""

        def work(db: Db) -> Json:
            wait = signals.next_wait(db, row_of(db, run, "number")[0], db.keyring.seal_name(name))
            if wait is None:
                return None
            row = inbox.asked(db, wait)
            (event,) = self._reader.page(db, row.run, row.number, row.seq, row.seq)
            return event.schema if isinstance(event, ev.WaitStarted) else None

        return await self.database.submit(work)

    async def post_cancel(self, run: str, reason: str) -> None:
        await self.database.submit(partial(inbox.post_cancel, run=run, reason=reason), "sync")

    async def pending_items(self) -> dict[str, InboxItems]:
        """The unread inbox items of runs that have an owner, by lease token."""

        return await self.database.submit(_items_by_owner)

    async def items_for(self, lease: Lease) -> InboxItems:
        """The unread inbox items of one run."""
        return await self.database.submit_together(_items_of_each, lease)

    async def due(self, parent: str | None = None, *, served: bool = False) -> list[str]:
        """Ownerless runs that could continue: interrupted, answered, expired or cancelled.

        Interrupted child runs, such as a batch's rows, are listed only for their `parent`. With
        `served`, interrupted runs are listed only if a server or a watcher had them.
        """
        whose = "(parent IS NULL OR status = 'waiting')" if parent is None else "parent = ?3"

        def work(db: Db) -> list[str]:
            found = db.execute(
                "SELECT number, id, owner FROM runs WHERE status IN ('running', 'interrupted')"
                f" AND served >= ?2 AND {whose}"
                f" UNION SELECT number, id, owner FROM runs WHERE {CAN_CONTINUE} AND {whose}"
                " ORDER BY number",
                (db.clock.now(), served, *filter(None, [parent])),
            ).fetchall()
            return [run for _, run, owner in found if not self._owners.alive(db, owner)]

        return await self.database.submit(work)

    # Reading. By default, events are for display: masked and unchecked. `verified` events are for a
    # run to act on: they are unmasked, and damage raises `JournalError`.

    async def events(self, run: str, after: int = 0, limit: int | None = None) -> list[ev.Event]:
        """A run's events after number `after`, read in pages so that no writer waits long."""

        def page(db: Db, first: int, max_count: int) -> list[ev.Event]:
            number, last = row_of(db, run, "number, seq")
            return self._reader.page(db, run, number, first, min(first + max_count - 1, last))

        events: list[ev.Event] = []
        while max_count := PAGE if limit is None else min(PAGE, limit - len(events)):
            more = await self.database.submit(
                partial(page, first=after + len(events) + 1, max_count=max_count)
            )
            events += more
            if len(more) < max_count:
                break
        return events

    async def verified_events(self, run: str) -> list[ev.Event]:
        return await self._reader.verified(run)

    async def data_version(self) -> object:
        """A value that changes whenever any process has written."""
        return await self.database.submit(lambda db: db.data_version())

    async def spend(self, since: float) -> list[Json]:
        return await self.database.submit(lambda db: spend.totals(db, since))

    async def ends(self, run: str, *, verified: bool = False) -> Ends | None:
        """A run's first and latest event, or None if it is unknown. Verifying reads it all."""
        if verified:
            try:
                return ends_of(await self._reader.verified(run, ends_only=True))
            except NotFound:
                return None

        def work(db: Db) -> Ends | None:
            found = db.execute("SELECT number, seq FROM runs WHERE id = ?", (run,)).fetchone()
            return None if found is None else self._reader.ends(db, run, *found)

        return await self.database.submit(work)

    async def children(self, parent: str, *, verified: bool = False) -> AsyncIterator[Ends]:
        """The runs that `parent` has started, in that order."""

        def page(db: Db, after: int) -> dict[int, Ends | Verifier | NotFound]:
            rows = db.execute(
                "SELECT id, number, seq FROM runs WHERE parent = ? AND number > ?"
                " ORDER BY number LIMIT 200",
                (parent, after),
            ).fetchall()
            if not verified:
                return {row[1]: self._reader.ends(db, *row) for row in rows}
            verifiers = self._reader.verifiers(db, [(row[0], True) for row in rows])
            return {row[1]: each for row, each in zip(rows, verifiers, strict=True)}

        found: dict[int, Ends | Verifier | NotFound] = {}
        while found := await self.database.submit(partial(page, after=max(found, default=0))):
            for each in found.values():
                if isinstance(each, Verifier):
                    yield ends_of(await self._reader.finish(each))
                elif not isinstance(each, NotFound):
                    yield each

    async def child_ids(self, parents: Sequence[str]) -> list[str]:
        """The ids of the direct children of these runs."""

        def work(db: Db) -> list[str]:
            rows = db.execute(f"SELECT id FROM runs WHERE parent {db.among}", (as_text(parents),))
            return [run for (run,) in rows.fetchall()]

        return await self.database.submit(work)

    async def child_usage(self, parent: str) -> dict[str, tuple[Usage, Usage]]:
        """What the children of `parent` have used and have reserved, by agent."""

        def work(db: Db) -> dict[str, tuple[Usage, Usage]]:
            totals: dict[str, tuple[Usage, Usage]] = defaultdict(lambda: (NOTHING, NOTHING))
            query = "SELECT agent, usage, held FROM runs WHERE parent = ? AND usage IS NOT NULL"
            idle = encode(NOTHING).decode()
            rows = db.execute(f"{query} AND (usage != ? OR held != ?)", (parent, idle, idle))
            for agent, *amounts in rows:
                used, held = totals[name := str(db.keyring.open_name(agent))]
                more_used, more_held = map(adapter(Usage).validate_json, amounts)
                totals[name] = used + more_used, held + more_held
            return dict(totals)

        return await self.database.submit(work)

    async def approval(self, id: str) -> Approval:
        return await self.database.submit(lambda db: self._reader.question(db, id))

    async def verified_approval(self, id: str, known: Container[str] = ()) -> Approval:
        return await self._reader.verified_question(id, known)

    async def asked(self, id: str) -> inbox.WaitRow:
        """What has become of a wait."""
        return await self.database.submit(lambda db: inbox.asked(db, id))

    async def is_open(self, id: str) -> bool:
        """Whether the run has yet to record an answer to this wait, or to withdraw it."""
        return await self.database.submit(lambda db: inbox.asked(db, id).is_open)

    async def approvals(
        self, run: str | None = None, offset: int = 0, limit: int | None = None
    ) -> list[Approval]:
        """The approvals that can still be answered, oldest first."""

        def work(db: Db) -> list[Approval]:
            found = []
            for id in inbox.unanswered(db, run)[offset:][:limit]:
                try:
                    found.append(self._reader.question(db, id))
                except Damaged as error:  # The other questions can still be answered.
                    logger.warning("%s", error)
            return found

        return await self.database.submit(work)

    async def is_answered(self, outcome: Outcome) -> bool:
        """Whether any wait that a run stopped for has since been answered, or has expired."""
        ids = {wait.id for wait in outcome.waits}
        return await self.database.submit(lambda db: inbox.count_unanswered(db, ids)) < len(ids)

    async def open_waits(self, runs: Sequence[str]) -> dict[str, list[Wait]]:
        """For display: what each run was suspended for. Empty for a run that is not suspended."""

        def work(db: Db) -> dict[str, list[Wait]]:
            found: dict[str, list[Wait]] = {run: [] for run in runs}
            query = f"SELECT id, number, seq FROM runs WHERE id {db.among} AND status = 'waiting'"
            for run, number, seq in db.execute(query, (as_text(runs),)).fetchall():
                with contextlib.suppress(Damaged):  # The run must still be listed.
                    (last,) = self._reader.page(db, run, number, seq, seq)
                    found[run] = last.outcome.waits if isinstance(last, ev.RunEnded) else []
            return found

        return await self.database.submit(work)

    async def count_approvals(self, run: str | None = None) -> int:
        return len(await self.database.submit(lambda db: inbox.unanswered(db, run)))

    async def runs(self, selection: Selection) -> list[RunInfo]:
        """Newest first."""
        return await self.database.submit(lambda db: select(db, selection, self._owners))

    async def turns_before(self, run: str) -> EarlierTurns:
        return await self.database.submit(partial(turns_before, run=run))

    async def run_page(self, selection: Selection, offset: int, limit: int) -> RunPage:
        return await self.database.submit(
            lambda db: select_page(db, selection, self._owners, offset, limit)
        )

    async def verify(self, run: str) -> Verification:
        return await self._reader.verify(run)

    async def verify_all(self) -> SignatureReport:
        """Check every signature. This reads the whole journal."""
        return await self._reader.verify_all()

    async def backup(self, target: Path) -> list[Path]:
        """Returns the files that were written."""
        return await self.database.backup(target)

    async def examine(self, *, thorough: bool = True) -> str:
        """Raise if the journal is damaged or not writable. Returns how it is protected."""

        def work(db: Db) -> None:
            if damage := db.damage():
                raise JournalError(f"the journal {self.name} is damaged: {damage}")

        if thorough:
            await self.database.submit(work)
        return await self.database.submit(lambda db: db.keyring.protection, "write")

    async def purge(self, runs: Sequence[str]) -> list[str]:
        """Erase the runs that have no live owner, and return their ids."""
        erased: list[str] = []
        for start in range(0, len(runs), PAGE):
            page = partial(erasing.erase, runs=runs[start : start + PAGE], owners=self._owners)
            erased += await self.database.submit(page, "write")
        if erased:
            self._reader.shared = SharedValueCache()
            await self.database.submit(texts.erase_unused, "write")
            await self.database.submit(lambda db: db.scrub())
        return erased


def _items_by_owner(db: Db, numbers: Sequence[int] | None = None) -> dict[str, InboxItems]:
    items = inbox.items_by_owner(db, numbers)
    for owner, messages in signals.unread_steering(db, numbers).items():
        items.setdefault(owner, InboxItems()).steering = messages
    return items


def _items_of_each(db: Db, wanted: list[Lease]) -> list[InboxItems]:
    items = _items_by_owner(db, [lease.number for lease in wanted])
    return [items.get(lease.token) or InboxItems() for lease in wanted]
