"""Continues the runs that are due: interrupted, answered, expired or cancelled, with no owner."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from covey.journal.errors import Busy
from covey.runtime.manager import RunManager
from covey.runtime.run_options import resume_command
from covey.runtime.runner import Runner
from covey.types.errors import CoveyError
from covey.types.outcome import Outcome

logger = logging.getLogger("covey")
T = TypeVar("T")

LOCAL_SECONDS, CLUSTER_SECONDS = 3, 1


class Waker:
    """`recover` uses this once. A server and a worker `watch` for as long as they run."""

    def __init__(
        self,
        manager: RunManager,
        deps: Any,
        may_wake: Callable[[str], Awaitable[bool]] | None = None,
        on_error: Callable[[str, CoveyError], Awaitable[None]] | None = None,
    ) -> None:
        self._manager, self._services, self._deps = manager, manager.services, deps
        self._may_wake, self._on_error = may_wake, on_error

    async def recover(self) -> list[Outcome]:
        """Resume every due run, and wait for their outcomes."""
        due = await self._services.store.due()
        resumes = (self.attempt(run, self._resume(run, Runner.outcome)) for run in due)
        return [outcome for outcome in await asyncio.gather(*resumes) if outcome]

    def watch(self) -> "asyncio.Task[None]":
        """Wake due runs in the background until the task is cancelled."""
        self._services.store.serves = True
        return asyncio.create_task(self._watch())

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
        return None

    async def _watch(self) -> None:
        while True:
            try:
                await self._wake_due()
            except CoveyError as error:
                logger.warning("%s", error)
            await asyncio.sleep(CLUSTER_SECONDS if self._services.cluster else LOCAL_SECONDS)

    async def _wake_due(self) -> None:
        store = self._services.store
        if cluster := self._services.cluster:  # Temporal chooses the worker.
            await cluster.notify_overdue()
            return
        # A run that was stopped with Ctrl-C, and not with its server, is left to its user.
        for run in await store.due(served=True):
            if self._may_wake is None or await self._may_wake(run):
                await self.attempt(run, self._resume(run, Runner.in_background))

    async def _resume(self, run: str, wait: Callable[[Runner], Awaitable[T]]) -> T:
        command = resume_command(self._services, run, {"deps": self._deps})
        return await wait(self._manager.runner_for(command))
