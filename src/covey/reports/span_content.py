"""What went into a step and came out, as attributes of the GenAI conventions.

Values are structured, as an event needs them. A span gets them as JSON text.
"""

from covey.execution import requests
from covey.execution.step_state import StepState
from covey.types.events import Action, StepCompleted
from covey.types.values import Json, as_text

_FINISH_REASONS = {"end": "stop", "refusal": "content_filter"}


def new_in_request(step: StepState, *, changed: bool) -> Json:
    """What a model step's request adds to the previous request. `changed` applies hooks."""
    assert step.parent is not None
    request = step.input
    if changed:
        before, after = requests.whole(step), requests.exact(step)
        messages = after["messages"]
        count = len(request["messages"]) + max(len(messages) - len(before["messages"]), 0)
        request = request | {"messages": messages[max(len(messages) - count, 0) :]}
        if after.get("instructions") != before.get("instructions"):
            request["instructions"] = after.get("instructions")
    # A request can repeat an earlier reply, whose text the hooks above may yet refuse.
    if any(each.withheld == "reply" and each is not step for each in step.parent.children.values()):
        kept = [m | {"text": ""} if m["role"] == "assistant" else m for m in request["messages"]]
        request = request | {"messages": kept}
    return request


def of_input(action: Action, input: Json) -> dict[str, Json]:
    if action == "agent":
        parts = [_text(input[key]) for key in ("prompt", "input", "context") if key in input]
        return {"gen_ai.input.messages": [{"role": "user", "parts": parts}]}
    if action == "model":
        attributes = {"gen_ai.input.messages": [*map(_message, input["messages"])]}
        if instructions := input.get("instructions"):
            attributes["gen_ai.system_instructions"] = [_text(instructions)]
        return attributes
    if action == "group":
        return {}
    return {"gen_ai.tool.call.arguments" if action == "tool" else "covey.input": input}


def of_output(action: Action, event: StepCompleted) -> dict[str, Json]:
    value = event.value
    if action == "group" or event.withheld == "result":
        return {}
    if action == "agent":
        message = {"role": "assistant", "parts": [_text(value)], "finish_reason": "stop"}
    elif action == "model":
        message = _message(value["message"]) | {"finish_reason": finish_reason(value)}
    else:
        return {"gen_ai.tool.call.result" if action == "tool" else "covey.result": value}
    return {"gen_ai.output.messages": [message]}


def finish_reason(reply: Json) -> str:
    stop: str = reply["stop"]
    if stop == "end" and reply["message"].get("calls"):
        return "tool_call"
    return _FINISH_REASONS.get(stop, stop)


def _message(message: Json) -> Json:
    text = message.get("text", "")
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message.get("call_id"), "response": text}]
    else:
        parts = [_text(text)] if text else []
        parts += [{"type": "tool_call", **call} for call in message.get("calls", ())]
    return {"role": message["role"], "parts": parts}


def _text(content: Json) -> Json:
    return {"type": "text", "content": as_text(content)}
