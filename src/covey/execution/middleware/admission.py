"""Decides when a call may go: its place in line, the provider's pace, and a shared slot."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import Any

from covey.execution.calls import Call, ModelCall, Proceed, is_leaf
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.scheduler import ToolCallScheduler
from covey.types.errors import CoveyError, ModelError

# Providers keep a cached prefix for five minutes at least.
WARM_SECONDS = 270


def call_order(call: Call, proceed: Proceed) -> Awaitable[Any]:
    scheduler = frame_of(call.ctx).scheduler
    return _when_scheduled(call, proceed, scheduler) if scheduler else proceed(call)


async def _when_scheduled(call: Call, proceed: Proceed, scheduler: ToolCallScheduler) -> Any:
    async with scheduler.turn(frame_of(call.ctx)):
        return await proceed(call)


def pool_slots(call: Call, proceed: Proceed) -> Awaitable[Any]:
    """A task that has waited for a person gets back into its pools before it does anything."""
    return _with_pool_slots(call, proceed) if frame_of(call.ctx).pool_slots else proceed(call)


async def _with_pool_slots(call: Call, proceed: Proceed) -> Any:
    frame = frame_of(call.ctx)
    await _acquire_pool_slots(frame)
    try:
        result = await proceed(call)
    except CoveyError as error:
        for slot in frame.pool_slots if error.kind == "rate_limit" else ():
            slot.limiter.throttled = True
        raise
    await _acquire_pool_slots(frame)
    return result


async def _acquire_pool_slots(frame: Frame) -> None:
    for slot in frame.pool_slots:
        await frame.run.journal_call(slot.acquire())


class ConcurrencyLimit:
    """Only leaves hold a slot, so parents never starve their children."""

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)

    async def __call__(self, call: Call, proceed: Proceed) -> Any:
        # These wait for others, who may need a slot to get there.
        waits = call.action == "approval" or (call.action == "tool" and call.tool.stateful)
        if waits or not is_leaf(call):
            return await proceed(call)
        async with frame_of(call.ctx).permit(self._free):
            return await proceed(call)


class ProviderThrottle:
    """Shares what one model call learns about its provider with all the others."""

    def __init__(self) -> None:
        self._throttles: defaultdict[str, _Throttle] = defaultdict(_Throttle)
        self._leaders: dict[int, asyncio.Event] = {}
        self._warm_until: dict[int, float] = {}

    def __call__(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        assert isinstance(call, ModelCall)
        throttle = self._throttles[call.name.partition("/")[0]]
        if (minimum := frame_of(call.ctx).run.services.model(call.name).cache_minimum) is None:
            return throttle.admit(call, proceed)
        return self._behind_a_leader(call, partial(throttle.admit, proceed=proceed), minimum)

    async def _behind_a_leader(self, call: ModelCall, proceed: Proceed, minimum: int) -> Any:
        """A cached prefix is readable once its first reply starts. Until then, siblings wait."""
        frame, request = frame_of(call.ctx), call.request
        prefix = hash((request.model, request.instructions, *(t.name for t in request.tools)))
        while leader := self._leaders.get(prefix):
            await leader.wait()
        now = time.monotonic()
        if self._warm_until.get(prefix, 0) > now or request.prefix_tokens < minimum:
            return await proceed(call)
        started = self._leaders[prefix] = asyncio.Event()

        def let_siblings_go() -> None:
            frame.on_first_chunk = None
            # Also if the leader failed: its siblings should fail together, not one after another.
            self._warm_until = {key: end for key, end in self._warm_until.items() if end > now}
            self._warm_until[prefix] = now + WARM_SECONDS
            del self._leaders[prefix]
            started.set()

        frame.on_first_chunk = let_siblings_go
        try:
            return await proceed(call)
        finally:
            if not started.is_set():
                let_siblings_go()


class _Throttle:
    """After a 429, all callers wait as told, and fewer go at once. Successes widen it again."""

    def __init__(self) -> None:
        self._width = float("inf")
        self._in_flight = 0
        self._not_before = 0.0
        self._line: deque[asyncio.Future[None]] = deque()

    async def admit(self, call: Call, proceed: Proceed) -> Any:
        while (wait := self._not_before - time.monotonic()) > 0 or self._room < 1:
            await (asyncio.sleep(wait) if wait > 0 else self._queue())
        self._in_flight += 1
        try:
            reply = await proceed(call)
        except ModelError as error:
            if error.kind == "rate_limit" and error.retryable:
                self._width = max(1, min(self._width, self._in_flight - 1))
                pause = min(error.retry_after or 0, 60)
                self._not_before = max(self._not_before, time.monotonic() + pause)
            raise
        else:
            self._width += 0.25 / self._width
            return reply
        finally:
            self._in_flight -= 1
            self._wake()

    @property
    def _room(self) -> float:
        return self._width - self._in_flight

    async def _queue(self) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._line.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            with suppress(ValueError):
                self._line.remove(turn)
            self._wake()  # It may have been woken already; the next must not miss that turn.
            raise

    def _wake(self) -> None:
        room = self._room
        while self._line and room >= 1:
            if not (turn := self._line.popleft()).done():
                turn.set_result(None)
                room -= 1
