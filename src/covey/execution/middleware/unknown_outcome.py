"""Settles an effect whose outcome is unknown, before anything can repeat it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator, Sequence
from typing import Any

from covey.execution.calls import Call, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.effects import NewEffect, repeated_by
from covey.execution.frame import Frame
from covey.execution.middleware.intent import await_late_result
from covey.execution.middleware.timeout import seconds_for, timeout_error
from covey.execution.step_state import StepState
from covey.execution.tool import Tool
from covey.types import events as ev
from covey.types.effects import Effect
from covey.types.errors import CoveyError, Failure, StepError
from covey.types.outcome import Answer
from covey.types.secrets import Secrets
from covey.types.values import Json, digest

# With `on_interrupt="retry"`, a call that was cut off is repeated this often without a crash.
MAX_REPEATS = 1
MAX_EFFECTS_NAMED = 5

_ANSWERS = (
    "If it did not happen, run it again (approve). If it did, give its result (reject with data). "
    "Or say that nobody knows (reject)."
)
_ADVICE = 'Marking it read_only or idempotent, or on_interrupt="retry", avoids this question.'
_ADVICE_ON_WAITS = "A tool starts over after a wait, so it should only make steps before it waits."


def needs_settling(error: CoveyError) -> bool:
    """Whether the call itself was cut off. A child step settles its own unknown outcome."""
    return error.kind in ("call_timeout", "unknown_outcome") and not isinstance(error, StepError)


async def settle(call: ToolCall, failures: Sequence[CoveyError]) -> Answer | None:
    """Apply `on_interrupt` to a call in doubt. `failures` are its errors in this execution.

    Returns if the call may run again, or with a rejection whose `data` is the call's result.
    """
    frame, choice = frame_of(call.ctx), call.target.when_in_doubt
    if choice == "retry" and len(failures) <= MAX_REPEATS:
        return None
    cause, verdict = failures[-1] if failures else None, ""
    timed_out = cause is not None and cause.kind == "call_timeout"
    detail = f" ({cause})" if cause and not timed_out else ""
    if choice == "ask":
        step = frame.state
        # Run again any sooner, a tool that acts before it waits would only get as far as its wait.
        if not (failures or call.target.no_effect_before_waits):
            await frame.run.waits.until_a_child_is_answered(frame)
        answer = await _ask_about(frame, step, step.reopenings, detail, call)
        if answer.approved or answer.data is not None:
            return answer
        verdict = f" Running it again was {answer.verdict}"
    raise CoveyError(
        f"{call.name} {'timed out' if timed_out else 'was interrupted'}{detail}, and its outcome "
        f"is unknown: it may or may not have taken effect.{verdict}",
        kind="unknown_outcome",
        partial=cause.partial if cause else None,
    ) from cause


def _ask_about(
    frame: Frame, step: StepState, reopenings: int, detail: str, call: ToolCall | None = None
) -> Awaitable[Answer]:
    has_waited = any(each.action in ("approval", "wait") for each in step.children.values())
    advice = f"{_ADVICE} {_ADVICE_ON_WAITS}" if has_waited else _ADVICE
    return frame.run.waits.ask(
        frame,
        "unknown_outcome",
        f"{step.name} was cut short{detail} and may or may not have taken effect. Run it again? "
        f"{_ANSWERS} {advice}",
        step.exact_input,
        occasion=[step.effects, reopenings],
        tool=step.name,
        expires_in=call.target.expires_in if call else None,
        risk=call.decision.risk if call else None,
        step=step,
    )


async def confirm_repeat(call: ToolCall) -> Answer | None:
    """Ask a person before a new call that could repeat another step's effect.

    Returns None if the call repeats nothing, or else an approval, or a rejection whose `data` is
    the call's result.
    """
    frame = frame_of(call.ctx)
    run, step = frame.run, frame.state
    # The call was allowed before, or a person asked to redo it.
    if step.effects or step.key in run.state.redone:
        return None
    skipped, occasion = list(_skipped_steps(frame)), ["repeat", step.reopenings]
    was_asked = run.waits.was_asked(step, "unknown_outcome", call.arguments, occasion)
    has_earlier = run.state.has_abandoned_effects or run.state.inherited_effects or skipped
    if not (has_earlier or was_asked):
        return None
    new = _new_effect(call)
    for effect in repeated_by(new, run.state, skipped):
        if unsettled := run.state.unsettled.get(effect.step):
            await await_late_result(run, unsettled)
    earlier = repeated_by(new, run.state, skipped)
    if not (earlier or was_asked):
        return None
    facts = " ".join(_describe(each, run.services.secrets) for each in earlier[:MAX_EFFECTS_NAMED])
    again = " again" if all(map(new.equals, earlier)) else " all the same"
    answer = await run.waits.ask(
        frame,
        "unknown_outcome",
        f"{facts} Run {call.name}{again}? Run it (approve), give its result and go on without it "
        f"(reject with data), or make it fail (reject). {_ADVICE}",
        call.arguments,
        occasion=occasion,
        tool=call.name,
        expires_in=call.target.expires_in,
        risk=call.decision.risk,
    )
    if answer.approved:
        for effect in earlier:
            frame.emit(ev.EffectSuperseded(earlier=effect.step, same_call=new.equals(effect)))
    elif answer.data is None:
        refusal = f"{facts} Running {call.name}{again} was {answer.verdict}"
        raise CoveyError(refusal.lstrip(), kind="unknown_outcome")
    return answer


def _describe(effect: Effect, secrets: Secrets) -> str:
    verb = "may or may not have" if effect.state == "unknown" else "has already"
    return f"{effect.show(secrets)} {verb} taken effect in step {effect.step}."


def _new_effect(call: ToolCall) -> NewEffect:
    frame, tool = frame_of(call.ctx), call.target if isinstance(call.target, Tool) else None

    def arguments_equal(others: Json) -> bool:
        # A tool's check returns the arguments as it understands them, with their defaults.
        with contextlib.suppress(CoveyError):
            if tool and tool.check and (ours := tool.check(call.arguments)) is not None:
                return bool(ours == tool.check(others))
        return bool(others == call.arguments)

    # Running the same command again, such as the tests, is the ordinary way to work in a sandbox.
    safe = (tool is not None and tool.sandboxed) or call.target.when_in_doubt == "retry"
    digests = frame.run.services.secrets.digest(call.arguments), digest(call.arguments)
    return NewEffect(frame.state, call.name, digests, arguments_equal, safe)


def _skipped_steps(frame: Frame) -> Iterator[StepState]:
    """Recorded steps that this execution skipped. A workflow's concurrent parts have no order."""
    while parent := frame.parent:
        if parent.unreached and (parent.state.is_user_code or not parent.state.concurrent):
            others = parent.awaited_children
            older = (s for s in parent.unreached.values() if s.first_seq < frame.state.first_seq)
            yield from (
                step for step in older if not (step.may_be_skipped or step.began_during(others))
            )
        frame = parent


def settle_timeouts(call: Call, proceed: Proceed) -> Awaitable[Any]:
    """Settle the effects that a timeout cut off, before a retry, a fallback or a caller sees it.

    Nothing runs after the timeout of the whole run, so those effects wait for its resume.
    """
    frame = frame_of(call.ctx)
    is_whole_run = frame.parent is frame.run.top and not frame.run.state.started.origin
    if is_whole_run or not (seconds_for(call) or frame.state.notes):
        return proceed(call)
    return _settling_timeouts(call, proceed)


async def _settling_timeouts(call: Call, proceed: Proceed) -> Any:
    frame = frame_of(call.ctx)
    run, step = frame.run, frame.state
    while True:
        # The note lets a resume go back to the questions without running the step again.
        name = f"timed-out-{step.reopenings}"
        if name not in (step.notes or ()):
            try:
                return await proceed(call)
            except CoveyError as error:
                if error.kind != "timeout" or isinstance(error, StepError):
                    raise
                for cut in _cut_short(step):
                    await await_late_result(run, cut)
                unsettled = [e.key for e in _cut_short(step) if _asks(e)]
                if not unsettled:
                    raise
                frame.note(name, {"message": str(error), "steps": unsettled})
        assert step.notes is not None
        timeout = Failure("timeout", step.notes[name]["message"])
        steps = [*map(run.state.step, step.notes[name]["steps"])]
        # These are the questions that the steps would ask themselves once they were reopened.
        detail = f' by the timeout of "{call.name}", whose retry or fallback would run next,'
        asked = (_ask_about(frame, each, each.reopenings + 1, detail) for each in steps)
        if all(answer.approved for answer in await asyncio.gather(*asked)):
            for each in steps:
                run.emit(ev.EffectFailed(step=each.key))
            raise timeout_error(call, seconds_for(call))
        # An effect happened, or may have, so no retry or fallback may start the work from scratch.
        # The step continues from its recorded state, and each cut-off call finds its answer.
        cancelled = tuple(c.key for c in step.children.values() if c.status == "cancelled")
        frame.emit(ev.StepRetried(error=timeout, causes=cancelled))


def _cut_short(step: StepState) -> list[StepState]:
    return [each for each in step.walk() if each.in_doubt and each.status == "cancelled"]


def _asks(step: StepState) -> bool:
    return bool(step.effect and step.effect.on_interrupt == "ask" and not step.effect.superseded)
