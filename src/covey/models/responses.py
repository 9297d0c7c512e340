"""OpenAI's Responses format, used statelessly."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from covey.execution.protocols import Listener
from covey.execution.tool import wire_name
from covey.models.failures import ProviderError
from covey.models.wire import (
    PROVIDER_TOOLS,
    Post,
    PreparedRequest,
    Reader,
    Variant,
    Wire,
    arguments_text,
    array,
    llama_thinking,
    ordered_parts,
    result_text,
    safe_id,
)
from covey.types.messages import (
    MAX_PROVIDER_CALLS,
    PROVIDER_CODE,
    PROVIDER_SEARCH,
    Citation,
    File,
    Message,
    ProviderToolSpec,
    Reply,
    Stop,
    ToolSpec,
    ToolUse,
    data_url,
)
from covey.types.usage import Usage
from covey.types.values import Json, as_text, encode

_HOSTED_CALLS = ("web_search_call", "code_interpreter_call")
_SEARCH_RESULTS, _CODE_OUTPUTS = "web_search_call.results", "code_interpreter_call.outputs"


class Responses(Wire):
    title = "Responses"
    optional = ("stream", "prompt_cache_key", "reasoning.summary", "include", "tool_choice")

    def takes_budgets(self, *, llama: bool) -> bool:
        return llama

    def post(self, prepared: PreparedRequest) -> Post:
        request, plan, prefix = prepared.request, prepared.plan, self.prefix(prepared.request)
        fields: dict[str, Json] = {
            "model": self.id,
            "stream": True,
            "store": False,
            "max_output_tokens": plan.cap,
            "tool_choice": "none" if prefix.forbids_calls(request) else None,
            "prompt_cache_key": prefix.key if self.profile.family == "gpt" else None,
            **prepared.sampling,
        }
        if prepared.llama:
            fields |= llama_thinking(plan)
        elif plan.effort:
            summary = {} if request.thinking == "off" else {"summary": "auto"}
            fields["reasoning"] = {"effort": plan.effort, **summary}
        elif plan.off and self.profile.off == "none":
            fields["reasoning"] = {"effort": "none"}
        if prepared.constrained:
            schema = self.named_schema(request)
            fields["text"] = {"format": {"type": "json_schema", **schema}}
            # llama.cpp ignores `text`, but passes unknown fields on to its Chat handler.
            if prepared.llama:
                fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        if hosted := request.provider_tools:
            fields["max_tool_calls"] = MAX_PROVIDER_CALLS
            fields["include"] = [_SEARCH_RESULTS if e.is_search else _CODE_OUTPUTS for e in hosted]
        # Not the `instructions` field: some models put it after the input, where it is not cached.
        items = array(
            prefix.system, self.encoded(request.messages, [PROVIDER_TOOLS] * bool(hosted))
        )
        return self.build_post(prepared, "/responses", fields, {}, tools=prefix.tools, input=items)

    def provider_tool(self, tool: ProviderToolSpec) -> Json:
        if self.profile.family != "gpt" or self.provider.name == "openrouter":
            return None
        code = {"type": "code_interpreter", "container": {"type": "auto"}}
        return {"type": "web_search"} if tool.is_search else code

    def encode_at(self, messages: Sequence[Message], index: int, variant: Variant) -> bytes:
        if (message := messages[index]).role != "assistant":
            return self.encode_message(message)
        parts = ordered_parts(message, self.native(message, variant))
        return encode([_item(*each) for each in parts])[1:-1]

    def encode_message(self, message: Message) -> bytes:
        if message.role == "tool":
            result = {"call_id": safe_id(message.call_id), "output": _content(message)}
            return encode({"type": "function_call_output", **result})
        return encode({"role": "user", "content": _content(message)})

    def system(self, instructions: str) -> Json:
        return {"role": "system", "content": instructions}

    def tool(self, tool: ToolSpec) -> Json:
        # Here strict is the default, and would make every optional parameter required.
        declared = {"type": "function", "name": tool.name, "description": tool.description}
        return declared | {"parameters": self.parameters(tool), "strict": False}

    def reader(self, prepared: PreparedRequest, listener: Listener) -> Reader:
        return _Reader(self, prepared, listener)


def _item(slot: Json, part: str | ToolUse | None) -> Json:
    if isinstance(part, ToolUse):
        call = {
            "call_id": safe_id(part.id),
            "name": wire_name(part.name),
            "arguments": as_text(part.arguments),
        }
        return {"type": "function_call", **call}
    if part is None:
        return slot["echo"]
    # Annotations point into the text, so they are left out if a hook has changed it.
    annotations = slot.get("annotations", []) if len(part) == slot["text"] else []
    return _assistant_item(part, slot.get("phase"), annotations)


def _as_function_call(item: Json) -> list[Json]:
    """A call that OpenAI ran, as layout slots that a stateless request can send back.

    OpenAI ignores the results of a `web_search_call`, and needs a stored `code_interpreter_call`.
    """
    if item["type"] == "web_search_call":
        name, arguments, result = PROVIDER_SEARCH, item.get("action"), item.get("results")
    else:
        name, arguments, result = PROVIDER_CODE, {"code": item.get("code")}, item.get("outputs")
    id = safe_id(item.get("id") or "")
    call = {"type": "function_call", "name": wire_name(name), "arguments": as_text(arguments or {})}
    output = {"type": "function_call_output", "output": as_text(result or item.get("status") or "")}
    return [{"echo": each | {"call_id": id}, "provider": True} for each in (call, output)]


def _assistant_item(text: str, phase: str | None, annotations: Json = ()) -> Json:
    content = [{"type": "output_text", "text": text, "annotations": annotations}]
    item = {"type": "message", "role": "assistant", "content": content}
    return item | {"phase": phase} if phase else item


def _content(message: Message) -> Json:
    text = result_text(message)
    if not message.files:
        return text
    return [*map(file_part, message.files), *[{"type": "input_text", "text": text}] * bool(text)]


def file_part(file: File) -> Json:
    url = data_url(file)
    if file.media_type == "application/pdf":
        return {"type": "input_file", "filename": file.name, "file_data": url}
    return {"type": "input_image", "image_url": url, "detail": "auto"}


@dataclass(slots=True)
class _Item:
    data: dict[str, Json]
    index: int | None
    pieces: list[str] = field(default_factory=list)
    done: bool = False

    @property
    def text(self) -> str:
        """The content stated in the item itself, if it has any, or else the streamed pieces."""
        parts = self.data.get("summary") or self.data.get("content") or ()
        texts = [part.get("text") or part.get("refusal") or "" for part in parts]
        whole = ("\n\n" if self.data.get("summary") else "").join(texts)
        whole = whole or arguments_text(self.data.get("arguments"))
        return whole if whole and (self.done or not self.pieces) else "".join(self.pieces)


_DELTAS = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "function_call",
}
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class _Reader(Reader):
    def __init__(self, wire: Wire, prepared: PreparedRequest, listener: Listener) -> None:
        super().__init__(wire, prepared, listener)
        self._silent_cap = prepared.plan.cap if prepared.llama else None
        """The output cap, on a server that does not say when a reply reaches it."""
        self._items: list[_Item] = []

    def read(self, event: Json) -> bool:
        kind, index = event.get("type"), event.get("output_index")
        if kind in _DELTAS:
            item = self._find(_DELTAS[kind], event.get("item_id"), index)
            self._add(item or self._begin({"type": _DELTAS[kind]}, index), event["delta"])
        elif kind == "response.output_item.added":
            self._begin(event["item"], index)
        elif kind == "response.output_item.done":
            self._finish(event["item"], index)
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self.listener.thinking("\n\n")
        elif kind in _ENDS or kind is None:
            self._end(event["response"] if kind else event)
            return True
        elif kind == "[DONE]":
            self.stop = "end" if self._items else None
            return True
        return False

    def _find(self, kind: str, id: str | None, index: int | None) -> _Item | None:
        open_ = [each for each in self._items if not each.done and each.data["type"] == kind]
        open_ = [each for each in open_ if id and each.data.get("id") == id] or open_
        open_ = [each for each in open_ if each.index == index] or open_
        return open_[-1] if open_ else None

    def _begin(self, data: Json, index: int | None) -> _Item:
        self._items.append(item := _Item(data, index))
        self.listener.on_progress()
        return item

    def _add(self, item: _Item, piece: str) -> None:
        if not piece:
            return
        item.pieces.append(piece)
        self.listener.on_progress()
        if item.data["type"] == "message":
            self.listener.text(piece)
        elif item.data["type"] == "reasoning":
            self.listener.thinking(piece)

    def _finish(self, data: Json, index: int | None) -> None:
        same_call = (
            each
            for each in self._items
            if not each.done and not data.get("id") and data.get("call_id")
            if each.data.get("call_id") == data["call_id"]
        )
        item = next(same_call, None) or self._find(data["type"], data.get("id"), index)
        item = item or self._begin(data, index)
        item.data, item.done = data, True
        if not item.pieces:
            self._add(item, item.text)
        if data["type"] in _HOSTED_CALLS:  # Charged even if the reply is cut off.
            done = [each.data for each in self._items if each.done]
            # Opening a page and searching within it are not billed.
            self.searches = sum((e.get("action") or {}).get("type") == "search" for e in done)
            self.containers = len({e["container_id"] for e in done if "container_id" in e})
            self.count(self.usage)

    def _end(self, response: Json) -> None:
        self.model = response.get("model") or ""
        if counts := response.get("usage"):
            details = counts.get("input_tokens_details") or {}
            cache = (details.get("cached_tokens") or 0, details.get("cache_write_tokens") or 0)
            tokens = (counts.get("input_tokens") or 0, counts.get("output_tokens") or 0)
            reasoning = (counts.get("output_tokens_details") or {}).get("reasoning_tokens") or 0
            cost = self.reported_cost(counts)
            self.count(Usage(*tokens, *cache, cost, reasoning_tokens=reasoning))
        if response.get("error") or response.get("status") in ("failed", "cancelled"):
            raise ProviderError(response.get("error") or "the reply failed, with no reason given")
        is_blank = not any(item.done or item.pieces for item in self._items)
        if not self._items or (is_blank and response.get("output")):
            self._items = []
            for index, data in enumerate(response["output"]):
                self._finish(data, index)
        billed = ((response.get("tool_usage") or {}).get("web_search") or {}).get("num_requests")
        if billed is not None and billed != self.searches:
            self.searches = billed
            self.count(replace(self.usage, cost_usd=None))
        self.stop, self.has_reason = "end", True
        if response.get("status") == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            self.stop = "refusal" if reason == "content_filter" else "length"
        elif self._silent_cap and self.usage.output_tokens >= self._silent_cap:
            self.stop = "length"

    def _cited(self, message: Json) -> dict[str, Json]:
        notes = (
            each for part in message.get("content") or () for each in part.get("annotations") or ()
        )
        pages = [each for each in notes if each.get("type") == "url_citation"]
        self.citations += (Citation(each["url"], each.get("title") or "") for each in pages)
        return {"annotations": pages, "provider": True} if pages else {}

    def reply(self, stop: Stop) -> Reply:
        texts, thoughts, calls = [], [], []
        layout: list[Json] = []
        has_answer = any(item.data.get("phase") == "final_answer" for item in self._items)
        for item in self._items:
            data, text = item.data, item.text
            if data["type"] == "function_call":
                calls.append((data.get("call_id") or "", data.get("name") or "", text))
                layout.append({"call": True})
            elif data["type"] in _HOSTED_CALLS and item.done:
                layout += _as_function_call(data)
            elif data["type"] == "reasoning":
                thoughts.append(text)
                # OpenAI stored nothing, so an item without its content would refer to nothing.
                if data.get("encrypted_content") or data.get("content"):
                    layout.append({"echo": data})
            elif data["type"] == "message" and has_answer and data.get("phase") == "commentary":
                # Commentary is sent back to the model, but is not part of the answer.
                layout.append({"echo": _assistant_item(text, "commentary")})
            elif data["type"] == "message":
                texts.append(text)
                layout.append({"text": len(text), "phase": data.get("phase"), **self._cited(data)})
                if any(part.get("type") == "refusal" for part in data.get("content") or ()):
                    stop = "refusal"
        is_needed = any(e.get("echo") or e.get("phase") or e.get("provider") for e in layout)
        thinking = "\n\n".join(filter(None, thoughts))
        return self.assemble(stop, "".join(texts), thinking, calls, layout if is_needed else None)
