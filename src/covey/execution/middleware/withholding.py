"""Records what the hooks let through, and streams the text that was held back for them."""

from covey.execution.calls import AgentCall, Call, ModelCall
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.requests import turn_name
from covey.execution.screening import REFUSED_TASK, SHOWN_TASK
from covey.types.conversation import HOOK_RESULT_NOTE
from covey.types.events import Noted, TextDelta
from covey.types.messages import Reply
from covey.types.values import Json, as_text, plain


def copy_of(result: object) -> object:
    """A copy to compare with later, since a hook may change a result in place."""
    try:
        return result if isinstance(result, Reply) else plain(result)
    except TypeError:  # The `record` middleware will refuse this result.
        return None


def release(frame: Frame, result: object, *, changed: bool) -> None:
    """Stream the result that the hooks let through, in place of the text that was held back."""
    assert frame.parent is not None
    record_verdict(frame, withheld=changed)
    frame.screened_by = frame.parent.screened_by
    if not frame.has_suppressed_text:
        return
    if isinstance(result, Reply):
        if result.message.thinking and not changed:
            frame.announce(TextDelta(text=result.message.thinking, thinking=True))
        text = result.message.text
    else:
        text = "" if result is None else as_text(result)
    if text:
        frame.announce(TextDelta(text=text))


def record_verdict(frame: Frame, *, withheld: bool) -> None:
    verdict = "withheld" if withheld else "passed"
    if verdict != (frame.state.notes or {}).get(HOOK_RESULT_NOTE, "passed"):
        frame.emit(Noted(name=HOOK_RESULT_NOTE, data=verdict))


def hide_task(call: Call) -> None:
    """The hooks refused `call`. If the call carries the user's message, hide that message."""
    if _parts_from_user(call):
        frame_of(call.ctx).run.top.emit(Noted(name=SHOWN_TASK, data=REFUSED_TASK))


def show_task(original: Call, call: Call) -> None:
    """The hooks changed `original` into `call`. Record the user's message as they left it."""
    frame = frame_of(call.ctx)
    top = frame.run.top
    shown = (top.state.notes or {}).get(SHOWN_TASK)
    was_hidden = shown == REFUSED_TASK and frame.state.reopenings > 0
    if not (was_hidden or (call is not original and isinstance(call, AgentCall))):
        return
    if not (parts := _parts_from_user(original)):
        return
    given = _message(frame.run.state.started.task)
    message = dict(given if shown is None or was_hidden else shown)
    for part in parts:
        # What an earlier hook has masked must stay masked.
        if isinstance(call, AgentCall) and message.get(part) == given[part]:
            message[part] = plain(getattr(call.task, part))
    if message != (given if shown is None else shown):
        top.emit(Noted(name=SHOWN_TASK, data=message))


def _parts_from_user(call: Call) -> list[str]:
    """Which of the run's prompt and input this agent's call, or its first model call, carries."""
    frame = frame_of(call.ctx)
    if isinstance(call, ModelCall) and frame.name == turn_name(1) and frame.parent:
        task = frame.parent.state.input
    elif isinstance(call, AgentCall):
        task = frame.state.input
    else:
        return []
    given = _message(frame.run.state.started.task)
    return [part for part, value in given.items() if task.get(part) == value]


def _message(task: Json) -> dict[str, Json]:
    return {part: task[part] for part in ("prompt", "input") if part in task}
