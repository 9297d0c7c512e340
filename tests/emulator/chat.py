"""Chat Completions: OpenAI's own, OpenRouter's, Gemini's, DeepSeek's and a plain server's."""

import re
from itertools import pairwise

from tests.emulator import gpt
from tests.emulator.anthropic import NAME, claude_named
from tests.emulator.cache import Cache, Prompt, fingerprint
from tests.emulator.script import Fail, Output, Say, Seen, need, pieces, tokens
from tests.emulator.strict import check_for_claude, check_for_gpt

FIELDS = {
    *("model", "messages", "stream", "stream_options", "store", "max_completion_tokens", "tools"),
    *("tool_choice", "reasoning_effort", "temperature", "top_p", "response_format", "metadata"),
    *("prompt_cache_key", "prompt_cache_options", "parallel_tool_calls", "n"),
}
OLDER_FIELDS = {"stop", "max_tokens"}
"""Models that can reason refuse these."""
DOLLARS_PER_TOKEN = 0.000001
"""What the emulated OpenRouter charges."""


class Chat:
    api = "chat"
    cloud = ""

    def __init__(self, seen: Seen) -> None:
        self.seen, self.body = seen, seen.body
        seen.model = self.body.get("model", "")
        self.streams = bool(self.body.get("stream"))
        self.is_router = seen.path.startswith("/api/")
        self.is_gemini = seen.model.startswith("gemini")
        self.is_mistral = "stral" in seen.model
        self.is_deepseek = seen.model.startswith("deepseek") and not self.is_router

    def accept(self, cache: Cache, window: int | None) -> list[str]:
        seen, body = self.seen, self.body
        model, claude = gpt.gpt_named(seen.model), claude_named(seen.model)
        form = (body.get("response_format") or {}).get("json_schema", {})
        seen.tools = [tool["function"]["name"] for tool in body.get("tools") or ()]
        seen.may_call = body.get("tool_choice") != "none"
        seen.schema = form.get("schema")
        # Most compatible servers read only the older name.
        seen.max_output = body.get("max_completion_tokens" if model else "max_tokens")
        prompt = self._read_messages()
        seen.input_tokens = prompt.size
        gpt.check_conversation(seen, 40 if model else None)
        gpt.check_window(seen, window or ((model or claude) and (model or claude).window))
        if self.is_router:
            reasoning = body.get("reasoning", {})
            both = "effort" in reasoning and "max_tokens" in reasoning
            need(not both, 'Only one of "reasoning.effort" and "reasoning.max_tokens" can be set.')
            must_think = re.search(r"gemini-3|claude-\w+-5\.[56]|gpt-oss|brand-new", seen.model)
            off = reasoning.get("enabled") is False
            need(
                not (must_think and off),
                "Reasoning is mandatory for this endpoint and cannot be disabled.",
            )
        if seen.model.startswith("kimi-k3"):
            need(body.get("temperature", 1) == 1, "invalid temperature: only 1 is allowed")
            need(body.get("top_p", 0.95) == 0.95, "invalid top_p: only 0.95 is allowed")
        if self.is_mistral:
            for before, after in pairwise(said.role for said in seen.messages):
                need(
                    (before, after) != ("tool", "user"), "Unexpected role 'user' after role 'tool'"
                )
            for id in (call.id for said in seen.messages for call in said.calls):
                need(
                    re.fullmatch(r"[a-zA-Z0-9]{9}", id), f"Tool call id was {id} but must be 9 long"
                )
        if self.is_deepseek:
            need(seen.schema is None, "This response_format type is unavailable now")
            thinks = body.get("thinking", {}).get("type") != "disabled"
            forced = body.get("tool_choice") not in (None, "auto", "none")
            need(not (thinks and forced), "Thinking mode does not support this tool_choice")
        if model:
            need(model.has_chat, "This model is only supported in v1/responses.", 404)
            fields = FIELDS if model.reasons else FIELDS | OLDER_FIELDS
            reasons = gpt.check_options(model, seen, fields, body.get("reasoning_effort"))
            problem = "Function tools with reasoning are not supported here. Use /v1/responses."
            need(not (reasons and seen.tools), problem)
            if seen.schema is not None:
                check_for_gpt(seen.schema, "response_format", strict=bool(form.get("strict")))
            return cache.automatic(prompt, seen, 1024)
        if claude:
            check_for_claude([seen.schema] if seen.schema else [], "response_format")
            ids = [call.id for said in seen.messages for call in said.calls]
            need(all(NAME.fullmatch(id) for id in ids), "tool_use.id: invalid characters")
            need(
                len(prompt.marks) <= 4, "A maximum of 4 blocks with cache_control may be provided."
            )
            return cache.at_marks(prompt, seen, claude.cache_minimum)
        return []

    def _read_messages(self) -> Prompt:
        seen, prompt = self.seen, Prompt(self.seen.model)
        prompt.add(self.body.get("tools", []))
        for position, message in enumerate(self.body["messages"]):
            role, content = message["role"], message.get("content")
            if self.is_mistral and isinstance(content, list):
                content = [part for part in content if part["type"] != "thinking"]
            said = gpt.said_of(role, content, message.get("tool_call_id", ""))
            for call in message.get("tool_calls", ()):
                function = call["function"]
                said.calls.append(gpt.call_of(call["id"], function["name"], function["arguments"]))
            need(content or said.calls or role == "tool", "A message needs content or tool_calls.")
            need(role == "user" or not said.files, "Images are only allowed for the role 'user'.")
            if role in ("system", "developer"):
                need(position == 0, "System message must be at the beginning.")
                seen.system = said.text
            else:
                seen.messages.append(said)
            self._check_echoes(message)
            marked = isinstance(content, list) and any("cache_control" in part for part in content)
            prompt.add([role, said.text, said.calls, said.call_id], marked=marked)
        return prompt

    def _check_echoes(self, message: dict) -> None:
        for detail in message.get("reasoning_details", ()):
            intact = detail.get("signature") == fingerprint(detail.get("text", ""))
            need(intact, "Invalid `signature` in `thinking` block")
        if not (calls := message.get("tool_calls")):
            return
        if self.is_deepseek:
            need("reasoning_content" in message, "The `reasoning_content` must be passed back.")
        if self.is_gemini:
            signature = calls[0].get("extra_content", {}).get("google", {}).get("thought_signature")
            valid = (fingerprint(calls[0]["function"]["name"]), "skip_thought_signature_validator")
            need(signature in valid, "Function call is missing a thought_signature.")

    def error(self, fail: Fail) -> dict | list:
        if self.is_router or self.is_gemini:
            error = {"error": {"code": fail.status, "message": fail.message}}
            return [error] if self.is_gemini else error
        return {"error": gpt.error_of(fail)}

    def failing_events(self, fail: Fail) -> list:
        error = {"code": fail.code or fail.status, "message": fail.message}
        choice = {"index": 0, "delta": {"content": ""}, "finish_reason": "error"}
        return [self.answer(Say())[1][0], {"error": error, "choices": [choice]}]

    def answer(self, say: Say) -> tuple[dict, list, list]:
        seen = self.seen
        out = Output.of(say, seen, seen.max_output, "call_")
        message = {"role": "assistant", "content": out.text or None}
        deltas: list[dict] = [{"role": "assistant", "content": ""}]
        if out.thinking and self.is_mistral:
            parts = [{"type": "text", "text": piece} for piece in pieces(out.thinking)]
            deltas += [{"content": [{"type": "thinking", "thinking": [part]}]} for part in parts]
        elif out.thinking:
            name = "reasoning_content" if self.is_deepseek else "reasoning"
            message[name] = out.thinking
            detail = {"type": "reasoning.text", "index": 0, "format": "unknown"}
            for piece in pieces(out.thinking):
                more = {"reasoning_details": [detail | {"text": piece}]} if self.is_router else {}
                deltas.append({name: piece} | more)
            if self.is_router:
                detail |= {"signature": fingerprint(out.thinking)}
                deltas.append({"reasoning_details": [detail]})
                message["reasoning_details"] = [detail | {"text": out.thinking}]
        deltas += [{"content": piece} for piece in pieces(out.text)]
        if self.is_gemini and not out.calls:
            message["extra_content"] = {"google": {"thought_signature": fingerprint(out.text)}}
            deltas.append({"extra_content": message["extra_content"]})
        for index, (id, name, arguments) in enumerate(out.calls):
            call = {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}
            if self.is_gemini and index == 0:
                call["extra_content"] = {"google": {"thought_signature": fingerprint(name)}}
            fragments = [call, *({"function": {"arguments": p}} for p in pieces(arguments))]
            deltas += [{"tool_calls": [fragment | {"index": index}]} for fragment in fragments]
            whole = call | {"function": {"name": name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append(whole)

        reasons = {None: "tool_calls" if out.calls else "stop", "refusal": "content_filter"}
        reason = reasons.get(out.stop, out.stop)
        read, written = (0, 0) if say.usage else (seen.cached_tokens, seen.cache_write_tokens)
        total = out.input_tokens + out.output_tokens
        usage = {
            "prompt_tokens": out.input_tokens,
            "prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
            "completion_tokens": out.output_tokens - tokens(out.thinking) * self.is_gemini,
            "total_tokens": total,
        }
        if not self.is_gemini:
            usage["completion_tokens_details"] = {"reasoning_tokens": tokens(out.thinking)}
        if self.is_router:
            usage["cost"] = round(total * DOLLARS_PER_TOKEN, 6)
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "model": seen.model}
        head["created"] = 1_790_000_000
        if self.is_gemini:
            head["usage"] = usage
        events: list = [head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        if self.is_router:
            events.insert(1, ": OPENROUTER PROCESSING\n\n")
        ending = [head | {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}]
        if self.is_router or self.body.get("stream_options", {}).get("include_usage"):
            ending.append(head | {"choices": [], "usage": usage})
        choices = [{"index": 0, "message": message, "finish_reason": reason}]
        document = head | {"object": "chat.completion", "choices": choices, "usage": usage}
        return document, events, [*ending, "data: [DONE]\n\n"]
