"""Anthropic's Messages API: directly, on Bedrock and on Vertex."""

import json
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from tests.emulator import computer
from tests.emulator.cache import Cache, Prompt, fingerprint
from tests.emulator.script import (
    Call,
    Fail,
    Output,
    Said,
    Say,
    Seen,
    check_images,
    need,
    pieces,
    tokens,
)
from tests.emulator.strict import check_for_claude

NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
NEW_VERSION = "2026-10-21"
OLD_VERSIONS = {"": "2023-06-01", "bedrock": "bedrock-2023-05-31", "vertex": "vertex-2023-10-16"}
SAMPLING = ("temperature", "top_p", "top_k")
FIELDS = {
    *("model", "max_tokens", "messages", "system", "tools", "tool_choice", "thinking", "stream"),
    *("output_config", "cache_control", "metadata", "stop_sequences", "container", *SAMPLING),
}
SERVER_TOOLS = {"web_search_20250305": "web_search", "code_execution_20250825": "code_execution"}
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


@dataclass(frozen=True)
class Claude:
    version: float
    modes: str
    """The values of `thinking.type` that it takes."""
    cache_minimum: int = 512

    @property
    def window(self) -> int:
        return 200_000 if self.version < 4.6 else 1_000_000


CLAUDES = {
    "opus-5-6": Claude(5.6, "adaptive"),
    "sonnet-5-6": Claude(5.6, "adaptive"),
    "fable-5-2": Claude(5.6, "adaptive"),
    "haiku-5-5": Claude(5.5, "adaptive disabled"),
    "opus-5-5": Claude(5.5, "adaptive"),
    "sonnet-5-5": Claude(5.5, "adaptive between_tools"),
    "opus-5": Claude(5, "adaptive disabled"),
    "sonnet-5": Claude(5, "adaptive disabled", 1024),
    "opus-4-8": Claude(4.8, "adaptive disabled", 1024),
    "opus-4-7": Claude(4.7, "adaptive disabled", 2048),
    "opus-4-6": Claude(4.6, "adaptive enabled disabled", 4096),
    "sonnet-4-6": Claude(4.6, "adaptive enabled disabled", 1024),
    "haiku-4-5": Claude(4.5, "enabled disabled", 4096),
    "opus-4-5": Claude(4.5, "enabled disabled", 4096),
}


def claude_named(model: str) -> Claude | None:
    if "claude-" not in model:
        return None
    name = re.sub(r"([-@]\d{8})?(-v1(:0)?)?(:\w+)?$", "", model.partition("claude-")[2])
    need(name.replace(".", "-") in CLAUDES, f"model: {model}", 404)
    return CLAUDES[name.replace(".", "-")]


def _blocks(content: Any) -> list[dict]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _bare(block: dict) -> dict:
    return {key: value for key, value in block.items() if key != "cache_control"}


class Messages:
    api = "anthropic"

    def __init__(self, seen: Seen) -> None:
        self.seen, self.body = seen, seen.body
        path = unquote(seen.path.partition("?")[0])
        self.cloud, seen.model = "", self.body.get("model", "")
        self.streams = bool(self.body.get("stream"))
        if found := re.search(r"/model/(.+)/invoke(-with-response-stream)?$", path):
            self.cloud, seen.model, self.streams = "bedrock", found[1], bool(found[2])
        elif found := re.search(r"/publishers/anthropic/models/(.+):\w+$", path):
            self.cloud, seen.model = "vertex", found[1]

    def accept(self, cache: Cache, window: int | None) -> list[str]:
        seen, body = self.seen, self.body
        self.claude = claude = claude_named(seen.model)
        need("max_tokens" in body, "max_tokens: Field required")
        need(body.get("messages"), "messages: at least one message is required")
        self.system = _blocks(body.get("system") or [])
        self.turns: list[tuple[str, list[dict]]] = []
        for message in body["messages"]:
            need(message["role"] in ("user", "assistant"), "messages: unexpected role")
            need(message["content"], "messages: all messages must have non-empty content")
            if not self.turns or self.turns[-1][0] != message["role"]:
                self.turns.append((message["role"], []))
            self.turns[-1][1].extend(_blocks(message["content"]))
        self.thinking = body.get("thinking", {})
        self.output = body.get("output_config", {})
        self._describe()
        self._check_version()
        self._check_pairing()
        if claude:
            self._check_thinking(claude)
            self._check_sampling(claude)
            self._check_tools(claude)
            self._check_content(claude)
            self._check_server_blocks()
            check_images(body, "At least one of the image dimensions exceed max allowed size: 8000")
        self._check_signatures()

        prompt = self._prompt()
        seen.input_tokens = prompt.size
        if window := window or (claude and claude.window):
            problem = f"prompt is too long: {prompt.size} tokens > {window} maximum"
            need(prompt.size <= window, problem)
        need(len(prompt.marks) <= 4, "A maximum of 4 blocks with cache_control may be provided.")
        return cache.at_marks(prompt, seen, claude.cache_minimum) if claude else []

    def _describe(self) -> None:
        seen, body = self.seen, self.body
        seen.system = "".join(block["text"] for block in self.system)
        seen.tools = [tool.get("name") or tool["type"] for tool in body.get("tools", ())]
        seen.may_call = body.get("tool_choice", {}).get("type") != "none"
        seen.schema = self.output.get("format", {}).get("schema")
        seen.max_output = body["max_tokens"]
        for role, blocks in self.turns:
            said = Said(role)
            for block in blocks:
                if block["type"] == "tool_result":
                    parts = _blocks(block.get("content", ""))
                    files = [p["source"]["media_type"] for p in parts if p["type"] == "image"]
                    text = "".join(p["text"] for p in parts if p["type"] != "image")
                    failed = block.get("is_error", False)
                    seen.messages.append(
                        Said("tool", text, [], block["tool_use_id"], failed, files)
                    )
                elif block["type"] == "tool_use":
                    said.calls.append(Call(block["id"], block["name"], block["input"]))
                elif block["type"] in ("image", "document"):
                    said.files.append(block["source"]["media_type"])
                elif block["type"] == "text":
                    said.text += block["text"]
                    if role == "user":
                        seen.messages.append(said)
                        said = Said(role)
            if role == "assistant" or said.files:
                seen.messages.append(said)

    def _check_version(self) -> None:
        body = self.body
        version = body.get("anthropic_version") or self.seen.headers.get("anthropic-version")
        need(version in (NEW_VERSION, OLD_VERSIONS[self.cloud]), f"invalid version: {version}")
        if self.cloud == "vertex" or (self.cloud and self.claude and self.claude.version == 4.5):
            need(version != NEW_VERSION, f"Invalid API version: {version}")
        allowed = FIELDS | {"anthropic_version"} if self.cloud else set(FIELDS)
        allowed -= {"bedrock": {"model", "stream"}, "vertex": {"model"}}.get(self.cloud, set())
        if version == NEW_VERSION:
            allowed -= set(SAMPLING)
        for name in body.keys() - allowed:
            need(False, f"{name}: Extra inputs are not permitted")

    def _check_sampling(self, claude: Claude) -> None:
        given = [name for name in SAMPLING if name in self.body]
        need(not given or claude.version < 4.7, f"`{given}` is deprecated for this model.")
        both = "temperature" in given and "top_p" in given
        need(not both, "`temperature` and `top_p` cannot both be specified for this model.")
        need(0 <= self.body.get("temperature", 1) <= 1, "temperature: range: 0..1")
        if self._thinks:
            mild = self.body.get("temperature", 1) == 1 and self.body.get("top_p", 1) >= 0.95
            need(mild, "`temperature` may only be set to 1 when thinking is enabled.")

    @property
    def _thinks(self) -> bool:
        usual = "adaptive" if self.claude and self.claude.version >= 5 else "disabled"
        return self.thinking.get("type", usual) in ("adaptive", "enabled")

    def _check_thinking(self, claude: Claude) -> None:
        mode, effort, cap = (
            self.thinking.get("type"),
            self.output.get("effort"),
            self.seen.max_output,
        )
        need(cap <= (64_000 if claude.version < 4.6 else 128_000), f"max_tokens: {cap} is too high")
        known = mode is None or mode in claude.modes.split()
        need(known, f'"thinking.type.{mode}" is not supported for this model.')
        efforts = [None]
        efforts += ["low", "medium", "high", "max"] * (claude.version >= 4.6)
        efforts += ["xhigh"] * (claude.version >= 4.7)
        need(effort in efforts, f"This model does not support effort level '{effort}'.")
        if mode != "enabled":
            return
        budget = self.thinking["budget_tokens"]
        need(budget >= 1024, "thinking.budget_tokens: Input should be at least 1024")
        need(budget < cap, "`max_tokens` must be greater than `thinking.budget_tokens`.")
        opening = None
        for role, blocks in reversed(self.turns):
            if role == "assistant":
                opening = blocks[0]["type"]
            elif blocks[0]["type"] != "tool_result":
                break
        problem = f"messages: Expected `thinking` or `redacted_thinking`, but found `{opening}`."
        need(opening in (None, "thinking", "redacted_thinking"), problem)

    def _check_tools(self, claude: Claude) -> None:
        tools, choice = self.body.get("tools", []), self.body.get("tool_choice", {}).get("type")
        computer.check_members(tools, [block for _, blocks in self.turns for block in blocks])
        for tool in tools:
            if computer.is_computer(tool):
                betas = self.seen.headers.get("anthropic-beta", "")
                computer.check_declaration(tool, self.seen.model, claude.version, betas)
                continue
            if kind := SERVER_TOOLS.get(tool.get("type")):
                is_served = not self.cloud or (self.cloud, kind) == ("vertex", "web_search")
                need(is_served, f"tool type '{tool['type']}' is not supported for this model")
                need(tool["name"] == kind, f"tools.name: Input should be '{kind}'")
                continue
            problem = "input_schema does not support oneOf, allOf, or anyOf at the top level"
            need({"oneOf", "allOf", "anyOf"}.isdisjoint(tool["input_schema"]), problem)
            need(NAME.fullmatch(tool["name"]), f"tools.name: should match '^{NAME.pattern}$'")
            need(tool["input_schema"].get("type") == "object", "input_schema.type: Field required")
        need(len(set(self.seen.tools)) == len(tools), "tools: Tool names must be unique.")
        need(tools or not choice, "tool_choice may only be specified while providing tools")
        if choice in ("any", "tool"):
            allowed = "disabled" in claude.modes and self.thinking.get("type") != "enabled"
            need(allowed, "tool_choice: forcing a tool is not supported here.")
        uses_tools = any(said.calls for said in self.seen.messages)
        need(tools or not uses_tools, "Requests with `tool_use` blocks must define `tools`.")
        schemas = [tool["input_schema"] for tool in tools if tool.get("strict")]
        need(len(schemas) <= 20, "Too many strict tools.")
        schemas += [self.seen.schema] if self.seen.schema is not None else []
        check_for_claude(schemas, "output_config.format.schema")

    def _check_pairing(self) -> None:
        waiting: list[str] = []
        used: set[str] = set()
        for i, (_, blocks) in enumerate([*self.turns, ("user", [])]):
            results = [b["tool_use_id"] for b in blocks if b["type"] == "tool_result"]
            for id in set(results) - set(waiting):
                need(False, f"messages.{i}: unexpected `tool_use_id` in `tool_result` blocks: {id}")
            first = [block.get("tool_use_id", "") for block in blocks[: len(waiting)]]
            need(
                sorted(first) == sorted(waiting) == sorted(results),
                f"messages.{i}: `tool_use` ids were found without `tool_result` blocks "
                "immediately after.",
            )
            waiting = []
            for call in (block for block in blocks if block["type"] == "tool_use"):
                need(re.fullmatch(r"[a-zA-Z0-9_-]+", call["id"]), "tool_use.id: invalid characters")
                need(call["id"] not in used, f"messages.{i}: `tool_use` ids must be unique")
                need(isinstance(call["input"], dict), "tool_use.input: should be a dictionary")
                used.add(call["id"])
                waiting.append(call["id"])

    def _check_content(self, claude: Claude) -> None:
        for role, blocks in [("system", self.system), *self.turns]:
            for block in blocks:
                blank = block["type"] == "text" and not block["text"].strip()
                need(not blank, "messages: text content blocks must contain non-whitespace text")
                silent = block.get("is_error") and not block.get("content")
                need(not silent, "tool_result: content cannot be empty if `is_error` is true")
            ends_thinking = role == "assistant" and blocks[-1]["type"] == "thinking"
            need(not ends_thinking, "The final block in an assistant message cannot be `thinking`.")
        role, blocks = self.turns[-1]
        paused = any(block.get("signature", "").endswith("|paused") for block in blocks)
        paused = paused or blocks[-1]["type"].endswith(("server_tool_use", "_tool_result"))
        prefilled = role == "assistant" and not paused and claude.version >= 4.6
        need(not prefilled, "This model does not support assistant message prefill.")

    def _check_server_blocks(self) -> None:
        declared = {SERVER_TOOLS.get(tool.get("type")) for tool in self.body.get("tools", ())}
        has_code = "code_execution" in declared
        need(has_code or "container" not in self.body, "container: needs the code execution tool")
        for _, blocks in self.turns:
            uses = [block["id"] for block in blocks if block["type"] == "server_tool_use"]
            results = [b["tool_use_id"] for b in blocks if b["type"].endswith("_tool_result")]
            need(uses == results, "`server_tool_use` was found without its result block")
            for citation in (each for block in blocks for each in block.get("citations", ())):
                intact = citation["encrypted_index"] == fingerprint(citation["url"])
                need(intact and "web_search" in declared, "citations: invalid encrypted_index")

    def _server_blocks(self, say: Say) -> list[tuple[dict, list[dict], dict]]:
        ran = []
        for query, url in say.searches:
            page = {"type": "web_search_result", "url": url, "encrypted_content": fingerprint(url)}
            ran.append(("web_search", {"query": query}, [page | {"title": query.title()}]))
        for code, output in say.code:
            result = {"type": "bash_code_execution_result", "stdout": output, "return_code": 0}
            ran.append(("bash_code_execution", {"command": code}, result))
        blocks = []
        for name, input, content in ran:
            assert name.removeprefix("bash_") in self.seen.tools, f"{name} was not offered"
            id = f"srvtoolu_{uuid.uuid4().hex[:12]}"
            use = {"type": "server_tool_use", "id": id, "name": name, "input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": p} for p in pieces(json.dumps(input))
            ]
            result = {"type": f"{name}_tool_result", "tool_use_id": id, "content": content}
            blocks += [(use, deltas, use | {"input": input}), (result, [], result)]
        return blocks

    def _check_signatures(self) -> None:
        """Also leaves `self.bound`, the hash that this reply's thinking is bound to."""
        bound = fingerprint([_bare(b) for b in (*self.system, *self.body.get("tools", ()))])
        is_enforced = self.claude is not None and self.claude.version >= 5.5
        for i, (role, blocks) in enumerate(self.turns):
            for block in (each for each in blocks if each["type"] == "thinking"):
                model, text, prefix, *_ = [*block["signature"].split("|"), "", ""]
                problem = f"messages.{i}: Invalid `signature` in `thinking` block"
                need(text == fingerprint(block["thinking"]), problem)
                if is_enforced and model == self.seen.model:
                    need(prefix == bound, f"{problem}. It is bound to a different conversation.")
            bound = fingerprint(bound, role, [_bare(block) for block in blocks])
        self.bound = bound

    def _prompt(self) -> Prompt:
        prompt = Prompt(self.seen.model)
        for block in (*self.body.get("tools", ()), *self.system):
            prompt.add(_bare(block), marked="cache_control" in block)
        prompt.vary([self.body.get("tool_choice"), self.thinking, self.output.get("effort")])
        for role, blocks in self.turns:
            previous = None
            for block in blocks:
                kind = block["type"]
                prompt.add(
                    [role, _bare(block)],
                    marked="cache_control" in block,
                    media=kind in ("image", "document")
                    or '"type": "image"' in json.dumps(block.get("content")),
                    joined=kind == previous and "tool" in kind and self.cloud != "bedrock",
                )
                previous = kind
        if "cache_control" in self.body:
            prompt.marks.append(len(prompt.prefixes) - 1)
        return prompt

    def error(self, fail: Fail) -> dict:
        if self.cloud == "bedrock" and not fail.midstream:
            return {"message": fail.message}
        error = {"type": ERROR_TYPES.get(fail.status, "api_error"), "message": fail.message}
        details = {"details": {"error_code": fail.code}} if fail.code else {}
        return {"type": "error", "error": error | details}

    def failing_events(self, fail: Fail) -> list:
        return [self.answer(Say())[1][0], self.error(fail)]

    def answer(self, say: Say) -> tuple[dict, list, list]:
        """The reply as one document, as the events of its content, and as those that end it."""
        seen = self.seen
        out = Output.of(say, seen, seen.max_output, "toolu_")
        blocks: list[tuple[dict, list[dict], dict]] = []  # As it starts, its deltas, and whole.
        # On a budget, Claude thinks at the start of a turn only.
        resumes = self.thinking.get("type") == "enabled" and seen.messages[-1].role == "tool"
        if out.thinking or (self._thinks and not resumes):
            hidden = self.claude and self.claude.version >= 4.7
            text = "" if hidden and self.thinking.get("display") != "summarized" else out.thinking
            signature = "|".join([seen.model, fingerprint(text), self.bound])
            signature += "|paused" * (out.stop == "pause")
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(text)]
            deltas.append({"type": "signature_delta", "signature": signature})
            start = {"type": "thinking", "thinking": "", "signature": ""}
            blocks.append((start, deltas, start | {"thinking": text, "signature": signature}))
        blocks += self._server_blocks(say)
        if out.text:
            citations = [
                {"type": "web_search_result_location", "url": url, "title": query.title()}
                | {"cited_text": out.text[:20], "encrypted_index": fingerprint(url)}
                for query, url in say.searches
            ]
            deltas = [{"type": "citations_delta", "citation": each} for each in citations]
            deltas += [{"type": "text_delta", "text": piece} for piece in pieces(out.text)]
            whole = {"type": "text", "text": out.text} | (
                {"citations": citations} if citations else {}
            )
            blocks.append(({"type": "text", "text": ""}, deltas, whole))
        for id, name, arguments in out.calls:
            start = whole = {"type": "tool_use", "id": id, **computer.named(name), "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": p} for p in pieces(arguments)]
            with suppress(ValueError):
                whole = start | {"input": json.loads(arguments)}
            blocks.append((start, deltas, whole))

        reasons = {None: "tool_use" if out.calls else "end_turn", "length": "max_tokens"}
        reason = (reasons | {"pause": "pause_turn"}).get(out.stop, out.stop)
        read, written = (0, 0) if say.usage else (seen.cached_tokens, seen.cache_write_tokens)
        usage = {
            "input_tokens": out.input_tokens - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "output_tokens": 1,
        }
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": seen.model}
        opening = message | {"content": [], "usage": usage}
        events = [{"type": "message_start", "message": opening}, {"type": "ping"}]
        for index, (start, deltas, _) in enumerate(blocks):
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
            events.append({"type": "content_block_stop", "index": index})
        spent = usage | {"output_tokens": out.output_tokens}  # The counts are cumulative.
        spent["output_tokens_details"] = {"thinking_tokens": tokens(out.thinking)}
        spent["server_tool_use"] = {"web_search_requests": len(say.searches)}
        delta = {"stop_reason": reason}
        if say.code:
            delta["container"] = {"id": "container_1", "expires_at": "2999-01-01T00:00:00Z"}
        ending = {"type": "message_delta", "delta": delta, "usage": spent}
        content = [whole for _, _, whole in blocks]
        document = message | {"content": content, "usage": spent} | delta
        return document, events, [ending, {"type": "message_stop"}]
