"""The last link: nothing is paid for or changed until the journal could tell a resume about it."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from covey.core.calls import Call, Proceed, ToolCall
from covey.core.context import frame_of
from covey.core.errors import Failure
from covey.core.events import EffectFailed, EffectIntended, EffectPostponed

# Failures after which the effect may well have happened: its result could not be stored, or the
# tool itself says that it does not know.
STILL_IN_DOUBT = ("result", "unknown_outcome")


def intent(call: Call, proceed: Proceed) -> Awaitable[Any]:
    if not isinstance(call, ToolCall):
        return _after_a_commit(call, proceed)
    # Shared state is changed in the order of the journal, so that needs no wait.
    if call.tool.has_effects and not call.tool.stateful:
        return _as_an_effect(call, proceed)
    return _after_a_commit(call, proceed) if call.tool.composite else proceed(call)


async def _after_a_commit(call: Call, proceed: Proceed) -> Any:
    await frame_of(call.ctx).run.flush()
    return await proceed(call)


async def _as_an_effect(call: Call, proceed: Proceed) -> Any:
    frame = frame_of(call.ctx)
    run = frame.run
    if run.halted:
        await run.hold(frame)
    earlier_doubt = frame.record.in_doubt and not frame.effect_returned
    frame.effect_returned = began = False
    frame.emit(EffectIntended())
    run.effects += 1
    try:
        await run.flush(sync=True)
        began = True
        result = await proceed(call)
    except asyncio.CancelledError:
        if (frame.parked or not began) and not earlier_doubt:
            frame.emit(EffectPostponed())
        raise
    except Exception as error:
        if Failure.of(error).kind not in STILL_IN_DOUBT and not run.ending:
            frame.emit(EffectFailed())
        raise
    finally:
        run.effects -= 1
        if run.halted:
            run.top.notify()
    frame.effect_returned = True
    return result
