"""A pool's slots: how many there are, and which waiting task gets the next one."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Generic, Literal, Self, TypeAlias, TypeVar

from pydantic import Field, model_validator

from covey.types.schema import Options

T = TypeVar("T")
Priority: TypeAlias = Literal["high", "normal", "low"]
Fraction = Annotated[float, Field(ge=0, le=1)]

WEIGHTS: dict[Priority, int] = {"high": 16, "normal": 4, "low": 1}


class WeightedQueue(Generic[T]):
    """First in, first out within a priority. Priorities take turns by their weights."""

    def __init__(self) -> None:
        self._waiting: dict[Priority, deque[T]] = {priority: deque() for priority in WEIGHTS}
        self._turns = dict(WEIGHTS)

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values()))

    def add(self, item: T, priority: Priority) -> None:
        self._waiting[priority].append(item)

    def pop(self) -> T:
        ready = [priority for priority, items in self._waiting.items() if items]
        if not any(self._turns[priority] for priority in ready):
            self._turns = dict(WEIGHTS)
        priority = next(priority for priority in ready if self._turns[priority])
        self._turns[priority] -= 1
        return self._waiting[priority].popleft()


class Scaling(Options):
    up: Annotated[Fraction, Field(gt=0)] = 0.8
    """A pool grows when more than this share of it is in use."""
    down: Fraction = 0.2
    """A pool halves when less than this share of it is in use."""
    cooldown: Annotated[float, Field(ge=0)] = 30
    """Seconds from one change to the next."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.down >= self.up:
            raise ValueError("down should be less than up")
        return self


@dataclass(frozen=True, slots=True)
class Size:
    slots: int
    changed: float
    recovering: bool = False
    """The pool shrank after a rate limit, and has not yet grown back."""


@dataclass(frozen=True, slots=True)
class Sizing:
    minimum: int
    capacity: int
    scaling: Scaling

    def bounded(self, size: Size | None) -> int:
        """A new pool is at capacity, so that a first burst needs no cooldown."""
        return max(self.minimum, min(size.slots, self.capacity)) if size else self.capacity

    def next(self, size: Size | None, wanted: int, now: float, *, throttled: bool) -> Size:
        """The pool's next size. `wanted` counts the tasks that run or wait for a slot."""
        slots, rule = self.bounded(size), self.scaling
        size = replace(size, slots=slots) if size else Size(slots, now)
        # Calls that were in flight together hit the rate limit together, which counts once.
        if throttled and not (size.recovering and 0 <= now - size.changed < min(rule.cooldown, 1)):
            return Size(max(self.minimum, min(slots, wanted or slots) // 2), now, recovering=True)
        if 0 <= now - size.changed < rule.cooldown:
            return size
        if wanted > slots * rule.up and slots < self.capacity:
            enough = min(math.ceil(wanted / rule.up), self.capacity)
            grown = min(enough, slots + max(1, slots // 4)) if size.recovering else enough
            return Size(grown, now, recovering=grown < enough)
        if wanted < slots * rule.down and slots > self.minimum:
            return Size(max(self.minimum, slots // 2), now)
        return size


@dataclass(frozen=True, slots=True)
class Demand:
    slots: int
    """How many slots this process may fill at the moment."""
    running: int
    waiting: int
    throttled: bool


class PoolLimiter:
    """Limits the tasks on this event loop to the slots that it has been given of one pool."""

    def __init__(
        self, pool: str, sizing: Sizing, on_demand: Callable[["PoolLimiter"], None]
    ) -> None:
        self.pool, self.sizing, self._on_demand = pool, sizing, on_demand
        self.slots = self.running = 0
        self.throttled = self.is_full = False
        self.queue: WeightedQueue[asyncio.Future[None]] = WeightedQueue()

    async def acquire(self, priority: Priority) -> None:
        if self.running < self.slots:
            self.running += 1
            return
        waiter = asyncio.get_running_loop().create_future()
        self.queue.add(waiter, priority)
        self._on_demand(self)
        try:
            await waiter
        except asyncio.CancelledError:
            if not (waiter.cancelled() or waiter.exception()):
                self.release()
            raise

    def release(self) -> None:
        self.running -= 1
        self.resize(self.slots)

    def fail_waiters(self, error: Exception) -> None:
        while self.queue:
            if not (waiter := self.queue.pop()).done():
                waiter.set_exception(error)

    def resize(self, slots: int) -> None:
        self.slots = slots
        while self.running < slots and self.queue:
            if not (waiter := self.queue.pop()).done():
                self.running += 1
                waiter.set_result(None)


class PoolSlot:
    def __init__(self, limiter: PoolLimiter, priority: Priority) -> None:
        self.pool, self._limiter, self._priority = limiter.pool, limiter, priority
        self._is_held = False
        self._acquiring = asyncio.Lock()

    async def acquire(self) -> None:
        if not self._is_held:
            async with self._acquiring:
                if not self._is_held:
                    await self._limiter.acquire(self._priority)
                    self._is_held = True

    def release(self) -> None:
        if self._is_held:
            self._is_held = False
            self._limiter.release()

    def report_rate_limit(self) -> None:
        self._limiter.throttled = True
