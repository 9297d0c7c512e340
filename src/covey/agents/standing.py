"""Standing instructions: loaded skills and instructions for paths, which outlast a compaction.

They are recognised in the messages themselves, so those of a session's earlier turns count too.
"""

import re
from collections.abc import Sequence

from covey.tools import skill
from covey.types.messages import Message
from covey.types.values import digest, encode

# The id comes first, so that it is still there when the text has been cut.
_OPENING = re.compile(r'<(?:instructions|skill) id="([0-9a-f]{8})" ')


def for_paths(file: str, text: str) -> Message:
    lead = "These instructions of the project apply to files that you have read or changed."
    return _message("instructions", file, f"{lead}\n\n{text}")


def id_of(message: Message) -> str | None:
    """The same for the same instructions. None for any other message."""
    found = message.role == "user" and _OPENING.match(message.text)
    return found[1] if found else None


def among(messages: Sequence[Message]) -> dict[str, Message]:
    """The standing instructions by id, each as a message that needs no tool call before it."""
    found, loading = {}, {}
    for message in messages:
        for call in message.calls:
            if call.name == skill.NAME and not call.arguments.get("file"):
                loading[call.id] = str(call.arguments.get("name"))
        if message.role == "tool" and message.call_id in loading and not message.is_error:
            message = _message("skill", loading[message.call_id], message.text)
        if id := id_of(message):
            found[id] = message
    return found


def _message(tag: str, name: str, text: str) -> Message:
    opening = f'<{tag} id="{digest([name, text], 4)}" name={encode(name).decode()}>'
    return Message("user", f"{opening}\n{text}\n</{tag}>")
