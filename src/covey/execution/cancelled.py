"""On a resume, lets a step's caller cancel the step again, without waiting in real time.

The step lost a race, or its caller timed it out, as with `asyncio.timeout`. Only the caller's own
timer can raise the caller's `TimeoutError` again, so that timer is fired early. asyncio has no
public way to do so. On another event loop, such as uvloop, the timer runs out by itself.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextvars import Context, ContextVar
from typing import Any

from covey.execution.frame import Frame
from covey.execution.replay_order import LOOP_TURNS
from covey.execution.step_state import StepState

# Added to a cancelled step's earlier running time. After that, the step runs again.
GRACE_SECONDS = 2.0
POLL_SECONDS = 0.01
# Recorded times and the event loop's time differ a little.
CLOCK_SLACK = 0.5

running_step: ContextVar[int] = ContextVar("running_step")
"""The `id` of the frame whose code is running. Each timer keeps a copy of the context."""


async def until_cancelled_again(frame: Frame, past: StepState) -> None:
    """Returns only if the caller no longer cancels the step, as after a change of code."""
    assert frame.parent is not None
    frame.awaits_cancellation = True
    # In an empty context, so that the task's own timers are not taken for the caller's.
    firing = asyncio.create_task(_fire_timers(frame.parent, past), context=Context())
    try:
        await firing
    finally:
        frame.awaits_cancellation = False


async def _fire_timers(caller: Frame, past: StepState) -> None:
    """Fire the caller's timers in order, but none that was too long to have cancelled the step."""
    loop, fired = asyncio.get_running_loop(), set[float]()
    latest = loop.time() + past.cancelled_after + CLOCK_SLACK
    give_up = loop.time() + (past.ended_at or 0) - past.restarted_at + GRACE_SECONDS
    while loop.time() < give_up:
        for _ in range(3 * LOOP_TURNS):  # A race's winner may be about to cancel the step.
            await asyncio.sleep(0)
        # A timer that is fired early must not cut off a step that is really running.
        is_safe = all(child.awaits_cancellation for child in caller.children)
        timers = [each for each in timers_of(caller) if each.when() not in fired] * is_safe
        if timers and (timer := min(timers)).when() <= latest:
            fired.add(timer.when())
            timer._run()
            timer.cancel()
        else:
            await asyncio.sleep(POLL_SECONDS)


def timers_of(frame: Frame) -> list[Any]:
    """The pending timers of the timeouts and sleeps in a step's own code."""
    return [timer for timer in _timers() if timer._context.get(running_step) == id(frame)]


def any_has_timers(frames: Iterable[Frame]) -> bool:
    """Like `timers_of`, for the steps that have open children."""
    callers = {id(frame) for frame in frames if frame.children}
    return any(timer._context.get(running_step) in callers for timer in _timers())


def _timers() -> Iterator[Any]:
    for timer in getattr(asyncio.get_running_loop(), "_scheduled", ()):
        module = str(getattr(timer._callback, "__module__", ""))
        if not timer.cancelled() and module.startswith("asyncio."):
            yield timer
