"""Stops the run at a call that needs a login, so that a resume goes on from that call."""

from typing import Any

from covey.execution.calls import Call, Proceed
from covey.execution.context import frame_of
from covey.types.errors import Failure, LoginRequired


async def suspend_for_login(call: Call, proceed: Proceed) -> Any:
    try:
        return await proceed(call)
    except LoginRequired as error:
        # Only a person can log in, so the failure must not reach a model, a retry or a fallback.
        frame = frame_of(call.ctx)
        failure = Failure(error.kind, f"{error} Then resume the run.")
        await frame.run.suspend_with_error(frame, failure)
