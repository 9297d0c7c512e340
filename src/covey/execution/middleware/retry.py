"""Retries model and agent calls, and switches to a fallback model when retries cannot help."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any

from covey.execution.calls import AgentCall, Call, Middleware, ModelCall, Proceed
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.types.errors import ConfigError, Failure, ModelError
from covey.types.events import StepRetried
from covey.types.limits import Retry

# The agent loop recovers from these errors itself, by changing the request.
RECOVERABLE = ("context", "stale_thinking", "tool_image")
# A retry would fail in the same way.
PERMANENT = ("rejected", "config", "input", "depth", "delegations", "iterations", "repetition")
# A provider that asks for a longer wait than this is treated as down.
MAX_RETRY_AFTER = 600


def retry(for_models: Retry) -> Middleware:
    def apply(call: Call, proceed: Proceed) -> Awaitable[Any]:
        if isinstance(call, ModelCall):
            return _with_fallbacks(call, proceed, for_models)
        if isinstance(call, AgentCall) and call.retry:
            return _agent(call, proceed, call.retry)
        return proceed(call)

    return apply


async def _with_fallbacks(call: ModelCall, proceed: Proceed, policy: Retry) -> Any:
    try:
        for fallback in call.request.fallbacks:
            try:
                return await _model(call, proceed, policy)
            except ModelError as error:
                if error.kind in RECOVERABLE:
                    raise
                await _pause(frame_of(call.ctx), error, 0)
            call = call.replace(request=replace(call.request, model=fallback))
        return await _model(call, proceed, policy)
    except ConfigError as error:
        # For example, the resuming process lacks an API key. That is not the agent's failure, so
        # its work must not go to a fallback.
        frame = frame_of(call.ctx)
        await frame.run.suspend_with_error(frame, Failure.of(error))


async def _model(call: ModelCall, proceed: Proceed, policy: Retry) -> Any:
    attempt = 1
    while True:
        try:
            return await proceed(call)
        except ModelError as error:
            advice = error.retry_after or 0
            if not error.retryable:
                raise
            if advice > MAX_RETRY_AFTER:
                why = f"it asks for a wait of {advice:.0f} s; resume the run after that"
                raise ModelError(f"{error} ({why})", kind=error.kind) from error
            if attempt >= policy.max_attempts:
                tries = f"{attempt} attempt{'s' * (attempt > 1)}"
                raise ModelError(f"{error} (gave up after {tries})", kind=error.kind) from error
            await _pause(frame_of(call.ctx), error, max(advice, policy.delay(attempt)))
        attempt += 1


async def _agent(call: AgentCall, proceed: Proceed, policy: Retry) -> Any:
    frame = frame_of(call.ctx)
    while True:
        try:
            return await proceed(call)
        except Exception as error:
            # Counted from the journal, so that a crash grants no extra attempts.
            attempt = len(frame.state.retries) + 1
            if attempt >= policy.max_attempts or Failure.of(error).kind in PERMANENT:
                raise
            await _pause(frame, error, policy.delay(attempt))


async def _pause(frame: Frame, error: Exception, seconds: float) -> None:
    if frame.run.ending:
        raise asyncio.CancelledError
    failure = Failure.of(error)
    failure = Failure(failure.kind, frame.run.services.secrets.mask(failure.message))
    causes, cleanup_steps = frame.causes(error), frame.cleanup_steps(error)
    frame.emit(
        StepRetried(error=failure, delay=seconds, causes=causes, cleanup_steps=cleanup_steps)
    )
    await frame.run.clock.sleep(seconds)
