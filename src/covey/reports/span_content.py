"""What went into a step and came out, as span attributes of the GenAI conventions."""

from covey.types.events import Action
from covey.types.values import Json, as_text

_FINISH_REASONS = {"end": "stop", "refusal": "content_filter"}


def of_input(action: Action, input: Json) -> dict[str, str]:
    if action == "agent":
        parts = [_text(input[key]) for key in ("prompt", "input", "context") if key in input]
        return {"gen_ai.input.messages": as_text([{"role": "user", "parts": parts}])}
    if action == "model":  # As recorded: only what is new since the call before.
        attributes = {"gen_ai.input.messages": as_text([*map(_message, input["messages"])])}
        if instructions := input.get("instructions"):
            attributes["gen_ai.system_instructions"] = as_text([_text(instructions)])
        return attributes
    if action == "group":
        return {}
    return {"gen_ai.tool.call.arguments" if action == "tool" else "covey.input": as_text(input)}


def of_output(action: Action, value: Json) -> dict[str, str]:
    if action == "agent":
        message = {"role": "assistant", "parts": [_text(value)], "finish_reason": "stop"}
    elif action == "model":
        message = _message(value["message"]) | {"finish_reason": finish_reason(value)}
    elif action == "group":
        return {}
    else:
        return {"gen_ai.tool.call.result" if action == "tool" else "covey.result": as_text(value)}
    return {"gen_ai.output.messages": as_text([message])}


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
