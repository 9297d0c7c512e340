"""Keeps each pool's gate on this event loop in step with the journal, while it is in use."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from secrets import token_hex

from covey.execution.pool_slots import Demand, PoolLimiter, Sizing
from covey.journal.pools import Pools
from covey.types.errors import JournalError

REFRESH_SECONDS = 0.2


class PoolLimiters:
    def __init__(self, pools: Pools) -> None:
        self._pools = pools
        self._holder = token_hex(4)
        self._gates: dict[str, PoolLimiter] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self.most = sys.maxsize
        """A worker takes no more of a pool's seats than it has slots."""
        self.on_round: Callable[[], object] = lambda: None

    @property
    def held_up(self) -> int:
        """The tasks that wait because their pool is full."""
        full = (gate for gate in self._gates.values() if gate.is_full)
        return sum(len(gate.line) for gate in full)

    def __call__(self, pool: str, sizing: Sizing) -> PoolLimiter:
        if (gate := self._gates.get(pool)) is None:
            gate = self._gates[pool] = PoolLimiter(pool, sizing, self._open)
        gate.sizing = sizing
        return gate

    async def aclose(self) -> None:
        for keeper in self._keepers.values():
            keeper.cancel()
        for pool in [*self._keepers]:
            with contextlib.suppress(JournalError):
                await self._round(self._gates[pool])

    def _open(self, gate: PoolLimiter) -> None:
        if gate.pool not in self._keepers:
            self._keepers[gate.pool] = asyncio.create_task(self._keep(gate))

    async def _keep(self, gate: PoolLimiter) -> None:
        try:
            while (is_busy := await self._round(gate)) or gate.line:  # noqa: ASYNC110
                await asyncio.sleep(REFRESH_SECONDS * is_busy)
        except JournalError as error:
            gate.refuse(error)
        finally:
            gate.seats = 0
            del self._keepers[gate.pool]

    async def _round(self, gate: PoolLimiter) -> bool:
        """Returns whether anything ran or waited. If not, all its seats have been given back."""
        if not (is_busy := bool(gate.running or gate.line)):
            gate.seats = 0
        demand = Demand(max(gate.seats, gate.running), gate.running, len(gate.line), gate.throttled)
        gate.throttled = False
        seats = await self._pools.share(gate.pool, self._holder, gate.sizing, demand)
        gate.resize(min(seats, self.most))
        gate.is_full = is_busy and seats < min(self.most, demand.running + demand.waiting)
        self.on_round()
        return is_busy
