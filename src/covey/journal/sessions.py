"""The earlier turns of a conversation."""

from typing import NamedTuple

from covey.journal.connection import Db

SAME_CONVERSATION = (
    "FROM runs AS mine JOIN runs AS other ON other.session = mine.session"
    " AND (other.user = mine.user OR coalesce(other.user, mine.user) IS NULL)"
)
"""SQL. The same session name under another user is another conversation."""
_EARLIER = f"{SAME_CONVERSATION} WHERE mine.id = ? AND other.number < mine.number"


class EarlierTurns(NamedTuple):
    latest: str | None
    """The id of the run just before."""
    fingerprint: list[int]
    """The numbers of turns and of their events. These change if a turn continues or is erased."""


def turns_before(db: Db, run: str) -> EarlierTurns:
    query = (
        "SELECT (SELECT id FROM runs WHERE number = latest), turns, events FROM (SELECT"
        " max(other.number) AS latest, count(*) AS turns, coalesce(sum(other.seq), 0) AS events"
        f" {_EARLIER}) AS earlier"
    )
    latest, turns, events = db.execute(query, (run,)).fetchone()
    return EarlierTurns(latest, [turns, events])


def latest_turn(db: Db, session: str, user: str | None) -> str | None:
    whose = "user IS NULL" if user is None else "user = ?"
    names = [db.keyring.seal_name(each) for each in (session, user) if each is not None]
    query = f"SELECT id FROM runs WHERE session = ? AND {whose} ORDER BY number DESC LIMIT 1"
    return next((run for (run,) in db.execute(query, names).fetchall()), None)


def earlier_turns(db: Db, run: str) -> list[tuple[str, bytes]]:
    """The id of each turn and the signature of its latest event, oldest first."""
    query = f"SELECT other.id, other.head {_EARLIER} ORDER BY other.number"
    return db.execute(query, (run,)).fetchall()
