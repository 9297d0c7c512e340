"""`Frame`: an open step. Frames form a tree, which knows when all of its steps are waiting."""

import asyncio
import contextlib
import itertools
import re
import sys
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from covey.execution.replay_order import ReplayOrder
from covey.execution.scope import ALL_INPUTS, Scope
from covey.execution.screening import result_was_withheld
from covey.execution.step_state import StepState
from covey.types.errors import CoveyError, Failure, StepError, chain_of
from covey.types.events import Event, Noted, Tainted, TextDelta, Topic
from covey.types.taint import Source, StoredTaint, Taint, joined
from covey.types.values import Json, plain

if TYPE_CHECKING:
    from covey.execution.changes import NewStep
    from covey.execution.execution import Execution
    from covey.execution.protocols import Agent, PoolSlot
    from covey.execution.requests import Exchange
    from covey.types.task import Task

T = TypeVar("T")

# "/" joins keys and "#" numbers equal names, so neither may come from a name itself.
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "#": "%23"})
_STEP_AFTER_CALL = (
    'a hook cannot make the step "{}" after the call {} has ended. Make the step in a `before` '
    "hook, or in the tool or the agent itself. Or call its function directly, without `ctx`."
)
_RESERVED = re.compile("[%/#]")
_awaited_children: ContextVar[tuple[StepState, ...]] = ContextVar("awaited_children")


class Timeout(Protocol):
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def restart(self) -> None: ...


class Frame:
    """A frame is *blocked* while it waits, or while all its open children are blocked."""

    # Most steps never change these, so they are class attributes and cost a step nothing.
    blocked = done = False
    suspended = False
    """The run was stopped while this step waited only for children that were blocked."""
    pool_slot: "PoolSlot | None" = None
    """The pool slot that this step acquired itself. It is released while the step is blocked."""
    has_suppressed_text = False
    """Text was withheld from the stream, so the result is streamed once the hooks accept it."""
    awaits_cancellation = False
    """An earlier execution cancelled this step, and its caller is expected to do so again."""
    has_passed_hooks = False
    """The result is one that an earlier run recorded, so the hooks must not change it again."""
    is_guarded = False
    """A hook or a guard could refuse this call on a resume, so a resume must make it again."""
    keep_on_change = False
    """The call was made with `on_change="keep"`."""
    inputs = ALL_INPUTS
    new_key: str | None = None
    """The key that the call asked for, if the call was matched with a step of another key."""
    renamed = False
    """The call was matched with a recorded step of another name."""
    beside_failure = False
    """See `StepStarted.beside_failure`."""
    _tasks_beside_failure: "set[asyncio.Task[object]] | None" = None
    last_reached_seq = 0
    """The `first_seq` of the latest recorded child that this attempt has reached."""
    match_wait_expired = False
    """Other tasks have had enough time to reach the children in `unreached`."""
    _outer_error: BaseException | None = None
    _cleanup_steps: tuple[tuple[BaseException, str], ...] = ()
    _streamed = ("", "")
    """The tails of the streamed text and thinking, in which a secret may have begun."""
    _accepting, _waits, _blocked_children = True, 0, 0
    task: "asyncio.Task[object] | None" = None

    partial: Json = None
    """The step's own work so far, which is its result if it fails or is stopped."""
    refusal: CoveyError | None = None
    """Once set, the step fails with this error, even if a user's middleware catches it."""
    effect_returned = False
    """The effect's outcome is known, although the step's end is not recorded yet."""
    timeout: Timeout | None = None
    """The step's timeout, which is paused while the frame is blocked."""
    last_exchange: "Exchange | None" = None
    """The latest model call among the children. The next is recorded as its continuation."""
    message_hooks: "Callable[[Task], Awaitable[Task]] | None" = None
    """Runs this agent's `before` hooks on a message, as if the message were the agent's task."""

    def __init__(
        self, run: "Execution", scope: Scope, parent: "Frame | None" = None, name: str = ""
    ) -> None:
        self.run = run
        self.parent = parent
        self.name = name
        self.key: str = f"{parent.key}/{name}" if parent and parent.key else name
        self.state = run.state.step(self.key)
        self.scope = scope
        self.screened_by: Frame | None = parent.screened_by if parent else None
        """The nearest step, this one included, whose result a hook can still change or refuse."""

        self.children: set[Frame] = set()
        self.unhandled: list[str] = []
        """The children that failed or were cancelled since the last child was started."""
        self.unreached: dict[str, StepState] = {}
        """The recorded children that this attempt has not asked for yet, by name."""
        self._shared_results: dict[str, Any] = {}
        self._names: dict[str, Iterator[int]] = {}
        self._permits: list[asyncio.Semaphore] = []
        self._watchers: list[asyncio.Future[None]] = []

    @property
    def in_doubt(self) -> bool:
        """Whether the step's effect has begun, and its outcome is unknown."""
        return self.state.in_doubt and not self.effect_returned

    @cached_property
    def _sharing(self) -> asyncio.Lock:
        return asyncio.Lock()

    @cached_property
    def unmatched(self) -> "list[NewStep]":
        """Calls with new keys that wait to be matched with the children in `unreached`."""
        return []

    @cached_property
    def replay_order(self) -> ReplayOrder:
        return ReplayOrder()

    def child(self, name: str) -> "Frame":
        """A frame for the next step called `name`. It counts as open once entered."""
        if not self._accepting or self.done or self.run.ending:
            if asyncio.current_task() is self.task and not (self.done or self.run.ending):
                # The run fails and not only the call, since a model would make the call again.
                message = _STEP_AFTER_CALL.format(name, self.key)
                self.run.stop(
                    "failed", Failure("config", self.run.services.secrets.redact(message))
                )
            # The calling task has outlived its step.
            self.run.has_moved_while_ending |= bool(self.run.ending)
            raise asyncio.CancelledError
        self.unhandled.clear()
        self._release_permits()
        if _RESERVED.search(name):
            name = name.translate(_ESCAPES)
        return self.reach(self.numbered(name or "%"))

    def reach(self, name: str) -> "Frame":
        """A frame for the child whose key ends in exactly this name."""
        child = Frame(self.run, self.scope, self, name)
        if self._tasks_beside_failure:
            child.beside_failure = asyncio.current_task() in self._tasks_beside_failure
        if self.unreached.pop(name, None):
            self.last_reached_seq = max(self.last_reached_seq, child.state.first_seq)
        if (error := sys.exception()) and error is not self._outer_error:
            self._cleanup_steps += ((error, child.key),)
        return child

    def find_agent(self, wanted: "Agent | str", definition: str | None = None) -> "Agent":
        """The agent as `definition` describes it, or else as an enclosing workflow recorded it."""
        if definition is None and isinstance(wanted, str):
            definition = self.scope.definitions.get(wanted)
        return self.run.services.agent(wanted, definition)

    async def once(self, name: str, make_step: Callable[[], Awaitable[T]]) -> T:
        """Make a child step once in this attempt, and give every caller the same result."""
        async with self._sharing:
            if name not in self._shared_results:
                self._shared_results[name] = await make_step()
        return cast("T", self._shared_results[name])

    async def screen_message(self, message: "Task") -> "Task":
        """A user's later message must pass the hooks that the first one passed on its way here."""
        if self.parent:
            message = await self.parent.screen_message(message)
        return await self.message_hooks(message) if self.message_hooks else message

    def numbered(self, name: str) -> str:
        """`name`, with a number if this attempt has used the name before. Thread-safe."""
        count = next(self._names.setdefault(name, itertools.count(1)))
        return name if count == 1 else f"{name}#{count}"

    def __enter__(self) -> None:
        assert self.parent is not None
        self.task = asyncio.current_task()
        self.parent.children.add(self)
        self.parent._update()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self.parent is not None
        self.done = True
        if kind is not None:
            self.parent.unhandled.append(self.key)
            self.parent._note_failure_in(self.task)
        if self.parent.unreached and self.state.first_seq < self.state.restarted_seq:
            _awaited_children.set((*_awaited_children.get(()), self.state))
        self.task = None
        self.parent.children.remove(self)
        self.parent._blocked_children -= self.blocked
        self.parent._update()

    def _note_failure_in(self, task: "asyncio.Task[object] | None") -> None:
        """Tasks that run beside a failed child, as those of a `gather` do, never see its error."""
        if self.state.is_user_code:
            if self._tasks_beside_failure is None:
                self._tasks_beside_failure = asyncio.all_tasks() - {self.task}
            self._tasks_beside_failure -= {task}

    @property
    def awaited_children(self) -> tuple[StepState, ...]:
        """The children that an earlier execution left open, and this task has since awaited.

        In `gather(ask_then_pay(), pay())`, the second payment began while the first task's question
        was open. So it belongs to another task, and is not matched with the first task's payment.
        """
        return tuple(each for each in _awaited_children.get(()) if each.parent is self.state)

    def emit(self, event: Event) -> None:
        event.step = self.key
        self.run.emit(event)

    def announce(self, event: Event) -> None:
        """Pass an event to subscribers without recording it."""
        event.run, event.step, event.at = self.run.id, self.key, self.run.clock.now()
        if isinstance(event, TextDelta):
            event.for_user = self.scope.speaks_to_user and not event.thinking
            if self.scope.has_output_schema and not (event.for_user or event.thinking):
                return  # Such as a router's choice.
            if self.screened_by:
                self.screened_by.has_suppressed_text = True
                return
            secrets, (text, thinking) = self.run.services.secrets, self._streamed
            if event.thinking:
                event.text, thinking = secrets.redact_piece(thinking, event.text)
            else:
                event.text, text = secrets.redact_piece(text, event.text)
            self._streamed = text, thinking
        self.run.writer.announce(event)

    @property
    def full_key(self) -> str:
        """The step's name among all runs: `RUN/STEP`."""
        return f"{self.run.id}/{self.key}"

    def read_source(self, name: str, subject: str = "", fields: tuple[str, ...] = ()) -> None:
        """Record that the step's result, or these fields of it, came from an untrusted source."""
        subject = self.run.services.secrets.redact(subject)
        taint = Taint((Source(name, subject, self.full_key),))
        self.emit(Tainted(taint=taint, subject=subject, fields=fields))

    def read_stored(self, stored: Collection[StoredTaint]) -> None:
        """Record that the step's result has values which other steps had stored."""
        if stored:
            writers = tuple(dict.fromkeys(each.writer for each in stored))
            taint = joined(each.taint for each in stored)
            self.emit(Tainted(taint=taint, writers=writers))

    def note(self, name: str, data: Json, topic: Topic = "") -> Json:
        """Record `data` once, and return what was first recorded under `name`."""
        if name not in (self.state.notes or ()):
            self.emit(Noted(name=name, data=plain(data), topic=topic))
        assert self.state.notes is not None
        return self.state.notes[name]

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._release_permits()
        self._waits += 1
        self._update()
        try:
            yield
        finally:
            self._waits -= 1
            self._update()

    def permit(self, permits: asyncio.Semaphore) -> "_Permit":
        """Hold a permit while working. It is released when the step waits or starts a child."""
        return _Permit(self._permits, permits)

    def _release_permits(self) -> None:
        while self._permits:
            self._permits.pop().release()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`, checking whenever a child opens, ends, blocks or unblocks."""
        while not condition():
            await self.next_change()

    def next_change(self) -> "asyncio.Future[None]":
        self._watchers.append(changed := asyncio.get_running_loop().create_future())
        return changed

    def notify(self) -> None:
        watchers, self._watchers = self._watchers, []
        for changed in watchers:
            if not changed.done():
                changed.set_result(None)

    def _update(self) -> None:
        all_blocked = bool(self.children) and self._blocked_children == len(self.children)
        blocked = bool(self._waits) or all_blocked
        if blocked != self.blocked and not self.done:
            self.blocked = blocked
            if blocked and self.pool_slot:
                self.pool_slot.release()
            if self.timeout:
                (self.timeout.pause if blocked else self.timeout.resume)()
            if self.parent:
                self.parent._blocked_children += 1 if blocked else -1
                self.parent._update()
        if self._watchers:
            self.notify()

    def walk(self) -> Iterator["Frame"]:
        for child in self.children:
            yield child
            yield from child.walk()

    def begin_attempt(self) -> None:
        """Reset the counters, so that this attempt gives its children the same keys as the last."""
        self._names.clear()
        self._shared_results.clear()
        self.unhandled.clear()
        self.last_exchange = None
        self._accepting = True
        self._outer_error = sys.exception()
        self._cleanup_steps, self._tasks_beside_failure = (), None
        if self.state.children:
            self.unreached = dict(self.state.children)
            self.last_reached_seq, self.match_wait_expired = 0, False

    async def let_children_finish(self) -> None:
        """After one child has failed, wait for its siblings: they are already paid for."""
        self._accepting = False
        await self.until(lambda: not self.children or self.blocked)

    async def end_attempt(self) -> None:
        """Cancel the open children and wait for them. No step outlives its parent."""
        self._accepting = False
        for child in self.children:
            # A second cancellation would cut short the clean-up that the first began.
            if child.task and not child.task.cancelling():
                child.task.cancel()
        if self.children:
            await self.until(lambda: not self.children)

    def causes(self, error: BaseException) -> tuple[str, ...]:
        """The children to reopen if this step is tried again after `error`."""
        chained = (each.step for each in chain_of(error) if isinstance(each, StepError))
        own = [key for key in chained if key and key.rpartition("/")[0] == self.key]
        return tuple(dict.fromkeys([*own, *self.unhandled]))

    def cleanup_steps(self, error: BaseException) -> tuple[str, ...]:
        """The children that were started in an `except` or a `finally` while `error` propagated."""
        chain = {*map(id, chain_of(error))} if self._cleanup_steps else ()
        return tuple(key for handled, key in self._cleanup_steps if id(handled) in chain)

    def replace_error(self, error: BaseException, replacement: BaseException) -> None:
        """Give `replacement`, which has no chain, the `causes` and `cleanup_steps` of `error`."""
        self.unhandled = list(self.causes(error))
        self._cleanup_steps = tuple((replacement, key) for key in self.cleanup_steps(error))

    def handled(self, error: StepError) -> None:
        """Mark a child's failure as handled, so that a resume does not retry that child."""
        self.unhandled = [key for key in self.unhandled if key != error.step]

    def visible_partial(self, partial: Json) -> Json:
        """Hide unfinished text, since the hooks that check the finished answer never saw it."""
        return None if self.screened_by and isinstance(partial, str) else partial

    def work_so_far(self) -> Json:
        """The partial result if the step ends now: its own, or else the results of its agents."""
        if result_was_withheld(self.state):
            return None
        if self.partial not in (None, {}):
            return self.visible_partial(self.partial)
        results = {
            name: child.value
            for name, child in self.state.children.items()
            if child.action == "agent" and child.value not in (None, {})
        }
        for child in self.children:
            if child.state.action == "agent" and (work := child.work_so_far()) is not None:
                results[child.name] = work
        return results or None


@dataclass(slots=True)
class _Permit:
    held: list[asyncio.Semaphore]
    permits: asyncio.Semaphore

    async def __aenter__(self) -> None:
        await self.permits.acquire()
        self.held.append(self.permits)

    async def __aexit__(self, *_: object) -> None:
        if self.permits in self.held:
            self.held.remove(self.permits)
            self.permits.release()
