"""Caches the state of recently viewed runs, so that each view reads only new events."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from covey.execution.run_state import RunState
from covey.journal.entries import PAGE
from covey.journal.listing import RunInfo, Selection
from covey.journal.store import Store
from covey.types import events as ev
from covey.types.errors import NotFound
from covey.types.outcome import Outcome
from covey.types.taint import CLEAN, Taint

MAX_CACHED_RUNS = 16
IDLE_SECONDS = 20


@dataclass(slots=True)
class CachedRun:
    info: RunInfo
    state: RunState = field(default_factory=RunState)
    decisions: dict[str, list[ev.Noted]] = field(default_factory=dict)
    """Decisions and detours, by the step that took them."""
    pauses: list[tuple[float, float]] = field(default_factory=list)
    """The (start, end) times of the periods in which the run was not executing."""
    taint: Taint = CLEAN
    """The taint of all that any step has read. The root's taint leaves out unfinished steps."""
    approval_events: list[ev.Event] = field(default_factory=list)
    """With the run's start, these are all the events that its feedback is read from."""
    first_at: float = math.inf
    last_at: float = 0
    used_at: float = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def outcome(self) -> Outcome:
        state = self.state
        usage = state.top.usage if state.top.usage.tokens else self.info.usage
        return state.outcome or state.outcome_so_far(self.info.status, usage)

    def apply(self, event: ev.Event) -> None:
        self.state.apply(event)
        if isinstance(event, ev.Tainted):
            self.taint |= event.taint
        if isinstance(event, ev.ApprovalAsked | ev.ApprovalAnswered):
            self.approval_events.append(event)
        if isinstance(event, ev.Noted) and event.topic:
            self.decisions.setdefault(event.step, []).append(event)
        # A fork's inherited steps predate its start, so the gap counts as a pause.
        leaves_inherited = 0 < self.last_at < self.state.started.at <= event.at
        if leaves_inherited or isinstance(event, ev.RunResumed):
            self.pauses.append((self.last_at, event.at))
        self.first_at, self.last_at = min(self.first_at, event.at), event.at

    def working_seconds(self, moment: float | None = None) -> float:
        """Seconds of execution, without pauses, up to `moment`. The default is the total so far."""
        if moment is None:
            moment = time.time() if self.info.status == "running" else self.last_at
        paused = sum(min(end, moment) - start for start, end in self.pauses if start < moment)
        return round(moment - self.first_at - paused, 3)


class RunCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._runs: dict[str, CachedRun] = {}
        """The least recently used comes first."""

    async def info(self, run: str) -> RunInfo:
        if not (found := await self._store.runs(Selection(ids=[run]))):
            self._runs.pop(run, None)
            raise NotFound(f'unknown run "{run}"')
        return found[0]

    async def get(self, run: str) -> CachedRun:
        """Later calls mutate the returned object, so use it before the next `await`."""
        info = await self.info(run)
        cached = self._runs.pop(run, None)
        if cached is None or cached.info.started_at != info.started_at:  # Purged, and id reused.
            cached = CachedRun(info)
        self._runs[run], cached.used_at = cached, time.monotonic()
        if len(self._runs) > MAX_CACHED_RUNS:
            del self._runs[next(iter(self._runs))]
        async with cached.lock:
            async for event in events_after(self._store, run, cached.state.seq):
                cached.apply(event)
            cached.info = await self.info(run)
        return cached

    def drop_idle(self) -> None:
        stale = time.monotonic() - IDLE_SECONDS
        self._runs = {run: each for run, each in self._runs.items() if each.used_at > stale}


async def events_after(store: Store, run: str, seq: int) -> AsyncIterator[ev.Event]:
    """Holds only one page of a long run's events in memory."""
    while events := await store.events(run, seq, PAGE):
        for event in events:
            yield event
        if len(events) < PAGE:
            return
        seq = events[-1].seq
