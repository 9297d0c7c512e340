"""OpenAI's Responses API, also as Azure serves it."""

import uuid
from itertools import chain

from tests.emulator import gpt
from tests.emulator.cache import Cache, Prompt, fingerprint
from tests.emulator.script import Fail, Output, Said, Say, Seen, need, pieces, tokens
from tests.emulator.strict import check_for_gpt

FIELDS = {
    *("model", "input", "instructions", "stream", "store", "max_output_tokens", "tools", "text"),
    *("tool_choice", "reasoning", "temperature", "top_p", "include", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "metadata", "conversation", "client_metadata"),
    "max_tool_calls",
}
# Each tool that OpenAI runs, and the field that it cannot do without.
HOSTED = {"file_search": "vector_store_ids", "code_interpreter": "container", "web_search": None}
HOSTED |= {"mcp": "server_label", "tool_search": None}


class Responses:
    api = "responses"
    cloud = ""
    is_verified = True

    def __init__(self, seen: Seen) -> None:
        self.seen, self.body = seen, seen.body
        seen.model = self.body.get("model", "")
        self.streams = bool(self.body.get("stream"))
        self.conversation: list[dict] = []
        """The items that the server holds. A reply adds to them."""

    def accept(self, cache: Cache, window: int | None) -> list[str]:
        seen, body = self.seen, self.body
        self.gpt = model = gpt.gpt_named(seen.model)
        items = body["input"]
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        form = body.get("text", {}).get("format", {})
        seen.system = body.get("instructions", "")
        self.given, items = items, [*self.conversation, *items]
        later = [item["tools"] for item in items if item.get("type") == "additional_tools"]
        tools = [*body.get("tools", ()), *chain(*later)]
        tools = [each for tool in tools for each in tool.get("tools", [tool])]  # Of namespaces.
        seen.tools = [tool["type"] if tool["type"] in HOSTED else tool["name"] for tool in tools]
        self.custom = {tool["name"] for tool in tools if tool["type"] == "custom"}
        for tool in tools:
            if needed := HOSTED.get(tool["type"]):
                need(needed in tool, f"Missing required parameter: 'tools.{needed}'.")
        seen.may_call = body.get("tool_choice") != "none"
        seen.schema, seen.max_output = form.get("schema"), body.get("max_output_tokens")
        prompt = Prompt(seen.model)
        prompt.add(body.get("tools", []))
        for item, following in zip(items, [*items[1:], {}], strict=True):
            self._read(item, following)
            prompt.add(item, media=bool(seen.messages and seen.messages[-1].files))
        gpt.check_conversation(seen, 64)
        self.reasons = False
        if model:
            effort = body.get("reasoning", {}).get("effort")
            if body.get("reasoning", {}).get("summary") and not self.is_verified:
                need(False, "Your organization must be verified to generate reasoning summaries.")
            self.reasons = gpt.check_options(model, seen, FIELDS, effort)
            need((seen.max_output or 16) >= 16, "Invalid 'max_output_tokens': expected >= 16.")
            if seen.schema is not None:
                need(form.get("name"), "Missing required parameter: 'text.format.name'.")
                check_for_gpt(seen.schema, "response_format", strict=form.get("strict", True))
            for tool in (each for each in tools if each["type"] == "function"):
                check_for_gpt(tool["parameters"], "function", strict=bool(tool.get("strict")))
        # `instructions` comes after the input, so it is never part of a cached prefix.
        seen.input_tokens = prompt.size + tokens(body.get("instructions", ""))
        gpt.check_window(seen, window or (model and model.window))
        return cache.automatic(prompt, seen, 1024) if model else []

    def _read(self, item: dict, following: dict) -> None:
        messages, kind = self.seen.messages, item.get("type", "message")
        if kind == "reasoning":
            id, sealed = item.get("id"), item.get("encrypted_content")
            need(sealed, f"Item with id '{id}' not found: `store` is false.", 404)
            problem = f"The encrypted content for item {id} could not be verified."
            need(
                sealed == fingerprint(self.seen.model, id),
                problem,
                400,
                "invalid_encrypted_content",
            )
            need("summary" in item, "Missing required parameter: 'summary'.")
            need(
                following.get("type") in ("function_call", "custom_tool_call")
                or following.get("role") == "assistant",
                f"Item '{id}' of type 'reasoning' came without its required following item.",
            )
        elif (
            kind in ("web_search_call", "code_interpreter_call") and self.body.get("store") is False
        ):
            need(False, f"Item with id '{item.get('id')}' not found: `store` is false.", 404)
        elif kind == "additional_tools":
            need(item["role"] == "developer", f"Invalid value: '{item['role']}'.")
        elif kind in ("custom_tool_call", "custom_tool_call_output"):
            as_function = {"type": kind.replace("custom_tool", "function"), "arguments": "{}"}
            self._read(item | as_function, following)
        elif kind == "function_call":
            if not messages or messages[-1].role != "assistant":
                messages.append(Said("assistant"))
            messages[-1].calls.append(gpt.call_of(item["call_id"], item["name"], item["arguments"]))
        elif kind == "function_call_output":
            for part in () if isinstance(item["output"], str) else item["output"]:
                need(part["type"].startswith("input_"), f"Invalid value: '{part['type']}'.")
            messages.append(gpt.said_of("tool", item["output"], item["call_id"]))
        else:
            need(kind == "message", f"Invalid value: '{kind}'.")
            role, content = item["role"], item["content"]
            for part in () if isinstance(content, str) else content:
                side = "output_" if role == "assistant" else "input_"
                need(part["type"].startswith(side), f"Invalid value: '{part['type']}'.")
            said = gpt.said_of(role, content)
            if role in ("system", "developer"):
                self.seen.system += said.text
            else:
                messages.append(said)

    def error(self, fail: Fail) -> dict:
        return {"error": gpt.error_of(fail)}

    def failing_events(self, fail: Fail) -> list:
        error = gpt.error_of(fail)
        error = {"code": error["code"] or error["type"], "message": fail.message}
        failed = {"status": "failed", "error": error, "output": []}
        return [self.answer(Say())[1][0], {"type": "response.failed", "response": failed}]

    def _hosted_calls(self, say: Say) -> list[dict]:
        """Their results are there only if the request asks for them."""
        calls = [
            ("web_search", {"action": {"type": "search", "query": query}}, "results", {"url": url})
            for query, url in say.searches
        ] + [
            (
                "code_interpreter",
                {"code": code, "container_id": "cntr_1"},
                "outputs",
                {"logs": logs},
            )
            for code, logs in say.code
        ]
        items = []
        for tool, fields, key, result in calls:
            assert tool in self.seen.tools, f"{tool} was not offered"
            item = {"type": f"{tool}_call", "id": f"ws_{uuid.uuid4().hex}", "status": "completed"}
            is_included = f"{tool}_call.{key}" in self.body.get("include", ())
            items.append(item | fields | {key: [result] if is_included else None})
        return items

    def answer(self, say: Say) -> tuple[dict, list, list]:
        seen = self.seen
        out = Output.of(say, seen, seen.max_output, "call_")
        items: list[tuple[dict, str, str, dict]] = []  # As added, its delta, its text, and done.
        if self.reasons or out.thinking:
            shown = (
                out.thinking
                if self.body.get("reasoning", {}).get("summary") or not self.gpt
                else ""
            )
            added = {"type": "reasoning", "id": f"rs_{uuid.uuid4().hex}", "summary": []}
            done = {
                "summary": [{"type": "summary_text", "text": shown}] if shown else [],
                "encrypted_content": fingerprint(seen.model, added["id"]),
            }
            items.append((added, "reasoning_summary_text", shown, done))
        items += [(done, "", "", {}) for done in self._hosted_calls(say)]
        if out.text:
            added = {"type": "message", "role": "assistant", "content": []}
            added["id"] = f"msg_{uuid.uuid4().hex}"
            if self.reasons:
                added["phase"] = "commentary" if out.calls else "final_answer"
            delta, key = (
                ("refusal", "refusal") if out.stop == "refusal" else ("output_text", "text")
            )
            span = {"type": "url_citation", "start_index": 0, "end_index": len(out.text)}
            cited = [span | {"url": url, "title": query.title()} for query, url in say.searches]
            part = {"type": delta, key: out.text} | (
                {"annotations": cited} if key == "text" else {}
            )
            items.append((added, delta, out.text, {"content": [part]}))
        for i, (id, name, arguments) in enumerate(out.calls):
            added = {"type": "function_call", "id": f"fc_{i}", "call_id": id, "name": name}
            key, delta = "arguments", "function_call_arguments"
            if name in self.custom:
                added["type"], key, delta = "custom_tool_call", "input", "custom_tool_call_input"
            items.append((added | {key: ""}, delta, arguments, {key: arguments}))

        response = {
            "object": "response",
            "created_at": 1_790_000_000,
            "model": seen.model,
            "error": None,
        }
        response["id"] = f"resp_{uuid.uuid4().hex}"
        events = [{"type": "response.created", "response": response | {"status": "in_progress"}}]
        for index, (added, delta, text, done) in enumerate(items):
            at = {"output_index": index}
            events.append({"type": "response.output_item.added", "item": added, **at})
            named = {"type": f"response.{delta}.delta", "item_id": added["id"], **at}
            events += [named | {"delta": piece} for piece in pieces(text)]
            events.append({"type": "response.output_item.done", "item": added | done, **at})
        read, written = (0, 0) if say.usage else (seen.cached_tokens, seen.cache_write_tokens)
        reason = {"length": "max_output_tokens"}.get(out.stop)
        if out.stop == "refusal" and not out.text:
            reason = "content_filter"
        response |= {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": [added | done for added, _, _, done in items],
            "usage": {
                "input_tokens": out.input_tokens,
                "input_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
                "output_tokens": out.output_tokens,
                "output_tokens_details": {"reasoning_tokens": tokens(out.thinking)},
                "total_tokens": out.input_tokens + out.output_tokens,
            },
        }
        if seen.path.startswith("/api/"):
            response["usage"]["cost"] = 0.25
        self.conversation += [*self.given, *response["output"]] if response["output"] else []
        return response, events, [{"type": f"response.{response['status']}", "response": response}]
