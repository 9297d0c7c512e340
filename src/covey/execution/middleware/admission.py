"""Decides when a call may start: call order, pool slots, provider throttling and concurrency."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import Any

from covey.execution.calls import Call, ModelCall, Proceed, ToolCall, is_leaf
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.scheduler import ToolCallScheduler
from covey.types.errors import CoveyError, ModelError

# Providers keep a cached prefix for five minutes at least.
WARM_SECONDS = 270


def call_order(call: Call, proceed: Proceed) -> Awaitable[Any]:
    assert isinstance(call, ToolCall)
    return _when_scheduled(call, proceed, call.scheduler) if call.scheduler else proceed(call)


async def _when_scheduled(call: Call, proceed: Proceed, scheduler: ToolCallScheduler) -> Any:
    async with scheduler.turn(frame_of(call.ctx)):
        return await proceed(call)


def pool_slots(call: Call, proceed: Proceed) -> Awaitable[Any]:
    """A task releases its pool slots while it waits for a person. Reacquire them before a call."""
    return _with_pool_slots(call, proceed) if frame_of(call.ctx).scope.pool_slots else proceed(call)


async def _with_pool_slots(call: Call, proceed: Proceed) -> Any:
    frame = frame_of(call.ctx)
    await _acquire_pool_slots(frame)
    try:
        result = await proceed(call)
    except CoveyError as error:
        for slot in frame.scope.pool_slots if error.kind == "rate_limit" else ():
            slot.report_rate_limit()
        raise
    await _acquire_pool_slots(frame)
    return result


async def _acquire_pool_slots(frame: Frame) -> None:
    for slot in frame.scope.pool_slots:
        await frame.run.journal_call(slot.acquire())


class ConcurrencyLimit:
    """Limits the calls in flight. Only leaf calls count, so parents never starve their children."""

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)

    async def __call__(self, call: Call, proceed: Proceed) -> Any:
        if not is_leaf(call):
            return await proceed(call)
        async with frame_of(call.ctx).permit(self._free):
            return await proceed(call)


class ProviderThrottle:
    """Shares a provider's rate limit and prompt cache among all the calls to that provider."""

    def __init__(self) -> None:
        self._throttles: defaultdict[str, _Throttle] = defaultdict(_Throttle)
        self._cache_writers: dict[int, asyncio.Event] = {}
        self._warm_until: dict[int, float] = {}

    def __call__(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        assert isinstance(call, ModelCall)
        throttle = self._throttles[call.name.partition("/")[0]]
        if (minimum := frame_of(call.ctx).run.services.model(call.name).cache_minimum) is None:
            return throttle.admit(call, proceed)
        return self._after_cache_write(call, partial(throttle.admit, proceed=proceed), minimum)

    async def _after_cache_write(self, call: ModelCall, proceed: Proceed, minimum: int) -> Any:
        """Let one call fill the prompt cache. Others with its prefix wait for its first chunk."""
        request = call.request
        prefix = hash((request.model, request.instructions, *(t.name for t in request.tools)))
        while writer := self._cache_writers.get(prefix):
            await writer.wait()
        now = time.monotonic()
        if self._warm_until.get(prefix, 0) > now or request.prefix_tokens < minimum:
            return await proceed(call)
        started = self._cache_writers[prefix] = asyncio.Event()

        def release_waiters() -> None:
            if started.is_set():
                return
            # Also if the first call failed: the others should then fail together, not one by one.
            self._warm_until = {key: end for key, end in self._warm_until.items() if end > now}
            self._warm_until[prefix] = now + WARM_SECONDS
            del self._cache_writers[prefix]
            started.set()

        try:
            return await proceed(call.replace(on_progress=release_waiters))
        finally:
            release_waiters()


class _Throttle:
    """After a 429, callers wait as advised and fewer run at once. Successes raise the limit."""

    def __init__(self) -> None:
        self._limit = float("inf")
        self._in_flight = 0
        self._not_before = 0.0
        self._waiters: deque[asyncio.Future[None]] = deque()

    async def admit(self, call: Call, proceed: Proceed) -> Any:
        while (wait := self._not_before - time.monotonic()) > 0 or self._free < 1:
            await (asyncio.sleep(wait) if wait > 0 else self._queue())
        self._in_flight += 1
        try:
            reply = await proceed(call)
        except ModelError as error:
            if error.kind == "rate_limit" and error.retryable:
                self._limit = max(1, min(self._limit, self._in_flight - 1))
                pause = min(error.retry_after or 0, 60)
                self._not_before = max(self._not_before, time.monotonic() + pause)
            raise
        else:
            self._limit += 0.25 / self._limit
            return reply
        finally:
            self._in_flight -= 1
            self._wake()

    @property
    def _free(self) -> float:
        return self._limit - self._in_flight

    async def _queue(self) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiters.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            with suppress(ValueError):
                self._waiters.remove(turn)
            self._wake()  # This waiter may have been woken already, so pass the turn on.
            raise

    def _wake(self) -> None:
        free = self._free
        while self._waiters and free >= 1:
            if not (turn := self._waiters.popleft()).done():
                turn.set_result(None)
                free -= 1
