"""The first middleware: returns a finished step's recorded result, or runs and records the step."""

import asyncio
import traceback
from typing import Any

from covey.execution import requests
from covey.execution.calls import AgentCall, Call, ModelCall, Proceed, ToolCall, has_effects
from covey.execution.cancelled import until_cancelled_again
from covey.execution.changes import is_kept, is_same_input, stop_at_change
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.protocols import Traits, traits_of
from covey.execution.step_state import WRITES_STATE, StepState
from covey.execution.taint import is_choice
from covey.execution.undo import ON_FAILURE, UNDO, reference_to
from covey.execution.waits import Restart
from covey.types import events as ev
from covey.types.errors import (
    CoveyError,
    Failure,
    NothingDone,
    PartlyDone,
    TimedOut,
    chain_of,
    step_error,
)
from covey.types.images import with_images_encoded
from covey.types.messages import Reply
from covey.types.shared import copy_input, digest_input, mask_input, shared_in
from covey.types.task import Task
from covey.types.values import Json, digest, plain

_OF_NO_AGENT = Traits(kind="")


async def record(call: Call, proceed: Proceed) -> Any:
    frame = frame_of(call.ctx)
    run, step = frame.run, frame.state
    run.waits.reached(frame.key)
    input = input_of(call)
    hash = _digest(call, input)
    same = step.digest == hash
    if step.digest and (frame.renamed or not same) and _has_changed(call, input):
        if not is_kept(frame):
            await stop_at_change(frame, input)
        call, hash, same = _as_recorded(call, step), step.digest, True
    if step.finished:
        await in_recorded_order(frame, step)
        return result_of(call, same=same)
    if step.status == "cancelled":
        await until_cancelled_again(frame, step)
    while True:
        if run.suspending:
            await run.block_forever(frame)
        _record_start(call, hash, None if same else copy_input(input))
        try:
            return result_of(call, same=True, cause=await _perform(call, proceed))
        except* Restart:  # A user's middleware may have a task group.
            call, same = _as_recorded(call, step), True  # A hook may have changed it in place.
            frame.begin_attempt()


def _record_start(call: Call, hash: str, input: Json) -> None:
    frame = frame_of(call.ctx)
    traits = traits_of(call.target) if isinstance(call, AgentCall) else _OF_NO_AGENT
    writes_state = call.kind == "state" and has_effects(call)
    frame.emit(
        ev.StepStarted(
            action=call.action,
            name=call.name,
            digest=hash,
            beside_failure=frame.beside_failure,
            kind=WRITES_STATE if writes_state else traits.kind,
            input=input,
            definition=None if frame.state.definition else plain(traits.definition),
            receives=frame.inputs.receives,
            split_after=frame.inputs.split_after,
        )
    )
    _note_undo(call, traits)


def _digest(call: Call, input: Json) -> str:
    frame = frame_of(call.ctx)
    step, secrets = frame.state, frame.run.services.secrets
    # A request is masked already.
    hash = digest_input(input if isinstance(call, ModelCall) else mask_input(input, secrets))
    # Formats 1 to 4 have `digest(input)` even for an input with shared values. Format 5 may have it
    # for a request with a `JoinedMessage`, or a third digest, which `_may_differ` allows.
    if step.digest not in (None, hash) and shared_in(input) and digest(input) == step.digest:
        return step.digest
    return hash


def _note_undo(call: Call, traits: Traits) -> None:
    frame = frame_of(call.ctx)
    if isinstance(call, ToolCall) and call.target.undo:
        schemas = call.tool.parameters.get("properties", {}) if call.action == "tool" else {}
        defaults = {name: each["default"] for name, each in schemas.items() if "default" in each}
        frame.note(UNDO, {"function": reference_to(call.target.undo), "defaults": defaults})
    elif isinstance(call, AgentCall) and call.undo:
        frame.note(UNDO, {"agent": call.undo})
    if traits.on_failure:
        frame.note(ON_FAILURE, traits.on_failure)


async def in_recorded_order(frame: Frame, step: StepState) -> None:
    """Return finished concurrent steps in the order they ended, so a race has the same winner."""
    if frame.parent and step.parent and step.parent.concurrent:
        await frame.parent.replay_order.turn(step.last_seq)


def input_of(call: Call) -> Json:
    match call:
        case AgentCall():
            return call.task.as_input()
        case ToolCall():
            return call.arguments
        case ModelCall():
            parent = frame_of(call.ctx).parent
            return requests.difference(call.request, parent.last_exchange if parent else None)


def result_of(call: Call, *, same: bool, cause: Exception | None = None) -> Any:
    """Return the recorded result, or raise the error. First runs and resumes both end here."""
    frame = frame_of(call.ctx)
    step = frame.state
    if step.error:
        raise step_error(frame.key, step.error, plain(step.value)) from cause
    if not isinstance(call, ModelCall):
        return plain(step.value)  # A copy: a retry may need the recorded value unchanged.
    reply = Reply.from_json(step.value)
    assert frame.parent is not None
    # The next request may only be recorded as a continuation of a request that is in the journal.
    exchange = requests.Exchange(frame.name, call.request, reply.message)
    frame.parent.last_exchange = exchange if same else None
    return reply


async def _perform(call: Call, proceed: Proceed) -> Exception | None:
    """Make the call and record how it ended. Returns the exception, if it raised one."""
    frame = frame_of(call.ctx)
    run, cause = frame.run, None
    ended: ev.Event
    try:
        value = _value(call, await proceed(call))
        is_fixed = bool(frame.state.taint.sources) and is_choice(value, _result_schema(call))
        ended = ev.StepCompleted(value=value, withheld=_withheld(call), is_choice=is_fixed)
    except Exception as error:
        cause = error
        ended = _failed(frame, error)
    except asyncio.CancelledError:
        if not run.ending:
            run.waits.withdraw(frame.state)
            frame.emit(ev.StepCancelled())
        raise
    if run.ending:
        # The code swallowed the cancellation that suspends a run, so its result does not count.
        raise asyncio.CancelledError
    # Waits below this step are from an earlier execution, whose steps this one did not reach.
    for step in (frame.state, *frame.state.walk()) if run.state.waits else ():
        if step.is_waiting:
            run.waits.withdraw(step)
    frame.emit(ended)
    # Nothing may act on a result that a crash could still lose. A model's reply and its read-only
    # calls go only to the loop, which does nothing but read until `intent` has committed them.
    # The root's result goes only into the run's last event, and is committed with that.
    for_the_loop = call.action == "model" or (call.action == "tool" and call.target.read_only)
    if not (for_the_loop or frame.parent is run.top):
        await run.flush()
    try:
        return cause
    finally:
        del cause  # Its traceback refers to this frame.


def _result_schema(call: Call) -> Json:
    if isinstance(call, AgentCall):
        return traits_of(call.target).output_schema
    return call.target.result_schema if isinstance(call, ToolCall) else None


def _withheld(call: Call) -> ev.Withheld:
    parent = frame_of(call.ctx).parent
    if parent is None or parent.screened_by is None:
        return ""
    if call.action == "model":
        return "reply"
    # Another framework's agent gives its answer as the result of a step.
    is_foreign = call.action == "step" and not parent.state.is_user_code
    return "result" if call.action in ("agent", "group") or is_foreign else ""


def _value(call: Call, result: object) -> Json:
    if isinstance(call, ModelCall):
        if not isinstance(result, Reply):
            raise TypeError(f"a hook gave a model call {result!r} as its result; return a Reply")
        result = result.to_json()
    return as_result(call, result)


def as_result(call: Call, result: object) -> Json:
    if call.action == "tool" and type(result) is not str:
        result = with_images_encoded(result)
    try:
        value = plain(result)
    except TypeError as error:
        raise CoveyError(
            f'{call.action} "{call.name}" ran, but its result is not JSON ({error}). '
            "Return text, numbers, lists, dicts, dataclasses or Pydantic models.",
            kind="result",
        ) from None
    # Only the model reads such a result, so neither hooks nor the journal need its secrets.
    for_model = isinstance(call, ToolCall) and call.by_model
    return frame_of(call.ctx).run.services.secrets.mask(value) if for_model else value


def _failed(frame: Frame, error: Exception) -> ev.StepFailed:
    secrets = frame.run.services.secrets
    failure = Failure.of(error)
    own = isinstance(error, CoveyError) and getattr(error, "step", None) is None
    partial = getattr(error, "partial", None) if own else None
    try:
        partial = plain(frame.work_so_far() if partial is None else frame.visible_partial(partial))
    except TypeError:
        partial = None
    trace = None
    # These two errors only say how far the effect got. The real error is their cause.
    fault = (isinstance(error, PartlyDone | NothingDone) and error.__cause__) or error
    if failure.kind == "error" and not any(isinstance(e, CoveyError) for e in chain_of(fault)):
        trace = secrets.mask(_traceback(fault))
    return ev.StepFailed(
        error=Failure(failure.kind, secrets.mask(failure.message)),
        partial=partial,
        causes=frame.causes(error),
        traceback=trace,
        cleanup_steps=frame.cleanup_steps(error),
        timed_out=isinstance(error, TimedOut) if failure.kind == "timeout" else None,
    )


def _traceback(error: BaseException) -> str:
    """The traceback from the user's own code on, without covey's frames above it."""
    start = error.__traceback__
    while (
        start
        and start.tb_next
        and start.tb_frame.f_globals.get("__name__", "").startswith("covey.")
    ):
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start))


def _has_changed(call: Call, input: Json) -> bool:
    """Compares the inputs themselves: digests also differ if this process knows other secrets."""
    frame = frame_of(call.ctx)
    if _may_differ(call):
        return False
    return frame.renamed or not is_same_input(frame.state.input, input, frame.run.services.secrets)


def _may_differ(call: Call) -> bool:
    # A request is built from recorded values, and from things that may safely change while a run
    # waits, such as a tool's description or the model.
    if isinstance(call, ModelCall):
        return True
    # A tool that failed, or never began, has left nothing that new arguments could contradict.
    step = frame_of(call.ctx).state
    started = step.in_doubt or step.late_result or step.children or step.wait
    untouched = not (step.finished or started or step.answers)
    return isinstance(call, ToolCall) and untouched


def _as_recorded(call: Call, step: StepState) -> Call:
    if step.finished:
        return call
    if isinstance(call, AgentCall):
        return call.replace(task=Task.from_json(copy_input(step.input)))
    return call.replace(arguments=plain(step.input))
