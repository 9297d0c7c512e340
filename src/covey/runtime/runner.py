"""Takes one run from "not ours" to an outcome: claims it, plays it, and lets go."""

import asyncio
import logging
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from covey.execution.timers import Timers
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
from covey.workflows.reject_if import judged

logger = logging.getLogger("covey")

POLL_SECONDS = 0.05


class NotQueued(ConfigError):
    pass


@dataclass(frozen=True, slots=True)
class RunCommand:
    id: str
    first_events: Sequence[ev.Event] = ()
    """What to create the run with, if it does not exist. The first is its `RunStarted`."""
    terms: ev.Terms = field(default_factory=ev.Terms)
    """What to change, if it does."""
    amendments: Amendments = field(default_factory=Amendments)
    last_event: int | None = None
    """Refuse to go on if the run has events after this one."""
    deps: Any = None
    answered: str | None = None
    """Go on only as far as this approval's answer has not been acted on."""
    patience: float = 0
    """How many seconds to wait for another owner to let go."""
    parent: Execution | None = None
    """The run that this one is a part of, if that is what drives it."""
    accounts: tuple[BudgetScope, ...] = ()
    """Those of the parent that it draws on, outermost first."""
    by: str | None = None
    rows: Iterable[object] | AsyncIterable[object] | None = None
    """A batch's, if they come from the caller and not from a file."""

    # On a cluster.
    here: bool = False
    """Play it in this process all the same."""
    queued: bool = False
    """A worker's order, which holds only while the run is the cluster's to take further."""
    only_follow: bool = False
    reopen: bool = False
    """Go on with it although it was cancelled."""
    attachments: Iterable[Mapping[str, str]] = ()
    """Texts for the worker to find in the journal, some at a time."""

    @property
    def started(self) -> ev.RunStarted | None:
        first = next(iter(self.first_events), None)
        return first if isinstance(first, ev.RunStarted) else None


@dataclass(frozen=True, slots=True)
class Rig:
    """What all the runs on one event loop are played with."""

    parts: RuntimeConfig
    host: RuntimeServices
    chain: Proceed
    bank: BudgetStore
    gates: PoolLimiters
    lingering: Timers = field(default_factory=Timers)
    """For events that nobody waits for."""


def require_same(first: ev.RunStarted, wanted: ev.RunStarted) -> None:
    """An id stands for one piece of work. Given with no task at all, it just resumes."""
    for key in ("agent", "task", "user", "session"):
        given = getattr(wanted, key)
        if given != getattr(first, key) and (given or (key == "user" and wanted.task)):
            raise Taken(
                f"run {first.run} exists with another {key}. Choose a new id, or go on with it: "
                f"covey resume {first.run}"
            )


def require_deps(started: ev.RunStarted, deps: Any) -> None:
    """Without them, approved tools would run on `None`, and their approvals would be used up."""
    if started.has_deps and deps is None:
        raise ConfigError(
            f"run {started.run} was started with deps, which are never stored. Go on with it in a "
            "process that has them: runtime.resume(run, deps=...), or runtime.recover(deps=...)."
        )


class Runner:
    def __init__(self, order: RunCommand, rig: Rig) -> None:
        self.id = order.id
        self.order = order
        self._rig, self._parts, self._host, self._store = rig, rig.parts, rig.host, rig.parts.store
        self._lease: Lease | None = None
        self._run: Execution | None = None
        self._refusal: Failure | None = None
        self._amendments = Amendments()
        self.interrupted = False
        self.waiters = 0
        self.subscribers: list[Subscriber] = []
        self.recorded = asyncio.Event()
        """Set once the run is in the journal and ours, or will not be."""
        # A task of its own, so that a caller who is cancelled cannot leave a lease behind.
        self.task = asyncio.create_task(self._drive())
        self.task.add_done_callback(lambda _: self.recorded.set())

    def interrupt(self) -> None:
        self.interrupted = True
        if self._run:
            self._run.interrupt()

    def read(self, all_mail: Mapping[str, InboxItems]) -> None:
        if self._run and self._lease and (mail := all_mail.get(self._lease.token)):
            if mail.cancel is not None:
                self._run.stop("cancelled", Failure("cancelled", mail.cancel))
            elif mail.damage:
                self._run.stop("failed", Failure.of(mail.damage))
            for id, answer in mail.answers.items():
                self._run.questions.deliver(id, answer)

    async def _drive(self) -> Outcome:
        try:
            if record := await self._create():
                ended = await self._own(record, None)
            else:
                self._lease = await self._claim()
                if self.order.queued and not self._lease:
                    raise NotQueued(f"run {self.id} has nothing for a worker to do")
                if self.order.amendments and not (self._lease or self.order.parent):
                    await self._refuse_amendments()
                ended = await self._resume() if self._lease else await self._last_ending()
        finally:
            await self._let_go()
        ended.outcome = await self._typed(ended.outcome)
        self._announce(masked(ended, self._parts.secrets), self._parts.subscribers)
        self._announce(ended, self.subscribers)  # A caller who streams gets the outcome from this.
        return ended.outcome

    async def _refuse_amendments(self) -> None:
        """Another process has the run, or the run has ended for good."""
        (info,) = await self._store.runs(Selection(ids=[self.id]))
        if info.status not in FINAL:
            raise Busy(f"run {self.id} is running. Keep or redo its steps once it has stopped.")
        if redo := self.order.amendments.redo:
            raise ConfigError(
                f"run {self.id} has ended for good: {info.status}. Start a new run from that step "
                f"with: covey fork {self.id} --from {redo[0]}"
            )

    async def _let_go(self) -> None:
        """Give up a lease that the run's last write did not."""
        if lease := self._lease:
            self._lease = None
            self._store.release(lease)
            await self._store.disown(lease)

    async def _create(self) -> RunState | None:
        events = list(self.order.first_events)
        if not events:
            return None
        record = RunState(events, forget=True)
        started, trace = record.started, None
        try:
            agent = self._host.agent(started.agent)
            if not self.order.parent:  # A batch has checked once for all its rows.
                preflight(self._host, agent, started.terms, started.task)
        except ConfigError:
            if not await self._store.runs(Selection(ids=[self.id])):
                raise
        else:
            if trace := self._trace(record):
                started.traceparent = trace.begin(traits_of(agent).kind)
            batch = batch_of(events)
            self._lease = await self._store.create(batch, changes_in(events))
        if self._lease is None:
            await self.require_same(started)
            return None
        if trace:
            self._feed(trace)
        self._publish(masked(started, self._parts.secrets))
        return record

    async def require_same(self, wanted: ev.RunStarted) -> None:
        require_same((await self._ends())[0], wanted)

    async def _claim(self) -> Lease | None:
        deadline = asyncio.get_running_loop().time() + self.order.patience
        while True:
            try:
                return await self._store.claim(self.id, queued=self.order.queued)
            except Busy:
                if self.interrupted or asyncio.get_running_loop().time() >= deadline:
                    raise
            await asyncio.sleep(POLL_SECONDS)

    async def _resume(self) -> ev.RunEnded:
        assert self._lease is not None
        events = await self._store.verified_events(self.id)
        record = RunState(events, forget=True)
        if self.order.last_event not in (None, record.seq):
            raise Taken(f"run {self.id} has gone on since you saw it. Look at it again first.")
        just_handed_over = self.order.queued and isinstance(
            events[-1], ev.RunStarted | ev.RunResumed
        )
        self._amendments = self.order.amendments.resolved(events)
        del events
        before, answered = record.outcome, self.order.answered
        acted_on = answered is not None and answered not in record.approvals
        if acted_on and before and before.status != "interrupted":
            return await self._last_ending()  # Going on would retry failures, unasked.
        terms = record.terms.amended(self.order.terms)
        if self.order.queued and record.terms.default_model:  # The caller's comes first.
            terms = record.terms
        mail = (await self._store.mail()).get(self._lease.token)
        if mail and mail.damage and mail.cancel is None:
            raise mail.damage
        try:
            if not (self.order.parent or (mail and mail.cancel is not None)):
                self._check_resumable(record, terms)
        except ConfigError as error:
            if not self.order.queued:
                raise
            self._refusal = Failure.of(error)  # Only the journal can tell whoever waits for it.
        if trace := self._trace(record):
            self._feed(trace)
        failed = before and before.status == "failed" and not record.started.origin
        if failed and mail and mail.cancel is not None:
            return await self._own(record, None)  # A resume would erase the steps' errors.
        return await self._own(
            record, None if just_handed_over and terms == record.terms else terms
        )

    def _trace(self, record: RunState) -> Trace | None:
        content = self._parts.env.get(CONTENT_VARIABLE, "").lower() in ("true", "span_only")
        return Trace(record, content=content, secrets=self._parts.secrets) if is_tracing() else None

    def _feed(self, trace: Trace) -> None:
        self.subscribers.append(trace)

    def _check_resumable(self, record: RunState, terms: ev.Terms) -> None:
        """Check the agent that was run, as it was recorded, but not those below: many are done."""
        if record.started.origin and not self._parts.settings.engine:
            raise ConfigError(f"run {self.id} is a part of a run on a cluster. Set `engine`.")
        if self.order.here or not self._parts.settings.engine:  # Or else a worker will check.
            require_deps(record.started, self.order.deps)
        definition = record.root.definition if record.root else None
        agent = self._host.agent(record.started.agent, definition)
        if isinstance(agent, ModelAgent):
            preflight(self._host, replace(agent, agents=()), terms)

    def _log(self, record: RunState, publish: Subscriber) -> RunWriter:
        assert self._lease is not None
        secrets, alarms = self._parts.secrets, self._rig.lingering
        return RunWriter(self._store, self._lease, record, secrets, publish, alarms)

    async def _own(self, record: RunState, resume_with: ev.Terms | None) -> ev.RunEnded:
        assert self._lease is not None
        log = self._log(record, self._publish)
        try:
            while True:
                if resume_with:
                    await self._record_resume(record, log, resume_with)
                self.recorded.set()
                read_mail = bool(self.order.queued or resume_with or record.outcome)
                try:
                    outcome = await self._pass(record, log, read_mail=read_mail)
                except Damaged as error:  # In its batch. Left open, it would be recovered for ever.
                    outcome = Outcome(self.id, "failed", None, Failure.of(error), record.top.usage)
                task = (record.top.notes or {}).get(SHOWN_TASK)
                ended = record.stamped(ev.RunEnded(outcome=outcome, task=task))
                if await log.end(ended):
                    self._store.release(self._lease)
                    self._lease = None
                    return ended
                resume_with = record.terms  # An answer came in while the run was being parked.
        except JournalError as error:
            failed = Outcome(self.id, "failed", None, Failure.of(error), record.top.usage)
            return record.stamped(ev.RunEnded(outcome=failed))
        finally:
            log.close()

    async def _record_resume(self, record: RunState, log: RunWriter, terms: ev.Terms) -> None:
        amendments, self._amendments = self._amendments, Amendments()
        for event in amendments.events(record, terms, self.order.by):
            log.append(record.stamped(event))
            record.apply(event)
        await log.flush()  # Whoever is told that it goes on must not read otherwise.

    async def _pass(self, record: RunState, log: RunWriter, *, read_mail: bool) -> Outcome:
        workspace = record.terms.workspace
        attendant = self._parts.attendant
        if self._lease and self._lease.yes:
            attendant = replace(attendant, yes=True)
        run = self._run = Execution(
            record,
            log,
            self._host,
            self._rig.chain,
            workspace=Path(workspace) if workspace else self._parts.workspace,
            attendant=attendant,
            deps=self.order.deps,
            shared=await parent_budgets(
                record, self.order.parent, self.order.accounts, self._parts
            ),
            bank=self._rig.bank,
            gates=self._rig.gates,
        )
        if self._refusal:
            run.stop("failed", self._refusal)
        if read_mail:
            self.read(await self._store.mail())
        if self.interrupted:
            run.stop("interrupted")
        if run.ending and record.terms.for_children:  # It will not get to count its children.
            count_child_usage(await self._store.family_usage(self.id), record.top, ())
        outcome = await run.play(self._root)
        if outcome.status == "cancelled" and (failed := record.outcome):
            run.top.note("cancelled", outcome.error and outcome.error.message)
            outcome = replace(outcome, result=failed.result, error=failed.error)
        if outcome.status in FINAL:
            forget_late_results(run)
        if outcome.status in FINAL or (record.root and record.root.finished):
            for approval in list(record.approvals.values()):
                run.questions.withdraw(approval)
        approvals = [*record.approvals.values(), *run.adopted_approvals]
        return replace(outcome, approvals=approvals, detours=list(record.detours))

    async def _root(self, top: Frame) -> Outcome:
        run = top.run
        started, root = run.record.started, run.record.root
        begun = root is not None and root.input is not None
        task = Task.from_json(root.input if root and begun else started.task)
        if started.session is not None:
            assert self._lease is not None
            while not await run.guarded(self._store.has_turn(self._lease)):  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            if not begun:
                task = replace(task, history=await run.guarded(self._history(top, started.session)))
        origin = started.origin
        outcome = await call_agent(
            top.child(started.agent),
            started.agent,
            task,
            check=False,
            timeout=origin.timeout if origin else None,
            retry=Retry.of(origin.retry, "retry") if origin and origin.retry else None,
        )
        terms = run.record.terms
        if outcome.status == "completed" and terms.reject_if and not terms.for_children:
            return judged(outcome, terms.reject_if, task, top)
        return outcome

    async def _history(self, top: Frame, session: str) -> tuple[Message, ...]:
        turns = await conversation.runs_of(self._store, session, top.run.record.started.user)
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
        if self.order.parent:
            return outcome
        if self._run:
            name = self._run.record.started.agent
        else:
            name = (await self._store.runs(Selection(ids=[self.id])))[0].agent
        agent = self._parts.registry.find(name)
        try:
            return with_type(outcome, agent) if agent else outcome
        except ValueError as error:
            logger.warning("run %s: the result no longer fits its type (%s)", self.id, error)
            return outcome

    def _publish(self, event: ev.Event) -> None:
        if subscribers := self._parts.subscribers + self.subscribers:
            self._announce(event, subscribers)

    def _announce(self, event: ev.Event, subscribers: Iterable[Subscriber]) -> None:
        for subscriber in tuple(subscribers):  # One may unsubscribe as it is called.
            try:
                subscriber(event)
            except Exception as error:
                logger.error("a subscriber failed: %s", self._parts.secrets.redact(repr(error)))
