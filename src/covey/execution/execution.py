"""One execution of a run: from its start or a resume until it ends or is suspended."""

import asyncio
import contextlib
import logging
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from covey.execution.budget_store import BudgetStore
from covey.execution.budgets import BudgetScope
from covey.execution.calls import Proceed
from covey.execution.cancelled import any_has_timers
from covey.execution.frame import Frame
from covey.execution.protocols import JournalWriter, PoolLimiters, Restriction, Services
from covey.execution.run_state import RunState
from covey.execution.scope import Scope
from covey.execution.step_state import StepState
from covey.execution.waits import Approver, Waits
from covey.types import events as ev
from covey.types.durations import MAX_LIFETIME
from covey.types.errors import Failure, JournalError
from covey.types.limits import Budget, Limits
from covey.types.outcome import Answer, Outcome, Status
from covey.types.schema import Options
from covey.types.values import plain

logger = logging.getLogger("covey")
T = TypeVar("T")
S = TypeVar("S", bound=Options)

# Turns of the event loop for which a run must stay idle, after the clock's `settle_seconds`.
SETTLE_TURNS = 20
# How long an interruption waits for running effects, so that their outcomes are known.
EFFECT_GRACE = 5.0
# How long cancelled code gets to clean up before it is reported as not stopped.
CANCEL_GRACE = 2.0


@dataclass(frozen=True, slots=True)
class Ending:
    status: Status
    error: Failure | None = None


class Execution:
    def __init__(
        self,
        state: RunState,
        writer: JournalWriter,
        services: Services,
        chain: Proceed,
        *,
        workspace: Path,
        approver: Approver,
        deps: Any = None,
        parent_budgets: tuple[BudgetScope, ...] = (),
        budget_store: BudgetStore | None = None,
        pool_limiters: PoolLimiters | None = None,
    ) -> None:
        self.id = state.started.run
        self.state = state
        self.writer = writer
        self.services, self.clock = services, services.clock
        self.chain = chain
        self.workspace = workspace
        self.deps = deps
        self.budget_store = budget_store or BudgetStore()
        self.pool_limiters = pool_limiters
        """None in a replay, where pools limit nothing."""
        own = ev.Terms() if state.terms.is_batch_or_evaluation else state.terms
        self.overrides = _checked(Limits, own.overrides)
        self.limits = _checked(Limits, own.limits).overlaid(self.overrides)
        self.waits = Waits(self, approver)
        if budget := _checked(Budget, state.terms.budget):
            parent_budgets += (BudgetScope(f"{self.id}/", budget, state.top),)
        self.top = Frame(self, Scope(self.limits, self.limits.depth, budgets=parent_budgets))
        if origin := state.started.origin:
            self.top.scope = replace(
                self.top.scope,
                depth=origin.depth,
                max_depth=origin.deepest,
                restrictions=tuple(Restriction(*each) for each in origin.restrictions),
                definitions=origin.definitions,
                in_conversation=False,
            )
        self.root_run = origin.home if origin else self.id
        self.session = origin.session if origin else state.started.session

        self.waiting_children: list[Outcome] = []
        """The outcomes of the child runs that this run waits for, while those wait themselves."""
        self.effects = 0
        """How many effects are running now."""
        self.suspending: Ending | None = None
        """Once set, no new step starts, and the run ends when the running steps have finished."""
        self.ending: Ending | None = None
        """Once set, the run's tasks are being cancelled, and their results are ignored."""
        self.has_moved_while_ending = False
        """Since `ending` was set, some code has tried to start a step or to record an event."""
        self.new_events: deque[ev.Event] | None = None
        """Once set, it gets each event too, for a reader that needs more than the state keeps."""
        self._task: asyncio.Future[Outcome] | None = None
        self._cached_frames: list[Frame] | None = None
        self._start_not_recorded: set[StepState] = set()
        """After `reopen`, the open steps that have had no event since."""
        self._loop = asyncio.get_running_loop()
        self._outbox: deque[ev.Published] = deque()

    def emit(self, event: ev.Event) -> None:
        if self._outbox:  # A step's messages are recorded before the step's end.
            self.send_messages()
        self._append(event)

    def steer(self, messages: Mapping[str, Answer]) -> None:
        """Record the steering messages from the inbox, for the next model turn to use."""
        for id, message in messages.items():
            if id not in self.state.steering_ids and not self.ending:
                self.emit(ev.Steered(id=id, text=message.data, by=message.by))

    def publish(self, message: ev.Published) -> None:
        """Any thread may call this. It does not wait for the loop, which may be waiting for it."""
        self._outbox.append(message)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.send_messages)

    def send_messages(self) -> None:
        while self._outbox:
            message = self._outbox.popleft()
            if self.ending:
                self.has_moved_while_ending = True
            elif message.key not in self.state.messages:
                self._append(message)

    def _append(self, event: ev.Event) -> None:
        if self._cached_frames is not None:  # From a task beside the waits. No writer is open.
            self.has_moved_while_ending = True
            raise asyncio.CancelledError
        if self._start_not_recorded and type(event) not in (ev.ApprovalAnswered, ev.WaitEnded):
            self._record_restarts(event)
        self.writer.append(self.state.stamped(event, self.clock.now()))
        self.state.apply(event)
        if self.new_events is not None:
            self.new_events.append(event)

    def flush(self, *, sync: bool = False) -> Awaitable[None]:
        return self.journal_call(self.writer.flush(sync=sync))

    async def journal_call(self, write: Awaitable[T]) -> T:
        """Await a journal call. If that fails the run stops, and no user code can prevent it."""
        try:
            return await write
        except JournalError as error:
            self.stop("failed", Failure.of(error))
            raise asyncio.CancelledError from error

    def stop(self, status: Status, error: Failure | None = None) -> None:
        """End the run now, and cancel its running steps."""
        self.ending = self.ending or Ending(status, error)
        self.top.notify()

    def interrupt(self) -> None:
        """End the run resumably, once no effect is running. A second call ends it at once."""
        if self.suspending and self.suspending.status == "interrupted":
            self.stop("interrupted")
        self.suspending = Ending("interrupted")
        asyncio.get_running_loop().call_later(EFFECT_GRACE, self.stop, "interrupted")
        self.top.notify()

    async def suspend_with_error(self, frame: Frame, failure: Failure) -> NoReturn:
        """Fail the run once the calls in flight have finished.

        This blocks instead of raising, so no retry, fallback or `except` can see it, and no step is
        recorded as failed: a resume continues from exactly here.
        """
        self.suspending = self.suspending or Ending("failed", failure)
        await self.block_forever(frame)

    async def block_forever(self, frame: Frame) -> NoReturn:
        with frame.waiting():
            while True:
                await asyncio.get_running_loop().create_future()

    async def execute(
        self, root: Callable[[Frame], Awaitable[Outcome]], *, may_cache: bool = False
    ) -> Outcome:
        """Call `root` and return the run's outcome. Every task that can be cancelled has ended.

        With `may_cache`, a run that only waits for answers keeps its tasks. It is then
        `is_cached`, and must be given to `reopen` and `execute` again, or else to `close`.
        """
        if (task := self._task) is None:
            task = self._task = asyncio.ensure_future(root(self.top))
            task.add_done_callback(lambda _: self.top.notify())
        elif not self.ending:
            self.waits.ask_approver_again()
        try:
            await self._watch(task)
        except asyncio.CancelledError:
            self.stop("interrupted")  # The event loop is shutting down.
        self.waits.close()
        if task.done() and not task.cancelled() and not self.ending:
            self.ending = Ending("completed")
            return replace(task.result(), usage=self.state.top.usage, step="")

        if task.done() and not self.ending:
            self.stop("failed", Failure("error", "a hook raised CancelledError"))
        ending = self.ending = self.ending or self.suspending or Ending("waiting")
        if may_cache and ending.status == "waiting" and not self.effects:
            frames = list(self.top.walk())
            if self._can_keep(frames):
                self._cached_frames = frames
                return Outcome(self.id, "waiting", usage=self.state.top.usage)
        work = next((frame.work_so_far() for frame in self.top.children), None)
        ending = await self._cancel_tasks(task, ending)
        if ending.status == "waiting" and not self.state.terms.is_batch_or_evaluation:
            work = None
        work = plain(work)
        return Outcome(self.id, ending.status, work, ending.error, self.state.top.usage)

    def _can_keep(self, frames: list[Frame]) -> bool:
        """Whether keeping the tasks is the same as starting over, which resets timeouts."""
        return not any_has_timers(frames) and all(
            not each.is_guarded if each.children else self.waits.is_only_waiting(each.state)
            for each in frames
        )

    @property
    def is_cached(self) -> bool:
        return self._cached_frames is not None

    @property
    def can_reopen(self) -> bool:
        """False if the run's own code has moved on meanwhile, as after a timeout of its own."""
        if self._cached_frames is None or self._task is None or self.has_moved_while_ending:
            return False
        return not (self._task.done() or any(frame.done for frame in self._cached_frames))

    def reopen(self, writer: JournalWriter, approver: Approver) -> None:
        """Go on after a `RunResumed`. Only the steps that move are recorded as started again."""
        frames, self._cached_frames, self.ending = self._cached_frames or [], None, None
        self.writer, self._start_not_recorded = writer, {frame.state for frame in frames}
        self.waits.reopen(approver)
        for frame in frames:
            if frame.timeout:
                frame.timeout.restart()

    def _record_restarts(self, event: ev.Event) -> None:
        """Subscribers must see a step and its ancestors start, before any other event of it."""
        step = self.state.step(event.step)
        if type(event) is ev.StepStarted:
            self._start_not_recorded.discard(step)
        open_steps = [each for each in step.lineage() if each in self._start_not_recorded]
        self._start_not_recorded.difference_update(open_steps)
        for each in reversed(open_steps):
            facts: Any = {"action": each.action, "name": each.name, "kind": each.kind}
            self._append(ev.StepStarted(step=each.key, digest=each.digest or "", **facts))

    async def close(self) -> None:
        """Cancel the tasks that are still kept, and let go of what refers back to this object.

        Memory in a reference cycle is freed only by a full collection, which a busy server seldom
        makes. Code that outlives the run has a frame, which keeps this object alive.
        """
        if self._task and self.ending and self.is_cached:
            self._cached_frames = None
            await self._cancel_tasks(self._task, self.ending)
        self._task = None
        self.top.run = self.waits.run = weakref.proxy(self)

    async def _watch(self, task: "asyncio.Future[Outcome]") -> None:
        while True:
            await self.top.until(lambda: self._is_over(task) or self._is_idle)
            if self._is_over(task):
                return
            seq = self.state.seq
            await asyncio.sleep(self.clock.settle_seconds)
            for _ in range(SETTLE_TURNS):
                await asyncio.sleep(0)
            if self._is_over(task):
                return
            if self._is_idle and seq == self.state.seq:
                if self.suspending or (soon := self.waits.short_wait_ends) is None:
                    return
                self.clock.idle_until(soon)
                await self.top.next_change()

    def _is_over(self, task: "asyncio.Future[Outcome]") -> bool:
        interrupted = (
            self.suspending and self.suspending.status == "interrupted" and not self.effects
        )
        return bool(task.done() or self.ending or interrupted)

    @property
    def _is_idle(self) -> bool:
        return self.top.blocked and bool(self.suspending or not self.waits.answer_pending)

    async def _cancel_tasks(self, task: "asyncio.Future[Outcome]", ending: Ending) -> Ending:
        frames = list(self.top.walk())
        for frame in frames:
            frame.suspended = bool(frame.children) and all(c.blocked for c in frame.children)
        task.cancel()
        await asyncio.wait([task], timeout=CANCEL_GRACE)
        if task.done() and not task.cancelled():
            task.exception()  # An error raised during the cancellation is ignored.

        threads = {thread.name for thread in threading.enumerate()}
        unstopped = sorted(
            frame.key
            for frame in frames
            if not frame.children
            and (not frame.done or f"{self.id}/{frame.state.unique_key}" in threads)
        )
        if unstopped:
            report = f"could not be stopped, and may still be running: {', '.join(unstopped)}"
            report = self.services.secrets.redact(report)
            logger.warning("run %s: %s", self.id, report)
            if ending.error:
                message = f"{ending.error.message}. These steps {report}"
                return replace(ending, error=Failure(ending.error.kind, message))
        return ending


def _checked(kind: type[S], terms: Mapping[str, Any]) -> S:
    return cast("S", _validated(kind, *terms.items()))


@lru_cache(100)
def _validated(kind: type[Options], *terms: tuple[str, Any]) -> Options:
    """Cached, since most runs of a runtime have the same settings."""
    given = dict(terms)
    if given.get("approval_timeout"):  # A journal of format 2 may hold any number here.
        given["approval_timeout"] = min(given["approval_timeout"], MAX_LIFETIME)
    return kind.of(given, kind.__name__.lower())
