"""Each pool's size, and how its slots are shared among the processes that use it."""

from dataclasses import dataclass
from typing import NamedTuple

from covey.journal.connection import Db
from covey.journal.database import Database
from covey.pools.slots import Demand, Size, Sizing

_DELETE_SHARE = "DELETE FROM pool_shares WHERE pool = ? AND holder = ?"


@dataclass(frozen=True, slots=True)
class Use:
    size: int
    running: int
    waiting: int
    processes: int


class _Share(NamedTuple):
    holder: str
    slots: int
    running: int
    waiting: int


class PoolShares:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._owners = database.owners

    async def share(self, pool: str, holder: str, sizing: Sizing, demand: Demand) -> int:
        """Report one holder's demand, and return how many slots it may fill from now on.

        Slots that a holder must give up count as its own until it reports them free, so the slots
        of all holders never add up to more than the pool's capacity.
        """

        def work(db: Db) -> int:
            self._owners.enrol()
            db.lock(f"pool/{pool}")
            name, mine = db.keyring.seal_name(pool), f"{self._owners.name}/{holder}"
            others = [each for each in self._shares(db, pool, sweep=True) if each.holder != mine]
            db.execute(_DELETE_SHARE, (name, mine))
            wants = {each.holder: each.running + each.waiting for each in others}
            wants[mine] = demand.running + demand.waiting
            size = sizing.next(
                _size(db, pool), sum(wants.values()), db.clock.now(), throttled=demand.throttled
            )
            db.execute(
                "INSERT INTO pools VALUES (?1, ?2, ?3, ?4)"
                " ON CONFLICT (pool) DO UPDATE SET size = ?2, changed = ?3, wary = ?4",
                (name, size.slots, size.changed, size.recovering),
            )
            if not (wants[mine] or demand.slots):
                return 0
            free = size.slots - sum(each.slots for each in others)
            fair = _fair_shares(size.slots, wants, db.clock.now())[mine]
            slots = min(fair, max(free, demand.slots))
            share = _Share(mine, max(slots, demand.slots), demand.running, demand.waiting)
            db.execute("INSERT INTO pool_shares VALUES (?, ?, ?, ?, ?)", (name, *share))
            return slots

        return await self._database.submit(work, "write")

    async def use(self, pool: str, sizing: Sizing) -> Use:
        def work(db: Db) -> Use:
            shares = self._shares(db, pool, sweep=False)
            running = sum(each.running for each in shares)
            waiting = sum(each.waiting for each in shares)
            return Use(sizing.bounded(_size(db, pool)), running, waiting, len(shares))

        return await self._database.submit(work)

    def _shares(self, db: Db, pool: str, *, sweep: bool) -> list[_Share]:
        """The shares of live processes. With `sweep`, the other shares are deleted."""
        name, live = db.keyring.seal_name(pool), []
        query = "SELECT holder, seats, running, waiting FROM pool_shares WHERE pool = ?"
        for share in map(_Share._make, db.execute(query, (name,)).fetchall()):
            if self._owners.alive(db, share.holder.partition("/")[0]):
                live.append(share)
            elif sweep:
                db.execute(_DELETE_SHARE, (name, share.holder))
        return live


def _size(db: Db, pool: str) -> Size | None:
    query = "SELECT size, changed, wary FROM pools WHERE pool = ?"
    found = db.execute(query, (db.keyring.seal_name(pool),)).fetchone()
    return Size(found[0], found[1], bool(found[2])) if found else None


def _fair_shares(slots: int, wants: dict[str, int], now: float) -> dict[str, int]:
    """Equal shares, but no holder gets more than it wants while another has less than it wants."""
    shares = dict.fromkeys(wants, 0)
    wanting = sorted(who for who in wants if wants[who])
    turn = int(now) % max(len(wanting), 1)  # Rotates who gets the leftover slots.
    wanting = wanting[turn:] + wanting[:turn]
    while slots and (takers := [who for who in wanting if shares[who] < wants[who]] or wanting):
        each = max(1, slots // len(takers))
        for who in takers[:slots]:
            lacking = wants[who] - shares[who]
            given = min(each, lacking) if lacking > 0 else each
            shares[who] += given
            slots -= given
    return shares
