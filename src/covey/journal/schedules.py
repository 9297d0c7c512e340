"""How far each schedule has been handled."""

from dataclasses import astuple, dataclass

from covey.journal.connection import Db
from covey.journal.database import Database


@dataclass(frozen=True, slots=True)
class ScheduleRow:
    """Times are seconds since the epoch."""

    rule: str
    """The cron expression and its time zone."""
    handled_until: float
    """Every due time up to this one has started a run, or has been passed over."""
    last_due: float | None = None
    last_run: str | None = None
    skipped_due: float | None = None
    """The latest due time that started no run."""


class Schedules:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def rows(self) -> dict[str, ScheduleRow]:
        def work(db: Db) -> dict[str, ScheduleRow]:
            query = (
                "SELECT name, rule, handled_until, last_due, last_run, skipped_due FROM schedules"
            )
            return {name: ScheduleRow(*rest) for name, *rest in db.execute(query).fetchall()}

        return await self._database.submit(work)

    async def begin(self, name: str, rule: str, since: float) -> None:
        """Add a schedule, or change its rule. Times before `since` are not due under that rule."""
        query = (
            "INSERT INTO schedules (name, rule, handled_until) VALUES (?1, ?2, ?3)"
            " ON CONFLICT (name) DO UPDATE SET rule = ?2, handled_until = CASE"
            " WHEN schedules.handled_until > ?3 THEN schedules.handled_until ELSE ?3 END"
            " WHERE schedules.rule != ?2"
        )
        values = (name, rule, since)
        await self._database.submit(lambda db: db.execute(query, values).rowcount, "write")

    async def advance(self, name: str, row: ScheduleRow) -> None:
        """Never goes back. Of two processes that handled one due time, the one that fired wins."""
        query = (
            "UPDATE schedules SET handled_until = ?1, last_due = ?2, last_run = ?3,"
            " skipped_due = ?4 WHERE name = ?5"
            " AND (handled_until < ?1 OR (handled_until = ?1 AND ?2 = ?1))"
        )
        values = (*astuple(row)[1:], name)
        await self._database.submit(lambda db: db.execute(query, values).rowcount, "write")
