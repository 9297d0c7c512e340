"""Caches the state of recently viewed runs, so that each view reads only new events."""

import asyncio
import math
import time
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
class OpenRun:
    info: RunInfo
    state: RunState = field(default_factory=RunState)
    decisions: dict[str, list[ev.Noted]] = field(default_factory=dict)
    """Decisions and detours, by the step that took them."""
    pauses: list[tuple[float, float]] = field(default_factory=list)
    """The (start, end) times of the periods in which the run was not executing."""
    taint: Taint = CLEAN
    """Of all that any step has read. The root's own taint lacks that of unfinished steps."""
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

    def clock(self, moment: float | None = None) -> float:
        """Seconds of execution, without pauses, up to `moment`. The default is the total so far."""
        if moment is None:
            moment = time.time() if self.info.status == "running" else self.last_at
        paused = sum(min(end, moment) - start for start, end in self.pauses if start < moment)
        return round(moment - self.first_at - paused, 3)


class RunCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._open: dict[str, OpenRun] = {}
        """The least recently used comes first."""

    async def info(self, run: str) -> RunInfo:
        if not (found := await self._store.runs(Selection(ids=[run]))):
            self._open.pop(run, None)
            raise NotFound(f'unknown run "{run}"')
        return found[0]

    async def get(self, run: str) -> OpenRun:
        """Later calls mutate the returned object, so use it before the next `await`."""
        info = await self.info(run)
        opened = self._open.pop(run, None)
        if opened is None or opened.info.started_at != info.started_at:  # Purged, and id reused.
            opened = OpenRun(info)
        self._open[run], opened.used_at = opened, time.monotonic()
        if len(self._open) > MAX_CACHED_RUNS:
            del self._open[next(iter(self._open))]
        async with opened.lock:
            while events := await self._store.events(run, opened.state.seq, PAGE):
                for event in events:
                    opened.apply(event)
                if len(events) < PAGE:
                    break
            opened.info = await self.info(run)
        return opened

    def drop_idle(self) -> None:
        stale = time.monotonic() - IDLE_SECONDS
        self._open = {run: each for run, each in self._open.items() if each.used_at > stale}
