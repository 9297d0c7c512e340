"""Typed messages. Each is an event of its run's journal."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict

from covey.types.errors import ConfigError
from covey.types.events import Event, Published
from covey.types.typed import exact_form
from covey.types.values import Json, digest, encode


class Message(BaseModel):
    """Subclass it, with the fields of your message. The class's name is the message's `type`.

    `sender` and `correlation_id` are filled in if left out. The fields after them always are.
    """

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    recipient: str | None = None
    """None broadcasts the message to every listener."""
    sender: str | None = None
    correlation_id: str | None = None
    type: str = ""
    id: str = ""
    time: datetime | None = None
    run: str = ""
    step: str = ""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if taken := _FILLED_IN & cls.__annotations__.keys():
            raise ConfigError(f'{cls.__name__}: every message has a "{min(taken)}". Rename yours.')


def content_of(message: Message) -> Json:
    """The fields that a subclass adds. Not a method, so that a message can have any field name."""
    return message.model_dump(exclude=set(Message.model_fields), by_alias=True)


def exact_content(message: Message) -> Json:
    """The subclass's fields as JSON from which it rebuilds them. Raises `ValueError` otherwise."""
    kind = type(message)
    data = exact_form(message, lambda fields: kind.model_validate_json(encode(fields)))
    aliases = {kind.model_fields[name].serialization_alias for name in Message.model_fields}
    common = aliases | Message.model_fields.keys()
    return {key: value for key, value in data.items() if key not in common}


_FILLED_IN = {"type", "id", "time", "run", "step"}


class TaskAssign(Message):
    """Work for the recipient. `subtask` is None for the task as a whole."""

    subtask: str | None = None
    attempt: int = 1
    prompt: str


class Result(Message):
    """The outcome of the sender's work: a `result`, or else an `error`."""

    subtask: str | None = None
    attempt: int = 1
    result: Json = None
    error: str | None = None


class Feedback(Message):
    """A critic's scores and verdict for one attempt at a subtask."""

    subtask: str
    attempt: int = 1
    verdict: Literal["APPROVE", "REVISE", "REJECT"]
    correctness: float
    completeness: float
    clarity: float
    feedback: str


class Approve(Message):
    """A reviewer accepts the work as a whole."""

    justification: str
    quality_score: float


class Reject(Message):
    """A reviewer refuses the work as a whole."""

    justification: str
    quality_score: float


_BUILT_IN = {each.__name__: each for each in (TaskAssign, Result, Feedback, Approve, Reject)}
MessageType: TypeAlias = type[Message] | str


def message_id(run: str, key: str) -> str:
    return digest([run, key], 12)


@dataclass(frozen=True, slots=True)
class Interest:
    """A filter for messages. If `type` is a class, they are returned as instances of it."""

    recipient: str | None = None
    type: MessageType | None = None

    def __post_init__(self) -> None:
        is_class = isinstance(self.type, type) and issubclass(self.type, Message)
        if not (is_class or isinstance(self.type, str | None)):
            raise ConfigError(
                f"type should be a subclass of Message or its name, not {self.type!r}"
            )

    def among(self, events: Iterable[Event]) -> list[Json]:
        """The fields of the matching messages. A message without a recipient is for everyone."""
        name = None if self.type is Message else getattr(self.type, "__name__", self.type)
        return [
            _fields(event)
            for event in events
            if isinstance(event, Published)
            and name in (None, event.type)
            and (self.recipient is None or event.recipient in (None, self.recipient))
        ]

    def typed(self, fields: Mapping[str, Json]) -> Message:
        if isinstance(self.type, type) and self.type is not Message:
            return self.type.model_validate_json(encode(fields))
        try:
            return _BUILT_IN.get(fields["type"], Message).model_validate(fields)
        except ValueError:  # A user's class of the same name.
            return Message.model_validate(fields)


def _fields(event: Published) -> Json:
    return {
        "type": event.type,
        "id": message_id(event.run, event.key),
        "time": datetime.fromtimestamp(event.at, UTC).isoformat(),
        "run": event.run,
        "step": event.step,
        "sender": event.sender,
        "recipient": event.recipient,
        "correlation_id": event.correlation_id,
        **event.content,
    }
