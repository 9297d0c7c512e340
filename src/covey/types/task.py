"""What an agent is asked to do."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

from covey.types.blocks import messages_from_json, messages_to_json
from covey.types.errors import ConfigError
from covey.types.messages import MAX_FILE_BYTES, File, Message
from covey.types.secrets import Secrets
from covey.types.shared import (
    CopyOnRead,
    Shared,
    map_input,
    mask_input,
    shared_if_large,
    without_copying,
)
from covey.types.text import Encoding
from covey.types.values import Json, plain, plain_input

FileLike: TypeAlias = File | str | os.PathLike[str]

_DEFAULT_CODECS = ("utf-8", "utf-16-le", "utf-16-be", "latin-1")


@dataclass(frozen=True, slots=True)
class Task:
    """What an agent is asked to do."""

    prompt: str = ""
    """The request, as text."""
    input: Json = None
    """Data for the task, as JSON."""
    files: tuple[File, ...] = ()
    """The attachments."""
    context: Mapping[str, Json] = field(default_factory=dict)
    """Results of earlier steps, by name."""
    history: tuple[Message, ...] = ()
    """The conversation so far. Only the root agent gets it, and may pass it on."""

    @classmethod
    def build(
        cls,
        secrets: Secrets,
        prompt: str,
        input: object = None,
        files: Iterable[FileLike] = (),
        context: Mapping[str, object] | None = None,
    ) -> Self:
        """A task from a caller's arguments, exactly as a resumed run would see it."""
        if not isinstance(prompt, str):
            kind = type(prompt).__name__
            raise ConfigError(f"the prompt should be text, not {kind}. Pass data as input=.")
        if isinstance(files, str | os.PathLike | File):
            files = [files]
        attached = tuple(file if isinstance(file, File) else File.read(file) for file in files)
        attached = tuple(_as_text_if_secret(file, secrets) for file in attached)
        if sum(len(file.data) for file in attached) > MAX_FILE_BYTES:
            raise ConfigError("the attached files are over the limit of 64 MB together")
        try:
            input, context = plain_input(input), _copied(context or {}, plain_input)
        except TypeError as error:
            raise ConfigError(f"a task's input and context must be JSON: {error}") from None
        return cls(plain(prompt), input, attached, context)

    def masked(self, secrets: Secrets) -> Self:
        """The task as a model may see it."""
        data = self.as_input() if secrets.are_known else None
        return self if (masked := mask_input(data, secrets)) is data else self.from_json(masked)

    def copy(self) -> Self:
        return replace(self, input=plain(self.input), context=_copied(self.context, plain))

    def to_json(self) -> Json:
        return map_input(self.as_input(), lambda own: own, plain)

    def as_input(self) -> Json:
        """The task as a step's input: JSON that may have `Shared` values."""
        data = {
            "prompt": self.prompt,
            "files": [file.to_json() for file in self.files],
            "context": without_copying(self.context),
            "history": messages_to_json(tuple(self.history)),
        }
        given = {key: value for key, value in data.items() if value}
        return given if self.input is None else given | {"input": self.input}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        files = tuple(File.from_json(file) for file in data.get("files", ()))
        context, history = _context(data.get("context", {})), data.get("history", ())
        parts = {"files": files, "context": context, "history": messages_from_json(history)}
        return cls(**data | parts)


def _copied(context: Mapping[str, object], copy: Callable[[object], Json]) -> Mapping[str, Json]:
    values = without_copying(context)
    shared = {name: value for name, value in values.items() if isinstance(value, Shared)}
    return _context(copy(values | dict.fromkeys(shared)) | shared) if values else {}


def _context(values: Mapping[str, Json]) -> Mapping[str, Json]:
    context = {name: shared_if_large(value) for name, value in values.items()}
    has_shared = any(isinstance(value, Shared) for value in context.values())
    return CopyOnRead(context) if has_shared else context


def _as_text_if_secret(file: File, secrets: Secrets) -> File:
    """In base64, neither the journal nor a mask would find a secret."""
    own = file.encoding or Encoding.of(file.data).name
    for codec in () if file.is_media else dict.fromkeys([own, *_DEFAULT_CODECS]):
        with contextlib.suppress(UnicodeError):
            text = file.data.decode(codec)
            if secrets.found_in(text) and text.encode(codec) == file.data:
                return replace(file, stored_as=codec)
    return file
