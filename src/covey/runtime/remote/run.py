"""`RemoteRun`: records a run like a `Runner`, then follows it while a worker executes it."""

import asyncio
import contextlib
import logging
import time
from typing import Any

from typing_extensions import override

from covey.execution.run_state import RunState
from covey.execution.screening import for_streams
from covey.execution.waits import call_approver
from covey.journal.errors import Busy
from covey.journal.leases import Lease
from covey.journal.writer import batch_of
from covey.reports.tracing import RunTracer
from covey.runtime.commands import Command, Follow, Resume, RunChild, Start
from covey.runtime.runner import Runner, RunnerFor
from covey.runtime.services import RuntimeServices
from covey.types import events as ev
from covey.types.errors import ConfigError, Taken
from covey.types.outcome import Outcome, Status

logger = logging.getLogger("covey")

PROGRESS_SECONDS = 2
NO_WORKER_WARNING_SECONDS = 10


class RemoteRun(Runner):
    """An interruption only ends the following. The outcome then has the status `running`."""

    def __init__(self, command: Command, services: RuntimeServices, runner_for: RunnerFor) -> None:
        if command.deps is not None and not isinstance(command, RunChild):
            raise ConfigError("deps cannot travel to a cluster. Give them to each worker.")
        assert services.cluster is not None
        self._cluster = services.cluster
        self._interruption: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        super().__init__(command, services, runner_for)
        if self._is_child:
            self._cluster.track_child(self.task)

    @override
    def interrupt(self) -> None:
        self.interrupted = True
        if not self._interruption.done():
            self._interruption.set_result(None)

    @override
    async def _create(self) -> RunState | None:
        if isinstance(self.command, Start):
            # Otherwise a wrong address would leave a run behind.
            await self._cluster.scheduler.client()
        return await super()._create()

    @override
    async def _insert(self, events: list[ev.Event]) -> bool:
        """A batch's row has nothing more to store, so one write both creates and queues it."""
        first = events[0]
        assert isinstance(first, ev.RunStarted)
        if not self._is_child or len(events) > 1 or first.session is not None:
            return await super()._insert(events)
        served = self._store.is_watcher
        return await self._store.outbox.create(batch_of(events), served=served, yes=self._has_yes)

    @override
    def _attach_tracer(self, tracer: RunTracer) -> None:
        tracer.hand_over()

    @override
    async def _claim(self) -> Lease | None:
        command, terms = self.command, self.command.terms
        if isinstance(command, Follow):
            return None
        try:
            reopen = isinstance(command, RunChild) and command.reopen
            return await self._store.claim(self.id, reopen=reopen)
        except Busy:
            changes = terms.budget or terms.overrides or terms.model
            if changes and isinstance(command, Resume):
                raise
            return None

    @override
    async def _run_while_leased(self, state: RunState, resume_with: ev.Terms | None) -> ev.RunEnded:
        seen = state.seq
        if self._lease:
            await self._hand_over(self._lease, state, resume_with)
        if self._is_child:
            self._cluster.notify_soon(self.id)
        else:
            await self._cluster.notify([self.id])
        return await self._follow(seen)

    async def _hand_over(self, lease: Lease, state: RunState, resume_with: ev.Terms | None) -> None:
        command = self.command
        for texts in command.attachments if isinstance(command, Start | Resume) else ():
            await self._store.attach(lease, texts)
        if resume_with:
            writer = self._writer(state, None)  # `_follow` publishes the events.
            await self._record_resume(state, writer, resume_with)
        await self._store.outbox.hand_over(self.id, lease.token, yes=self._has_yes)
        self._store.release(lease)
        self._lease = None

    @property
    def _has_yes(self) -> bool:
        if isinstance(self.command, RunChild):
            return self.command.parent.waits.approver.yes
        return self._config.approver.yes

    @override
    async def _last_ending(self) -> ev.RunEnded:
        await self._release_lease()
        return await self._follow((await self._ends(verified=False))[1].seq)

    async def _follow(self, seen: int) -> ev.RunEnded:
        self.recorded.set()
        while True:
            seen, idle_at = await self._until_idle(seen)
            started, last = await self._ends()
            if idle_at == last.seq:
                # Its process, which was not a worker, has died.
                if not isinstance(last, ev.RunEnded):
                    return self._ending("interrupted")
                if not await self._will_continue(started, last.outcome):
                    return last
            if self.interrupted:
                return self._ending("running")

    def _ending(self, status: Status) -> ev.RunEnded:
        return ev.RunEnded(
            run=self.id, at=self._store.clock.now(), outcome=Outcome(self.id, status)
        )

    async def _until_idle(self, seen: int) -> tuple[int, int | None]:
        """Publish the run's events after `seen` until it stops. A child run's are not published.

        Returns the sequence numbers of the last event published, and of the event where it stopped.
        """
        is_child, since = self._is_child, time.monotonic()
        while not self.interrupted:
            change = self._cluster.watch(self.id, None if is_child else seen)
            timeout = None if is_child else PROGRESS_SECONDS
            await self._unless_interrupted(change, timeout)
            if change.cancel():
                since = await self._report_progress(since)
                continue
            if (queue_state := change.result()) is None:
                return seen, None
            for event in () if is_child else await self._store.events(self.id, seen):
                seen = event.seq
                if not isinstance(event, ev.RunEnded):
                    self._publish(for_streams(event))
            if queue_state.is_idle:
                return seen, queue_state.seq
        states = {} if is_child else await self._store.outbox.queue_states([self.id])
        queue_state = states.get(self.id)
        return seen, queue_state.seq if queue_state and queue_state.is_idle else None

    async def _unless_interrupted(
        self, work: "asyncio.Future[Any]", timeout: float | None = None
    ) -> None:
        await asyncio.wait(
            [work, self._interruption], timeout=timeout, return_when="FIRST_COMPLETED"
        )

    async def _report_progress(self, since: float) -> float:
        if self.interrupted:
            return since
        started, last = await self._ends(verified=False)
        if isinstance(last, ev.RunStarted | ev.RunResumed):
            if time.monotonic() > since + NO_WORKER_WARNING_SECONDS:
                logger.warning("run %s waits for a free worker. Is `covey worker` up?", self.id)
                return float("inf")
        elif total := started.terms.options.get("rows"):
            done, failed = await self._store.outbox.progress(self.id)
            self._publish(ev.Progress(run=self.id, done=done, total=total, failed=failed))
        return since

    async def _will_continue(self, started: ev.RunStarted, outcome: Outcome) -> bool:
        """Whether a question that the run waits on has been answered, in any process."""
        if outcome.status != "waiting" or self._is_child or started.terms.is_batch_or_evaluation:
            return False
        if await self._store.is_answered(outcome):
            return True
        callback = self._config.approver.callback
        for approval in outcome.approvals if callback else ():
            assert callback is not None
            asking = asyncio.ensure_future(call_approver(callback, approval, self._config.secrets))
            await self._unless_interrupted(asking)
            if not asking.cancel() and (answer := asking.result()):
                with contextlib.suppress(Taken):
                    await self._store.post(approval.id, answer)
                await self._cluster.notify_overdue()
                return True
        return False
