"""Anthropic's Messages format, including its Bedrock and Vertex variants."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from urllib.parse import quote

from covey.execution.protocols import Listener
from covey.execution.tool import wire_name
from covey.models.failures import ProviderError
from covey.models.plan import RequestPlan
from covey.models.profiles import Profile
from covey.models.providers import Provider, google_project, google_region
from covey.models.wire import (
    CACHE_MARK,
    NOTHING,
    PROVIDER_TOOLS,
    Post,
    PreparedRequest,
    Reader,
    Variant,
    Wire,
    arguments_text,
    cache_points,
    ordered_parts,
    safe_id,
)
from covey.types.messages import (
    MAX_PROVIDER_CALLS,
    Citation,
    File,
    MemberSpec,
    Message,
    ProviderToolSpec,
    Reply,
    Request,
    Stop,
    ToolSpec,
    ToolUse,
    fold,
)
from covey.types.usage import Usage
from covey.types.values import Json, as_text, encode

VERSION = "2026-10-21"
# The last version with sampling parameters, and the one that compatible servers implement.
OLD_VERSION = "2023-06-01"
# Bedrock refuses the newer version for some models, and Vertex documents only this one.
_CLOUD_VERSIONS = {"bedrock": "bedrock-2023-05-31", "vertex": "vertex-2023-10-16"}
_STOPS: dict[str, Stop] = {"max_tokens": "length", "refusal": "refusal", "pause_turn": "pause"}
_TURN = {False: b'{"role":"user","content":[', True: b'{"role":"assistant","content":['}
_CACHED = {"cache_control": {"type": "ephemeral"}}


class Messages(Wire):
    title = "Messages"
    optional = ("thinking.display", "tool_choice", "container")

    def __init__(
        self, name: str, provider: Provider, profile: Profile, env: Mapping[str, str]
    ) -> None:
        self._is_claude = profile.family == "claude"
        # Compatible servers know budgets, but not Claude's adaptive thinking.
        profile = profile if self._is_claude else replace(profile, efforts=(), off="disabled")
        super().__init__(name, provider, profile)
        # Bedrock and Vertex may not accept toolsets. Ordinary tools work everywhere.
        self._has_native_toolsets = (
            profile.has_native_toolsets and provider.name not in _CLOUD_VERSIONS
        )
        self._path = "/v1/messages"
        if provider.name == "bedrock":
            self._path = f"/model/{quote(self.id, safe=':')}/invoke-with-response-stream"
        elif provider.name == "vertex":
            self._path = (
                f"/projects/{google_project(env)}/locations/{google_region(env)}"
                f"/publishers/anthropic/models/{quote(self.id, safe='@')}:streamRawPredict"
            )

    def takes_budgets(self, *, llama: bool) -> bool:
        return True

    def adjust_plan(self, request: Request, plan: RequestPlan) -> RequestPlan:
        if plan.budget and self._is_claude and self._turn_lost_its_thinking(request):
            return RequestPlan(plan.cap, off=True)
        return plan

    def _turn_lost_its_thinking(self, request: Request) -> bool:
        """With a thinking budget, a turn of tool calls must start with thinking or use none."""
        messages = request.messages

        def extend_fold(turn: tuple[bool, bool], done: int) -> tuple[bool, bool]:
            has_results, has_thinking = turn
            for message in messages[done:]:
                if message.role == "tool":
                    has_results = True
                elif message.calls:
                    layout = self.native(message, [PROVIDER_TOOLS]) or ()
                    has_thinking |= any("echo" in e and "provider" not in e for e in layout)
                elif message.role == "assistant":
                    has_results = has_thinking = False
            return has_results, has_thinking

        has_results, has_thinking = fold(
            messages, f"turn of {self.name}", (False, False), extend_fold
        )
        return has_results and not has_thinking

    def post(self, prepared: PreparedRequest) -> Post:
        request, prefix = prepared.request, self.prefix(prepared.request)
        output: dict[str, Json] = {"effort": prepared.plan.effort} if prepared.plan.effort else {}
        if prepared.constrained:
            schema = self.strict_schema(request) or request.output_schema
            output["format"] = {"type": "json_schema", "schema": schema}
        fields = {
            "max_tokens": prepared.plan.cap,
            "thinking": self._thinking(prepared.plan),
            "output_config": output or None,
            "tool_choice": {"type": "none"} if prefix.forbids_calls(request) else None,
            "container": self._container(request),
            **prepared.sampling,
        }
        if prepared.llama and prepared.plan.off:
            fields["chat_template_kwargs"] = {"enable_thinking": False}
        is_old, headers = bool(prepared.sampling) or not self._is_claude, {}
        if cloud_version := _CLOUD_VERSIONS.get(self.provider.name):
            fields["anthropic_version"] = cloud_version
        else:
            fields["model"] = self.id
            headers["anthropic-version"] = OLD_VERSION if is_old else VERSION
        if self.provider.name != "bedrock":
            fields["stream"] = True
        turns = self._turns(request)
        encoded: dict[str, bytes | list[bytes]] = {"tools": prefix.tools, "system": prefix.system}
        return self.build_post(prepared, self._path, fields, headers, **encoded, messages=turns)

    def _container(self, request: Request) -> str | None:
        """The container that ran this conversation's code, so that its files are still there."""
        if all(tool.is_search for tool in request.provider_tools):
            return None
        layouts = (self.native(each, [PROVIDER_TOOLS]) or () for each in reversed(request.messages))
        found = next((s["container"] for e in layouts for s in e if "container" in s), None)
        is_live = found and datetime.fromisoformat(found["expires_at"]).timestamp() > time.time()
        return found["id"] if found and is_live else None

    def provider_tool(self, tool: ProviderToolSpec) -> Json:
        cloud = self.provider.name
        if not self._is_claude or cloud == "bedrock" or (cloud == "vertex" and not tool.is_search):
            return None
        if tool.is_search:
            uses = MAX_PROVIDER_CALLS
            return {"type": "web_search_20250305", "name": "web_search", "max_uses": uses}
        return {"type": "code_execution_20250825", "name": "code_execution"}

    def _thinking(self, plan: RequestPlan) -> Json:
        if plan.budget:
            return {"type": "enabled", "budget_tokens": plan.budget}
        if plan.effort:
            # Models that still accept a budget summarise their thinking by default.
            shown = {} if self.profile.takes_budget else {"display": "summarized"}
            return {"type": "adaptive", **shown}
        return {"type": self.profile.off} if plan.off and self.profile.off else None

    def _turns(self, request: Request) -> list[bytes]:
        """Each message is encoded as bare blocks, so that a turn's results share one message."""
        variant = [*self._toolsets(request.tools), *[PROVIDER_TOOLS] * bool(request.provider_tools)]
        parts = self.encoded(request.messages, variant)
        if self._is_claude:
            for i in cache_points(request.messages):
                parts[2 * i + 1] = parts[2 * i + 1][:-1] + CACHE_MARK + b"}"
        parts.append(b"]}]" if parts else b"[]")
        return parts

    def separator_before(self, messages: Sequence[Message], index: int) -> bytes:
        is_assistant = messages[index].role == "assistant"
        if not index:
            return b"[" + _TURN[is_assistant]
        was_assistant = messages[index - 1].role == "assistant"
        return b"," if is_assistant is was_assistant else b"]}," + _TURN[is_assistant]

    def _toolsets(self, tools: Sequence[ToolSpec]) -> dict[str, Json]:
        """The declarations of the toolsets that are sent in native form, by family name."""
        members = (
            tool for tool in tools if isinstance(tool, MemberSpec) and self._has_native_toolsets
        )
        return {_family(tool.name): tool.toolset for tool in members}

    def encode_at(self, messages: Sequence[Message], index: int, variant: Variant) -> bytes:
        """`variant` names the native toolsets. Their calls and results must name the family."""
        if not variant:
            return self.encode_message(messages[index])
        asked = next((messages[i].calls for i in range(index, -1, -1) if messages[i].calls), ())
        families = {call.id: _family(call.name) for call in asked if _family(call.name) in variant}
        return self._encode(messages[index], families, variant)

    def encode_message(self, message: Message) -> bytes:
        return self._encode(message, {}, ())

    def _encode(self, message: Message, families: Mapping[str, str], variant: Variant) -> bytes:
        """`families` maps the id of each call to a toolset member to the toolset's family."""
        if message.role == "assistant":
            layout = self.native(message, variant)
            blocks = [_block(*each, families) for each in ordered_parts(message, layout)]
        elif message.role == "tool":
            blocks = [_result(message, families.get(message.call_id))]
        else:
            blocks = _content(message)
        return encode(blocks)[1:-1]

    def system(self, instructions: str) -> Json:
        # Tools come before the system prompt, so this one mark covers both.
        block = {"type": "text", "text": instructions}
        return [block | _CACHED] if self._is_claude else instructions

    def declarations(self, tools: Sequence[ToolSpec]) -> list[Json]:
        toolsets = self._toolsets(tools)
        others = [tool for tool in tools if _family(tool.name) not in toolsets]
        return [*toolsets.values(), *super().declarations(others)]

    def tool(self, tool: ToolSpec) -> Json:
        return {
            "name": tool.name,
            "description": tool.description,
            "input_schema": self.parameters(tool),
        }

    def reader(self, prepared: PreparedRequest, listener: Listener) -> Reader:
        return _Reader(self, prepared, listener)


def _family(tool: str) -> str:
    family, joint, _ = wire_name(tool).partition("__")
    return family if joint else ""


def _block(slot: Json, part: str | ToolUse | None, families: Mapping[str, str]) -> Json:
    if isinstance(part, ToolUse):
        name = wire_name(part.name)
        use = {"type": "tool_use", "id": safe_id(part.id), "name": name, "input": part.arguments}
        if family := families.get(part.id):
            use |= {"name": name.removeprefix(f"{family}__"), "toolset_name": family}
        return use
    if part is None:
        return slot["echo"]
    cited = {"citations": slot["citations"]} if "citations" in slot else {}
    return {"type": "text", "text": part, **cited}


def _result(message: Message, family: str | None) -> Json:
    blocks = _content(message)
    result = {
        "type": "tool_result",
        "tool_use_id": safe_id(message.call_id),
        "content": blocks if message.files else blocks[0]["text"],
        "is_error": message.is_error,
        "toolset_name": family,
    }
    return {key: value for key, value in result.items() if value}


def _content(message: Message) -> list[Json]:
    blocks = [_file(file) for file in message.files]
    if message.text.strip() or not blocks:
        blocks.append({"type": "text", "text": message.text if message.text.strip() else NOTHING})
    return blocks


def _file(file: File) -> Json:
    kind = "document" if file.media_type == "application/pdf" else "image"
    source = {"type": "base64", "media_type": file.media_type, "data": file.base64}
    return {"type": kind, "source": source}


@dataclass(slots=True)
class _Block:
    start: dict[str, Json]
    pieces: list[str] = field(default_factory=list)
    signature: str = ""
    citations: list[Json] = field(default_factory=list)


class _Reader(Reader):
    def __init__(self, wire: Wire, prepared: PreparedRequest, listener: Listener) -> None:
        super().__init__(wire, prepared, listener)
        self._blocks: list[_Block] = []
        self._open: dict[int | None, _Block] = {}
        self._counts: dict[str, Json] = {}
        self._container: Json = None

    def read(self, event: Json) -> bool:
        match event.get("type"):
            case "content_block_delta":
                self._add(event.get("index"), event["delta"])
            case "content_block_start":
                self._begin(event.get("index"), event["content_block"])
            case "message_start":
                self.model = event["message"].get("model") or ""
                self._container = event["message"].get("container")
                self._count(event["message"].get("usage"))
            case "message_delta":
                self._container = event["delta"].get("container") or self._container
                self._count(event.get("usage"))
                self._end(event["delta"].get("stop_reason"))
            case "message":
                self.model, self._container = event.get("model") or "", event.get("container")
                for index, block in enumerate(event["content"]):
                    self._begin(index, block)
                self._count(event.get("usage"))
                self._end(event.get("stop_reason") or "end_turn")
                return True
            case "message_stop":
                self.stop = self.stop or "end"
                return True
            case None:
                raise ValueError("an event has no type")
        return False

    def _begin(self, index: int | None, start: Json) -> None:
        block = self._open[index] = self._open[None] = _Block(start)
        self._blocks.append(block)
        self.listener.on_progress()
        self._add(index, start)
        if start.get("type") == "server_tool_use":  # Charged even if the reply is cut off.
            if start.get("name") == "web_search":
                self.searches += 1
            else:
                self.containers = 1
            self.count(self.usage)

    def _add(self, index: int | None, delta: Json) -> None:
        block = self._open[index]
        if piece := delta.get("text"):
            self.listener.text(piece)
        elif piece := delta.get("thinking"):
            self.listener.thinking(piece)
        if piece := piece or delta.get("partial_json"):
            block.pieces.append(piece)
            self.listener.on_progress()
        block.signature += delta.get("signature") or ""
        block.citations += delta.get("citations") or filter(None, [delta.get("citation")])

    def _count(self, counts: Json) -> None:
        if not counts:
            return
        self._counts |= {name: count for name, count in counts.items() if count}
        read = self._counts.get("cache_read_input_tokens", 0)
        written = self._counts.get("cache_creation_input_tokens", 0)
        total = self._counts.get("input_tokens", 0) + read + written
        thinking = self._counts.get("output_tokens_details", {}).get("thinking_tokens") or 0
        billed = (counts.get("server_tool_use") or {}).get("web_search_requests")
        self.searches = self.searches if billed is None else billed
        output, cost = self._counts.get("output_tokens", 0), self.reported_cost(self._counts)
        self.count(Usage(total, output, read, written, cost, reasoning_tokens=thinking))

    def _end(self, reason: str | None) -> None:
        if reason == "model_context_window_exceeded":
            raise ProviderError("the reply ran past the end of the context window", 400)
        if reason == "schema_enforcement_failed":
            raise ProviderError("the provider failed to hold the reply to its schema")
        if reason:
            self.stop, self.has_reason = _STOPS.get(reason, "end"), True

    def _cited(self, citations: list[Json]) -> dict[str, Json]:
        pages = (each for each in citations if each.get("url"))
        self.citations += (
            Citation(e["url"], e.get("title") or "", e.get("cited_text") or "") for e in pages
        )
        return {"citations": citations, "provider": True} if citations else {}

    def reply(self, stop: Stop) -> Reply:
        texts, thoughts, calls = [], [], []
        layout: list[Json] = []
        for block in self._blocks:
            start, body = block.start, "".join(block.pieces)
            if start["type"] == "text":
                texts.append(body)
                layout.append({"text": len(body), **self._cited(block.citations)})
            elif start["type"] == "server_tool_use":
                if not (use := ToolUse.parse("", "", body or as_text(start["input"]))).problem:
                    layout.append({"echo": start | {"input": use.arguments}, "provider": True})
            elif start["type"].endswith("_tool_result"):
                layout.append({"echo": start, "provider": True})
            elif start["type"] == "tool_use":
                body = body or arguments_text(start.get("input") or None)
                name = "__".join(filter(None, [start.get("toolset_name"), start.get("name")]))
                calls.append((start.get("id") or "", name, body))
                layout.append({"call": True})
            elif start["type"] == "redacted_thinking":
                layout.append({"echo": start})
            elif start["type"] == "thinking":
                thoughts.append(body)
                # Claude refuses a block that was cut off before it was signed.
                if block.signature or self.wire.profile.family != "claude":
                    layout.append(
                        {"echo": start | {"thinking": body, "signature": block.signature}}
                    )
        if self._container and (own := [slot for slot in layout if "provider" in slot]):
            own[0]["container"] = self._container
        native = layout if any("echo" in slot or "provider" in slot for slot in layout) else None
        thinking = "\n\n".join(filter(None, thoughts))
        return self.assemble(stop, "".join(texts), thinking, calls, native)
