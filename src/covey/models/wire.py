"""What the three wire formats share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from operator import attrgetter
from typing import Any, ClassVar, TypeAlias, TypeVar

from covey.execution.protocols import Listener
from covey.execution.tool import wire_name
from covey.models import schemas
from covey.models.failures import ProviderError
from covey.models.plan import BUDGETS, RequestPlan
from covey.models.profiles import Profile
from covey.models.providers import Provider
from covey.models.tool_schemas import as_object, with_json_text_decoded, with_refs_inlined
from covey.types.messages import (
    CONTAINER_USD,
    SEARCH_USD,
    Citation,
    Message,
    ProviderToolSpec,
    Reply,
    Request,
    Stop,
    ToolSpec,
    ToolUse,
    fold,
)
from covey.types.usage import Price, Usage
from covey.types.values import Json, as_text, digest, encode

T = TypeVar("T")
Variant: TypeAlias = Collection[str]
"""The names of anything else that affects how messages are encoded, such as native toolsets."""

PROVIDER_TOOLS = "provider-tools"
"""In a `Variant`: the request declares tools that the provider runs."""

MAX_CACHED = 512
_NAME = attrgetter("name")
CACHE_MARK = b',"cache_control":{"type":"ephemeral"}'
# A placeholder for empty text, where a provider requires some.
NOTHING = "(empty)"
# Only Messages has a flag for a failed call. Elsewhere the text must say so.
ERROR_PREFIX = "Error: "
# Claude refuses tool calls in the history of a request that declares no tool.
_NO_TOOL = ToolSpec("unavailable", "Never call this.", {"type": "object", "properties": {}})


@dataclass(frozen=True, slots=True)
class Prefix:
    """The part of a request that is the same on every turn, encoded."""

    system: bytes
    tools: bytes
    key: str

    def forbids_calls(self, request: Request) -> bool:
        """Whether tools are declared only because the history uses them."""
        return bool(self.tools) and (request.answer_now or not request.tools)


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    """Everything that decides one request's body."""

    request: Request
    plan: RequestPlan
    sampling: dict[str, float]
    constrained: bool
    """Whether to ask the server to enforce the output schema."""
    llama: bool
    """Whether the server is known to be llama.cpp."""
    refused: frozenset[str] = frozenset()
    """The optional fields that the server has rejected."""
    extra_bodies: Sequence[Json] = ()
    """The provider's, the model's and the agent's `extra_body`, in that order."""
    price: Price | None = None
    """Given only if the provider's own tools can add fees."""


@dataclass(frozen=True, slots=True)
class Post:
    path: str
    body: bytes
    headers: dict[str, str]
    optional: Collection[str]
    """The fields in the body that covey added by itself, and can do without."""


class Wire(ABC):
    """A wire format for one model. `name` is covey's name for the model, and `id` the server's."""

    title: ClassVar[str]
    optional: ClassVar[tuple[str, ...]] = ()
    """Fields that may be left out if a server rejects them. A nested field is written a.b."""

    def __init__(self, name: str, provider: Provider, profile: Profile) -> None:
        self.name = name
        self.id = name.partition("/")[2]
        self.provider = provider
        self.profile = profile
        # Two runtimes may share a message, and mean different servers by one name.
        self._encoding = f"{name} {self.title}"
        self._cache: dict[Hashable, tuple[object, Any]] = {}

    @abstractmethod
    def takes_budgets(self, *, llama: bool) -> bool: ...

    @abstractmethod
    def post(self, prepared: PreparedRequest) -> Post: ...

    @abstractmethod
    def reader(self, prepared: PreparedRequest, listener: Listener) -> "Reader": ...

    @abstractmethod
    def encode_message(self, message: Message) -> bytes: ...

    @abstractmethod
    def system(self, instructions: str) -> Json: ...

    @abstractmethod
    def tool(self, tool: ToolSpec) -> Json: ...

    def provider_tool(self, tool: ProviderToolSpec) -> Json:
        """The declaration of a tool that the provider runs, or None if it has no such tool."""
        return None

    def parameters(self, tool: ToolSpec) -> Json:
        schema = as_object(tool.parameters)
        return with_refs_inlined(schema) if self.profile.inline_refs else schema

    def build_post(
        self,
        prepared: PreparedRequest,
        path: str,
        fields: dict[str, Json],
        headers: dict[str, str],
        **encoded: bytes | list[bytes],
    ) -> Post:
        """The request, without the fields that the server has rejected and with `extra_body`."""
        present = []
        for name in self.optional:
            outer, _, key = name.rpartition(".")
            holder = fields.get(outer) if outer else fields
            if holder and holder.get(key) is not None:
                if name in prepared.refused:
                    del holder[key]
                else:
                    present.append(name)
        for extra in prepared.extra_bodies:
            fields = _overlaid(fields, extra)
            present = [name for name in present if not _has(extra, name)]
        return Post(path, join(fields, **encoded), headers, present)

    def declarations(self, tools: Sequence[ToolSpec]) -> list[Json]:
        return [
            self.provider_tool(tool) if isinstance(tool, ProviderToolSpec) else self.tool(tool)
            for tool in tools
        ]

    def adjust_plan(self, request: Request, plan: RequestPlan) -> RequestPlan:
        """The plan, without whatever this format cannot do in this conversation."""
        return plan

    def can_constrain(self, request: Request) -> bool:
        if request.output_schema is None:
            return False
        if self.profile.family == "claude":
            return self.strict_schema(request) is not None
        if self.profile.family == "gpt":
            return schemas.is_object(request.output_schema)
        # Other servers enforce a schema with a grammar, which leaves no way to call a tool.
        return request.answer_now or not request.tools

    def strict_schema(self, request: Request) -> Json:
        schema = request.output_schema
        dialect = {"claude": schemas.CLAUDE, "gpt": schemas.GPT}.get(self.profile.family)
        if dialect is None:
            return None
        key = ("schema", request.instructions)
        return self._cached(key, schema, lambda: schemas.strict(schema, dialect))

    def named_schema(self, request: Request) -> dict[str, Json]:
        """The output schema as OpenAI's two formats state it."""
        if strict := self.strict_schema(request):
            return {"name": "answer", "schema": strict, "strict": True}
        loose = {"name": "answer", "schema": request.output_schema}
        return loose | {"strict": False} if self.profile.family == "gpt" else loose

    def prefix(self, request: Request) -> Prefix:
        tools, instructions = request.tools, request.instructions
        if not tools and self.profile.family == "claude" and _has_calls(request.messages):
            tools = (_NO_TOOL,)

        def build() -> Prefix:
            system = encode(self.system(instructions)) if instructions.strip() else b""
            declared = encode(self.declarations(tools)) if tools else b""
            return Prefix(system, declared, digest([instructions, declared.decode()], 16))

        return self._cached((instructions, *map(_NAME, tools)), tools, build)

    def encoded(self, messages: tuple[Message, ...], variant: Variant = ()) -> list[bytes]:
        """The `lead` and the encoding of each message, in turn."""
        key = " ".join((self._encoding, *variant))

        def extend_fold(parts: list[bytes], done: int) -> list[bytes]:
            more: list[bytes] = []
            for index in range(done, len(messages)):
                if key not in (encodings := messages[index].encodings):
                    encodings[key] = self.encode_at(messages, index, variant)
                more += (self.separator_before(messages, index), encodings[key])
            return parts + more

        return fold(messages, key, list[bytes](), extend_fold).copy()

    def encode_at(self, messages: Sequence[Message], index: int, variant: Variant) -> bytes:
        return self.encode_message(messages[index])

    def separator_before(self, messages: Sequence[Message], index: int) -> bytes:
        """The bytes before a message. They may depend only on that message and earlier ones."""
        return b"," if index else b""

    def native(self, message: Message, variant: Variant = ()) -> Json:
        """The provider data that this model, in this format, needs sent back with `message`."""
        native = message.native
        if not (isinstance(native, dict) and native.get("model") == self.name):
            return None
        if "provider_tools" not in native:
            return native["data"].get(self.title)
        # These blocks are sent only to an agent that has the provider's tools.
        data = native["data"] or native["provider_tools"]
        return data.get(self.title) if PROVIDER_TOOLS in variant else None

    def _cached(self, key: Hashable, source: object, build: Callable[[], T]) -> T:
        """Caches `build()` under `key` for as long as `source`, which is unhashable, is equal."""
        known = self._cache.get(key)
        if known is None or (known[0] is not source and known[0] != source):
            if len(self._cache) >= MAX_CACHED:
                del self._cache[next(iter(self._cache))]
            known = self._cache[key] = (source, build())
        result: T = known[1]
        return result


class Reader(ABC):
    """Builds one reply from its events."""

    def __init__(self, wire: Wire, prepared: PreparedRequest, listener: Listener) -> None:
        self.wire, self.prepared = wire, prepared
        self.model = ""
        """The name that the server answered with."""
        self.citations: list[Citation] = []
        self.searches = self.containers = 0
        """What the provider's own tools have used so far."""
        self._has_events = False
        self.listener = listener
        self.usage = Usage()
        self.stop: Stop | None = None
        """None until the server says that the reply is whole."""
        self.has_reason = False
        """Whether the server gave a stop reason. If not, a proxy may have cut the reply off."""

    def take(self, event: Json) -> bool:
        """Handles an event, and returns whether it was the last."""
        if isinstance(event, list) or event.get("error") or event.get("type") == "error":
            raise ProviderError(event)
        if not self._has_events:  # The prompt has been read, so calls that share it may start.
            self._has_events = True
            self.listener.on_progress()
        return self.read(event)

    @abstractmethod
    def read(self, event: Json) -> bool:
        """Reports progress only for new content, or keep-alives would defeat the timeout."""

    @abstractmethod
    def reply(self, stop: Stop) -> Reply: ...

    def count(self, usage: Usage) -> None:
        if usage.output_tokens > self.usage.output_tokens:
            self.listener.on_progress()
        if (self.searches or self.containers) and (price := self.prepared.price):
            fees = self.searches * SEARCH_USD
            fees += self.containers * CONTAINER_USD[self.wire.profile.family]
            for_tokens = price.charge(replace(usage, cost_usd=None)).cost_usd or 0
            usage = replace(usage, cost_usd=for_tokens + fees)
        self.usage = usage
        self.listener.used(usage)

    def reported_cost(self, counts: Json) -> Decimal | None:
        """What OpenRouter charged, which it adds to the usage in every format."""
        if self.wire.provider.name != "openrouter" or counts.get("cost") is None:
            return None
        cost = Decimal(str(counts["cost"]))
        if counts.get("is_byok"):  # With the user's own key, `cost` is only OpenRouter's fee.
            upstream = (counts.get("cost_details") or {}).get("upstream_inference_cost")
            cost += Decimal(str(upstream or 0))
        return cost

    def assemble(
        self, stop: Stop, text: str, thinking: str, calls: list[tuple[str, str, str]], native: Json
    ) -> Reply:
        """`calls` are each an id, a name and the text of the arguments."""
        uses = [self._decoded(ToolUse.parse(*call)) for call in calls]
        if stop == "length" and calls and not calls[-1][2].strip():
            # Empty text usually means no arguments, but here the output limit came first.
            uses[-1] = replace(uses[-1], problem="the arguments were cut off (output limit)")
        if stop == "length" or not self.has_reason:
            uses = [
                self._flag_if_truncated(use, call[2]) for use, call in zip(uses, calls, strict=True)
            ]
        title = self.wire.title
        kept: Json = {"model": self.wire.name, "data": {title: native}} if native else None
        if native and self.wire.profile.binds_thinking:
            kept["bound"] = True
        if isinstance(native, list) and any("provider" in part for part in native):
            without_thinking = [part for part in native if "provider" in part or "echo" not in part]
            kept["provider_tools"] = {title: without_thinking}
        citations = tuple(dict.fromkeys(self.citations))
        message = Message(
            "assistant", text, (), tuple(uses), thinking=thinking, native=kept, citations=citations
        )
        return Reply(message, stop, self.usage, self.model)

    def _schema_of(self, use: ToolUse) -> Json:
        name = wire_name(use.name)
        tool = next((each for each in self.prepared.request.tools if each.name == name), None)
        return tool and (tool.parameters or {})

    def _decoded(self, use: ToolUse) -> ToolUse:
        return with_json_text_decoded(use, schema) if (schema := self._schema_of(use)) else use

    def _flag_if_truncated(self, use: ToolUse, arguments: str) -> ToolUse:
        """In a reply that may be incomplete, missing arguments must not become the defaults."""
        schema = self._schema_of(use)
        takes_none = schema is not None and not (
            as_object(schema)["properties"] or schema.get("additionalProperties")
        )
        if use.problem or takes_none or "{" in arguments:
            return use
        return replace(use, problem="the arguments were cut off (send {} if there are none)")


def _has_calls(messages: tuple[Message, ...]) -> bool:
    def extend_fold(found: bool, done: int) -> bool:
        return found or any(message.calls for message in messages[done:])

    return fold(messages, "has calls", False, extend_fold)


def _overlaid(fields: dict[str, Json], extra: dict[str, Json]) -> dict[str, Json]:
    """Objects are merged, at any depth. A null removes its field."""
    merged = dict(fields)
    for key, value in extra.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _overlaid(merged[key], value)
        else:
            merged[key] = value
    return merged


def _has(extra: dict[str, Json], name: str) -> bool:
    outer, _, key = name.rpartition(".")
    holder = extra.get(outer) if outer else extra
    return isinstance(holder, dict) and key in holder


def join(fields: dict[str, Json], **encoded: bytes | list[bytes]) -> bytes:
    """Encodes an object of `fields` that are not None and non-empty, already `encoded` members.

    A long member is passed as a list of parts, so that it is copied only once.
    """
    parts = [encode({key: value for key, value in fields.items() if value is not None})[:-1]]
    for key, value in encoded.items():
        if value:
            parts += (b',"', key.encode(), b'":')
            parts += value if isinstance(value, list) else [value]
    parts.append(b"}")
    return b"".join(parts)


def array(system: bytes, messages: list[bytes]) -> list[bytes]:
    return [b"[", system, b"," if system and messages else b"", *messages, b"]"]


def ordered_parts(
    message: Message, layout: Json
) -> Iterator[tuple[dict[str, Json], str | ToolUse | None]]:
    """An assistant message's parts in the order that the model gave them, each with its part.

    A part is `{"echo": what to send back}`, `{"text": a length}` or `{"call": true}`. Text and
    calls come from the message, never the layout: hooks and the loop may change them. A part from
    a tool that the provider ran also has the key `provider`.
    """
    slots = list(layout or ())
    if not any("text" in part for part in slots):
        first_call = next((i for i, part in enumerate(slots) if "call" in part), len(slots))
        slots.insert(first_call, {"text": 0})
    last_text = max(i for i, part in enumerate(slots) if "text" in part)
    text, calls = message.text, iter(message.calls)
    if not text.strip():
        text = "" if message.calls or any("provider" in part for part in slots) else NOTHING
    for i, part in enumerate(slots):
        if "text" in part:
            length = len(text) if i == last_text else part["text"]
            piece, text = text[:length], text[length:]
            if piece.strip():
                yield part, piece
        elif "call" not in part:
            yield part, None
        elif call := next(calls, None):
            yield part, call
    for call in calls:
        yield {"call": True}, call


def cache_points(messages: Sequence[Message]) -> list[int]:
    """The indexes for Claude's cache marks: the ends of this request and of the previous request.

    A mark looks back only twenty blocks, which one turn with many calls can exceed.
    """
    points = []
    for i in range(len(messages) - 1, -1, -1):
        at_an_end = i == len(messages) - 1 or messages[i + 1].role == "assistant"
        if at_an_end and messages[i].role != "assistant":
            points.append(i)
            if len(points) == 2:
                break
    return points


def safe_id(id: str) -> str:
    """A call's id in a form that every provider takes, whichever provider made it up."""
    return id if re.fullmatch(r"[A-Za-z0-9_-]{1,40}", id) else f"call_{digest(id, 12)}"


def result_text(message: Message) -> str:
    text = message.text
    return ERROR_PREFIX + text.removeprefix(ERROR_PREFIX) if message.is_error else text


def arguments_text(value: Json) -> str:
    """Some servers send arguments as an object, not as the text of one."""
    return "" if value is None else as_text(value)


def llama_thinking(plan: RequestPlan) -> dict[str, Json]:
    """llama.cpp ignores OpenAI's fields for thinking, and has its own."""
    if plan.off:
        return {"chat_template_kwargs": {"enable_thinking": False}}
    if budget := plan.budget or (plan.effort and BUDGETS[plan.effort]):
        return {"chat_template_kwargs": {"enable_thinking": True}, "thinking_budget_tokens": budget}
    return {}
