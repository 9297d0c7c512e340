"""One execution in a crash test: the middleware that answers its calls, and what they noticed."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

from covey.execution.calls import (
    Call,
    Middleware,
    ModelCall,
    Proceed,
    compose,
    has_effects,
    is_leaf,
)
from covey.execution.cancelled import until_cancelled_again
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.middleware.hooks import hooks
from covey.execution.middleware.perform import perform
from covey.execution.middleware.record import in_recorded_order, record
from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.runtime.crashtest.findings import Finding, Kind, Line, await_stack
from covey.runtime.crashtest.writes import WriteWatch, unwatched
from covey.runtime.evaluation.recorded import STUB
from covey.runtime.offline import fail_if_unmerged, is_answered_from_record, recorded_value
from covey.types import events as ev
from covey.types.errors import CoveyError, Failure, StepError
from covey.types.outcome import Answer
from covey.types.usage import NOTHING
from covey.types.values import Json, plain

MAX_NEW_STEPS = 1000


class Playback:
    """Steps that had finished at the point of the stop are resumed as always, by `record`.

    Every later step gets its result from `recorded`. In the first execution, which starts from
    nothing, a step that is not in the record is allowed too: the user may have just added it.
    """

    def __init__(
        self,
        recorded: RunState,
        stopped_at: int,
        watch: WriteWatch,
        middleware: Sequence[tuple[int, Middleware]],
        lines: dict[str, Line | None],
    ) -> None:
        self._stopped_at, self._watch, self._lines = stopped_at, watch, lines
        self._has_hooks = bool(middleware)
        self._counterparts = {"": recorded.top}
        """By key: the recorded step that each step of this execution stands for."""
        self._reached: set[StepState] = set()
        self._entered: dict[StepState, bool] = {}
        """The agents of the user's own code that have been called, and whether they have ended."""
        self.findings: list[Finding] = []
        self.new_steps: list[str] = []
        self.results: dict[StepState, Json] = {}
        self.diverged_at: str | None = None
        """The step at which a model agent or a workflow took another path than the recorded one."""
        self.chain = compose(
            [self._observe, record, self._serve, hooks(middleware), self._run_agent], perform
        )

    def add_finding(self, kind: Kind, key: str, problem: str, line: Line | None = None) -> None:
        line = line or self._lines.get(key) or self._lines.get(f"{key}/")
        line = line or self._lines.get(f"{key.rpartition('/')[0]}/")
        self.findings.append(Finding.at(line, kind, key, problem))

    def skipped(self) -> Iterator[StepState]:
        for parent, has_ended in self._entered.items():
            children = parent.children.values()
            latest = max((e.first_seq for e in children if e in self._reached), default=0)
            for each in children:
                is_passed = has_ended or (each.first_seq < latest and not parent.concurrent)
                is_missing = each.finished and each not in self._reached
                if is_passed and is_missing and not each.may_be_skipped:
                    yield each

    async def _observe(self, call: Call, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        assert frame.parent is not None
        with unwatched():
            if frame.parent.state.is_user_code:
                self._lines[frame.key] = _current_line(frame.parent)
            siblings = self._counterparts.get(frame.parent.key)
            past = siblings.children.get(frame.name) if siblings else None
            if past and past.status != "new":
                self._counterparts[frame.key] = past
                self._reached.add(past)
            return await proceed(call)

    async def _serve(self, call: Call, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        if (past := self._counterparts.get(frame.key) or self._similar(call)) is None:
            return await self._unrecorded(call, proceed)
        for name, data in (past.notes or {}).items():  # Decisions that depended on timing.
            frame.note(name, data)
        if past.status == "cancelled":
            await until_cancelled_again(frame, past)
            await self._diverge(frame, f"{_describe(past)} was cancelled, but a resume runs it")
        if is_answered_from_record(call, past):
            return await self._recorded_result(call, past)
        if not (past.finished or past.children or past.is_user_code):
            await frame.run.block_forever(frame)
        if not past.is_user_code:
            for child in past.children.values():
                expected = frame.run.state.step(child.key.replace(past.key, frame.key, 1))
                expected.action, expected.name = child.action, child.name
        try:
            result = await self._with_hooks(call, proceed, past)
            fail_if_unmerged(call, past, result)
            return result
        finally:
            if past.finished and not frame.run.ending:
                await in_recorded_order(frame, past)

    async def _recorded_result(self, call: Call, past: StepState) -> Any:
        frame = frame_of(call.ctx)
        if not past.finished:  # The recorded run ends here.
            await frame.run.block_forever(frame)
        await in_recorded_order(frame, past)
        if past.effect:
            on_interrupt, function = past.effect.on_interrupt, past.effect.function
            frame.emit(ev.EffectIntended(on_interrupt=on_interrupt, function=function))
        if past.usage != NOTHING and frame.state.usage == NOTHING:
            frame.emit(ev.Spent(model=past.name, usage=past.usage))
        if past.error:
            raise CoveyError(past.error.message, kind=past.error.kind, partial=past.value)
        return recorded_value(call, past)

    async def _with_hooks(self, call: Call, proceed: Proceed, past: StepState) -> Any:
        frame = frame_of(call.ctx)
        if not (past.is_user_code or self._has_hooks):
            return await proceed(call)
        is_agent = past.is_user_code and call.action == "agent"
        try:
            with self._watch.watching(partial(self._report_write, frame)):
                result = await proceed(call)
        except Exception as error:
            if is_agent and not past.error and not isinstance(error, StepError):
                line = Line.among(reversed([*traceback.walk_tb(error.__traceback__)]))
                self.add_finding("failed", frame.key, f"a resume fails: {Failure.of(error)}", line)
            raise
        if is_agent and past.status == "completed":
            self.results[past] = result
        return result

    async def _run_agent(self, call: Call, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        if not (call.action == "agent" and frame.state.is_user_code):
            with unwatched():
                return await proceed(call)
        code = getattr(getattr(call.target, "function", call.target.run), "__code__", None)
        self._lines[f"{frame.key}/"] = code and Line(code.co_filename, code.co_firstlineno)
        past = self._counterparts.get(frame.key) or StepState("")
        self._entered[past] = False
        result = await proceed(call)
        self._entered[past] = True
        return result

    def _report_write(self, frame: Frame, what: str) -> None:
        problem = f"this {what} outside a step, so each resume does that again"
        self.add_finding("write", frame.key, problem, _current_line(frame))

    def _similar(self, call: Call) -> StepState | None:
        """An unnamed step's key holds a hash of its input, so a changed step looks new."""
        frame = frame_of(call.ctx)
        for past in self._unreached_siblings(frame):
            if (past.action, past.name) == (call.action, call.name):
                self._counterparts[frame.key] = past
                self._reached.add(past)
                if past.finished and past.last_seq <= self._stopped_at:
                    self.add_finding(
                        "repeated", frame.key, f"a resume runs {_describe(past)} a second time"
                    )
                return past
        return None

    def _unreached_siblings(self, frame: Frame) -> list[StepState]:
        parent = self._counterparts.get(frame.key.rpartition("/")[0])
        siblings = parent.children.values() if parent else ()
        return [each for each in siblings if each not in self._reached and each.status != "new"]

    async def _unrecorded(self, call: Call, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        parent = self._counterparts.get(frame.key.rpartition("/")[0])
        instead = self._unreached_siblings(frame)
        if parent and not (parent.finished or instead):  # The recorded run had not got this far.
            await frame.run.block_forever(frame)
        is_first_execution = self._stopped_at == 1
        has_room = len(self.new_steps) < MAX_NEW_STEPS
        if is_first_execution and has_room and not isinstance(call, ModelCall):
            self.new_steps.append(frame.key)
            return await self._new_step(call, proceed)
        recorded = f"went on to {_describe(instead[0])}" if instead else "did not"
        return await self._diverge(
            frame, f"a resume calls {_describe(frame.state)}, where the run {recorded}"
        )

    async def _new_step(self, call: Call, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        if not is_leaf(call):
            with self._watch.watching(partial(self._report_write, frame)):
                return await proceed(call)
        if call.action == "approval":
            return plain(Answer(True))
        if call.action == "wait" and call.name != "sleep":
            await frame.run.block_forever(frame)
        if call.kind in ("step", "tool") and not has_effects(call):
            return await perform(call)
        return STUB

    async def _diverge(self, frame: Frame, problem: str) -> NoReturn:
        if frame.parent and frame.parent.state.is_user_code:
            self.add_finding("new", frame.key, problem)
        else:
            self.diverged_at = frame.key
        await frame.run.suspend_with_error(frame, Failure("changed", problem))


def _describe(step: StepState) -> str:
    return f'the {step.action} "{step.name}"'


def _current_line(agent: Frame) -> Line | None:
    """In a task that a library or `gather` has started, the line at which the agent awaits it."""
    frames = [*traceback.walk_stack(sys._getframe())]
    # The event loop's frame is where the task's stack ends, and the test's own begins.
    end = next((n for n, (e, _) in enumerate(frames) if e.f_code.co_name == "_run_once"), None)
    here = Line.among(frames[:end])
    if here and "-packages" not in here.file:
        return here
    return (Line.among(await_stack(agent.task.get_coro())) if agent.task else None) or here
