"""Converts a conversation to JSON and back, in time that depends only on what is new in it."""

from collections.abc import Iterator
from itertools import chain

from covey.types.messages import Message
from covey.types.read_only import ReadOnly, read_only
from covey.types.shared import Blocks, JoinedMessage
from covey.types.values import Json, plain

MIN_BLOCK = 8
"""A part of the journal's format, since the digests of steps depend on the blocks."""


def block_ranges(count: int) -> Iterator[tuple[int, int]]:
    """The blocks of so many messages, largest first. Fewer than `MIN_BLOCK` are left over.

    Sizes are powers of two, and a block is made of its two halves. So a conversation that grows
    keeps its blocks, and is always a few blocks long.
    """
    start = 0
    while count - start >= MIN_BLOCK:
        size = 1 << ((count - start).bit_length() - 1)
        yield start, (start := start + size)


def messages_to_json(messages: tuple[Message, ...]) -> Json:
    if len(messages) < MIN_BLOCK:
        return [message.to_json() for message in messages]
    blocks = [_block(messages[start:end]) for start, end in block_ranges(len(messages))]
    rest = messages[len(messages) - len(messages) % MIN_BLOCK :]
    return Blocks([*blocks, *plain([message.to_json() for message in rest])])


def request_messages_to_json(messages: tuple[Message, ...]) -> Json:
    """Like `messages_to_json`, but the last message becomes a `JoinedMessage` if it has `pieces`.

    A task's message is the last of an agent's first request. Later requests record only additions.
    """
    if not (messages and (last := messages[-1]).pieces):
        return messages_to_json(messages)
    earlier = messages_to_json(messages[:-1])
    parts = earlier.parts if isinstance(earlier, Blocks) else plain(earlier)
    return Blocks([*parts, JoinedMessage(last.to_json(), last.pieces)])


def _block(messages: tuple[Message, ...]) -> Blocks:
    """Cached on the block's last message, with the messages before that."""
    cache, before, size = messages[-1].blocks, messages[:-1], len(messages)
    known, block = cache.get(size, (None, None))
    if block is None or known != before:
        if size == MIN_BLOCK:
            block = Blocks(plain([message.to_json() for message in messages]))
        else:
            block = Blocks([_block(messages[: size // 2]), _block(messages[size // 2 :])])
        if not all(map(_cannot_change, messages)):
            return block
    cache[size] = before, block  # Identical messages compare faster than equal ones.
    return block


def _cannot_change(message: Message) -> bool:
    parts = (message.native, *(call.arguments for call in message.calls))
    return all(part is None or isinstance(part, ReadOnly) for part in parts)


def messages_from_json(data: Json) -> tuple[Message, ...]:
    """The messages are read-only throughout, since other runs may get the same objects."""
    if isinstance(data, Blocks):
        return data.cached(_messages_of)
    return tuple(map(_message, data))


def _message(data: Json) -> Message:
    return Message.from_json(read_only(data))


def _messages_of(blocks: Blocks) -> tuple[Message, ...]:
    parts = (
        part.cached(_messages_of) if isinstance(part, Blocks) else [_message(part)]
        for part in blocks.parts
    )
    return tuple(chain.from_iterable(parts))
