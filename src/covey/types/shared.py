"""Large values that many steps receive: earlier results, and the messages of a conversation.

Copying, hashing and storing such a value for each step would take quadratic time and space. A
`Shared` value is never changed, so all of that is done once and cached on the value.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

from covey.types.secrets import Secrets
from covey.types.values import Json, as_text, decode, digest, encode, plain

T = TypeVar("T")

MIN_SHARED_BYTES = 2000
"""A part of the journal's format, since `digest_input` depends on which values are shared."""
CONVERSATION_KEYS = ("history", "messages")
"""The keys under which a step's input has a list of messages."""
_KEYS_WITH_SHARED = (*CONVERSATION_KEYS, "context")


class Shared:
    """Mixed into a JSON type, so that code which only reads the value needs no special case."""

    @cached_property
    def _cache(self) -> dict[object, Any]:
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy is an ordinary value, without the caches."""
        return decode, (encode(self),)

    def cached(self, compute: Callable[[Self], T]) -> T:
        if compute not in self._cache:
            self._cache[compute] = compute(self)
        result: T = self._cache[compute]
        return result

    @cached_property
    def digest(self) -> str:
        return digest(self, 16)

    @cached_property
    def size(self) -> int:
        """About how many bytes the value has as JSON."""
        return len(encode(self))

    def masked(self, secrets: Secrets) -> "Shared":
        """The value without its secrets: a copy if it holds any, or else the value itself."""
        version, copy = self._cache.get(Secrets, (None, None))
        if version is not (current := secrets.version):
            masked = self._masked(secrets)
            copy = None if masked is self else masked
            self._cache[Secrets] = current, copy
        return self if copy is None else copy

    def _masked(self, secrets: Secrets) -> "Shared":
        return as_shared(secrets.mask(plain(self))) if secrets.appear_in(encode(self)) else self


class _Text(Shared, str):
    pass


class _List(Shared, list[Json]):
    pass


class _Dict(Shared, dict[str, Json]):
    pass


class Blocks(Shared, list[Json]):
    """A list that is made of `parts`: its items, and shorter `Blocks`.

    A conversation's next turn has the same blocks, so only its new messages are hashed and stored.
    """

    def __init__(self, parts: Iterable[Json]) -> None:
        self.parts = tuple(parts)
        for part in self.parts:
            self.extend(part if isinstance(part, Blocks) else [part])

    @cached_property
    def digest(self) -> str:
        return digest(
            [each.digest if isinstance(each, Shared) else each for each in self.parts], 16
        )

    @cached_property
    def size(self) -> int:
        return sum(e.size if isinstance(e, Shared) else len(encode(e)) for e in self.parts)

    def _masked(self, secrets: Secrets) -> "Blocks":
        parts = [
            e.masked(secrets) if isinstance(e, Shared) else secrets.mask(e) for e in self.parts
        ]
        return (
            self if all(a is b for a, b in zip(parts, self.parts, strict=True)) else Blocks(parts)
        )


class JoinedMessage(Shared, dict[str, Json]):
    """A message whose text was joined from `pieces`, of which some are shared texts.

    The models of a fan-out each get a different message, with the same earlier results in it.
    """

    def __init__(self, message: Json, pieces: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.pieces = pieces or [self["text"]]  # `dataclasses.asdict` copies without the pieces.

    @cached_property
    def digest(self) -> str:
        # A shared piece's digest is in a list, so that no literal piece can equal it.
        pieces = [[each.digest] if isinstance(each, Shared) else each for each in self.pieces]
        return digest(self | {"text": pieces}, 16)


def shared_text(value: Shared) -> str:
    """The value as text that is `Shared` too, so that the text is hashed and stored once."""
    return _Text(as_text(value))


def as_shared(value: Json) -> Shared:
    """`value` is a string, a list or a dict, which the caller must not use again."""
    kind = _Text if isinstance(value, str) else _List if isinstance(value, list) else _Dict
    return kind(value)


def shared_if_large(value: Json) -> Json:
    """A shared copy of a large JSON value. Any other value is returned as it is."""
    if isinstance(value, Shared) or not isinstance(value, str | list | dict):
        return value
    data = encode(value)
    return as_shared(decode(data)) if len(data) >= MIN_SHARED_BYTES else value


class CopyOnRead(dict[str, Json]):
    """A task's context. An agent may change what it reads, so it gets a copy of a shared value."""

    def __getitem__(self, name: str) -> Json:
        if isinstance(value := super().__getitem__(name), Shared):
            value = self[name] = plain(value)
        return value

    def __iter__(self) -> Any:
        # With `dict`'s own iterator, `dict(context)` and `{**context}` would bypass `__getitem__`.
        return iter(super().keys())

    def get(self, name: str, default: Json = None) -> Json:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Json) -> Json:
        self.get(name)
        return super().pop(name, *default)

    def setdefault(self, name: str, default: Json = None) -> Json:
        super().setdefault(name, default)
        return self[name]

    def items(self) -> Any:
        return dict.items(self._with_copies())

    def values(self) -> Any:
        return dict.values(self._with_copies())

    def popitem(self) -> tuple[str, Json]:
        return dict.popitem(self._with_copies())

    def _with_copies(self) -> Self:
        for name in self:
            self.get(name)
        return self


def without_copying(context: Mapping[str, Any]) -> dict[str, Json]:
    """A task's context with its shared values, for code that changes none of them."""
    return dict(dict.items(context) if isinstance(context, CopyOnRead) else context)


def shared_in(input: Json) -> list[Shared]:
    """The shared values in a step's input: its messages, and the results in its context."""
    if type(input) is not dict or input.keys().isdisjoint(_KEYS_WITH_SHARED):
        return []
    values = [*map(input.get, CONVERSATION_KEYS)]
    if type(context := input.get("context")) is dict:
        values += context.values()
    return [value for value in values if isinstance(value, Shared)]


def map_input(
    input: Json, own: Callable[[Json], Json], shared: Callable[[Shared], Json] = lambda each: each
) -> Json:
    """Apply `shared` to each shared value in a step's input, and `own` to the rest."""
    if not shared_in(input):
        return own(input)

    def mapped(values: Json) -> Json:
        return {
            own(key): shared(value) if isinstance(value, Shared) else own(value)
            for key, value in values.items()
        }

    context = input.get("context")
    if type(context) is not dict:
        return mapped(input)
    return mapped(input | {"context": None}) | {"context": mapped(context)}


def copy_input(input: Json) -> Json:
    return map_input(input, plain)


def mask_input(input: Json, secrets: Secrets) -> Json:
    """A step's input without its secrets: a copy if it holds any, or else `input` itself."""
    if not (secrets.are_known and shared_in(input)):
        return secrets.mask(input)
    masked = map_input(input, secrets.mask, lambda each: each.masked(secrets))
    return input if masked == input else masked


def digest_input(input: Json) -> str:
    """As `digest`, and as fixed, but each shared value counts by its own cached digest."""
    if shared_in(input):
        input = map_input(input, lambda value: value, lambda each: {"\0": each.digest})
    return digest(input)
