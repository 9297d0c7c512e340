"""`Runner`: acquires a run's lease, executes the run until it ends or waits, and releases it."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.agents.model import ModelAgent
from covey.execution.execution import Execution
from covey.execution.middleware.intent import forget_late_results
from covey.execution.protocols import traits_of
from covey.execution.run_state import RunState
from covey.execution.screening import SHOWN_TASK
from covey.execution.typed_results import with_type
from covey.execution.waits import Approver
from covey.journal.boards import Change
from covey.journal.codec import masked
from covey.journal.errors import Busy, Damaged
from covey.journal.inbox import BY_PARENT, FOR_ERASURE, InboxItems, can_continue
from covey.journal.leases import Lease
from covey.journal.listing import Selection
from covey.journal.writer import RunWriter, batch_of
from covey.reports.telemetry import is_tracing
from covey.runtime.amendments import Amendments
from covey.runtime.checks.preflight import preflight
from covey.runtime.commands import (
    ActOnAnswer,
    Cancel,
    Command,
    Resume,
    RunChild,
    RunQueued,
    Start,
    Wake,
    executes_here,
    first_events,
    require_deps,
    require_same,
)
from covey.runtime.execution_cache import MIN_EVENTS
from covey.runtime.next_turn import next_turn
from covey.runtime.parent_budgets import count_child_usage, parent_budgets
from covey.runtime.publisher import Publisher
from covey.runtime.root_step import call_root
from covey.runtime.services import RuntimeServices
from covey.runtime.undo import plan as undo_plan
from covey.system.collector import fewer_collections
from covey.types import events as ev
from covey.types.errors import ConfigError, CoveyError, Failure, JournalError, Taken
from covey.types.outcome import EXPIRED, FINAL, Outcome

if TYPE_CHECKING:
    from covey.reports.tracing import RunTracer

logger = logging.getLogger("covey")

POLL_SECONDS = 0.05
LONG_RUN = 1000
"""In events, all of which a resume keeps in memory."""


class NotQueued(ConfigError):
    pass


class Exists(Taken):
    """The run of a `Start` with `only_if_new` exists."""


class Runner:
    def __init__(
        self, command: Command, services: RuntimeServices, runner_for: "RunnerFor"
    ) -> None:
        sys.audit("covey.run", command.id)  # A crash test refuses to start real runs.
        self.id, self.command = command.id, command
        self._runner_for = runner_for
        self._services, self._config, self._store = services, services.config, services.store
        self._is_child = isinstance(command, RunChild)
        self._is_queued = isinstance(command, RunQueued)
        self._lease: Lease | None = None
        self._execution: Execution | None = None
        self._refusal: Failure | None = None
        self._amendments = Amendments()
        if isinstance(command, Resume | RunChild):
            self._amendments = command.amendments
        self._cancelled_by_parent = self._is_being_erased = self.interrupted = False
        self._is_cached = False
        """The execution now belongs to `ExecutionCache`."""
        self._code = services.execution_cache.code()
        self._is_expiring_waits = False
        self._inbox_items: InboxItems | None = None
        self._waiters = 0
        self._publish = Publisher(self._config)
        self.subscribers = self._publish.own
        self.recorded = asyncio.Event()
        """Set once the run is in the journal and leased, or has failed to start."""
        # A separate task, so that cancelling a caller cannot leave the lease held.
        self.task = asyncio.create_task(self._run_to_outcome())
        self.task.add_done_callback(lambda _: self.recorded.set())

    async def outcome(self) -> Outcome:
        async with self.waited_for():
            return await asyncio.shield(self.task)

    @property
    def is_ending(self) -> bool:
        """The runner has let go of its run, and will act on no further inbox item."""
        return self._execution is not None and self._lease is None

    @contextlib.asynccontextmanager
    async def waited_for(self) -> AsyncIterator[None]:
        """When the last caller who waits for the run leaves, the run is interrupted."""
        self._waiters += 1
        try:
            yield
        finally:
            self._waiters -= 1
            if not self._waiters and not self.task.done():
                self.interrupt()
                await asyncio.wait([self.task])

    async def in_background(self) -> None:
        """Return once the run is executing, or raise the error that kept it from starting."""
        self._waiters += 1  # Never decremented, so the run continues when other callers leave.
        await self.recorded.wait()
        if self.task.done():
            self.task.result()

    def interrupt(self) -> None:
        self.interrupted = True
        if self._execution and not self._is_cached:
            self._execution.interrupt()

    def read_inbox(self, by_lease: Mapping[str, InboxItems]) -> None:
        if self._is_expiring_waits:  # A poll could deliver a late answer before an earlier timer's.
            return
        if self._execution and self._lease and (items := by_lease.get(self._lease.token)):
            if items.cancel is not None:
                by_parent = self._cancelled_by_parent = items.cancel == BY_PARENT
                self._is_being_erased = items.cancel == FOR_ERASURE
                reason = "its step in the parent run was cancelled" if by_parent else items.cancel
                self._execution.stop("cancelled", Failure("cancelled", reason))
            elif items.damage:
                self._execution.stop("failed", Failure.of(items.damage))
            self._execution.steer(items.steering)
            for id, answer in items.answers.items():
                self._execution.waits.deliver(id, answer)

    async def check_inbox(self) -> None:
        """Act on new inbox items now, and not at the next poll."""
        if self._execution and (lease := self._lease):
            self.read_inbox({lease.token: await self._store.items_for(lease)})

    async def _run_to_outcome(self) -> Outcome:
        try:
            if state := await self._create():
                ended = await self._run_while_leased(state, None)
            elif isinstance(self.command, Start) and self.command.only_if_new:
                raise Exists(f"run {self.id} exists")
            else:
                self._lease = await self._claim()
                if self._is_queued and not self._lease:
                    raise NotQueued(f"run {self.id} has nothing for a worker to do")
                if self._amendments and not (self._lease or self._is_child):
                    await self._refuse_amendments()
                with fewer_collections() if self._is_long else contextlib.nullcontext():
                    ended = await self._resume() if self._lease else await self._last_ending()
        finally:
            if self._execution and not self._is_cached:
                await self._execution.close()
            await self._release_lease()
        self._services.notifier.deliver_soon()
        # A worker's caller follows the undo run, and a canceller may lack the project's code.
        if ended.outcome.undo and not (
            self.interrupted or isinstance(self.command, Cancel | RunQueued)
        ):
            await finish_undo(self._runner_for, ended.outcome.undo, self.command.deps)
        if (turn := ended.outcome.next_turn) and self._execution and not self._is_queued:
            await self._begin_next_turn(turn)
        ended.outcome = await self._typed(ended.outcome)
        self._publish.ending(ended)
        if self._execution and not self._is_cached:
            self._execution.state.close()
        return ended.outcome

    @property
    def _is_long(self) -> bool:
        return bool(
            self._lease and self._lease.head_at_claim and self._lease.head_at_claim[0] > LONG_RUN
        )

    async def _begin_next_turn(self, turn: str) -> None:
        """In the background. If this process stops first, the turn stays due."""
        if not self.interrupted:
            with contextlib.suppress(CoveyError):
                command = Wake(id=turn, terms=self.command.terms, deps=self.command.deps)
                await self._runner_for(command).in_background()

    async def _refuse_amendments(self) -> None:
        """Raise, since another process has the run or its status is final."""
        (info,) = await self._store.runs(Selection(ids=[self.id]))
        if info.status not in FINAL:
            raise Busy(f"run {self.id} is running. Keep or redo its steps once it has stopped.")
        if redo := self._amendments.redo:
            raise ConfigError(
                f"run {self.id} has ended for good: {info.status}. Start a new run from that step "
                f"with: covey fork {self.id} --from {redo[0]}"
            )

    async def _release_lease(self) -> None:
        """Release the lease, if the run's last write did not."""
        if lease := self._lease:
            self._lease = None
            self._store.release(lease)
            await self._store.disown(lease)

    async def _create(self) -> RunState | None:
        events = first_events(self.command)
        if not events:
            return None
        state = RunState(events, forget=True)
        started, tracer, is_new = state.started, None, False
        try:
            agent = self._services.agent(started.agent)
            if not self._is_child:  # A batch has run these checks once for all its rows.
                preflight(self._services, agent, started.terms, started.task)
        except ConfigError:
            if not await self._store.runs(Selection(ids=[self.id])):
                raise
        else:
            if tracer := self._tracer(state):
                started.traceparent = tracer.begin(traits_of(agent).kind)
            is_new = await self._insert(events)
        if not is_new:
            await self.require_same(started)
            return None
        if tracer:
            self._attach_tracer(tracer)
        self._publish(masked(started, self._config.secrets))
        return state

    async def _insert(self, events: list[ev.Event]) -> bool:
        """False if the run's id is taken."""
        self._lease = await self._store.create(batch_of(events), _board_of(events))
        return self._lease is not None

    async def require_same(self, wanted: ev.RunStarted) -> None:
        require_same((await self._ends())[0], wanted)

    async def _claim(self) -> Lease | None:
        deadline = asyncio.get_running_loop().time() + self.command.lease_timeout
        while True:
            try:
                return await self._store.claim(self.id, queued=self._is_queued)
            except Busy:
                if self.interrupted or asyncio.get_running_loop().time() >= deadline:
                    raise
            await asyncio.sleep(POLL_SECONDS)

    async def _resume(self) -> ev.RunEnded:
        assert self._lease is not None
        command = self.command
        if isinstance(command, RunChild) and command.answer:
            with contextlib.suppress(Taken):  # The wait has been withdrawn.
                await self._store.post(*command.answer)
        self._execution = await self._services.execution_cache.take(command, self._lease)
        events = [] if self._execution else await self._store.verified_events(self.id)
        state = self._execution.state if self._execution else RunState(events, forget=True)
        if isinstance(command, Resume) and command.last_event not in (None, state.seq):
            raise Taken(f"run {self.id} has gone on since you saw it. Look at it again first.")
        just_queued = self._is_queued and any(
            isinstance(last, ev.RunStarted | ev.RunResumed) for last in events[-1:]
        )
        self._amendments = self._amendments.resolved(events)
        has_ended = all(isinstance(last, ev.RunEnded) for last in events[-1:])
        del events
        before = state.outcome
        if before and has_ended and await self._stays_as_it_ended(state, before):
            if self._execution:
                await self._cache(self._execution, self._lease.head_at_claim)
            return await self._last_ending()
        terms = state.terms.amended(self.command.terms)
        if self._is_queued and state.terms.default_model:  # The submitter's default wins.
            terms = state.terms
        if terms.is_batch_or_evaluation and isinstance(command, Start | Resume):
            terms = replace(terms, batch_resumes=terms.batch_resumes + 1)
        items = await self._store.items_for(self._lease)
        is_cancelled = items.cancel is not None
        if items.damage and not is_cancelled:
            raise items.damage
        try:
            if not (self._is_child or is_cancelled):
                self._check_resumable(state, terms)
        except ConfigError as error:
            if not self._is_queued:
                raise
            # Recorded, since the submitter only sees the journal.
            self._refusal = Failure.of(error)
        if tracer := self._tracer(state):
            self._attach_tracer(tracer)
        if just_queued and not state.waits:  # No deadline can add an item, so one read is enough.
            self._inbox_items = items
        failed = before and before.status == "failed" and not state.started.origin
        # Before a failed run is cancelled, a recorded resume would erase its steps' errors.
        skips_resume_event = (failed and is_cancelled) or (just_queued and terms == state.terms)
        return await self._run_while_leased(state, None if skips_resume_event else terms)

    async def _stays_as_it_ended(self, state: RunState, before: Outcome) -> bool:
        """A resume would retry failures, so only a caller who asks for one gets one."""
        command = self.command
        if before.is_final:
            return not (isinstance(command, RunChild) and command.reopen)
        has_no_wait = isinstance(command, ActOnAnswer) and command.wait is None
        if (has_no_wait or isinstance(command, Wake)) and before.status == "waiting":
            assert self._lease is not None
            return not await self._store.read(partial(can_continue, number=self._lease.number))
        if isinstance(command, ActOnAnswer):
            return command.wait not in state.waits and before.status != "interrupted"
        return isinstance(command, Wake) and before.status == "failed"

    def _tracer(self, state: RunState) -> "RunTracer | None":
        if not is_tracing():
            return None
        from covey.reports.tracing import Capture, RunTracer

        return RunTracer(state, capture=Capture.of(self._config.env), secrets=self._config.secrets)

    def _attach_tracer(self, tracer: "RunTracer") -> None:
        """`RemoteRun` overrides this, since a worker records the spans."""
        self.subscribers.append(tracer)

    def _check_resumable(self, state: RunState, terms: ev.Terms) -> None:
        """Check the root agent as it was recorded. Skip its delegates, which may be done."""
        if state.started.origin and not self._config.settings.engine:
            raise ConfigError(f"run {self.id} is a part of a run on a cluster. Set `engine`.")
        if executes_here(self.command, has_cluster=bool(self._services.cluster)):
            require_deps(state.started, self.command.deps)  # Otherwise a worker checks.
        definition = state.root.definition if state.root else None
        agent = self._services.agent(state.started.agent, definition)
        if isinstance(agent, ModelAgent):
            preflight(self._services, replace(agent, agents=(), handoffs=()), terms)

    def _writer(self, state: RunState, publish: Publisher | None) -> RunWriter:
        assert self._lease is not None
        return RunWriter(self._store, self._lease, state, self._config.secrets, publish)

    async def _run_while_leased(self, state: RunState, resume_with: ev.Terms | None) -> ev.RunEnded:
        assert self._lease is not None
        writer = self._writer(state, self._publish)
        try:
            while True:
                if resume_with:
                    await self._record_resume(state, writer, resume_with)
                self.recorded.set()
                read_inbox = bool(self._is_queued or resume_with or state.outcome)
                try:
                    outcome = await self._execute_once(state, writer, read_inbox=read_inbox)
                # The parent batch is damaged. Left open, this run would be recovered for ever.
                except Damaged as error:
                    outcome = Outcome(self.id, "failed", None, Failure.of(error), state.top.usage)
                undo = await self._undo_run(state, writer, outcome)
                if ended := await self._end(state, writer, outcome, undo):
                    lease, self._lease = self._lease, None
                    self._store.release(lease)
                    if self._execution and self._execution.is_cached:
                        state.apply(replace(ended))
                        await self._cache(self._execution, lease.last_written)
                    return ended
                resume_with = state.terms  # An answer came while the run was being suspended.
        except JournalError as error:
            failed = Outcome(self.id, "failed", None, Failure.of(error), state.top.usage)
            return state.stamped(ev.RunEnded(outcome=failed), self._services.clock.now())
        finally:
            writer.close()

    async def _end(
        self, state: RunState, writer: RunWriter, outcome: Outcome, undo: ev.RunStarted | None
    ) -> ev.RunEnded | None:
        """Write the run's ending. None if it was to wait, but has an answer to act on."""
        while True:
            turn = next_turn(state, outcome, self._services.clock.now())
            outcome = replace(
                outcome, undo=undo.run if undo else None, next_turn=turn.run if turn else None
            )
            if await writer.end(ended := self._ended(state, outcome), undo or turn):
                return ended
            if outcome.status == "waiting":
                return None
            assert self._lease is not None
            for id, message in (await self._store.items_for(self._lease)).steering.items():
                if id not in state.steering_ids:
                    event = ev.Steered(id=id, text=message.data, by=message.by)
                    writer.append(state.stamped(event, self._services.clock.now()))
                    state.apply(event)

    async def _cache(self, execution: Execution, head: tuple[int, bytes] | None) -> None:
        self._is_cached = True
        await self._services.execution_cache.add(execution, head, self._code)

    async def _undo_run(
        self, state: RunState, writer: RunWriter, outcome: Outcome
    ) -> ev.RunStarted | None:
        """The first event of the run that is to undo this one, if this ending calls for that."""
        if self._is_being_erased or not undo_plan.may_begin_undo(state, outcome):
            return None
        await writer.flush()
        if outcome.status != "failed" and not await undo_plan.has_work(self._store, self.id):
            return None
        return undo_plan.undo_started(state.started, state.terms, self._services.clock.now())

    def _ended(self, state: RunState, outcome: Outcome) -> ev.RunEnded:
        ended = ev.RunEnded(outcome=outcome, task=(state.top.notes or {}).get(SHOWN_TASK))
        ended.batch_resumes = state.terms.batch_resumes
        ended.cancelled_by_parent = self._cancelled_by_parent and outcome.status == "cancelled"
        return state.stamped(ended, self._services.clock.now())

    async def _record_resume(self, state: RunState, writer: RunWriter, terms: ev.Terms) -> None:
        amendments, self._amendments = self._amendments, Amendments()
        by = self.command.by if isinstance(self.command, Start | Resume) else None
        for event in amendments.events(state, terms, by):
            writer.append(state.stamped(event, self._services.clock.now()))
            state.apply(event)
        await writer.flush()  # A caller who is told that the run resumed must read the same.

    async def _open_execution(self, state: RunState, writer: RunWriter) -> Execution:
        workspace, approver = state.terms.workspace, self._config.approver
        if self._lease and self._lease.yes:
            approver = replace(approver, yes=True)
        if state.terms.trial and state.terms.trial.is_scripted:
            approver = Approver()
        if self._execution and self._execution.can_reopen:
            self._execution.reopen(writer, approver)
            return self._execution
        if self._execution:
            await self._execution.close()
        budgets = await parent_budgets(state, self.command, self._config)
        is_shared = bool(budgets) or state.terms.is_batch_or_evaluation
        self._execution = Execution(
            state,
            writer,
            self._services,
            self._services.chain,
            workspace=Path(workspace) if workspace else self._config.workspace,
            approver=approver,
            deps=self.command.deps,
            parent_budgets=budgets,
            budget_store=self._services.budget_store(is_shared=is_shared),
            pool_limiters=self._services.pool_limiters,
        )
        return self._execution

    async def _execute_once(
        self, state: RunState, writer: RunWriter, *, read_inbox: bool
    ) -> Outcome:
        self._is_expiring_waits = read_inbox
        run = await self._open_execution(state, writer)
        if self._refusal:
            run.stop("failed", self._refusal)
        if read_inbox:
            await self._expire_waits(state)
            assert self._lease is not None
            items = self._inbox_items or await self._store.items_for(self._lease)
            self._inbox_items, self._is_expiring_waits = None, False
            self.read_inbox({self._lease.token: items})
        if self.interrupted:
            run.stop("interrupted")
        # A batch that is stopping does not total its children's usage itself.
        if run.ending and state.terms.is_batch_or_evaluation:
            count_child_usage(await self._store.child_usage(self.id), state.top, ())
        may_cache = state.seq >= MIN_EVENTS and state.started.parent is None
        outcome = await run.execute(
            partial(call_root, self._store, self._is_next_in_session), may_cache=may_cache
        )
        if outcome.status == "cancelled" and (failed := state.outcome):
            run.top.note("cancelled", outcome.error and outcome.error.message)
            outcome = replace(outcome, result=failed.result, error=failed.error)
        if outcome.status in FINAL:
            forget_late_results(run)
        if outcome.status in FINAL or (state.root and state.root.finished):
            for wait in list(state.waits.values()):
                run.waits.withdraw(state.step(wait.step))
        children = run.waiting_children
        return replace(
            outcome,
            approvals=[*state.approvals.values(), *(a for c in children for a in c.approvals)],
            waits=[*state.waits.values(), *(wait for c in children for wait in c.waits)],
            detours=list(state.detours),
        )

    async def _expire_waits(self, state: RunState) -> None:
        """Overdue waits get their answers first, so that all answers are read in order of time."""
        now = self._services.clock.now()
        overdue = (w.id for w in state.waits.values() if w.until is not None and w.until <= now)
        await asyncio.gather(*(self._store.post(id, EXPIRED) for id in overdue))

    async def _is_next_in_session(self) -> bool:
        assert self._lease is not None
        return await self._store.is_next_in_session(self._lease)

    async def _ends(self, *, verified: bool = True) -> tuple[ev.RunStarted, ev.Event]:
        if (ends := await self._store.ends(self.id, verified=verified)) is None:
            raise ConfigError(f"run {self.id} has just been erased")
        return ends

    async def _last_ending(self) -> ev.RunEnded:
        _, ended = await self._ends()
        assert isinstance(ended, ev.RunEnded)
        return ended

    async def _typed(self, outcome: Outcome) -> Outcome:
        if self._is_child:
            return outcome
        if self._execution:
            name = self._execution.state.started.agent
        else:
            name = (await self._store.runs(Selection(ids=[self.id])))[0].agent
        agent = self._config.registry.find(name)
        try:
            return with_type(outcome, agent) if agent else outcome
        except ValueError as error:
            logger.warning("run %s: the result no longer fits its type (%s)", self.id, error)
            return outcome


def _board_of(events: list[ev.Event]) -> Sequence[Change]:
    """Only a fork begins with events, and so with entries on its blackboard."""
    if len(events) == 1:
        return ()
    from covey.state.blackboard.operations import changes_in

    return changes_in(events)


RunnerFor = Callable[[Command], Runner]


async def finish_undo(runner_for: RunnerFor, undo: str, deps: Any) -> None:
    """Execute an undo run, unless it has ended or waits. It stays due if this process cannot."""
    try:
        await runner_for(ActOnAnswer(id=undo, deps=deps, wait=None)).outcome()
    except ConfigError as error:
        logger.warning("%s", error)
