"""Streams the events of runs to watchers. A run never waits for a watcher.

Stored events are read from the journal, so even a slow watcher gets them all, from any process.
Transient events (streamed text) pass only through memory, and a slow watcher may miss some.
"""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field

from covey.execution.screening import for_streams
from covey.journal.entries import PAGE
from covey.journal.store import Store
from covey.types import events as ev
from covey.types.errors import Failure, JournalError

# How soon the writes of other processes are seen.
POLL_SECONDS = 0.25
CHANGE_SECONDS = 0.5
# A stream that is silent for this long yields None, for a keep-alive.
KEEP_ALIVE_SECONDS = 15
MAX_TRANSIENT_EVENTS = 2000
MAX_TEXT = 100_000


@dataclass(slots=True, kw_only=True)
class TextSoFar(ev.Event):
    """All the text that an open step has streamed. It replaces the watcher's earlier text."""

    text: str
    thinking: bool = False
    for_user: bool = False


@dataclass(slots=True, kw_only=True)
class Stuck(ev.Event):
    """The run needs no answer, but this server could not continue it past event number `after`."""

    after: int
    why: Failure


@dataclass(slots=True, eq=False)
class _Watcher:
    wakeup: asyncio.Event = field(default_factory=asyncio.Event)
    transient: deque[tuple[int, ev.Event]] = field(
        default_factory=lambda: deque(maxlen=MAX_TRANSIENT_EVENTS)
    )
    """Each event is paired with the `seq` of the last stored event before it."""


@dataclass(slots=True)
class _LiveRun:
    seq: int = 0
    texts: dict[tuple[str, bool], TextSoFar] = field(default_factory=dict)


class Feed:
    def __init__(self, store: Store) -> None:
        self.changes = 0
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._watchers: defaultdict[str | None, set[_Watcher]] = defaultdict(set)
        """Keyed by run id. Watchers of all changes are under None."""
        self._live: dict[str, _LiveRun] = {}
        self.stuck: dict[str, Stuck] = {}
        """Keyed by run id. Call `changed` after adding an entry."""
        self._closed = False

    @property
    def streams(self) -> int:
        return sum(map(len, self._watchers.values()))

    def on_event(self, event: ev.Event) -> None:
        """Receive an event from the runtime, and wake the run's watchers."""
        if asyncio.get_running_loop() is not self._loop:
            return  # A run on another loop, as with `run_sync`, is followed through the journal.
        live = self._live.setdefault(event.run, _LiveRun())
        live.seq = event.seq or live.seq
        match event:
            case ev.TextDelta():
                key = (event.step, event.thinking)
                text = (live.texts[key].text if key in live.texts else "") + event.text
                live.texts[key] = TextSoFar(
                    run=event.run,
                    step=event.step,
                    text=text[-MAX_TEXT:],
                    thinking=event.thinking,
                    for_user=event.for_user,
                )
            case ev.StepCompleted() | ev.StepFailed() | ev.StepCancelled() | ev.StepRetried():
                for thinking in (False, True):
                    live.texts.pop((event.step, thinking), None)
            case ev.RunEnded():
                del self._live[event.run]
        for watcher in self._watchers.get(event.run, ()):
            watcher.transient.extend(() if event.seq else [(live.seq, event)])
            watcher.wakeup.set()

    async def poll_journal(self) -> None:
        """Wake all watchers whenever any process has written to the journal."""
        version: object = None
        while True:
            with contextlib.suppress(JournalError):
                if self._watchers and version != (version := await self._store.data_version()):
                    self.changed()
            await asyncio.sleep(POLL_SECONDS)

    def changed(self) -> None:
        self.changes += 1
        for watchers in self._watchers.values():
            for watcher in watchers:
                watcher.wakeup.set()

    def close(self) -> None:
        self._closed = True
        self.changed()

    def stuck_at(self, run: str, last_event: int) -> Stuck | None:
        """The run's `Stuck` marker, or None if any process has continued the run since."""
        stuck = self.stuck.get(run)
        return stuck if stuck and stuck.after == last_event else None

    async def follow(
        self, run: str, after: int = 0, *, until_final: bool = False, include_stuck: bool = False
    ) -> AsyncGenerator[ev.Event | None, None]:
        """Yield the events after number `after`, until the run ends or suspends.

        With `until_final`, continue while the run can be resumed. With `include_stuck`, also yield
        each current `Stuck` marker once.
        """
        reported: Stuck | None = None
        with self._watching(run) as watcher:
            live = self._live.get(run, _LiveRun())
            watcher.transient.extend((live.seq, so_far) for so_far in live.texts.values())
            while not self._closed:
                watcher.wakeup.clear()
                events = await self._store.events(run, after, PAGE)
                for event in events:
                    while watcher.transient and watcher.transient[0][0] < event.seq:
                        yield watcher.transient.popleft()[1]
                    yield for_streams(event)
                    after = event.seq
                while watcher.transient and watcher.transient[0][0] <= after:
                    yield watcher.transient.popleft()[1]
                if len(events) == PAGE:
                    continue
                if await self.is_over(run, after, until_final=until_final):
                    return
                if include_stuck and (stuck := self.stuck_at(run, after)) and stuck is not reported:
                    yield (reported := stuck)
                if not await _wait_for_wakeup(watcher.wakeup):
                    yield None

    async def is_over(self, run: str, after: int, *, until_final: bool) -> bool:
        if run in self._live:
            return False
        last = (await self._store.ends(run) or [None])[-1]
        if not isinstance(last, ev.RunEnded) or last.seq > after:
            return last is None
        return last.outcome.is_final or not until_final

    async def follow_changes(self) -> AsyncGenerator[int | None, None]:
        """Yield a change counter at once, and again after the journal or the project changes."""
        with self._watching(None) as watcher:
            while not self._closed:
                watcher.wakeup.clear()
                yield self.changes
                await asyncio.sleep(CHANGE_SECONDS)
                while not await _wait_for_wakeup(watcher.wakeup):
                    yield None

    @contextlib.contextmanager
    def _watching(self, run: str | None) -> Iterator[_Watcher]:
        self._watchers[run].add(watcher := _Watcher())
        try:
            yield watcher
        finally:
            self._watchers[run].remove(watcher)
            if not self._watchers[run]:
                del self._watchers[run]


async def _wait_for_wakeup(wakeup: asyncio.Event) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(KEEP_ALIVE_SECONDS):
            await wakeup.wait()
    return wakeup.is_set()
