"""Follows runs as they go on. A run never waits for those who watch it.

Kept events are always read from the journal, so a watcher loses none, however slow it is and
whichever process writes them. Only streamed text passes through memory, and a slow one loses that.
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
from covey.types.outcome import FINAL

# How soon the writes of other processes are seen.
POLL_SECONDS = 0.25
CHANGE_SECONDS = 0.5
# A stream that is silent for this long yields None, for a keep-alive.
QUIET_SECONDS = 15
MAX_UNKEPT = 2000
MAX_TEXT = 100_000


@dataclass(slots=True, kw_only=True)
class TextSoFar(ev.Event):
    """All that an open step has streamed. It replaces what a watcher had of that."""

    text: str
    thinking: bool = False


@dataclass(slots=True, kw_only=True)
class Stuck(ev.Event):
    """The run waits for nobody, but this server could not take it past the event `after`."""

    after: int
    why: Failure


@dataclass(slots=True, eq=False)
class _Watcher:
    bell: asyncio.Event = field(default_factory=asyncio.Event)
    unkept: deque[tuple[int, ev.Event]] = field(default_factory=lambda: deque(maxlen=MAX_UNKEPT))
    """Each with the number of the kept event before it."""


@dataclass(slots=True)
class _Live:
    seq: int = 0
    texts: dict[tuple[str, bool], str] = field(default_factory=dict)


class Feed:
    def __init__(self, store: Store) -> None:
        self.changes = 0
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._watchers: defaultdict[str | None, set[_Watcher]] = defaultdict(set)
        """By run. None is for those who watch for any change."""
        self._live: dict[str, _Live] = {}
        self.stuck: dict[str, Stuck] = {}
        """By run. Call `changed` after adding one."""
        self._closed = False

    @property
    def streams(self) -> int:
        return sum(map(len, self._watchers.values()))

    def hear(self, event: ev.Event) -> None:
        """The runtime's subscriber."""
        if asyncio.get_running_loop() is not self._loop:
            return  # Such as that of `run_sync`. It is followed as another process's would be.
        live = self._live.setdefault(event.run, _Live())
        live.seq = event.seq or live.seq
        match event:
            case ev.TextDelta():
                key = (event.step, event.thinking)
                live.texts[key] = (live.texts.get(key, "") + event.text)[-MAX_TEXT:]
            case ev.StepCompleted() | ev.StepFailed() | ev.StepCancelled() | ev.StepRetried():
                for thinking in (False, True):
                    live.texts.pop((event.step, thinking), None)
            case ev.RunEnded():
                del self._live[event.run]
        for watcher in self._watchers.get(event.run, ()):
            watcher.unkept.extend(() if event.seq else [(live.seq, event)])
            watcher.bell.set()

    async def keep_watch(self) -> None:
        """Wake everyone whenever the journal has been written to, by any process."""
        pulse: object = None
        while True:
            with contextlib.suppress(JournalError):
                if self._watchers and pulse != (pulse := await self._store.pulse()):
                    self.changed()
            await asyncio.sleep(POLL_SECONDS)

    def changed(self) -> None:
        self.changes += 1
        for watchers in self._watchers.values():
            for watcher in watchers:
                watcher.bell.set()

    def close(self) -> None:
        self._closed = True
        self.changed()

    def obstacle(self, run: str, last_event: int) -> Stuck | None:
        """It no longer counts once the run has gone on, in whichever process."""
        stuck = self.stuck.get(run)
        return stuck if stuck and stuck.after == last_event else None

    async def follow(
        self, run: str, after: int = 0, *, until_final: bool = False, obstacles: bool = False
    ) -> AsyncGenerator[ev.Event | None, None]:
        """The events after number `after`, until the run is let go, or else can never go on.

        With `obstacles`, also each `Stuck` that counts, once.
        """
        told: Stuck | None = None
        with self._watching(run) as watcher:
            live = self._live.get(run, _Live())
            for (step, thinking), text in live.texts.items():
                so_far = TextSoFar(run=run, step=step, text=text, thinking=thinking)
                watcher.unkept.append((live.seq, so_far))
            while not self._closed:
                watcher.bell.clear()
                events = await self._store.events(run, after, PAGE)
                for event in events:
                    while watcher.unkept and watcher.unkept[0][0] < event.seq:
                        yield watcher.unkept.popleft()[1]
                    yield for_streams(event)
                    after = event.seq
                while watcher.unkept and watcher.unkept[0][0] <= after:
                    yield watcher.unkept.popleft()[1]
                if len(events) == PAGE:
                    continue
                if await self.is_over(run, after, until_final=until_final):
                    return
                if obstacles and (stuck := self.obstacle(run, after)) and stuck is not told:
                    yield (told := stuck)
                if not await _rung(watcher.bell):
                    yield None

    async def is_over(self, run: str, after: int, *, until_final: bool) -> bool:
        if run in self._live:
            return False
        last = (await self._store.ends(run) or [None])[-1]
        if not isinstance(last, ev.RunEnded) or last.seq > after:
            return last is None
        return last.outcome.status in FINAL or not until_final

    async def follow_changes(self) -> AsyncGenerator[int | None, None]:
        """A rising number at once, and after anything in the journal or the project has changed."""
        with self._watching(None) as watcher:
            while not self._closed:
                watcher.bell.clear()
                yield self.changes
                await asyncio.sleep(CHANGE_SECONDS)
                while not await _rung(watcher.bell):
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


async def _rung(bell: asyncio.Event) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(QUIET_SECONDS):
            await bell.wait()
    return bell.is_set()
