"""`RunManager`: the runs that one event loop is executing or following."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from covey.journal.errors import Busy
from covey.runtime.commands import Command, Resume, RunChild, Start, executes_here, require_same
from covey.runtime.config import RuntimeConfig
from covey.runtime.runner import Runner
from covey.runtime.services import RuntimeServices
from covey.system.collector import THRESHOLD, fewer_collections
from covey.types.errors import JournalError, Taken
from covey.types.outcome import Outcome

INBOX_POLL_SECONDS = 0.1
MANY_RUNS = 50
# A run in flight has about 500 objects, and the runs may double before the threshold is set again.
THRESHOLD_PER_RUN = 1000


class RunManager:
    def __init__(self, config: RuntimeConfig) -> None:
        self.services = RuntimeServices(config, self.run_child)
        self.live: dict[str, Runner] = {}
        """The runs that this event loop is executing."""
        self._followed: dict[str, Runner] = {}
        self.parents: Counter[str] = Counter()
        """How many child runs each live run is waiting for."""
        self._on_capacity_change: Callable[[], object] = lambda: None
        self._inbox_poller: asyncio.Task[None] | None = None
        self._under_load = contextlib.ExitStack()
        self._threshold_load = 0
        """The load for which the garbage collector's threshold was raised, or 0."""
        self.interruptions = 0
        self.watching: set[asyncio.Task[None]] = set()
        """The tasks of `Waker.watch`."""

    def become_worker(self, slots: int, on_capacity_change: Callable[[], object]) -> None:
        """The callback is called when a run starts to wait for a child run or for a pool."""
        assert self.services.cluster is not None
        self.services.cluster.has_worker_here = True
        self.services.pool_limiters.limit(slots, on_capacity_change)
        self._on_capacity_change = on_capacity_change

    def runner_for(self, command: Command) -> Runner:
        """The run's runner, which is created if it has none here. On a cluster, a `RemoteRun`."""
        services = self.services
        is_remote = not executes_here(command, has_cluster=bool(services.cluster))
        runners = self._followed if is_remote else self.live
        if (runner := runners.get(command.id)) is None or runner.task.done():
            kind = _remote_run() if is_remote else Runner
            runner = runners[command.id] = kind(command, services, self.runner_for)
            if is_remote and services.config.detach and not isinstance(command, RunChild):
                runner.interrupt()
            runner.task.add_done_callback(lambda _: self._forget(runners, runner))
            self._adjust_collector()
        elif isinstance(command, Resume) and command.amendments and runner.command != command:
            raise Busy(f"run {command.id} is running. Keep or redo its steps once it has stopped.")
        if self.live and (self._inbox_poller is None or self._inbox_poller.done()):
            self._inbox_poller = asyncio.create_task(self._poll_inbox())
        return runner

    async def start(self, command: Start) -> Runner:
        """The runner of a new run. A live run with the same id must be the same work."""
        if (runner := self.runner_for(command)).command is not command:
            await runner.recorded.wait()
            if runner.task.done() and runner.task.exception():
                return self.runner_for(command)
            await runner.require_same(command.started)
        return runner

    async def start_if_new(self, command: Start) -> Runner | None:
        """Start a run in the background. None if its id is taken, whatever that run's state."""
        runner = self.runner_for(command := replace(command, only_if_new=True))
        if runner.command is not command:  # Its caller may yet fail to record the run.
            await runner.recorded.wait()
            failed = runner.task.done() and runner.task.exception()
            return await self.start_if_new(command) if failed else None
        try:
            await runner.in_background()
        except Taken:
            return None
        return runner

    async def run_child(self, command: RunChild) -> Outcome:
        run, runner = command.parent, self.runner_for(command)
        theirs = runner.command.started if isinstance(runner.command, Start | RunChild) else None
        if theirs and command.started:
            require_same(theirs, command.started)
        self.parents[run.id] += 1
        self._on_capacity_change()
        # Like an effect, a local child run gets a moment to stop on an interruption.
        run.effects += (is_here := self.services.cluster is None)
        try:
            return await run.journal_call(asyncio.shield(runner.task))
        finally:
            run.effects -= is_here
            self.parents[run.id] -= 1
            if not self.parents[run.id]:
                del self.parents[run.id]
            if run.suspending:
                run.top.notify()
            if not (runner.task.done() or runner.interrupted):
                runner.interrupt()
            if not is_here:  # Otherwise a cancellation could look for the child before it exists.
                await runner.recorded.wait()

    @property
    def load(self) -> int:
        """How many runs this event loop is executing or following."""
        return len(self.live) + len(self._followed)

    def interrupt(self) -> None:
        self.interruptions += 1
        for runner in self._runners():
            runner.interrupt()

    async def aclose(self) -> None:
        """Interrupt the live runs, which stay resumable, and close every connection."""
        for task in self.watching:
            task.cancel()
        for runner in self._runners():
            if not runner.interrupted:
                runner.interrupt()
        try:
            if self.load:
                await asyncio.wait([runner.task for runner in self._runners()])
            await asyncio.gather(*self.watching, return_exceptions=True)
            if self._inbox_poller:
                self._inbox_poller.cancel()
                await asyncio.wait([self._inbox_poller])
        finally:
            await self.services.aclose()

    def _runners(self) -> list[Runner]:
        return [*self.live.values(), *self._followed.values()]

    async def _poll_inbox(self) -> None:
        """Deliver answers and cancellations, which other processes leave in the inbox."""
        while self.live:
            await asyncio.sleep(INBOX_POLL_SECONDS)
            with contextlib.suppress(JournalError):  # The runs' own writes will report the error.
                items = await self.services.store.pending_items()
                for runner in self.live.values() if items else ():
                    runner.read_inbox(items)

    def _forget(self, runners: dict[str, Runner], runner: Runner) -> None:
        if runners.get(runner.id) is runner:
            del runners[runner.id]
        self._adjust_collector()

    def _adjust_collector(self) -> None:
        """Set the threshold again once the load has doubled, or has fallen below a quarter."""
        if self._threshold_load / 4 <= self.load < max(MANY_RUNS, 2 * self._threshold_load):
            return
        self._threshold_load = self.load if self.load >= MANY_RUNS else 0
        with self._under_load:  # The old threshold ends only when the new one holds.
            self._under_load = contextlib.ExitStack()
            if self._threshold_load:
                threshold = max(THRESHOLD, THRESHOLD_PER_RUN * self.load)
                self._under_load.enter_context(fewer_collections(threshold))


def _remote_run() -> type[Runner]:
    from covey.runtime.remote.run import RemoteRun

    return RemoteRun
