"""Replaces the large parts of a JSON value with references to texts, each stored once by its hash.

A reference is a string: NUL, a mark for its kind, and a hash. A user's string that starts with NUL
is stored by hash whatever its length, so the two cannot be confused.
"""

import hashlib
import re
from collections.abc import Callable, Sequence

from covey.journal.shared_cache import SharedValueCache
from covey.types.blocks import MIN_BLOCK, block_ranges
from covey.types.shared import (
    CONVERSATION_KEYS,
    MIN_SHARED_BYTES,
    Blocks,
    JoinedMessage,
    Shared,
    as_shared,
)
from covey.types.values import Json, as_text, decode, digest, encode, plain

LONG_TEXT = 200
ENCODED_REFERENCE = "\\u0000"
_TEXT = "\0"
_BLOCK = "\0*"  # A list, which takes the reference's place in a longer list.
_VALUE = "\0="  # A shared value.
_PIECES = "\0+"  # A list of strings, to be joined.
# Each time that a run is suspended, its outcome lists these again.
_OPEN_WAITS = ("approvals", "waits")
# Splits a first message that has lost its pieces, as in a fork's copied events, so that a result in
# many messages is still stored once. This follows the layout in `agents/first_message.py`.
_END_OF_SECTION = re.compile("(\n</(?:input|result)>\n\n)")

Texts = dict[str, str]
"""By hash."""


class SharedText(str):
    """A text that many events refer to. A run's writer stores and checks it only once."""


class TextWithParts(SharedText):
    """JSON that refers to other texts, which must be kept for as long as this text is."""

    parts: Texts


def name_of(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def packed(value: Json, texts: Texts, key: str = "") -> Json:
    """`value` with references. The texts that it refers to directly are added to `texts`."""
    kind = type(value)
    if kind is str:
        if len(value) < LONG_TEXT and not value.startswith(_TEXT):
            return value
        is_long = len(value) >= MIN_SHARED_BYTES
        if is_long and key == "text" and len(pieces := _END_OF_SECTION.split(value)) > 1:
            return _reference(_PIECES, _stored(pieces), texts)
        return _reference(_TEXT, (name_of(value), value), texts)
    if kind is dict:
        return {packed(key, texts): packed(item, texts, key) for key, item in value.items()}
    if kind is list:
        if key in CONVERSATION_KEYS and len(value) >= MIN_BLOCK:
            return _packed_parts(_in_blocks(value), texts)
        if key in _OPEN_WAITS and len(value) >= MIN_BLOCK:
            return _packed_parts(_in_chunks(value), texts)
        return [packed(item, texts) for item in value]
    if isinstance(value, Blocks):
        return _packed_parts(value, texts)
    if isinstance(value, JoinedMessage):
        without_text = packed(value | {"text": None}, texts)
        return without_text | {"text": _pieces_reference(value.pieces, texts)}
    if isinstance(value, Shared):
        return _reference(_VALUE, value.cached(_stored_value), texts)
    return value


def _reference(mark: str, stored: tuple[str, str], texts: Texts) -> str:
    hash, texts[hash] = stored
    return mark + hash


def _stored(value: Json) -> tuple[str, str]:
    parts: Texts = {}
    text = TextWithParts(encode(packed(value, parts)).decode())
    text.parts = parts
    return name_of(text), text


def _stored_value(value: Shared) -> tuple[str, str]:
    return _stored(plain(value))


def _pieces_reference(pieces: Sequence[str], texts: Texts) -> str:
    """The pieces' texts go into the event's own `texts`, and not into `TextWithParts.parts`.

    So the writer can omit those that its run has stored. A purge keeps them through `text_uses`.
    """
    references = [
        _reference(_TEXT, each.cached(_stored_text), texts)
        if isinstance(each, Shared)
        else packed(plain(each), texts)  # `plain` replaces lone surrogates.
        for each in pieces
    ]
    stored = as_text(references)
    return _reference(_PIECES, (name_of(stored), stored), texts)


def _stored_text(value: Shared) -> tuple[str, str]:
    return name_of(text := SharedText(value)), text


def _packed_parts(blocks: Blocks, texts: Texts) -> list[Json]:
    return [
        _reference(_BLOCK, part.cached(_stored), texts)
        if isinstance(part, Blocks)
        else packed(part, texts)
        for part in blocks.parts
    ]


def _in_blocks(items: list[Json]) -> Blocks:
    """For a conversation that is not covey's own, such as the state of another framework."""

    def block(start: int, end: int) -> Blocks:
        middle = (start + end) // 2
        is_leaf = end - start == MIN_BLOCK
        return Blocks(items[start:end] if is_leaf else [block(start, middle), block(middle, end)])

    blocks = [block(start, end) for start, end in block_ranges(len(items))]
    return Blocks([*blocks, *items[len(items) - len(items) % MIN_BLOCK :]])


def _in_chunks(items: list[Json]) -> Blocks:
    """Items decide where a chunk ends, so removing one item changes only the chunks around it."""
    for level in range(len(items).bit_length() // 2):
        chunks, start = [], 0
        for end, item in enumerate(items, 1):
            hash = item.digest if isinstance(item, Blocks) else digest(item)
            if end == len(items) or hash[level] in "0123":
                chunks.append(Blocks(items[start:end]))
                start = end
        items = [*chunks]
    return Blocks(items)


class Unpacker:
    """Resolves references. Raises `ValueError` or `LookupError` if a text is damaged."""

    def __init__(self, text: Callable[[str], str], shared: SharedValueCache) -> None:
        self._read_text, self._shared = text, shared
        self._texts: Texts = {}

    def _text(self, hash: str) -> str:
        if hash not in self._texts:
            self._texts[hash] = self._read_text(hash)
        return self._texts[hash]

    def value(self, value: Json) -> Json:
        """A copy that the caller may change."""
        if type(value) is str:
            return self._string(value) if value.startswith(_TEXT) else value
        if type(value) is dict:
            return {self.value(key): self.value(item) for key, item in value.items()}
        if type(value) is not list:
            return value
        items: list[Json] = []
        for item in value:
            items += self._string(item) if _is_a(_BLOCK, item) else [self.value(item)]
        return items

    def input(self, input: Json) -> Json:
        """A step's input, whose shared values are read once for all the events that have them."""
        if type(input) is not dict:
            return self.value(input)
        return {self.value(key): self._part_of_input(key, part) for key, part in input.items()}

    def _part_of_input(self, key: str, part: Json) -> Json:
        if key in CONVERSATION_KEYS and type(part) is list and part and _is_a(_BLOCK, part[0]):
            return self._blocks(part)
        if key == "context" and type(part) is dict:
            return {self.value(name): self._maybe_shared(each) for name, each in part.items()}
        return self.value(part)

    def _blocks(self, parts: list[Json]) -> Blocks:
        return Blocks(self._maybe_shared(e) if _is_a(_BLOCK, e) else self.value(e) for e in parts)

    def _maybe_shared(self, value: Json) -> Json:
        is_shared = _is_a(_BLOCK, value) or _is_a(_VALUE, value)
        return self._shared.get(value, self._read_shared) if is_shared else self.value(value)

    def _read_shared(self, reference: str) -> Shared:
        stored = decode(self._text(reference[2:]))
        is_block = reference.startswith(_BLOCK)
        return self._blocks(stored) if is_block else as_shared(self.value(stored))

    def _string(self, reference: str) -> Json:
        if not reference.startswith((_BLOCK, _VALUE, _PIECES)):
            return self._text(reference[1:])
        stored = self.value(decode(self._text(reference[2:])))
        return "".join(stored) if reference.startswith(_PIECES) else stored


def _is_a(mark: str, value: Json) -> bool:
    return type(value) is str and value.startswith(mark)
