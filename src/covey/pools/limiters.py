"""Keeps this event loop's pool limiters in step with the journal, while the pools are in use."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from secrets import token_hex

from covey.pools.shares import PoolShares
from covey.pools.slots import Demand, PoolLimiter, PoolSlot, Priority, Sizing
from covey.types.errors import JournalError

REFRESH_SECONDS = 0.2


class PoolLimiters:
    def __init__(self, shares: PoolShares) -> None:
        self._shares = shares
        self._holder = token_hex(4)
        self._limiters: dict[str, PoolLimiter] = {}
        self._refresh_tasks: dict[str, asyncio.Task[None]] = {}
        self._max_slots = sys.maxsize
        self._on_refresh: Callable[[], object] = lambda: None

    def limit(self, max_slots: int, on_refresh: Callable[[], object]) -> None:
        """A worker takes no more of a pool's slots than it has itself."""
        self._max_slots, self._on_refresh = max_slots, on_refresh

    @property
    def waiting_tasks(self) -> int:
        """The tasks that wait because their pool is full."""
        full = (limiter for limiter in self._limiters.values() if limiter.is_full)
        return sum(len(limiter.queue) for limiter in full)

    def slot(self, pool: str, sizing: Sizing, priority: Priority) -> PoolSlot:
        if (limiter := self._limiters.get(pool)) is None:
            limiter = self._limiters[pool] = PoolLimiter(pool, sizing, self._start_refreshing)
        limiter.sizing = sizing
        return PoolSlot(limiter, priority)

    async def aclose(self) -> None:
        for task in self._refresh_tasks.values():
            task.cancel()
        for pool in [*self._refresh_tasks]:
            with contextlib.suppress(JournalError):
                await self._refresh(self._limiters[pool])

    def _start_refreshing(self, limiter: PoolLimiter) -> None:
        if limiter.pool not in self._refresh_tasks:
            self._refresh_tasks[limiter.pool] = asyncio.create_task(self._keep_refreshed(limiter))

    async def _keep_refreshed(self, limiter: PoolLimiter) -> None:
        try:
            while (is_busy := await self._refresh(limiter)) or limiter.queue:  # noqa: ASYNC110
                await asyncio.sleep(REFRESH_SECONDS if is_busy else 0)
        except JournalError as error:
            limiter.fail_waiters(error)
        finally:
            limiter.slots = 0
            del self._refresh_tasks[limiter.pool]

    async def _refresh(self, limiter: PoolLimiter) -> bool:
        """Returns whether any task ran or waited. If none did, all slots have been given back."""
        if not (is_busy := bool(limiter.running or limiter.queue)):
            limiter.slots = 0
        demand = Demand(
            max(limiter.slots, limiter.running),
            limiter.running,
            len(limiter.queue),
            limiter.throttled,
        )
        limiter.throttled = False
        slots = await self._shares.share(limiter.pool, self._holder, limiter.sizing, demand)
        limiter.resize(min(slots, self._max_slots))
        limiter.is_full = is_busy and slots < min(self._max_slots, demand.running + demand.waiting)
        self._on_refresh()
        return is_busy
