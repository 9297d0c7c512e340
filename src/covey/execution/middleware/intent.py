"""The last middleware: commits the journal before a model call, and syncs it before an effect."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable
from typing import Any

from covey.execution.calls import Call, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.execution import Execution
from covey.execution.frame import Frame
from covey.execution.middleware.record import as_result
from covey.execution.step_state import StepState
from covey.execution.threads import BlockingCall, abandoned_calls
from covey.execution.tool import FunctionStep
from covey.types import events as ev
from covey.types.connections import was_cut_off
from covey.types.errors import CoveyError, Failure, LoginRequired, NothingDone, PartlyDone

logger = logging.getLogger("covey")

# Failures after which the effect may well have happened: its result could not be stored, or the
# tool itself says that it does not know.
STILL_IN_DOUBT = ("result", "unknown_outcome")

# Effects whose threads outlived a cancellation. A thread belongs to the process, so a resume by
# any runtime in this process must find it.
_still_running: dict[tuple[float, str], tuple[ToolCall, list[BlockingCall]]] = {}


def intent(call: Call, proceed: Proceed) -> Awaitable[Any]:
    if not isinstance(call, ToolCall) or call.target.composite:
        return _after_a_commit(call, proceed)
    return _as_an_effect(call, proceed) if call.target.has_effects else proceed(call)


async def _after_a_commit(call: Call, proceed: Proceed) -> Any:
    await _commit(frame_of(call.ctx))
    return await proceed(call)


async def _commit(frame: Frame, *, sync: bool = False) -> None:
    """A slow disk must not use up the call's own timeout."""
    if timeout := frame.timeout:
        timeout.pause()
    await frame.run.flush(sync=sync)
    if timeout:
        timeout.resume()


async def _as_an_effect(call: ToolCall, proceed: Proceed) -> Any:
    frame, target = frame_of(call.ctx), call.target
    run = frame.run
    if run.suspending:
        await run.block_forever(frame)
    earlier_doubt = frame.in_doubt
    frame.effect_returned = began = False
    function = target.function_name if isinstance(target, FunctionStep) else ""
    frame.emit(ev.EffectIntended(on_interrupt=target.when_in_doubt, function=function))
    run.effects += 1
    threads: list[BlockingCall] = []
    token = abandoned_calls.set(threads)
    try:
        await _commit(frame, sync=True)
        began = True
        result = await proceed(call)
    except asyncio.CancelledError:
        if ((frame.suspended and _may_restart(call)) or not began) and not earlier_doubt:
            frame.emit(ev.EffectPostponed())
        elif own := [each for each in threads if each.thread.name == call.ctx.key]:
            _still_running[_identity(run, frame.state)] = call, own
        raise
    except LoginRequired:
        if not earlier_doubt:
            frame.emit(ev.EffectPostponed())
        raise
    except Exception as error:
        if not (_leaves_doubt(error) or run.ending):
            frame.emit(ev.EffectFailed())
        raise
    finally:
        abandoned_calls.reset(token)
        run.effects -= 1
        if run.suspending:
            run.top.notify()
    frame.effect_returned = True
    return result


def _may_restart(call: ToolCall) -> bool:
    """Whether a suspended call can run again without repeating an effect."""
    steps = frame_of(call.ctx).state.children.values()
    if any(
        each.action not in ("approval", "wait") for each in steps if each.status in ("new", "open")
    ):
        return call.target.no_effect_before_any_await
    return call.target.when_in_doubt == "retry" or call.target.no_effect_before_waits


async def await_late_result(run: Execution, step: StepState) -> Failure | None:
    """If the step's effect is still running in this process, wait for it and record its outcome.

    Returns the error, if it turned out to fail. The step may still be in doubt afterwards.
    """
    identity = _identity(run, step)
    if identity not in _still_running:
        return None
    call, threads = _still_running[identity]
    if any(each.thread.is_alive() for each in threads):
        key = run.services.secrets.redact(step.key)
        logger.warning("run %s: %s cannot be stopped, so its result is awaited", run.id, key)
    for each in threads:
        await each.join()
    if _still_running.pop(identity, None) is None or not (last := threads[-1]).gives_result:
        return None
    if last.error is None:
        if last.finished and not inspect.iscoroutine(last.result):
            try:
                run.emit(ev.EffectReturned(step=step.key, value=as_result(call, last.result)))
            except CoveyError as error:
                return Failure.of(error)
        return None
    if _leaves_doubt(last.error) or was_cut_off(last.error):
        return None
    run.emit(ev.EffectFailed(step=step.key))
    failure = Failure.of(last.error)
    return Failure(failure.kind, run.services.secrets.mask(failure.message))


def forget_late_results(run: Execution) -> None:
    """Drop a finished run's abandoned threads, whose results nobody will ask for."""
    for identity, (call, _) in list(_still_running.items()):
        if frame_of(call.ctx).run.state.started == run.state.started:
            del _still_running[identity]


def _leaves_doubt(error: BaseException) -> bool:
    if isinstance(error, NothingDone):
        return False
    return isinstance(error, PartlyDone) or Failure.of(error).kind in STILL_IN_DOUBT


def _identity(run: Execution, step: StepState) -> tuple[float, str]:
    """Includes the run's start time, since runs in different journals can have the same id."""
    return run.state.started.at, f"{run.id}/{step.unique_key}"
