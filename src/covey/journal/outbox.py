"""The outbox: the runs that are queued for the cluster to execute.

A run is marked as queued before the scheduler is notified, and until the run ends or waits. The
process that should notify may die first, so each queued run has a time when a worker does so again.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from covey.journal import appending, signed
from covey.journal.appending import EventBatch, NewRun
from covey.journal.connection import Db
from covey.journal.database import Database
from covey.journal.inbox import CAN_CONTINUE
from covey.types.errors import CoveyError

NOTIFY_SECONDS = 5
REMIND_SECONDS = 300
MAX_AT_ONCE = 1000
_OVERDUE = (
    "SELECT id FROM runs WHERE queued <= ?1"
    f" UNION ALL SELECT id FROM runs WHERE queued IS NULL AND damaged = 0 AND {CAN_CONTINUE}"
)


@dataclass(frozen=True, slots=True)
class QueueState:
    seq: int
    is_idle: bool
    """The run is not queued for the cluster, and has no live owner."""


class Outbox:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._owners, self.clock = database.owners, database.clock

    async def create(self, batch: EventBatch, *, served: bool, yes: bool) -> bool:
        """Create a run that is queued from the start. False if its id is taken.

        The run must have no session, since one call of `appending.create` makes many such runs.
        """
        due = self.clock.now() + NOTIFY_SECONDS
        run = NewRun(batch, owner=None, served=served, queued=due, yes=yes)
        assert run.started.session is None
        try:
            lease = await self._database.submit_together(appending.create, run, "write")
        except CoveyError:  # The fault may be another run's, so each run tries alone.
            alone = partial(appending.create, runs=[run])
            (lease,) = await self._database.submit(alone, "write", run=run.started.run)
        return lease is not None

    async def hand_over(self, run: str, token: str, *, yes: bool) -> None:
        """Release a run and queue it for the cluster. All its events must have been written."""
        await self._database.submit_together(_hand_over, (run, token, yes), "write")

    async def set_aside(self, run: str) -> None:
        """Remove a damaged run from the cluster's queue, until someone resumes it."""
        query = "UPDATE runs SET queued = NULL, yes = 0, damaged = 1 WHERE id = ? AND owner IS NULL"
        await self._database.submit(lambda db: db.execute(query, (run,)).rowcount, "write", run=run)

    async def mark_notified(self, runs: Sequence[str], at: float) -> None:
        """Skips a run that was queued again after `at`, the time of the notification."""

        def work(db: Db) -> None:
            condition = f"queued <= {at + NOTIFY_SECONDS} AND id {db.among}"
            _postpone(db, condition, json.dumps(runs), REMIND_SECONDS)

        await self._database.submit(work, "write")

    async def overdue(self) -> list[str]:
        """The runs to notify the scheduler of now, including waiting runs with inbox items."""

        def find(db: Db) -> list[str]:
            found = db.execute(f"{_OVERDUE} LIMIT {MAX_AT_ONCE}", (db.clock.now(),))
            return [run for (run,) in found.fetchall()]

        def take(db: Db) -> list[str]:
            db.lock("outbox")  # So that only one worker notifies the scheduler.
            condition = f"(queued IS NOT NULL OR status = 'waiting') AND id {db.among}"
            return _postpone(db, condition, json.dumps(find(db)), NOTIFY_SECONDS)

        submit = self._database.submit
        return await submit(take, "write") if await submit(find) else []

    async def progress(self, parent: str) -> tuple[int, int]:
        """How many of a run's children the cluster is done with, and how many of those failed."""
        query = (
            "SELECT count(*), count(CASE WHEN status = 'failed' THEN 1 END) FROM runs"
            " WHERE parent = ? AND status != 'running'"
        )
        done, failed = await self._database.submit(
            lambda db: db.execute(query, (parent,)).fetchone()
        )
        return done, failed

    async def queue_states(self, runs: Sequence[str]) -> dict[str, QueueState]:
        """By run id. Runs that have been erased are left out."""

        def work(db: Db) -> dict[str, QueueState]:
            query = f"SELECT id, seq, queued, owner FROM runs WHERE id {db.among}"
            return {
                run: QueueState(seq, due is None and not self._owners.alive(db, owner))
                for run, seq, due, owner in db.execute(query, (json.dumps(runs),)).fetchall()
            }

        return await self._database.submit(work)


def _hand_over(db: Db, runs: list[tuple[str, str, bool]]) -> list[None]:
    due = db.clock.now() + NOTIFY_SECONDS
    db.executemany(
        "UPDATE runs SET owner = NULL, queued = given.column3, yes = given.column4"
        " FROM (VALUES (?, ?, ?, ?)) AS given WHERE id = given.column1 AND owner = given.column2",
        [(run, token, due, yes and signed.yes_token(db.keyring, run)) for run, token, yes in runs],
    )
    return [None] * len(runs)


def _postpone(db: Db, condition: str, runs: str, seconds: float) -> list[str]:
    # Locked rows are skipped, since waiting for several rows could end in a deadlock.
    free = f"SELECT id FROM runs WHERE {condition}{db.for_update and ' FOR UPDATE SKIP LOCKED'}"
    # A run that is woken goes to the end of its conversation's queue.
    last = "(SELECT max(ticket) + 1 FROM runs AS other WHERE other.session = runs.session)"
    ticket = f"CASE WHEN queued IS NULL THEN {last} ELSE ticket END"
    query = f"UPDATE runs SET queued = ?, ticket = {ticket} WHERE id IN ({free}) RETURNING id"
    return [run for (run,) in db.execute(query, (db.clock.now() + seconds, runs)).fetchall()]
