"""The Chat Completions format, with the quirks of the many servers that implement it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from covey.execution.protocols import Listener
from covey.execution.tool import wire_name
from covey.models.failures import ProviderError
from covey.models.framing import DONE
from covey.models.inline import InlineThinking
from covey.models.plan import BUDGETS, RequestPlan
from covey.models.wire import (
    CACHE_MARK,
    NOTHING,
    Post,
    PreparedRequest,
    Reader,
    Wire,
    arguments_text,
    array,
    cache_points,
    llama_thinking,
    result_text,
    safe_id,
)
from covey.types.messages import File, Message, Reply, Request, Stop, ToolSpec, ToolUse, data_url
from covey.types.usage import Usage
from covey.types.values import Json, as_text, digest, encode

_STOPS: dict[str, Stop] = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "content_filter": "refusal",
    "refusal": "refusal",
}
# Finish reasons that mean the server aborted the reply without sending an error.
_ABORTED = re.compile(r"error|abort|insufficient_system_resource|malformed_function_call")
# Google's placeholder signature for a tool call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class Chat(Wire):
    title = "Chat Completions"
    path = "/chat/completions"
    optional = (
        "stream",
        "stream_options",
        "store",
        "prompt_cache_key",
        "session_id",
        "tool_choice",
    )

    @cached_property
    def _is_router(self) -> bool:
        return self.provider.name == "openrouter"

    @cached_property
    def _is_gpt(self) -> bool:
        """False behind OpenRouter, which has its own parameters for GPT models."""
        return self.profile.family == "gpt" and not self._is_router

    @cached_property
    def _marks_cache(self) -> bool:
        return self._is_router and self.profile.family == "claude"

    def takes_budgets(self, *, llama: bool) -> bool:
        return llama or self._is_router

    def adjust_plan(self, request: Request, plan: RequestPlan) -> RequestPlan:
        must_not_think = self.profile.chat != "full" and request.tools and self.profile.off
        return RequestPlan(plan.cap, off=True) if must_not_think else plan

    def can_serve(self, request: Request) -> bool:
        """False for a request that GPT takes only in the Responses format."""
        if self.profile.chat == "no_tools_while_thinking" and request.tools:
            can_stop = self.profile.off is not None and request.thinking in (None, "off")
            return can_stop and not request.provider_tools
        return self.profile.chat != "none"

    def post(self, prepared: PreparedRequest) -> Post:
        request, prefix = prepared.request, self.prefix(prepared.request)
        fields: dict[str, Json] = {
            "model": self.id,
            "stream": True,
            "stream_options": None if "stream" in prepared.refused else {"include_usage": True},
            "max_completion_tokens" if self._is_gpt else "max_tokens": prepared.plan.cap,
            "tool_choice": "none" if prefix.forbids_calls(request) else None,
            **prepared.sampling,
            **(llama_thinking(prepared.plan) if prepared.llama else self._thinking(prepared.plan)),
        }
        if self._is_router:
            fields["session_id"] = prefix.key  # Keeps an agent on the host that has its cache.
        elif self._is_gpt:
            fields |= {"prompt_cache_key": prefix.key, "store": False}
        if prepared.constrained:
            schema = self.named_schema(request)
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        messages = request.messages
        parts = self.encoded(messages)
        if self._marks_cache:
            for i in cache_points(messages):
                parts[2 * i + 1] = parts[2 * i + 1].removesuffix(b"}]}") + CACHE_MARK + b"}]}"
        if images := self._images_before(messages, len(messages)):
            parts.append(images)
        listed = array(prefix.system, parts)
        return self.build_post(prepared, self.path, fields, {}, tools=prefix.tools, messages=listed)

    def separator_before(self, messages: Sequence[Message], index: int) -> bytes:
        role = messages[index].role
        before = b"" if role == "tool" else self._images_before(messages, index)
        if role == "user" and index and messages[index - 1].role == "tool":
            before = before or self._after_results
        return before + super().separator_before(messages, index)

    @cached_property
    def _after_results(self) -> bytes:
        """What must come between a tool's result and a user message."""
        return b"" if self.profile.user_after_tool else b',{"role":"assistant","content":"OK"}'

    def _images_before(self, messages: Sequence[Message], index: int) -> bytes:
        """Tool messages hold only text, so their images follow the results as user messages."""
        images = b""
        while (index := index - 1) >= 0 and (result := messages[index]).role == "tool":
            if result.files:
                label = f"This is from the result of the call {self._id(result.call_id)}."
                images = b"," + self.encode_message(Message("user", label, result.files)) + images
        return images and self._after_results + images

    def _thinking(self, plan: RequestPlan) -> dict[str, Json]:
        if self._is_router:
            if plan.budget:
                return {"reasoning": {"max_tokens": plan.budget}}
            if plan.effort:
                return {"reasoning": {"effort": plan.effort}}
            return {"reasoning": {"enabled": False}} if plan.off else {}
        if plan.effort and self.provider.name == "gemini" and self.profile.family == "gemini":
            # Only this form returns the thinking, and it rules out `reasoning_effort`.
            level: dict[str, Json] = {"thinking_level": plan.effort}
            if "gemini-2." in self.id:
                level = {"thinking_budget": BUDGETS[plan.effort]}
            config = level | {"include_thoughts": True}
            return {"extra_body": {"google": {"thinking_config": config}}}
        if plan.effort:
            return {"reasoning_effort": plan.effort}
        if plan.off and self.profile.off == "disabled" and self.profile.family != "claude":
            return {"thinking": {"type": "disabled"}}
        return {"reasoning_effort": "none"} if plan.off and self.profile.off else {}

    def encode_message(self, message: Message) -> bytes:
        if message.role == "assistant":
            return encode(self._assistant(message))
        data: dict[str, Json] = {"role": message.role}
        if message.role == "tool":
            data["tool_call_id"] = self._id(message.call_id)
            if message.files:
                message = replace(message, text=message.text or "(The image follows.)", files=())
        text = result_text(message)
        if not text.strip() and not message.files:
            text = NOTHING
        if not message.files and not self._marks_cache:
            return encode(data | {"content": text})
        # Content comes last and in parts, so that a cache mark can be spliced into the last one.
        said = [{"type": "text", "text": text}] if text.strip() else []
        return encode(data | {"content": [*map(_file, message.files), *said]})

    def _assistant(self, message: Message) -> Json:
        native, family = self.native(message) or {}, self.profile.family
        text = message.text if message.text.strip() else None if message.calls else NOTHING
        data: dict[str, Json] = {"role": "assistant", "content": text}
        if extra := native.get("extra"):
            data["extra_content"] = extra
        if (chunk := native.get("chunk")) is not None:
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": message.thinking}]}
            data["content"] = [thought | chunk, *[{"type": "text", "text": text}] * bool(text)]
        elif details := native.get("details"):
            data["reasoning_details"] = details
        elif message.calls and (name := native.get("field")):
            data[name] = message.thinking
        elif message.calls and native.get("inline"):
            data["content"] = f"<think>{message.thinking}</think>{text or ''}"
        elif message.calls and family == "deepseek" and not self._is_router:
            data["reasoning_content"] = ""
        extras = dict(enumerate(native.get("extras", ())))
        if family == "gemini" and not self._is_router and not any(extras.values()):
            extras = {0: _UNSIGNED}
        if message.calls:
            data["tool_calls"] = [self._call(c, extras.get(i)) for i, c in enumerate(message.calls)]
        return data

    def _call(self, call: ToolUse, extra: Json) -> Json:
        function = {"name": wire_name(call.name), "arguments": as_text(call.arguments)}
        data = {"id": self._id(call.id), "type": "function", "function": function}
        return data | {"extra_content": extra} if extra else data

    def _id(self, id: str) -> str:
        if length := self.profile.call_id_length:
            fits = len(id) == length and id.isascii() and id.isalnum()
            return id if fits else digest(id, length)[:length]
        # Some open models read the tool's name from their own ids, such as "functions.read:0".
        return safe_id(id) if self.profile.family in ("claude", "gpt") or not id else id

    def system(self, instructions: str) -> Json:
        if not self._marks_cache:
            return {"role": "system", "content": instructions}
        part = {"type": "text", "text": instructions, "cache_control": {"type": "ephemeral"}}
        return {"role": "system", "content": [part]}

    def tool(self, tool: ToolSpec) -> Json:
        function = {"name": tool.name, "description": tool.description}
        return {"type": "function", "function": function | {"parameters": self.parameters(tool)}}

    def reader(self, prepared: PreparedRequest, listener: Listener) -> Reader:
        return _Reader(self, prepared, listener)


def _file(file: File) -> Json:
    url = data_url(file)
    if file.media_type == "application/pdf":
        return {"type": "file", "file": {"filename": file.name, "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}


@dataclass(slots=True)
class _Call:
    index: int | None
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: Json = None
    may_be_repeat: bool = False

    @property
    def is_whole(self) -> bool:
        closed = bool(self.pieces) and self.pieces[-1].rstrip().endswith("}")
        return closed and not ToolUse.parse("", "", "".join(self.pieces)).problem


class _Calls:
    """Groups streamed fragments into tool calls. Neither indexes nor ids are always unique."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def add(self, fragment: Json, index: int | None) -> bool:
        """Returns whether the fragment said anything new."""
        function = fragment.get("function") or {}
        id, name = fragment.get("id") or "", function.get("name") or ""
        piece = arguments_text(function.get("arguments"))
        call = self._owner(index, id, name)
        is_named = bool(name) and not (call.name or call.may_be_repeat)
        call.id, call.name = call.id or id, call.name or name
        call.extra = fragment.get("extra_content") or call.extra
        if piece:
            call.pieces.append(piece)
        return is_named or bool(piece)

    def _owner(self, index: int | None, id: str, name: str) -> _Call:
        in_place = [call for call in self._calls if index is None or call.index == index]
        with_id = [call for call in in_place if id and call.id == id]
        last = (with_id or in_place)[-1] if in_place else None
        if last is not None and not (name and last.name):
            return last
        # A name starts a new call, except on servers that repeat the name in every fragment.
        repeated = last is not None and last.name == name and (bool(with_id) or not id)
        if last is not None and repeated and not last.is_whole:
            return last
        self._calls.append(call := _Call(index, may_be_repeat=repeated))
        return call

    def all(self) -> list[_Call]:
        return [
            call
            for call in self._calls
            if "".join(call.pieces).strip(' "') or (call.name and not call.may_be_repeat)
        ]


class _Reader(Reader):
    def __init__(self, wire: Wire, prepared: PreparedRequest, listener: Listener) -> None:
        super().__init__(wire, prepared, listener)
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._thinking_field = ""
        self._details: list[Json] = []
        self._thinking_chunk: Json = None
        self._extra: Json = None
        self._calls = _Calls()
        self._refused = False
        self._inline = InlineThinking()
        self._begun = False
        self._streamed = False

    def read(self, event: Json) -> bool:
        if event is DONE:
            self._end()
            return True
        if "choices" not in event and str(event.get("type")).startswith(("response.", "message")):
            raise ValueError(f"it has an event of type {event['type']}")
        self.model = event.get("model") or self.model
        if counts := event.get("usage") or (event.get("x_groq") or {}).get("usage"):
            self._count(counts)
        if not event.get("choices"):
            if self.usage.output_tokens:  # Usage comes last, even with no finish reason.
                self._end()
            return False
        choice = event["choices"][0]
        reason = (choice.get("finish_reason") or "").lower()
        if choice.get("error") or reason == "error":
            raise ProviderError(choice.get("error") or "the reply failed, with no reason given")
        if reason and _ABORTED.search(reason):
            raise ProviderError(f"the server gave the reply up ({reason})")
        if "model_context_window_exceeded" in (reason, choice.get("native_finish_reason")):
            raise ProviderError("the reply ran past the end of the context window", 400)
        delta = choice.get("delta") or {}
        self._begun, self._streamed = True, self._streamed or bool(delta)
        # Some servers end a stream with the whole message again.
        if is_whole := not self._streamed and bool(choice.get("message")):
            delta = choice["message"]
        elif not delta and choice.get("text"):
            raise ValueError("it is a text completion")
        if delta:
            self._add(delta)
        self._add_calls(delta.get("tool_calls") or (), is_whole=is_whole)
        if reason or is_whole:
            self.has_reason = True
            self.stop = _STOPS.get(reason.partition(":")[0], "end")  # Gemini adds a detail.
        return False

    def _end(self) -> None:
        if self._begun:
            self.stop = self.stop or "end"

    def _add(self, delta: Json) -> None:
        for name in ("reasoning_content", "reasoning"):
            if isinstance(piece := delta.get(name), str) and piece:
                self.listener.on_progress()
                self._emit_thinking(piece)
                self._thinking_field = name
                break
        for detail in delta.get("reasoning_details") or ():
            if any(map(detail.get, ("text", "summary", "data"))):
                self.listener.on_progress()
            if not self._thinking_field:  # Otherwise the details repeat that field's text.
                self._emit_thinking(detail.get("text") or detail.get("summary") or "")
            self._add_detail(detail)
        self._extra = delta.get("extra_content") or self._extra
        content = delta.get("content") or delta.get("refusal")
        self._refused |= bool(delta.get("refusal"))
        if isinstance(content, list):
            content = "".join(map(self._text_of_part, content))
        if content:
            self.listener.on_progress()
        if content and self.wire.profile.family in ("claude", "gpt"):
            self._emit_text(content)  # These models write think tags only as part of an answer.
        elif content:
            self._emit(*self._inline.feed(content))

    def _text_of_part(self, part: Json) -> str:
        """Mistral sends its thinking as a part of the content."""
        if part.get("type") != "thinking":
            return str(part.get("text", ""))
        self.listener.on_progress()
        thought = part.get("thinking") or ""
        pieces = [thought] if isinstance(thought, str) else [e.get("text", "") for e in thought]
        self._emit_thinking("".join(pieces))
        signature = {"signature": part["signature"]} if part.get("signature") else {}
        self._thinking_chunk = (self._thinking_chunk or {"type": "thinking"}) | signature
        return ""

    def _add_calls(self, fragments: Json, *, is_whole: bool) -> None:
        for position, fragment in enumerate(fragments):
            if self._calls.add(fragment, position if is_whole else fragment.get("index")):
                self.listener.on_progress()

    def _emit(self, thought: str, said: str) -> None:
        self._emit_thinking(thought)
        self._emit_text(said)

    def _emit_text(self, piece: str) -> None:
        if piece:
            self._text.append(piece)
            self.listener.text(piece)

    def _emit_thinking(self, piece: str) -> None:
        if piece:
            self._thinking.append(piece)
            self.listener.thinking(piece)

    def _add_detail(self, detail: Json) -> None:
        """A reasoning block streams in pieces, but must be sent back whole with its signature."""
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type"))
        last = self._details[-1] if self._details else {}
        same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if key and same and not last.get("signature"):
            text = (last.get(key) or "") + (detail.get(key) or "")
            last |= {name: value for name, value in detail.items() if value} | {key: text}
        else:
            self._details.append(detail)

    def _count(self, counts: Json) -> None:
        prompt = counts.get("prompt_tokens") or 0
        details = counts.get("prompt_tokens_details") or {}
        completion = counts.get("completion_tokens") or 0
        # Gemini counts thinking in the total only.
        output = max(completion, (counts.get("total_tokens") or 0) - prompt)
        reasoning = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens")
        cached = details.get("cached_tokens") or counts.get("prompt_cache_hit_tokens")
        self.count(
            Usage(
                prompt,
                output,
                cached or counts.get("num_cached_tokens") or 0,
                details.get("cache_write_tokens") or 0,
                self.reported_cost(counts),
                reasoning_tokens=reasoning or (output - completion if completion else 0),
            )
        )

    def reply(self, stop: Stop) -> Reply:
        calls = self._calls.all()
        self._emit(*self._inline.end())
        if self._inline.is_open and stop == "end" and not calls:
            # The tag was never closed, so the answer is somewhere in the thinking.
            self._emit_text(f"<{self._inline.tag}>{''.join(self._thinking)}")
            self._thinking.clear()
        extras = [call.extra for call in calls]
        native = {
            "details": self._details,
            "chunk": self._thinking_chunk,
            "extra": self._extra,
            "field": self._thinking_field if calls else "",
            "inline": bool(calls) and self._inline.tag == "think",
            "extras": extras if any(extras) else None,
        }
        return self.assemble(
            "refusal" if self._refused else stop,
            "".join(self._text),
            "".join(self._thinking),
            [(call.id, call.name, "".join(call.pieces)) for call in calls],
            {key: value for key, value in native.items() if value},
        )
