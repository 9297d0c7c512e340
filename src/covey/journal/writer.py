"""Writes a run's events for its owner: they are batched, committed, and only then published."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol

from covey.execution.run_state import RunState
from covey.execution.screening import SHOWN_TASK, for_streams
from covey.journal.appending import EventBatch
from covey.journal.codec import masked, pack, pack_and_mask
from covey.journal.connection import Db
from covey.journal.database import Operation
from covey.journal.leases import Lease
from covey.journal.references import SharedText, Texts
from covey.journal.store import Store
from covey.types import events as ev
from covey.types.errors import JournalError
from covey.types.outcome import Answer
from covey.types.secrets import Secrets
from covey.types.values import Json, plain

# Events that nobody flushes are committed after this delay, so that subscribers see them.
LINGER_SECONDS = 0.01
_SPEND_EVENTS = {ev.Spent, ev.Reserved, ev.Adopted}


class Publish(Protocol):
    @property
    def has_subscribers(self) -> bool: ...

    def __call__(self, event: ev.Event) -> None: ...


def batch_of(events: list[ev.Event]) -> EventBatch:
    return EventBatch([pack(event) for event in events], events)


class RunWriter:
    def __init__(
        self,
        store: Store,
        lease: Lease,
        state: RunState,
        secrets: Secrets,
        publish: Publish | None,
    ) -> None:
        self._store = store
        self._lease = lease
        self._state = state
        self._secrets = secrets
        self._publish = publish
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()  # Subscribers run in the caller's context.
        self._batch = EventBatch()
        self._timer: asyncio.TimerHandle | None = None
        """Commits the events that nobody is waiting for."""
        self._written: list[asyncio.Future[None]] | None = None
        """The futures that wait for the latest batch. None unless it is being written."""
        self._unannounced: deque[ev.Event] = deque()
        self._stored: set[tuple[str, type]] = set()
        """With the type, since an equal text without parts does not store a text's parts."""
        self._error: JournalError | None = None
        self._closed = False
        state.children_to_cancel.clear()  # Done already, when those events were written.

    def append(self, event: ev.Event) -> None:
        if self._closed:  # From code that outlived its run.
            return
        if self._timer is None:
            self._timer = self._loop.call_later(LINGER_SECONDS, self._on_timer)
        # Packed now, so that later changes to a value cannot reach the journal.
        row, shown = pack_and_mask(event, self._secrets)
        if row.texts:
            self._omit_stored(row.texts)
        self._batch.rows.append(row)
        self._batch.events.append(event)
        if type(event) is ev.Spent:
            self._batch.spent = [*self._batch.spent, (self._state.step(event.step).agent, event)]
        elif type(event) is ev.Noted and (event.step, event.name) == ("", SHOWN_TASK):
            self._batch.screened_task = event.data
        self._unannounced.append(for_streams(shown))

    def _omit_stored(self, texts: Texts) -> None:
        """Spares each step that has a shared value from checking that value's stored copy."""
        for hash in [hash for hash, text in texts.items() if isinstance(text, SharedText)]:
            if (key := (hash, type(texts[hash]))) in self._stored:
                del texts[hash]
            self._stored.add(key)

    def announce(self, event: ev.Event) -> None:
        if not (self._publish and self._publish.has_subscribers):
            return
        event = masked(event, self._secrets)
        if self._unannounced:
            self._unannounced.append(event)
        elif not self._closed:
            self._publish(event)

    async def flush(self, *, sync: bool = False) -> None:
        self._send(sync=sync)
        if self._written is not None:
            # One future per caller, so that cancelling one caller does not cancel the others.
            self._written.append(committed := self._loop.create_future())
            await committed
        if self._error:
            raise self._error

    async def once(self, id: str, work: Callable[[Db], Json]) -> Json:
        self._send()  # Not awaited, so that the events and the change usually share a commit.
        try:
            return await self._store.once(self._lease, self._state.seq, id, work)
        except JournalError as error:
            raise self._error or error from None

    async def attach(self, texts: Mapping[str, str]) -> None:
        await self._store.attach(self._lease, texts)

    async def post(self, wait: str, answer: Answer) -> Answer:
        return await self._store.post(wait, Answer(**plain(answer)))

    async def answers(self) -> dict[str, Answer]:
        items = await self._store.items_for(self._lease)
        return {} if items.damage else items.answers

    async def end(self, event: ev.RunEnded, next_run: ev.RunStarted | None = None) -> bool:
        """Write the run's last event and release the run. False if inbox items are unread.

        `next_run` is created in the same transaction.
        """
        self._closed = True
        earlier = self._take_batch()
        last = replace(earlier, rows=[*earlier.rows, pack(event)], events=[*earlier.events, event])
        last.usage, last.held = self._state.top.usage, self._state.held
        last.spend = dict(self._state.spend)
        last.next_run = batch_of([next_run]) if next_run else None
        last.notifications = self._store.notifications.caused_by(last.events, self._state)
        if event.outcome.is_final:
            self._state.cancel_children(self._state.top)
        last.wake_parent = self._state.waiting_parent
        last.children_to_cancel = [*last.children_to_cancel, *self._take_children_to_cancel()]
        try:
            self._closed = await self._store.end(self._lease, last, event.outcome.status)
        except JournalError as error:
            raise self._error or error from None
        if self._closed:
            self._publish_up_to(event.seq)
        else:
            self._queue(earlier, sync=False)
        return self._closed

    def close(self) -> None:
        """Write the events that were appended, even if an error kept `end` from being called."""
        self._closed = True
        if self._timer:
            self._timer.cancel()
        self._send()

    def _on_timer(self) -> None:
        self._timer = None
        self._send()

    def _send(self, *, sync: bool = False) -> None:
        self._queue(self._take_batch(), sync=sync)

    def _take_batch(self) -> EventBatch:
        batch, self._batch = self._batch, EventBatch()
        if not batch.rows:
            return batch
        if not _SPEND_EVENTS.isdisjoint(map(type, batch.events)):
            batch.usage, batch.held = self._state.top.usage, self._state.held
            batch.user = self._state.started.user
        if self._state.children_to_cancel:
            batch.children_to_cancel = self._take_children_to_cancel()
        if isinstance(batch.events[0], ev.RunResumed):
            batch.wake_parent = self._state.waiting_parent
        return batch

    def _queue(self, batch: EventBatch, *, sync: bool) -> None:
        if not batch.rows or self._error:
            return
        if self._store.notifications.targets:
            batch.notifications = self._store.notifications.caused_by(batch.events, self._state)
        self._written = []
        committed = partial(self._committed, batch.rows[-1].seq, self._written)
        self._store.append(self._lease, batch, partial(self._context.run, committed), sync=sync)

    def _take_children_to_cancel(self) -> list[str]:
        taken, self._state.children_to_cancel = self._state.children_to_cancel, []
        return taken

    def _committed(
        self, seq: int, waiting: "list[asyncio.Future[None]]", operation: Operation
    ) -> None:
        if waiting is self._written:
            self._written = None
        for committed in waiting:
            if not committed.done():
                committed.set_result(None)
        if error := operation.error:
            self._error = self._error or (
                error if isinstance(error, JournalError) else JournalError(repr(error))
            )
        else:
            self._publish_up_to(seq)

    def _publish_up_to(self, seq: int) -> None:
        # A delta's `seq` is 0, so it is published as soon as the events before it are.
        while self._unannounced and self._unannounced[0].seq <= seq:
            event = self._unannounced.popleft()
            if self._publish:
                self._publish(event)
