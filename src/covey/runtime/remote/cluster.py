"""This event loop's client of the cluster: submits runs in chunks, and polls them together."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from covey.journal.outbox import NOTIFY_SECONDS, Outbox, QueueState
from covey.runtime.remote.temporal import Scheduler
from covey.types.errors import CoveyError, JournalError

logger = logging.getLogger("covey")

POLL_SECONDS = 0.05
LINGER_SECONDS = 0.02
# Pending runs are split into at least this many chunks, so that workers can share them.
CHUNKS_WANTED = 32
# Runs that end quickly go in fewer chunks, each with as many as have ended in this time.
MIN_CHUNKS, CHUNK_SECONDS = 4, 0.5
# The longest that pending runs wait for any one thing, such as a full chunk.
MAX_LINGER_SECONDS = 0.5
# For fewer children, the chunks that a sample could save are not worth its delay.
MIN_CHILDREN_TO_SAMPLE = 500
RUNS_POLLED_A_SECOND = 5000


class Cluster:
    def __init__(self, scheduler: Scheduler, outbox: Outbox) -> None:
        self.scheduler, self._outbox = scheduler, outbox
        self._pending: list[str] = []
        self._is_notification_scheduled = False
        self._children: set[asyncio.Task[Any]] = set()
        self._watched: dict[asyncio.Future[QueueState | None], tuple[str, int | None, bool]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._watching, self._closing = False, asyncio.Event()
        self._max_chunk = scheduler.settings.chunk
        self._ended_at: deque[float] = deque(maxlen=self._max_chunk)
        """When the latest of the watched runs were seen to stop."""
        self.has_worker_here = False
        """Otherwise this process only submits runs, and needs no API keys."""

    async def notify(self, runs: Sequence[str]) -> None:
        """Notify Temporal. If that fails, a worker finds the runs in the outbox later."""
        at = self._outbox.clock.now()
        if await self._wake(runs, len(runs)):
            await self._mark_notified(runs, at)

    async def _wake(self, runs: Sequence[str], outstanding: int) -> bool:
        count = max(1, round(len(runs) / self._chunk_size(max(len(runs), outstanding))))
        size = min(math.ceil(len(runs) / count), self._max_chunk)
        chunks = (runs[start : start + size] for start in range(0, len(runs), size))
        try:
            await asyncio.gather(*map(self.scheduler.wake, chunks))
        except CoveyError as error:
            logger.warning("%s The recorded runs start once Temporal is back.", error)
            return False
        return True

    async def _mark_notified(self, runs: Sequence[str], at: float) -> None:
        with contextlib.suppress(JournalError):  # A worker then notifies Temporal once more.
            await self._outbox.mark_notified(runs, at)

    def _chunk_size(self, outstanding: int) -> int:
        """Temporal's cost is for each chunk, so runs that end quickly go in large ones."""
        quick = min(self._recent_endings(), outstanding // MIN_CHUNKS)
        return max(1, min(max(outstanding // CHUNKS_WANTED, quick), self._max_chunk))

    def _recent_endings(self) -> int:
        while self._ended_at and self._ended_at[0] < time.monotonic() - CHUNK_SECONDS:
            self._ended_at.popleft()
        return len(self._ended_at)

    async def notify_overdue(self) -> None:
        """Notify Temporal of answered runs, and of queued runs whose submitters died too soon."""
        with contextlib.suppress(JournalError):  # The next call tries again.
            if runs := await self._outbox.overdue():
                await self.notify(runs)

    def track_child(self, task: "asyncio.Task[Any]") -> None:
        """Count a child run as outstanding until `task` ends. The count sets the chunk size."""
        self._children.add(task)
        task.add_done_callback(self._children.remove)

    def notify_soon(self, run: str) -> None:
        """Notify Temporal shortly, together with other runs that arrive meanwhile."""
        if not self._is_notification_scheduled:
            self._is_notification_scheduled = True
            self._spawn(asyncio.create_task(self._notify_pending()))
        self._pending.append(run)

    def watch(
        self, run: str, seq: int | None, *, or_idle: bool = True
    ) -> "asyncio.Future[QueueState | None]":
        """Done when the run is erased, has an event after `seq`, or with `or_idle`, is idle."""
        change: asyncio.Future[QueueState | None] = asyncio.get_running_loop().create_future()
        self._watched[change] = run, seq, or_idle
        change.add_done_callback(self._watched.pop)
        if not self._watching:
            self._watching = True
            self._spawn(asyncio.create_task(self._poll()))
        return change

    async def aclose(self) -> None:
        self._closing.set()
        while self._tasks:  # `_notify_pending` may start more tasks meanwhile.
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    async def _notify_pending(self) -> None:
        if len(self._children) >= MIN_CHILDREN_TO_SAMPLE and not self._notified_count:
            await self._notify_sample(len(self._children) // MIN_CHUNKS)
        await _wait_briefly_until(self._should_notify)
        self._notify_first(len(self._pending))
        self._is_notification_scheduled = False

    async def _notify_sample(self, size: int) -> None:
        """If these runs end quickly, the remaining runs then go in larger chunks."""
        await _wait_briefly_until(lambda: len(self._pending) >= size)
        self._notify_first(size)
        # The very first endings are too few to raise the chunk size.
        await _wait_briefly_until(lambda: self._recent_endings() >= min(size / 2, self._max_chunk))

    @property
    def _notified_count(self) -> int:
        """How many runs Temporal has. An estimate, since a pending run may not be watched yet."""
        return max(0, len(self._watched) - len(self._pending))

    def _should_notify(self) -> bool:
        """Wait for a full chunk only while the workers have enough to do."""
        size = self._chunk_size(len(self._children))
        return len(self._pending) >= size or self._notified_count < 2 * size

    def _notify_first(self, count: int) -> None:
        runs, self._pending = self._pending[:count], self._pending[count:]
        if runs:
            self._spawn(asyncio.create_task(self._notify_children(runs)))

    async def _notify_children(self, runs: Sequence[str]) -> None:
        at = self._outbox.clock.now()
        if await self._wake(runs, len(self._children)):
            # Runs that have ended by then need no mark, which saves a write for each.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), NOTIFY_SECONDS / 2)
            await self._mark_notified(runs, at)

    async def _poll(self) -> None:
        while self._watched:
            await asyncio.sleep(max(POLL_SECONDS, len(self._watched) / RUNS_POLLED_A_SECOND))
            with contextlib.suppress(JournalError):  # The runs continue regardless.
                watched = dict(self._watched)
                states = await self._outbox.queue_states([run for run, *_ in watched.values()])
                for change, (run, seq, or_idle) in watched.items():
                    now = states.get(run)
                    has_news = not now or (or_idle and now.is_idle) or now.seq > (seq or now.seq)
                    if has_news and not change.done():
                        change.set_result(now)
                        self._ended_at += [time.monotonic()] * (seq is None)
        self._watching = False


async def _wait_briefly_until(condition: Callable[[], bool]) -> None:
    """Waits for at least `LINGER_SECONDS`, and gives up after `MAX_LINGER_SECONDS`."""
    for _ in range(round(MAX_LINGER_SECONDS / LINGER_SECONDS)):
        await asyncio.sleep(LINGER_SECONDS)
        if condition():
            return
