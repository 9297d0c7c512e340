"""Counts calls for rate limits, so that all the processes on a journal share one count."""

from collections.abc import Mapping

from covey.journal.connection import Db
from covey.journal.database import Database


class RateCounter:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def take(self, limits: Mapping[str, tuple[int, float]]) -> dict[str, float]:
        """Count a call against all of these (calls, seconds) limits, or against none.

        Returns, for each limit that is reached, the time when it allows a call again.
        """

        def work(db: Db) -> dict[str, float]:
            db.lock("rates")
            now, full = db.clock.now(), {}
            for rate, (calls, _) in limits.items():
                db.execute("DELETE FROM rate_uses WHERE rate = ? AND until <= ?", (rate, now))
                query = "SELECT count(*), min(until) FROM rate_uses WHERE rate = ?"
                used, earliest = db.execute(query, (rate,)).fetchone()
                if used >= calls:
                    full[rate] = earliest
            if not full:
                uses = [(rate, now + seconds) for rate, (_, seconds) in limits.items()]
                db.executemany("INSERT INTO rate_uses VALUES (?, ?)", uses)
            return full

        return await self._database.submit(work, "write")
