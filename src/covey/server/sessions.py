"""Browsers that have signed in.

A browser sends a cookie to every port of a host, so any other server there can read the cookie and
send it on. A session therefore has two parts: an id in the cookie, and a key that the page keeps in
`localStorage`, which is private to one port, and sends as a header. Only both together stand for
the token.
"""

import hashlib
import secrets
from dataclasses import dataclass

from covey.journal.boards import SESSIONS, BoardRows, Change, Entry
from covey.journal.connection import Db
from covey.journal.store import Store

SESSION_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True, slots=True)
class Session:
    id: str
    name: str
    """The name of the token that signed in."""


class Sessions:
    """Sessions are stored in the journal, so they survive a restart and work on all its servers.

    The journal has only a hash of each id, and no key.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    async def begin(self, name: str) -> Session:
        session = Session(secrets.token_urlsafe(24), name)

        def work(db: Db) -> None:
            rows = BoardRows(db, SESSIONS)
            entry = Entry(_hashed(session.id), None, 1, name, rows.now, rows.now + SESSION_SECONDS)
            rows.restore([Change(written=[entry])])

        await self._store.change(work)
        return session

    async def find(self, id: str) -> Session | None:
        entry = await self._store.read(lambda db: BoardRows(db, SESSIONS).get(_hashed(id)))
        return Session(id, entry.by) if entry and entry.by else None

    async def end(self, session: Session) -> None:
        removal = Change(removed=[_hashed(session.id)])
        await self._store.change(lambda db: BoardRows(db, SESSIONS).restore([removal]))


def _hashed(id: str) -> str:
    return hashlib.sha256(id.encode(errors="replace")).hexdigest()
