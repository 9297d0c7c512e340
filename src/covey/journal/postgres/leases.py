"""A process is alive while it renews its lease, by the server's clock.

A process that was only frozen may wake to find that its runs have new owners. Each write checks the
run's token, so that process can do no harm.
"""

import contextlib
import json
import threading

import psycopg

from covey.journal.connection import Db
from covey.journal.owners import Owners
from covey.journal.postgres.address import Address
from covey.journal.postgres.connection import Connection

RENEWALS_PER_LEASE = 4


class Leases(Owners):
    def __init__(self, address: Address, seconds: float) -> None:
        super().__init__()
        self._address, self._seconds = address, seconds
        self._db: Connection | None = None
        self._renewer: threading.Thread | None = None
        self._enrolling, self._closing = threading.Lock(), threading.Event()
        self._abandoned: set[str] = set()

    def enrol(self) -> None:
        with self._enrolling:
            if self._renewer is None:
                self._renew()
                self._sweep()
                self._closing.clear()
                self._renewer = threading.Thread(
                    target=self._keep_renewing, name="lease", daemon=True
                )
                self._renewer.start()

    def is_present(self, db: Db, process: str) -> bool:
        # Nobody could renew while the server was down, so a restart begins every lease anew.
        found = db.execute(
            "SELECT 1 FROM leases WHERE process = ?"
            " AND greatest(renewed, pg_postmaster_start_time()) + lasts > clock_timestamp()",
            (process,),
        )
        return bool(found.fetchall())

    def abandon(self, token: str) -> None:
        self._abandoned.add(token)

    def close(self) -> None:
        with self._enrolling:
            if self._renewer and not self.held:
                self._closing.set()
                self._renewer.join()
                self._renewer = None

    def reset_after_fork(self) -> None:
        super().reset_after_fork()
        # The connection is dropped and not closed, which would end the parent's session too.
        self._db, self._renewer, self._abandoned = None, None, set()
        self._enrolling, self._closing = threading.Lock(), threading.Event()

    def _keep_renewing(self) -> None:
        while not self._closing.wait(self._seconds / RENEWALS_PER_LEASE):
            with contextlib.suppress(psycopg.Error):  # The runs' own writes report an outage.
                self._renew()
        if db := self._db:
            self._db = None
            with contextlib.closing(db), contextlib.suppress(psycopg.Error):
                db.execute("DELETE FROM leases WHERE process = ?", (self.name,))

    def _renew(self) -> None:
        if self._db is None or self._db.broken:
            self._db = Connection(self._address, self._seconds)
        self._db.execute(
            "INSERT INTO leases VALUES (?, clock_timestamp(), make_interval(secs => ?))"
            " ON CONFLICT (process) DO UPDATE SET renewed = excluded.renewed",
            (self.name, self._seconds),
        )
        if tokens := [*self._abandoned]:
            query = f"UPDATE runs SET owner = NULL WHERE owner {self._db.among}"
            self._db.execute(query, (json.dumps(tokens),))
            self._abandoned.difference_update(tokens)

    def _sweep(self) -> None:
        """Delete the rows that dead processes have left behind."""
        assert self._db is not None
        self._db.execute("DELETE FROM leases WHERE renewed + lasts < now() - interval '1 hour'")
        self._db.execute("DELETE FROM commits WHERE at < now() - interval '30 days'")
