"""The Temporal activity that executes runs on a worker."""

import asyncio
import logging
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from covey.cluster.slots import WorkerSlots
from covey.cluster.workflow import ACTIVITY
from covey.journal.errors import Busy, Damaged
from covey.runtime.commands import RunQueued
from covey.runtime.manager import RunManager
from covey.runtime.runner import NotQueued
from covey.types import events as ev
from covey.types.errors import NotFound

logger = logging.getLogger("covey")

BUSY_SECONDS = 0.25
DRAIN_POLL_SECONDS = 0.05


class RunActivity:
    def __init__(
        self, manager: RunManager, slots: WorkerSlots, deps: Any, heartbeat: float
    ) -> None:
        self._manager, self._slots, self._deps, self._heartbeat = manager, slots, deps, heartbeat
        self._terms = ev.Terms(default_model=manager.services.default_model())
        self._tasks: set[asyncio.Task[bool]] = set()
        self._draining = False

    @activity.defn(name=ACTIVITY)
    async def advance(self, runs: list[str]) -> None:
        """The activity. If it raises, Temporal gives the same runs to any worker again.

        If Temporal gives up on the activity, the runs continue: either this worker still has their
        leases, or the journal stops them at their next write.
        """
        tasks = {asyncio.create_task(self._execute(run)) for run in runs}
        self._tasks |= tasks
        for task in tasks:
            task.add_done_callback(self._tasks.remove)
        await asyncio.sleep(0)  # Lets the tasks join the queue for slots.
        self._slots.on_chunk_queued()
        while (await asyncio.wait(tasks, timeout=self._heartbeat))[1]:
            activity.heartbeat()
        if left := sum(not task.result() for task in tasks):
            raise ApplicationError(
                f"{left} of {len(runs)} runs are left for another worker",
                next_retry_delay=timedelta(milliseconds=100) if self._draining else None,
                category=ApplicationErrorCategory.BENIGN,
            )

    async def drain(self, seconds: float, skip: asyncio.Event) -> None:
        """Give the runs `seconds` to end, or until `skip` is set. Then interrupt the rest."""
        self._draining, manager, loop = True, self._manager, asyncio.get_running_loop()
        deadline = loop.time() + seconds
        # A run that only waits for children loses nothing by moving to another worker at once.
        while manager.live.keys() - manager.parents and loop.time() < deadline:
            if skip.is_set():
                break
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        for runner in manager.live.values():
            runner.interrupt()
        await asyncio.gather(*self._tasks)

    async def _execute(self, run: str) -> bool:
        """Execute a run. Returns False if Temporal should try it again."""
        command = RunQueued(id=run, terms=self._terms, deps=self._deps)
        while True:
            try:
                async with self._slots.slot():
                    if self._draining:
                        return False
                    # An earlier wake-up has the run, and may miss what caused this wake-up.
                    if run in self._manager.live:
                        raise Busy(run)
                    outcome = await self._manager.runner_for(command).task
            except Busy:
                await asyncio.sleep(BUSY_SECONDS)
                continue
            except (NotQueued, NotFound):
                return True
            except Damaged as error:
                logger.warning("%s", error)
                await self._manager.services.store.outbox.set_aside(run)
                return True
            except Exception as error:
                problem = self._manager.services.secrets.redact(str(error))
                logger.warning("run %s is left for another try: %s", run, problem)
                return False
            if outcome.error and outcome.error.kind == "journal":
                logger.warning("%s", outcome.error)
                return False
            return outcome.status != "interrupted"
