"""Runs users' middleware. `before`, `after` and `on_error` are short forms of middleware."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any, Literal, TypedDict, Unpack, get_args, overload

from covey.execution import requests
from covey.execution.calls import (
    AgentCall,
    Call,
    Middleware,
    ModelCall,
    Proceed,
    compose,
    has_effects,
    is_leaf,
)
from covey.execution.context import frame_of
from covey.execution.middleware.record import input_of
from covey.execution.middleware.withholding import (
    copy_of,
    hide_task,
    record_verdict,
    release,
    show_task,
)
from covey.execution.protocols import traits_of
from covey.execution.screening import HOOKS_CHANGED_INPUT, HOOKS_SET_RESULT
from covey.execution.threads import resolved
from covey.types.errors import ConfigError, CoveyError, Rejected, unknown
from covey.types.events import Action, StepChanged
from covey.types.messages import Reply
from covey.types.shared import copy_input
from covey.types.task import Task
from covey.types.typed import exact_result, holds_instances
from covey.types.values import digest

Phase = Literal["before", "after", "on_error"]
Function = Callable[..., Any]


class Match(TypedDict, total=False):
    """Which calls a hook sees. All given conditions must hold; the first three are globs."""

    agent: str
    """A glob for the agent that is called, or that calls the model or the tool."""
    action: str
    """A glob for the kind of call, such as `agent`, `model` or `tool`."""
    tool: str
    """A glob for the tool's name."""
    when: Callable[[Call], object]
    """A predicate that gets the call."""
    priority: int
    """Hooks with a lower priority run first. The default is 0."""
    watch: bool
    """The hook only observes. What it returns is ignored, and no text waits for it."""


@dataclass(frozen=True, slots=True)
class Hook:
    phase: Phase
    function: Function
    agent: str = "*"
    action: str = "*"
    tool: str | None = None
    when: Callable[[Call], object] | None = None
    priority: int = 0
    watch: bool = False

    def __post_init__(self) -> None:
        if not any(fnmatchcase(action, self.action) for action in get_args(Action)):
            raise ConfigError(f"{self.phase}: {unknown('action', self.action, get_args(Action))}")

    async def __call__(self, call: Call, proceed: Proceed) -> Any:
        if not await self._matches(call):
            return await proceed(call)
        if self.phase == "before":
            changed = await self._call(call)
            if changed is not None and type(changed) is not type(call):
                raise TypeError("a `before` hook should return None or call.replace(...)")
            return await proceed(changed or call)
        if self.phase == "after":
            if not self.watch:
                frame = frame_of(call.ctx)
                frame.screened_by = frame
            result = await proceed(call)
            changed = await self._call(call, result)
            return result if changed is None else changed
        try:
            return await proceed(call)
        except Rejected:
            raise
        except Exception as error:
            if (fallback := await self._call(call, error)) is None:
                raise
            return fallback

    async def _call(self, *arguments: object) -> Any:
        returned = await resolved(self.function(*arguments))
        return None if self.watch else returned

    def matches_globs(self, call: Call) -> bool:
        if self.tool is not None and not (
            call.action == "tool" and fnmatchcase(call.name, self.tool)
        ):
            return False
        return fnmatchcase(call.agent, self.agent) and fnmatchcase(call.action, self.action)

    async def _matches(self, call: Call) -> bool:
        return self.matches_globs(call) and (
            self.when is None or bool(await resolved(self.when(call)))
        )


@dataclass(frozen=True, slots=True)
class _Decorator:
    phase: Phase

    @overload
    def __call__(self, function: Function, /, **match: Unpack[Match]) -> Hook: ...
    @overload
    def __call__(self, /, **match: Unpack[Match]) -> Callable[[Function], Hook]: ...
    def __call__(
        self, function: Function | None = None, /, **match: Unpack[Match]
    ) -> Hook | Callable[[Function], Hook]:
        """Make a function a hook, which sees the calls that match every given keyword.

        A `before` hook gets `call`, and may return `call.replace(...)`. An `after` hook gets
        `call, result`, and may return another result. An `on_error` hook gets `call, error`, and
        may return a fallback result.
        """
        if function is None:
            return lambda function: Hook(self.phase, function, **match)
        return Hook(self.phase, function, **match)


@dataclass(frozen=True, slots=True)
class Watcher:
    """A middleware that only observes, so that no text waits for it."""

    middleware: Middleware
    watch = True

    async def __call__(self, call: Call, proceed: Proceed) -> Any:
        results: list[Any] = []

        async def observed(_: Call) -> Any:
            results.append(await proceed(call))
            return results[-1]

        returned = await self.middleware(call, observed)
        return results[-1] if results else returned


def watching(middleware: Middleware) -> Middleware:
    return replace(middleware, watch=True) if isinstance(middleware, Hook) else Watcher(middleware)


before = _Decorator("before")
"""`function(call)` may return a changed call, or raise `Rejected` to abort."""
after = _Decorator("after")
"""`function(call, result)` may return another result."""
on_error = _Decorator("on_error")
"""`function(call, error)` may return a fallback. It is not called for a refusal."""


def hooks(given: Sequence[tuple[int, Middleware]]) -> Middleware:
    """One middleware that runs all of the user's. `given` has their priorities, and may change."""
    seen: list[tuple[int, Middleware]] = []
    ordered: list[Middleware] = []
    screens_all = False

    async def apply(call: Call, proceed: Proceed) -> Any:
        nonlocal seen, ordered, screens_all
        if seen != given:
            seen = list(given)
            ordered = [middleware for _, (_, middleware) in sorted(enumerate(given), key=_place)]
            screens_all = any(map(_can_change_any_result, ordered))
        frame = frame_of(call.ctx)
        if screens_all:
            frame.screened_by = frame
        frame.is_guarded |= any(_could_refuse(each, call) for each in ordered)
        frame.message_hooks = _message_hooks(ordered, call)
        passed_on = False
        returned: list[object] = []

        async def onward(changed: Call) -> Any:
            nonlocal passed_on
            if frame.refusal:
                raise frame.refusal
            if changed.action == "tool" and holds_instances(changed.arguments):
                changed = changed.replace(arguments=changed.tool.serialize(changed.arguments))
            _record_changes(call, changed)
            show_task(call, changed)
            passed_on = True
            result = await proceed(changed)
            returned[:] = [copy_of(result) if frame.screened_by is frame else result]
            return result

        try:
            result = await compose(_applying(ordered, call), onward)(call)
        except Exception:
            if returned:
                record_verdict(frame, withheld=True)
                _note_ending(call, ordered, made=True)
            elif not passed_on:
                hide_task(call)
                _note_ending(call, ordered, made=False)
            raise
        if frame.refusal:  # A middleware caught the refusal and returned a result.
            raise frame.refusal
        return _let_through(call, result, returned, ordered, made=passed_on)

    return lambda call, proceed: apply(call, proceed) if given else proceed(call)


def _applying(middleware: list[Middleware], call: Call) -> list[Middleware]:
    """A watcher must not report an effect that a protected trial only pretends to have."""
    trial = frame_of(call.ctx).run.state.terms.trial
    if trial and trial.is_protected and has_effects(call):
        return [each for each in middleware if not getattr(each, "watch", False)]
    return middleware


def _let_through(
    call: Call, result: Any, returned: list[object], middleware: Sequence[Middleware], *, made: bool
) -> Any:
    """`returned` has the call's own result, unless the call failed or was not made."""
    frame, is_changed = frame_of(call.ctx), not returned
    if frame.has_passed_hooks and returned:
        result = returned[0]
    elif isinstance(call, AgentCall):
        result = _typed_result(call, result)
    elif returned and isinstance(reply := returned[0], Reply) and isinstance(result, Reply):
        result = _without_old_citations(result, reply)
    if frame.screened_by is frame:
        passed = copy_of(result)
        is_changed = returned != [passed]
        release(frame, passed, changed=is_changed)
    if is_changed:
        _note_ending(call, middleware, made=made)
    return result


def _can_change_any_result(middleware: Middleware) -> bool:
    """A hook says for each call whether it applies. A middleware applies to all."""
    return not (isinstance(middleware, Hook) or getattr(middleware, "watch", False))


def veto(given: Sequence[tuple[int, Middleware]]) -> Callable[[Call], Awaitable[None]]:
    """Lets the `before` hooks refuse a call that a person has corrected, but not change it."""

    async def accept(_: Call) -> None:
        pass

    async def apply(call: Call) -> None:
        for _, (_, middleware) in sorted(enumerate(given), key=_place):
            if _is_guard(middleware):
                await middleware(call, accept)

    return apply


def _message_hooks(
    ordered: Sequence[Middleware], call: Call
) -> Callable[[Task], Awaitable[Task]] | None:
    return partial(_screen_message, ordered, call) if isinstance(call, AgentCall) else None


async def _screen_message(ordered: Sequence[Middleware], call: AgentCall, message: Task) -> Task:
    async def accept(changed: Call) -> Task:
        assert isinstance(changed, AgentCall)
        return changed.task

    guards = compose([*filter(_is_guard, ordered)], accept)
    screened: Task = await guards(call.replace(task=message))
    return screened


def _is_guard(middleware: Middleware) -> bool:
    return isinstance(middleware, Hook) and middleware.phase == "before" and not middleware.watch


def _could_refuse(middleware: Middleware, call: Call) -> bool:
    if isinstance(middleware, Hook):
        return _is_guard(middleware) and middleware.matches_globs(call)
    return _can_change_any_result(middleware)


def _typed_result(call: AgentCall, result: object) -> object:
    """A hook may answer for a typed agent with an instance, which must also arrive equal."""
    typed = traits_of(call.target).typed
    try:
        return exact_result(result, typed) if typed and holds_instances(result) else result
    except ValueError as error:
        message = f'the result that a hook gave for "{call.name}" cannot be used: {error}'
        raise CoveyError(message, kind="output") from None


def _without_old_citations(reply: Reply, original: Reply) -> Reply:
    """Citations belong to the original text, and could show what a hook took out of that text."""
    message, before = reply.message, original.message
    if message.text == before.text or message.citations is not before.citations:
        return reply
    return replace(reply, message=replace(message, citations=()))


def _place(entry: tuple[int, tuple[int, Middleware]]) -> tuple[int, int, int]:
    """Sorts by priority. `after` and `on_error` hooks that are to run first must be innermost."""
    index, (priority, middleware) = entry
    phase = middleware.phase if isinstance(middleware, Hook) else "before"
    layer = get_args(Phase).index(phase)
    return (layer, priority, index) if phase == "before" else (layer, -priority, -index)


def _record_changes(original: Call, call: Call) -> None:
    """Record what the hooks changed, so that the journal shows what really ran."""
    frame = frame_of(original.ctx)
    if isinstance(original, ModelCall) and isinstance(call, ModelCall):
        if call.request is not original.request:
            frame.emit(StepChanged(input=requests.edit(original.request, call.request)))
        return
    input = copy_input(input_of(call))
    # While an effect is in doubt, the journal must keep the arguments that it was started with.
    if input != frame.state.exact_input and not frame.state.in_doubt:
        frame.emit(StepChanged(input=input))
    if is_leaf(call) and input != frame.state.input:
        frame.note(HOOKS_CHANGED_INPUT, True)


def _note_ending(call: Call, middleware: Sequence[Middleware], *, made: bool) -> None:
    frame = frame_of(call.ctx)
    if is_leaf(call) and not frame.run.ending:
        frame.note(HOOKS_SET_RESULT, {"made": made, "code": code_digest(middleware, call)})


def code_digest(middleware: Iterable[Middleware], call: Call) -> str:
    """A digest of the source of whatever could change this call's result."""
    parts = []
    for each in middleware:
        if _can_change_any_result(each):
            parts.append(digest(_identity(each)))
        elif isinstance(each, Hook) and each.phase != "before" and each.matches_globs(call):
            parts += [digest([each.phase, *map(_identity, (each.function, each.when))])] * (
                not each.watch
            )
    return digest(sorted(parts))


def _identity(function: Any) -> list[Any]:
    """A function's source, and the texts and numbers that it was made with."""
    values: list[object] = []
    while isinstance(function, partial):
        values += [*function.args, *function.keywords.values()]
        function = function.func
    with suppress(ValueError):  # A variable is not set.
        values += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    code: Any = getattr(function, "__code__", None) or type(function)
    return [_source(code), *(repr(each) for each in values if isinstance(each, str | int | float))]


@lru_cache(1000)
def _source(code: Any) -> str:
    try:
        return "".join(inspect.getsource(code).split())
    except (OSError, TypeError):
        return ""
