"""The rules that OpenAI's two formats share."""

import json
import re
from dataclasses import dataclass
from typing import Any

from tests.emulator.script import Call, Fail, RefusalError, Said, Seen, check_images, need

NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
ERROR_PREFIX = "Error: "


@dataclass(frozen=True)
class Gpt:
    can_stop_reasoning: bool = False
    reasons: bool = True
    window: int = 1_050_000
    most_output: int = 128_000
    efforts: str = "low medium high xhigh max"
    has_chat: bool = True


GPTS = {
    "gpt-6.3-astra": Gpt(),
    "gpt-6.2-sol": Gpt(),
    "gpt-6.1-terra": Gpt(can_stop_reasoning=True),
    "gpt-6-luna": Gpt(can_stop_reasoning=True),
    "gpt-5.5-pro": Gpt(efforts="medium high xhigh", has_chat=False),
    "gpt-5.4": Gpt(can_stop_reasoning=True, efforts="low medium high xhigh"),
    "gpt-4o": Gpt(reasons=False, window=128_000, most_output=16_384),
}


def gpt_named(model: str) -> Gpt | None:
    if not re.match(r"gpt-\d|o\d", model):
        return None
    problem = f"The model `{model}` does not exist or you do not have access to it."
    need(model in GPTS, problem, 404, "model_not_found")
    return GPTS[model]


def check_options(gpt: Gpt, seen: Seen, fields: set[str], effort: str | None) -> bool:
    """Returns whether the model will reason."""
    for name in seen.body.keys() - fields:
        need(False, f"Unknown parameter: '{name}'.", code="unknown_parameter")
    efforts = [None]
    efforts += [e for e in gpt.efforts.split() if (seen.api, e) != ("chat", "max")] * gpt.reasons
    efforts += ["none"] * gpt.can_stop_reasoning
    need(
        effort in efforts,
        f"Unsupported value: '{effort}' with this model.",
        code="unsupported_value",
    )
    reasons = gpt.reasons and effort != "none"
    for name in seen.body.keys() & {"temperature", "top_p"}:
        problem = f"Unsupported parameter: '{name}' is not supported with this model."
        need(not reasons, problem, code="unsupported_parameter")
    need((seen.max_output or 0) <= gpt.most_output, "The output limit is too large for this model.")
    check_images(seen.body, "The image data you provided does not represent a valid image.")
    for tool in seen.body.get("tools") or ():
        schema = tool.get("function", tool).get("parameters") or {}
        problem = (
            "Invalid schema for function: must not have 'oneOf'/'anyOf'/'allOf' at the top level."
        )
        need({"oneOf", "anyOf", "allOf"}.isdisjoint(schema), problem)
    return reasons


def check_conversation(seen: Seen, longest_id: int | None) -> None:
    for name in seen.tools:
        need(NAME.fullmatch(name), f"Invalid 'tools.name': expected '^{NAME.pattern}$'.")
    # OpenAI's own Agents SDK sends Responses an empty list for an agent without tools.
    need(seen.api == "responses" or seen.body.get("tools") != [], "Invalid 'tools': empty array.")
    need(seen.tools or seen.body.get("tool_choice") is None, "'tool_choice' needs 'tools'.")
    waiting: list[str] = []
    for said in (*seen.messages, Said("user")):
        if said.role == "tool":
            need(said.call_id in waiting, f"No tool call found for output with id {said.call_id}.")
            waiting.remove(said.call_id)
            continue
        need(not waiting, f"No tool output found for function call {waiting}.")
        waiting = [call.id for call in said.calls]
        need(all(waiting) and len(set(waiting)) == len(waiting), "Call ids must be distinct.")
        need(all(len(id) <= (longest_id or len(id)) for id in waiting), "Call id: string too long.")


def check_window(seen: Seen, window: int | None) -> None:
    problem = f"This model's maximum context length is {window} tokens, not {seen.input_tokens}."
    need(not window or seen.input_tokens <= window, problem, code="context_length_exceeded")


def call_of(id: str, name: str, arguments: Any) -> Call:
    try:
        return Call(id, name, json.loads(arguments))
    except (ValueError, TypeError):
        raise RefusalError("Invalid function arguments in the history: not JSON text.") from None


def said_of(role: str, content: Any, call_id: str = "") -> Said:
    said = Said(role, call_id=call_id)
    for part in [{"text": content}] if isinstance(content, str) else content or ():
        if "text" in part:
            said.text += part["text"]
        else:
            found = re.search(r'"data:([\w/]+);base64,', json.dumps(part))
            need(found, "Invalid content part: expected text, or a data URL.")
            said.files.append(found[1])
    if role == "tool" and said.text.startswith(ERROR_PREFIX):
        said.text, said.is_error = said.text.removeprefix(ERROR_PREFIX), True
    return said


def error_of(fail: Fail) -> dict:
    kind = "server_error" if fail.status >= 500 else "invalid_request_error"
    usual = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(fail.status)
    return {"message": fail.message, "type": kind, "param": None, "code": fail.code or usual}
