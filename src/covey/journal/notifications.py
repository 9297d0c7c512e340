"""The notifications that are still to be delivered. Each is written together with its cause."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from covey.execution.run_state import RunState
from covey.journal.connection import Db
from covey.journal.database import Database
from covey.types import events as ev

MAX_AT_ONCE = 100


@dataclass(frozen=True, slots=True)
class Notification:
    run: str
    number: int
    seq: int
    """The position of the cause among the run's events."""
    target: str
    attempts: int
    """How often delivery has been begun, this time included."""


def add(db: Db, number: int, rows: Iterable[tuple[int, str]]) -> None:
    db.executemany(
        "INSERT INTO notifications (run, seq, target, due) VALUES (?, ?, ?, ?)",
        [(number, seq, target, db.clock.now()) for seq, target in rows],
    )


def cause_of(event: ev.Event) -> str | None:
    if isinstance(event, ev.RunEnded):
        return event.outcome.status
    return "approval" if isinstance(event, ev.ApprovalAsked) else None


class Notifications:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.targets: Mapping[str, Sequence[str]] = {}
        """The keys of the targets to tell, by cause."""

    def caused_by(self, events: Iterable[ev.Event], state: RunState) -> list[tuple[int, str]]:
        """A child run's ending is reported by its parent's, unless a batch's row ended alone."""
        started = state.started
        if state.terms.trial:  # Its approvals are the evaluation's to answer.
            return []
        reports_ending = not started.parent or (state.has_waited and not started.origin)
        return [
            (event.seq, target)
            for event in events
            if reports_ending or isinstance(event, ev.ApprovalAsked)
            for target in self.targets.get(cause_of(event) or "", ())
        ]

    async def take_due(self, target: str, seconds: float) -> list[Notification]:
        """A target's due notifications, which no other process will take for `seconds`."""

        def find(db: Db) -> list[Notification]:
            found = db.execute(
                "SELECT id, number, notifications.seq, attempts FROM notifications"
                " JOIN runs ON run = number WHERE target = ? AND due <= ?"
                f" ORDER BY due LIMIT {MAX_AT_ONCE}",
                (target, db.clock.now()),
            )
            return [Notification(r, number, seq, target, n + 1) for r, number, seq, n in found]

        def take(db: Db) -> list[Notification]:
            db.lock("notifications")
            for each in (found := find(db)):
                _postpone(db, each, seconds)
            return found

        submit = self._database.submit
        return await submit(take, "write") if await submit(find) else []

    async def postpone(self, notification: Notification, seconds: float) -> None:
        await self._database.submit(lambda db: _postpone(db, notification, seconds), "write")

    async def remove(self, each: Notification) -> None:
        query, key = f"DELETE FROM notifications {_ONE}", (each.number, each.seq, each.target)
        await self._database.submit(lambda db: db.execute(query, key).rowcount, "write")

    async def counts(self) -> dict[str, int]:
        """How many are still to be delivered, by target."""
        query = "SELECT target, count(*) FROM notifications GROUP BY target"
        return await self._database.submit(lambda db: dict(db.execute(query).fetchall()))


_ONE = "WHERE run = ? AND seq = ? AND target = ?"


def _postpone(db: Db, each: Notification, seconds: float) -> None:
    values = (db.clock.now() + seconds, each.attempts, each.number, each.seq, each.target)
    db.execute(f"UPDATE notifications SET due = ?, attempts = ? {_ONE}", values)
