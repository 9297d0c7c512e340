"""A run's lease: the right to write its events, and its place in its conversation's queue."""

from collections.abc import Sequence
from dataclasses import dataclass

from covey.journal import inbox, signed
from covey.journal.connection import Db
from covey.journal.errors import Busy
from covey.journal.keyring import Cell
from covey.journal.listing import rows_of, unknown_run
from covey.journal.owners import Owners
from covey.journal.sessions import SAME_CONVERSATION
from covey.types.errors import CoveyError
from covey.types.outcome import FINAL


@dataclass(slots=True)
class Lease:
    """The right to write one run. The store refuses the writes of any earlier lease."""

    run: str
    number: int
    token: str
    yes: bool = False
    """The run was handed to the cluster with `--yes`."""
    served: bool = False
    """Written only once the run has resumed, so that a refused resume changes nothing."""
    last_written: tuple[int, bytes] | None = None
    """The `seq` and signature of the last entry written, cached to save reading them back."""
    head_at_claim: tuple[int, bytes] | None = None
    """The `seq` and signature of the run's last entry when the lease was acquired."""


@dataclass(frozen=True, slots=True)
class Claim:
    run: str
    token: str
    served: bool
    queued: bool
    """Only if the run is queued for the cluster."""
    reopen: bool
    """A cancelled run does not count as final."""


def claim(db: Db, claims: Sequence[Claim], owners: Owners) -> list[Lease | CoveyError | None]:
    """None for a run whose status is final, or that is not queued as its claim requires."""
    owners.enrol()
    columns = "number, status, owner, session, ticket, queued, yes, seq, head"
    rows = rows_of(db, [each.run for each in claims], columns, lock=True)
    taken: dict[int, tuple[int, str, int]] = {}

    def decide(claim: Claim) -> Lease | CoveyError | None:
        run = claim.run
        if run not in rows:
            return unknown_run(run)
        number, status, owner, session, ticket, due, yes, seq, head = rows[run]
        if claim.queued and due is None:
            return None
        if number in taken or owners.alive(db, owner):
            return Busy(
                f"run {run} is running in another process or runtime. "
                f"Wait for it, or stop it with: covey cancel {run}"
            )
        if status in FINAL and not (
            claim.reopen and status == "cancelled" and inbox.is_wanted(db, run)
        ):
            return None
        if not claim.queued:
            ticket = next_ticket(db, session)
        elif session is not None and not is_next_in_session(db, number, owners, queued=True):
            # The run must not wait in a worker slot that the earlier turn needs.
            return Busy(f"run {run} waits for an earlier turn of its conversation")
        taken[number] = number, claim.token, ticket or 0
        is_yes = claim.queued and bool(yes) and yes == signed.yes_token(db.keyring, run)
        return Lease(
            run, number, claim.token, is_yes, claim.served, head_at_claim=(seq, bytes(head))
        )

    leases = [*map(decide, claims)]
    db.executemany(
        "UPDATE runs SET owner = taken.column2, ticket = nullif(taken.column3, 0), damaged = 0"
        " FROM (VALUES (?, ?, ?)) AS taken WHERE number = taken.column1",
        taken.values(),
    )
    return leases


def next_ticket(db: Db, session: Cell | None) -> int | None:
    """The next position in a conversation's queue."""
    if session is None:
        return None
    db.lock(f"session/{session!r}")
    query = "SELECT coalesce(max(ticket), 0) + 1 FROM runs WHERE session = ?"
    return int(db.execute(query, (session,)).fetchone()[0])


def is_next_in_session(db: Db, number: int, owners: Owners, *, queued: bool = False) -> bool:
    """With `queued`, runs that the cluster has yet to claim count as being ahead too."""
    ahead = db.execute(
        f"SELECT other.owner, other.queued {SAME_CONVERSATION} AND other.status != 'completed'"
        # With `+ 0`, the database cannot choose to scan all turns by the index of tickets.
        " WHERE mine.number = ? AND (other.ticket + 0, other.number) < (mine.ticket, mine.number)"
        " AND (other.owner IS NOT NULL OR other.queued IS NOT NULL)",
        (number,),
    ).fetchall()
    return not any((queued and due is not None) or owners.alive(db, owner) for owner, due in ahead)
