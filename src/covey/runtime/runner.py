"""`Runner`: acquires a run's lease, executes the run until it ends or waits, and releases it."""

import asyncio
import logging
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

from covey.agents.model import ModelAgent
from covey.execution.budget_store import BudgetStore
from covey.execution.budgets import BudgetScope
from covey.execution.calls import Proceed
from covey.execution.context import call_agent, with_type
from covey.execution.execution import Execution
from covey.execution.frame import Frame
from covey.execution.middleware.intent import forget_late_results
from covey.execution.protocols import traits_of
from covey.execution.run_state import RunState
from covey.execution.screening import SHOWN_TASK
from covey.journal.codec import masked
from covey.journal.database import Damaged
from covey.journal.inbox import InboxItems
from covey.journal.listing import Selection
from covey.journal.store import Busy, Lease
from covey.journal.writer import RunWriter, batch_of
from covey.reports import conversation
from covey.reports.tracing import CONTENT_VARIABLE, Trace, is_tracing
from covey.runtime.amendments import Amendments
from covey.runtime.checks.preflight import preflight
from covey.runtime.config import RuntimeConfig, Subscriber
from covey.runtime.parent_budgets import count_child_usage, parent_budgets
from covey.runtime.pool_limiters import PoolLimiters
from covey.runtime.services import RuntimeServices
from covey.state.blackboard.operations import changes_in
from covey.types import events as ev
from covey.types.errors import ConfigError, Failure, JournalError, Taken
from covey.types.limits import Retry
from covey.types.messages import Message
from covey.types.outcome import FINAL, Outcome
from covey.types.task import Task
from covey.workflows.reject_if import apply_reject_if

logger = logging.getLogger("covey")

POLL_SECONDS = 0.05


class NotQueued(ConfigError):
    pass


@dataclass(frozen=True, slots=True)
class RunCommand:
    id: str
    first_events: Sequence[ev.Event] = ()
    """The events to create the run with, if it does not exist. The first is its `RunStarted`."""
    terms: ev.Terms = field(default_factory=ev.Terms)
    """The settings to change, if the run exists."""
    amendments: Amendments = field(default_factory=Amendments)
    _: KW_ONLY
    last_event: int | None = None
    """Refuse to resume if the run has events after this sequence number."""
    deps: Any = None
    answered: str | None = None
    """Resume only if the run has not yet acted on the answer to this approval."""
    lease_timeout: float = 0
    """How many seconds to wait for another process to release the lease."""
    parent: Execution | None = None
    """The parent run, if the parent is what starts or resumes this run."""
    budgets: tuple[BudgetScope, ...] = ()
    """The parent's budgets that this run draws on, outermost first."""
    by: str | None = None
    rows: Iterable[object] | AsyncIterable[object] | None = None
    """A batch's rows, if they come from the caller and not from a file."""

    # The fields from here on matter only on a cluster.
    here: bool = False
    """Execute the run in this process, and not on a worker."""
    queued: bool = False
    """A worker's command, which applies only while the run is queued for the cluster."""
    only_follow: bool = False
    reopen: bool = False
    """Resume the run although it was cancelled."""
    attachments: Iterable[Mapping[str, str]] = ()
    """Texts to store in the journal for the worker, in pages."""

    @property
    def started(self) -> ev.RunStarted | None:
        first = next(iter(self.first_events), None)
        return first if isinstance(first, ev.RunStarted) else None


@dataclass(frozen=True, slots=True)
class SharedResources:
    """What all runs on one event loop share."""

    config: RuntimeConfig
    services: RuntimeServices
    chain: Proceed
    budget_store: BudgetStore
    pool_limiters: PoolLimiters


def require_same(first: ev.RunStarted, wanted: ev.RunStarted) -> None:
    """An id belongs to one piece of work. The id with no task at all just resumes the run."""
    for key in ("agent", "task", "user", "session"):
        given = getattr(wanted, key)
        if given != getattr(first, key) and (given or (key == "user" and wanted.task)):
            raise Taken(
                f"run {first.run} exists with another {key}. Choose a new id, or go on with it: "
                f"covey resume {first.run}"
            )


def require_deps(started: ev.RunStarted, deps: Any) -> None:
    """Without `deps`, approved tools would run on `None`, and their approvals would be used up."""
    if started.has_deps and deps is None:
        raise ConfigError(
            f"run {started.run} was started with deps, which are never stored. Go on with it in a "
            "process that has them: runtime.resume(run, deps=...), or runtime.recover(deps=...)."
        )


class Runner:
    def __init__(self, command: RunCommand, shared: SharedResources) -> None:
        self.id = command.id
        self.command = command
        self._shared, self._config, self._services, self._store = (
            shared,
            shared.config,
            shared.services,
            shared.config.store,
        )
        self._lease: Lease | None = None
        self._execution: Execution | None = None
        self._refusal: Failure | None = None
        self._amendments = Amendments()
        self.interrupted = False
        self.waiters = 0
        self.subscribers: list[Subscriber] = []
        self.recorded = asyncio.Event()
        """Set once the run is in the journal and leased, or has failed to start."""
        # A separate task, so that cancelling a caller cannot leave the lease held.
        self.task = asyncio.create_task(self._run_to_outcome())
        self.task.add_done_callback(lambda _: self.recorded.set())

    def interrupt(self) -> None:
        self.interrupted = True
        if self._execution:
            self._execution.interrupt()

    def read_inbox(self, by_lease: Mapping[str, InboxItems]) -> None:
        if self._execution and self._lease and (items := by_lease.get(self._lease.token)):
            if items.cancel is not None:
                self._execution.stop("cancelled", Failure("cancelled", items.cancel))
            elif items.damage:
                self._execution.stop("failed", Failure.of(items.damage))
            for id, answer in items.answers.items():
                self._execution.waits.deliver(id, answer)

    async def _run_to_outcome(self) -> Outcome:
        try:
            if state := await self._create():
                ended = await self._run_while_leased(state, None)
            else:
                self._lease = await self._claim()
                if self.command.queued and not self._lease:
                    raise NotQueued(f"run {self.id} has nothing for a worker to do")
                if self.command.amendments and not (self._lease or self.command.parent):
                    await self._refuse_amendments()
                ended = await self._resume() if self._lease else await self._last_ending()
        finally:
            await self._release_lease()
        ended.outcome = await self._typed(ended.outcome)
        self._announce(masked(ended, self._config.secrets), self._config.subscribers)
        self._announce(ended, self.subscribers)  # A caller who streams gets the outcome from this.
        return ended.outcome

    async def _refuse_amendments(self) -> None:
        """Raise, since another process has the run or its status is final."""
        (info,) = await self._store.runs(Selection(ids=[self.id]))
        if info.status not in FINAL:
            raise Busy(f"run {self.id} is running. Keep or redo its steps once it has stopped.")
        if redo := self.command.amendments.redo:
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
        events = list(self.command.first_events)
        if not events:
            return None
        state = RunState(events, forget=True)
        started, trace = state.started, None
        try:
            agent = self._services.agent(started.agent)
            if not self.command.parent:  # A batch has run these checks once for all its rows.
                preflight(self._services, agent, started.terms, started.task)
        except ConfigError:
            if not await self._store.runs(Selection(ids=[self.id])):
                raise
        else:
            if trace := self._trace(state):
                started.traceparent = trace.begin(traits_of(agent).kind)
            batch = batch_of(events)
            self._lease = await self._store.create(batch, changes_in(events))
        if self._lease is None:
            await self.require_same(started)
            return None
        if trace:
            self._attach_trace(trace)
        self._publish(masked(started, self._config.secrets))
        return state

    async def require_same(self, wanted: ev.RunStarted) -> None:
        require_same((await self._ends())[0], wanted)

    async def _claim(self) -> Lease | None:
        deadline = asyncio.get_running_loop().time() + self.command.lease_timeout
        while True:
            try:
                return await self._store.claim(self.id, queued=self.command.queued)
            except Busy:
                if self.interrupted or asyncio.get_running_loop().time() >= deadline:
                    raise
            await asyncio.sleep(POLL_SECONDS)

    async def _resume(self) -> ev.RunEnded:
        assert self._lease is not None
        events = await self._store.verified_events(self.id)
        state = RunState(events, forget=True)
        if self.command.last_event not in (None, state.seq):
            raise Taken(f"run {self.id} has gone on since you saw it. Look at it again first.")
        just_handed_over = self.command.queued and isinstance(
            events[-1], ev.RunStarted | ev.RunResumed
        )
        self._amendments = self.command.amendments.resolved(events)
        del events
        before, answered = state.outcome, self.command.answered
        acted_on = answered is not None and answered not in state.approvals
        if acted_on and before and before.status != "interrupted":
            # Resuming would retry failures, which nobody asked for.
            return await self._last_ending()
        terms = state.terms.amended(self.command.terms)
        if self.command.queued and state.terms.default_model:  # The submitter's default wins.
            terms = state.terms
        items = (await self._store.pending_items()).get(self._lease.token)
        if items and items.damage and items.cancel is None:
            raise items.damage
        try:
            if not (self.command.parent or (items and items.cancel is not None)):
                self._check_resumable(state, terms)
        except ConfigError as error:
            if not self.command.queued:
                raise
            # Recorded, since the submitter only sees the journal.
            self._refusal = Failure.of(error)
        if trace := self._trace(state):
            self._attach_trace(trace)
        failed = before and before.status == "failed" and not state.started.origin
        if failed and items and items.cancel is not None:
            return await self._run_while_leased(
                state, None
            )  # A resume would erase the steps' errors.
        return await self._run_while_leased(
            state, None if just_handed_over and terms == state.terms else terms
        )

    def _trace(self, state: RunState) -> Trace | None:
        content = self._config.env.get(CONTENT_VARIABLE, "").lower() in ("true", "span_only")
        return Trace(state, content=content, secrets=self._config.secrets) if is_tracing() else None

    def _attach_trace(self, trace: Trace) -> None:
        self.subscribers.append(trace)

    def _check_resumable(self, state: RunState, terms: ev.Terms) -> None:
        """Check the root agent as it was recorded. Skip its delegates, which may be done."""
        if state.started.origin and not self._config.settings.engine:
            raise ConfigError(f"run {self.id} is a part of a run on a cluster. Set `engine`.")
        if self.command.here or not self._config.settings.engine:  # Otherwise a worker checks.
            require_deps(state.started, self.command.deps)
        definition = state.root.definition if state.root else None
        agent = self._services.agent(state.started.agent, definition)
        if isinstance(agent, ModelAgent):
            preflight(self._services, replace(agent, agents=()), terms)

    def _writer(self, state: RunState, publish: Subscriber) -> RunWriter:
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
                read_inbox = bool(self.command.queued or resume_with or state.outcome)
                try:
                    outcome = await self._execute_once(state, writer, read_inbox=read_inbox)
                # In the parent batch. An open run would be recovered for ever.
                except Damaged as error:
                    outcome = Outcome(self.id, "failed", None, Failure.of(error), state.top.usage)
                task = (state.top.notes or {}).get(SHOWN_TASK)
                ended = state.stamped(ev.RunEnded(outcome=outcome, task=task))
                if await writer.end(ended):
                    self._store.release(self._lease)
                    self._lease = None
                    return ended
                resume_with = state.terms  # An answer came while the run was being suspended.
        except JournalError as error:
            failed = Outcome(self.id, "failed", None, Failure.of(error), state.top.usage)
            return state.stamped(ev.RunEnded(outcome=failed))
        finally:
            writer.close()

    async def _record_resume(self, state: RunState, writer: RunWriter, terms: ev.Terms) -> None:
        amendments, self._amendments = self._amendments, Amendments()
        for event in amendments.events(state, terms, self.command.by):
            writer.append(state.stamped(event))
            state.apply(event)
        await writer.flush()  # A caller who is told that the run resumed must read the same.

    async def _execute_once(
        self, state: RunState, writer: RunWriter, *, read_inbox: bool
    ) -> Outcome:
        workspace = state.terms.workspace
        approver = self._config.approver
        if self._lease and self._lease.yes:
            approver = replace(approver, yes=True)
        run = self._execution = Execution(
            state,
            writer,
            self._services,
            self._shared.chain,
            workspace=Path(workspace) if workspace else self._config.workspace,
            approver=approver,
            deps=self.command.deps,
            shared=await parent_budgets(
                state, self.command.parent, self.command.budgets, self._config
            ),
            budget_store=self._shared.budget_store,
            pool_limiters=self._shared.pool_limiters,
        )
        if self._refusal:
            run.stop("failed", self._refusal)
        if read_inbox:
            self.read_inbox(await self._store.pending_items())
        if self.interrupted:
            run.stop("interrupted")
        # The batch will stop before it counts its children.
        if run.ending and state.terms.for_children:
            count_child_usage(await self._store.child_usage(self.id), state.top, ())
        outcome = await run.execute(self._root)
        if outcome.status == "cancelled" and (failed := state.outcome):
            run.top.note("cancelled", outcome.error and outcome.error.message)
            outcome = replace(outcome, result=failed.result, error=failed.error)
        if outcome.status in FINAL:
            forget_late_results(run)
        if outcome.status in FINAL or (state.root and state.root.finished):
            for approval in list(state.approvals.values()):
                run.waits.withdraw(approval)
        approvals = [*state.approvals.values(), *run.adopted_approvals]
        return replace(outcome, approvals=approvals, detours=list(state.detours))

    async def _root(self, top: Frame) -> Outcome:
        run = top.run
        started, root = run.state.started, run.state.root
        begun = root is not None and root.input is not None
        task = Task.from_json(root.input if root and begun else started.task)
        if started.session is not None:
            assert self._lease is not None
            while not await run.journal_call(self._store.has_turn(self._lease)):  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            if not begun:
                task = replace(
                    task, history=await run.journal_call(self._history(top, started.session))
                )
        origin = started.origin
        outcome = await call_agent(
            top.child(started.agent),
            started.agent,
            task,
            check=False,
            timeout=origin.timeout if origin else None,
            retry=Retry.of(origin.retry, "retry") if origin and origin.retry else None,
        )
        terms = run.state.terms
        if outcome.status == "completed" and terms.reject_if and not terms.for_children:
            return apply_reject_if(outcome, terms.reject_if, task, top)
        return outcome

    async def _history(self, top: Frame, session: str) -> tuple[Message, ...]:
        turns = await conversation.runs_of(self._store, session, top.run.state.started.user)
        earlier = turns[: [info.run for info in turns].index(self.id)]
        top.note(conversation.NOTE, conversation.fingerprint(earlier))
        messages, unknown = await conversation.history(self._store, earlier)
        if unknown:
            top.emit(ev.EffectsInherited(effects=unknown))
        return messages

    async def _ends(self, *, verified: bool = True) -> tuple[ev.RunStarted, ev.Event]:
        if (ends := await self._store.ends(self.id, verified=verified)) is None:
            raise ConfigError(f"run {self.id} has just been erased")
        return ends

    async def _last_ending(self) -> ev.RunEnded:
        _, ended = await self._ends()
        assert isinstance(ended, ev.RunEnded)
        return ended

    async def _typed(self, outcome: Outcome) -> Outcome:
        if self.command.parent:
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

    def _publish(self, event: ev.Event) -> None:
        self._announce(event, self._config.subscribers + self.subscribers)

    def _announce(self, event: ev.Event, subscribers: Iterable[Subscriber]) -> None:
        for subscriber in tuple(subscribers):  # A subscriber may unsubscribe during its call.
            try:
                subscriber(event)
            except Exception as error:
                logger.error("a subscriber failed: %s", self._config.secrets.redact(repr(error)))
