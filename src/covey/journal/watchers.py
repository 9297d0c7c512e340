"""The processes that wake due runs, so that a command can say when there is none."""

import contextlib
from collections.abc import AsyncIterator

from covey.journal.connection import Db
from covey.journal.database import Database
from covey.types.errors import JournalError


class Watchers:
    def __init__(self, database: Database) -> None:
        self._database, self._owners = database, database.owners

    @contextlib.asynccontextmanager
    async def registered(self) -> AsyncIterator[None]:
        token = self._owners.new_token()

        def add(db: Db) -> None:
            self._owners.enrol()
            gone = [row for row in _tokens(db) if not self._owners.alive(db, row[0])]
            db.executemany("DELETE FROM watchers WHERE token = ?", gone)
            db.execute("INSERT INTO watchers VALUES (?) ON CONFLICT DO NOTHING", (token,))

        def remove(db: Db) -> None:
            db.execute("DELETE FROM watchers WHERE token = ?", (token,))

        try:
            with contextlib.suppress(JournalError):  # The watcher's own reads report the error.
                await self._database.submit(add, "write")
            yield
        finally:
            self._owners.held.discard(token)
            with contextlib.suppress(JournalError):
                await self._database.submit(remove, "write")

    async def is_any_alive(self) -> bool:
        return await self._database.submit(
            lambda db: any(self._owners.alive(db, token) for (token,) in _tokens(db))
        )


def _tokens(db: Db) -> list[tuple[str]]:
    return db.execute("SELECT token FROM watchers").fetchall()
