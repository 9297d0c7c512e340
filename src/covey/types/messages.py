"""Messages, requests and replies, independent of any provider's format."""

import base64
import mimetypes
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, TypeVar

from covey.types.errors import ConfigError
from covey.types.limits import MB
from covey.types.text import (
    SAVE_OR_DECLARE_ATTACHMENT,
    DecodeError,
    codec_name,
    decode_text,
    stored_encoding,
)
from covey.types.usage import Usage
from covey.types.values import InexactJson, Json, decode_exact, encode

T = TypeVar("T")

MAX_FILE_BYTES = 64 * MB
# Prose runs to about four bytes a token and code or JSON to about three. Erring high is safe.
BYTES_PER_TOKEN = 3

PROVIDER_SEARCH, PROVIDER_CODE = "provider.web_search", "provider.code_exec"
MAX_PROVIDER_CALLS = 5
"""How often the provider may run its tools within one reply."""
# List prices. Anthropic bills a container by the hour, and this is its minimum of five minutes.
SEARCH_USD = Decimal("0.01")
CONTAINER_USD = {"claude": Decimal("0.0042"), "gpt": Decimal("0.03")}

Effort: TypeAlias = Literal["low", "medium", "high", "xhigh", "max"]
Thinking: TypeAlias = Effort | Literal["off"] | int
"""An effort, or a budget in tokens. Each provider translates whichever it lacks."""
Stop: TypeAlias = Literal["end", "length", "refusal", "pause"]
"""Why a reply ended. Tool calls need no reason of their own: they are in the message."""

# Servers spell "no arguments" as nothing, as `""`, or as `{}` followed by `""`.
_NO_ARGUMENTS = re.compile(r'\s*(\{\s*\}|null)?\s*("")?\s*')
_SIGNATURES = {
    rb"\x89PNG\r\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF.{4}WEBP": "image/webp",
    rb"%PDF-": "application/pdf",
}


@dataclass(frozen=True)
class File:
    """An attachment. Its bytes are kept with the run, so a resume needs no original."""

    name: str
    data: bytes = field(repr=False)
    media_type: str = ""
    encoding: str | None = None
    """For text that is not UTF-8 and has no byte order mark. An example is "cp1252"."""
    stored_as: str = field(default="", repr=False, compare=False, kw_only=True)
    """For a file that holds a secret: the codec by which its JSON form is text, and not base64."""

    def __post_init__(self) -> None:
        if not self.media_type:
            object.__setattr__(self, "media_type", self._guess_type())
        if self.encoding is not None:
            try:
                name = codec_name(self.encoding)
            except ValueError as error:
                raise ConfigError(f"{self.name}: {error}") from None
            # One spelling, since a task's JSON names its step.
            is_implied = name == "utf-8" or self.is_media
            object.__setattr__(self, "encoding", None if is_implied else name)

    @classmethod
    def read(cls, path: str | os.PathLike[str], encoding: str | None = None) -> Self:
        """Load a file from disk."""
        try:
            with Path(path).open("rb") as stream:
                data = stream.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{path}: cannot attach this file: {error.strerror}") from None
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{path}: over the limit of 64 MB for attached files")
        return cls(Path(path).name, data, encoding=encoding)

    def _guess_type(self) -> str:
        for signature, media_type in _SIGNATURES.items():
            if re.match(signature, self.data, re.DOTALL):
                return media_type
        # The content is neither an image nor a PDF, whatever the name claims.
        guess = mimetypes.guess_type(self.name)[0]
        return guess if guess and guess not in _SIGNATURES.values() else "application/octet-stream"

    @property
    def is_media(self) -> bool:
        """An image or a PDF, which models take as they are."""
        return self.media_type in _SIGNATURES.values()

    @property
    def is_image(self) -> bool:
        return self.is_media and self.media_type.startswith("image/")

    def text(self) -> str:
        """The content as text. Raises `ValueError` if it is not text in the file's encoding."""
        try:
            return decode_text(self.data, self.encoding)
        except DecodeError as error:
            error.locate(self.name, SAVE_OR_DECLARE_ATTACHMENT)
            raise

    @cached_property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @cached_property
    def tokens(self) -> int:
        """A guess at what an image or a PDF costs: providers charge by area or by page."""
        if self.media_type != "application/pdf":
            return 2500
        pages = len(re.findall(rb"/Type\s*/Page\b", self.data)) or len(self.data) // 50_000 + 1
        return 3000 * pages

    def to_json(self) -> Json:
        data = {"name": self.name, "media_type": self.media_type}
        if not self.is_media and self.encoding != stored_encoding(self.data):
            data["encoding"] = self.encoding or "utf-8"
        if self.stored_as:
            return data | {"text": self.data.decode(self.stored_as), "codec": self.stored_as}
        return data | {"base64": self.base64}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        codec = data.get("codec", "")
        content = data["text"].encode(codec) if codec else base64.b64decode(data["base64"])
        encoding = data.get("encoding") or stored_encoding(content)
        return cls(data["name"], content, data["media_type"], encoding, stored_as=codec)


@dataclass(frozen=True, slots=True)
class ToolUse:
    """A model's request to call a tool. `problem` says why its arguments could not be read."""

    id: str
    name: str
    arguments: dict[str, Json] = field(default_factory=dict)
    problem: str = ""

    @classmethod
    def parse(cls, id: str, name: str, text: str) -> Self:
        """Read arguments as a model streamed them. Invalid ones become `{}`, safe to resend."""
        if _NO_ARGUMENTS.fullmatch(text):
            return cls(id, name)
        try:
            arguments = decode_exact(text)
        except InexactJson as error:
            return cls(id, name, problem=f"the arguments cannot be used: {error}")
        except ValueError as error:
            cut = "were cut off" if "EOF" in str(error) else "are not valid JSON"
            return cls(id, name, problem=f"the arguments {cut} ({error})")
        if isinstance(arguments, str) and arguments.lstrip().startswith("{"):  # Encoded twice.
            return cls.parse(id, name, arguments)
        if not isinstance(arguments, dict):
            return cls(id, name, problem="the arguments should be a JSON object")
        return cls(id, name, arguments)

    def to_json(self) -> Json:
        data = {"id": self.id, "name": self.name, "arguments": self.arguments}
        return data | {"problem": self.problem} if self.problem else data


@dataclass(frozen=True, slots=True)
class Citation:
    """A page that the provider's web search found, and that a reply relies on."""

    url: str
    title: str = ""
    quote: str = ""


@dataclass(frozen=True)
class Message:
    """One message of a conversation. A `tool` message answers the call named by `call_id`.

    `native` is what a provider wants back unchanged, such as signed thinking, as
    `{"model": its full name, "data": anything}`. Other models never see it. If the provider ran
    tools of its own, the key `provider_tools` has the same data without the thinking. The key
    `bound` marks thinking that is valid only after exactly the tools and messages that it followed.
    """

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    files: tuple[File, ...] = ()
    calls: tuple[ToolUse, ...] = ()
    call_id: str = ""
    is_error: bool = False
    thinking: str = ""
    native: Json = None
    citations: tuple[Citation, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy has none of the caches, which a change to the copy would outdate."""
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    @property
    def thinking_is_bound(self) -> bool:
        return isinstance(self.native, dict) and "bound" in self.native

    def without_thinking(self) -> "Message":
        """The blocks of a provider's tools stay."""
        if not (self.native or self.thinking):
            return self
        has_blocks = isinstance(self.native, dict) and self.native.get("provider_tools")
        native = self.native | {"data": {}} if has_blocks else None
        return replace(self, thinking="", native=native)

    @cached_property
    def tokens(self) -> int:
        """An estimate, made once: nothing per turn may read the whole history again."""
        size = len(self.text.encode(errors="replace")) + len(self.thinking)
        if isinstance(self.native, dict) and "provider_tools" in self.native:
            size += len(encode(self.native["provider_tools"]))
        for call in self.calls:
            size += len(encode(call.to_json()))
        return 4 + size // BYTES_PER_TOKEN + sum(file.tokens for file in self.files)

    @cached_property
    def encodings(self) -> dict[str, bytes]:
        """This message on the wire, by model, so that each turn encodes only what is new."""
        return {}

    @cached_property
    def blocks(self) -> dict[int, tuple[tuple["Message", ...], Any]]:
        """The cache of `types.blocks`, by the size of a block that ends with this message."""
        return {}

    @cached_property
    def pieces(self) -> list[str]:
        """The strings that `text` was joined from, if one of them is `Shared`, and else empty.

        `first_message` fills this list. A copy of the message has no pieces, and needs none.
        """
        return []

    @cached_property
    def _folds(self) -> dict[str, tuple[tuple["Message", ...], Any]]:
        """The cache of `fold`, kept on the first message: the later messages and the result."""
        return {}

    def to_json(self) -> Json:
        data = {
            "role": self.role,
            "text": self.text,
            "files": list(map(File.to_json, self.files)),
            "calls": list(map(ToolUse.to_json, self.calls)),
            "call_id": self.call_id,
            "is_error": self.is_error,
            "thinking": self.thinking,
            "native": self.native,
            "citations": list(map(asdict, self.citations)),
        }
        return {key: value for key, value in data.items() if value}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        fields = dict(data)
        if "files" in data:
            fields["files"] = tuple(map(File.from_json, data["files"]))
        if "calls" in data:
            fields["calls"] = tuple([ToolUse(**call) for call in data["calls"]])
        if "citations" in data:
            fields["citations"] = tuple(Citation(**each) for each in data["citations"])
        return cls(**fields)


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{file.base64}"


def fold(messages: tuple[Message, ...], key: str, start: T, extend: Callable[[T, int], T]) -> T:
    """Compute a value over a conversation, reading only the messages added since the last call.

    `extend` is given the result for a number of messages, which it must not change, and adds the
    rest. `key` names the computation.
    """
    if not messages:
        return start
    # Without the first message, which would then refer to itself.
    folds, later = messages[0]._folds, messages[1:]
    known, result = folds.get(key, (None, start))
    if known is not None and later[: len(known)] == known:
        result = extend(result, 1 + len(known))
    else:
        result = extend(start, 0)
    folds[key] = later, result
    return result


def tokens_of(messages: tuple[Message, ...]) -> int:
    def extend(total: int, done: int) -> int:
        return total + sum(message.tokens for message in messages[done:])

    return fold(messages, "tokens", 0, extend)


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as a model sees it. Every provider accepts its name."""

    name: str
    description: str
    parameters: Json


@dataclass(frozen=True, slots=True)
class MemberSpec(ToolSpec):
    """A tool called `family__member`, of a toolset that Claude was trained on."""

    toolset: Json
    """The one entry that declares the whole family, to a model that takes it."""


@dataclass(frozen=True, slots=True)
class ProviderToolSpec(ToolSpec):
    """A tool that the provider runs itself, within a reply. It has no parameters."""

    @property
    def is_search(self) -> bool:
        return self.name.endswith("web_search")

    @property
    def max_tokens(self) -> int:
        """An allowance for the results that the model reads within one reply."""
        return MAX_PROVIDER_CALLS * (10_000 if self.is_search else 2000)

    @property
    def max_usd(self) -> Decimal:
        return MAX_PROVIDER_CALLS * SEARCH_USD if self.is_search else max(CONTAINER_USD.values())


@dataclass(frozen=True, slots=True)
class Request:
    """One call of a model."""

    model: str
    instructions: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    output_schema: Json = None
    """The JSON Schema of the final answer. The instructions state it too."""
    answer_now: bool = False
    """Tools are still declared, since the history uses them, but none may be called."""
    temperature: float | None = None
    top_p: float | None = None
    thinking: Thinking | None = None
    max_output: int | None = None
    """A cap on output tokens, thinking included, that must never be exceeded."""
    fallbacks: tuple[str, ...] = ()
    agent: str = ""
    measured_tokens: int = 0
    """The size of this request, based on the provider's count for the previous request."""
    extra_body: Json = None
    """Fields to add to the body that the provider is sent."""

    @property
    def provider_tools(self) -> list[ProviderToolSpec]:
        return [tool for tool in self.tools if type(tool) is ProviderToolSpec]

    @property
    def prefix_tokens(self) -> int:
        """An estimate of the part that every call of the agent shares."""
        size = len(encode((self.instructions, self.tools)))
        return size // BYTES_PER_TOKEN

    @property
    def tokens(self) -> int:
        """An estimate of the input tokens."""
        return max(self.prefix_tokens + tokens_of(self.messages), self.measured_tokens)


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's answer to a `Request`."""

    message: Message
    stop: Stop = "end"
    usage: Usage = field(default_factory=Usage)
    model: str = ""

    def to_json(self) -> Json:
        # Cost is left out: the journal has it once, in the attempt's `Spent` event.
        tokens = [self.usage.input_tokens, self.usage.output_tokens, self.usage.cached_tokens]
        return {"message": self.message.to_json(), "stop": self.stop, "tokens": tokens}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(Message.from_json(data["message"]), data["stop"], Usage(*data["tokens"]))
