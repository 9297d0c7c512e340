"""Does what has become due: fires schedules, continues runs and sends notifications."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from covey.journal import inbox
from covey.journal.errors import Busy
from covey.runtime.commands import Wake
from covey.runtime.config import RuntimeConfig
from covey.runtime.manager import RunManager
from covey.runtime.runner import Runner
from covey.runtime.schedules import Scheduler
from covey.runtime.triggers import due_times
from covey.types import events as ev
from covey.types.errors import CoveyError
from covey.types.outcome import Outcome

logger = logging.getLogger("covey")
T = TypeVar("T")

WATCH_SECONDS = 0.5
# A run that this process could not resume is left alone for this long, unless `may_wake` decides.
RETRY_SECONDS = 60


class Waker:
    """A run is due if it has no owner, and was interrupted or has an inbox item or a due timer."""

    def __init__(
        self,
        manager: RunManager,
        deps: Any,
        may_wake: Callable[[str], Awaitable[bool]] | None = None,
        on_error: Callable[[str, CoveyError], Awaitable[None]] | None = None,
    ) -> None:
        self._manager, self._services, self._deps = manager, manager.services, deps
        self._may_wake, self._on_error = may_wake or self._is_worth_trying, on_error
        self._scheduler = Scheduler(manager, deps)
        self._max_runs = manager.services.config.settings.server.max_runs
        self._failed_at: dict[str, float] = {}

    async def recover(self) -> list[Outcome]:
        """Resume every due run, and wait for their outcomes."""
        return await self._finish(await self._services.store.due())

    async def tick(self) -> list[Outcome]:
        """Do what is due now, and wait for the outcomes of the runs."""
        store = self._services.store
        was_watcher = store.is_watcher
        store.is_watcher = True  # If this process dies, the next tick goes on.
        try:
            due = await store.due(served=True)
            started = map(Runner.outcome, await self._scheduler.fire_due())
            fired, woken = await asyncio.gather(asyncio.gather(*started), self._finish(due))
        finally:
            store.is_watcher = was_watcher
        await self._services.notifier.deliver()
        return [*fired, *woken]

    def watch(self) -> "asyncio.Task[None]":
        """Do what is due in the background, until the task is cancelled."""
        self._services.store.is_watcher = True
        self._manager.watching.add(task := asyncio.create_task(self._watch()))
        task.add_done_callback(self._manager.watching.discard)
        return task

    async def attempt(self, run: str, resume: Awaitable[T]) -> T | None:
        """Await a resume that no caller has asked for. An error is logged, and gives None."""
        try:
            return await resume
        except Busy:  # Another process was quicker.
            pass
        except CoveyError as error:
            logger.warning("run %s was not recovered: %s", run, error)
            if self._on_error:
                await self._on_error(run, error)
            else:
                self._failed_at[run] = time.monotonic()
        return None

    async def _finish(self, runs: list[str]) -> list[Outcome]:
        outcomes: dict[str, Outcome | None] = {}
        left = iter(runs)

        async def work() -> None:
            for run in left:
                if self._manager.interruptions == interruptions:
                    outcomes[run] = await self.attempt(run, self._runner(run).outcome())

        interruptions = self._manager.interruptions
        await asyncio.gather(*(work() for _ in runs[: self._max_runs]))
        return [outcome for run in runs if (outcome := outcomes.get(run))]

    async def _watch(self) -> None:
        async with self._services.store.watchers.registered():
            while True:
                try:
                    await self._scheduler.fire_due()
                    await self._wake_due()
                except CoveyError as error:
                    logger.warning("%s", error)
                except Exception:  # One fault must not leave every later run asleep.
                    logger.exception("due runs could not be woken")
                self._services.notifier.deliver_soon()
                await asyncio.sleep(WATCH_SECONDS)

    async def _wake_due(self) -> None:
        if cluster := self._services.cluster:  # Temporal chooses the worker.
            await cluster.notify_overdue()
            return
        # A run that was stopped with Ctrl-C, and not with its server, is left to its user.
        for run in await self._services.store.due(served=True):
            if self._manager.load >= self._max_runs:
                return
            if await self._may_wake(run):
                await self.attempt(run, self._runner(run).in_background())

    async def _is_worth_trying(self, run: str) -> bool:
        if time.monotonic() < self._failed_at.get(run, -RETRY_SECONDS) + RETRY_SECONDS:
            return False
        self._failed_at.pop(run, None)
        return True

    def _runner(self, run: str) -> Runner:
        terms = ev.Terms(default_model=self._services.default_model())
        return self._manager.runner_for(Wake(id=run, terms=terms, deps=self._deps))


async def next_due(config: RuntimeConfig, after: float) -> float:
    """The first moment after `after` at which a wait or a schedule is due, or infinity."""
    schedules = (each for each in config.settings.triggers.values() if each.cron)
    moments = [next(due_times(each, after), None) for each in schedules]
    moments.append(await config.store.read(partial(inbox.next_deadline, after=after)))
    return min(filter(None, moments), default=math.inf)
