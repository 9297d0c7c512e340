"""The guardian's grants. Each is signed, and revoking one erases its signature."""

import hmac
from dataclasses import astuple, replace
from typing import Any

from covey.journal.connection import Db
from covey.journal.database import Database
from covey.journal.errors import DAMAGE
from covey.types.errors import ConfigError
from covey.types.grant import Grant
from covey.types.values import decode, encode


class Grants:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, grant: Grant) -> Grant:
        """Store a grant. If a grant with the same id exists, that grant is returned instead."""

        def work(db: Db) -> Grant:
            terms = encode([grant.agent, grant.resource, grant.scope, grant.expires_at]).decode()
            db.execute(
                "INSERT INTO grants (id, run, terms, signature)"
                " SELECT ?, number, ?, ? FROM runs WHERE id = ? ON CONFLICT DO NOTHING",
                (grant.id, db.keyring.seal(terms, grant.id), _signature(db, grant), grant.run),
            )
            return _select(db, "grants.id = ?", grant.id)[0]

        return await self._database.submit(work, "write")

    async def of_run(self, run: str | None) -> list[Grant]:
        """A run's grants, oldest first. With None, the grants of every run."""
        condition = ("TRUE",) if run is None else ("runs.id = ?", run)
        return await self._database.submit(lambda db: _select(db, *condition))

    async def revoke(self, id: str) -> Grant:
        """Also revokes the agent's other grants for the same resource in the same run."""

        def find(db: Db) -> Grant:
            if not (found := _select(db, "grants.id = ?", id)):
                raise ConfigError(f'unknown grant "{id}". List them with: covey grants')
            return found[0]

        def work(db: Db) -> Grant:
            grant = find(db)
            for each in _select(db, "runs.id = ?", grant.run):
                if (each.agent, each.resource) == (grant.agent, grant.resource):
                    db.execute("UPDATE grants SET signature = NULL WHERE id = ?", (each.id,))
            return find(db)

        await self._database.submit(find)  # A write would create a journal where there is none.
        return await self._database.submit(work, "sync")


def _select(db: Db, condition: str, *values: Any) -> list[Grant]:
    rows = db.execute(
        "SELECT grants.id, runs.id, terms, signature FROM grants JOIN runs ON run = number"
        f" WHERE {condition} ORDER BY grants.rowid",
        values,
    )
    return [_checked(db, *row) for row in rows.fetchall()]


def _checked(db: Db, id: str, run: str, terms: str, signature: bytes | None) -> Grant:
    grant = Grant(id, run, "", "", "", 0)
    try:
        grant = Grant(id, run, *decode(db.keyring.open(terms, id)))
        if signature is None:
            return replace(grant, status="revoked")
        if hmac.compare_digest(signature, _signature(db, grant)):
            return replace(grant, status="expired") if grant.expires_at <= db.clock.now() else grant
    except DAMAGE:
        pass
    return replace(grant, status="forged")


def _signature(db: Db, grant: Grant) -> bytes:
    return db.keyring.sign(b"grant " + encode(astuple(grant)))
