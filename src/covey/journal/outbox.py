"""Which runs are the cluster's to take further.

The journal says so before the scheduler is told, and until the run has ended or waits. Whoever is
to tell it may die first, so each such run has a time at which a worker tells it again.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass

from covey.journal import signed
from covey.journal.database import Database, Db

TELL_SECONDS = 5
REMIND_SECONDS = 300
MAX_AT_ONCE = 1000
# It is asked every second, so each part has an index, and no waiting run is looked at for nothing.
_OVERDUE = """
    SELECT id FROM runs WHERE queued <= ?1
    UNION ALL SELECT id FROM runs WHERE status = 'waiting' AND queued IS NULL AND damaged = 0
    AND number IN (
        SELECT run FROM approvals WHERE open = 1 AND answer IS NOT NULL
        UNION SELECT run FROM approvals WHERE open = 1 AND expires_at <= ?1
        UNION SELECT number FROM runs WHERE nudged = 1 AND status = 'waiting'
        UNION SELECT number FROM runs WHERE cancel IS NOT NULL
    )
"""


@dataclass(frozen=True, slots=True)
class QueueState:
    seq: int
    at_rest: bool
    """It is neither the cluster's to take further, nor has it a live owner."""


class Outbox:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._owners = database.owners

    async def hand_over(self, run: str, token: str, *, yes: bool) -> None:
        """Let go of a run whose events have all been written."""
        query = "UPDATE runs SET owner = NULL, queued = ?, yes = ? WHERE id = ? AND owner = ?"

        def work(db: Db) -> None:
            yes_token = signed.yes_token(db.keyring, run) if yes else 0
            db.execute(query, (time.time() + TELL_SECONDS, yes_token, run, token))

        await self._database.submit(work, "write", run=run)

    async def set_aside(self, run: str) -> None:
        """Take a damaged run from the cluster, until someone resumes it."""
        query = "UPDATE runs SET queued = NULL, yes = 0, damaged = 1 WHERE id = ? AND owner IS NULL"
        await self._database.submit(lambda db: db.execute(query, (run,)).rowcount, "write", run=run)

    async def told(self, runs: Sequence[str]) -> None:
        def work(db: Db) -> None:
            _postpone(db, f"queued IS NOT NULL AND id {db.among}", json.dumps(runs), REMIND_SECONDS)

        await self._database.submit(work, "write")

    async def overdue(self) -> list[str]:
        """Those to tell of now, which include every waiting run that has mail."""

        def find(db: Db) -> list[str]:
            found = db.execute(f"{_OVERDUE} LIMIT {MAX_AT_ONCE}", (time.time(),))
            return [run for (run,) in found.fetchall()]

        def take(db: Db) -> list[str]:
            db.lock("outbox")  # So that one worker tells, and not all.
            condition = f"(queued IS NOT NULL OR status = 'waiting') AND id {db.among}"
            return _postpone(db, condition, json.dumps(find(db)), TELL_SECONDS)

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
        """A run that has been erased has none."""

        def work(db: Db) -> dict[str, QueueState]:
            query = f"SELECT id, seq, queued, owner FROM runs WHERE id {db.among}"
            return {
                run: QueueState(seq, due is None and not self._owners.alive(db, owner))
                for run, seq, due, owner in db.execute(query, (json.dumps(runs),)).fetchall()
            }

        return await self._database.submit(work)


def _postpone(db: Db, condition: str, runs: str, seconds: float) -> list[str]:
    # A row that is being written is passed over: to wait for several could end in a deadlock.
    free = f"SELECT id FROM runs WHERE {condition}{db.for_update and ' FOR UPDATE SKIP LOCKED'}"
    # One that is woken goes to the end of its conversation's line.
    last = "(SELECT max(ticket) + 1 FROM runs AS other WHERE other.session = runs.session)"
    ticket = f"CASE WHEN queued IS NULL THEN {last} ELSE ticket END"
    query = f"UPDATE runs SET queued = ?, ticket = {ticket} WHERE id IN ({free}) RETURNING id"
    return [run for (run,) in db.execute(query, (time.time() + seconds, runs)).fetchall()]
