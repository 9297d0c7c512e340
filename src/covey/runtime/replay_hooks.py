"""In a replay, runs today's hooks on a recorded model or tool call, and compares what they do."""

from collections.abc import Sequence
from typing import Any

from covey.execution import requests
from covey.execution.calls import Call, Middleware, ModelCall
from covey.execution.context import frame_of
from covey.execution.middleware.hooks import code_digest, hooks
from covey.execution.middleware.record import input_of
from covey.execution.screening import HOOKS_CHANGED_INPUT, HOOKS_SET_RESULT, result_was_withheld
from covey.execution.step_state import StepState
from covey.runtime.offline import recorded_value
from covey.types.diff import diff
from covey.types.errors import Failure, step_error
from covey.types.messages import Reply
from covey.types.values import Json, plain


def without_watchers(given: Sequence[tuple[int, Middleware]]) -> list[tuple[int, Middleware]]:
    """A watcher changes nothing, and would log calls that did not happen."""
    return [(priority, each) for priority, each in given if not getattr(each, "watch", False)]


async def hook_difference(
    given: Sequence[tuple[int, Middleware]], call: Call, past: StepState
) -> str | None:
    """How today's hooks treat the call differently from the recorded hooks, if they do."""
    frame, made = frame_of(call.ctx), list[Call]()
    mask = frame.run.services.secrets.mask

    async def answer(changed: Call) -> Any:
        made.append(changed)
        if past.error:
            raise step_error(past.key, past.error, None)
        return recorded_value(call, past)

    before = plain(input_of(call))  # A hook may change the arguments in place.
    try:
        result = await hooks(given)(call, answer)
        now = {"result": plain(result.to_json() if isinstance(result, Reply) else result)}
    except Exception as error:
        now = {"error": Failure.of(error).message}
    then = {"error": past.error.message} if past.error else {"result": past.value}

    noted = (past.notes or {}).get(HOOKS_SET_RESULT)
    is_same_code = not noted or noted["code"] == code_digest((each for _, each in given), call)
    if made and noted and not noted["made"]:
        if past.error or not is_same_code:  # Otherwise a cache may have answered.
            return f"a hook {'refused' if past.error else 'answered'} this call, but not now"
    elif made and (changes := _input_changes(call, before, made[-1], past)):
        return f"the hooks now give it other input\n{changes}"
    elif made and (noted or result_was_withheld(past)):
        # The record has only the result as the hooks left it, so they cannot be tried on it.
        return (
            None if is_same_code else "a hook changed its result, and the hooks' code has changed"
        )
    elif changes := diff(mask(then), mask(now)):
        return f"the hooks now give it another result\n{changes}"
    return None


def _input_changes(call: Call, before: Json, changed: Call, past: StepState) -> str:
    mask = frame_of(call.ctx).run.services.secrets.mask
    if isinstance(call, ModelCall) and isinstance(changed, ModelCall):
        unchanged = requests.edit(call.request, call.request)
        now = requests.edit(call.request, changed.request)
        return diff(mask(past.changed_input or unchanged), mask(plain(now)))
    now = plain(input_of(changed))
    was_corrected = any(answer.arguments is not None for _, answer in past.answers)
    by_hooks = now != before or HOOKS_CHANGED_INPUT in (past.notes or ())
    return diff(mask(past.exact_input), mask(now)) if by_hooks and not was_corrected else ""
