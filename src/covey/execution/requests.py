"""How a model request is recorded: as what it adds to the one before, so journals grow linearly."""

from dataclasses import dataclass
from itertools import chain

from covey.execution.step_state import StepState
from covey.types.blocks import messages_from_json, messages_to_json, request_messages_to_json
from covey.types.messages import Message, Request
from covey.types.values import Json, as_text, common_prefix_length, decode

_SETTINGS = (
    "model",
    "instructions",
    "tools",
    "output_schema",
    "answer_now",
    "temperature",
    "top_p",
    "thinking",
    "max_output",
)
# Kept as JSON text, which the journal stores once however many steps and runs repeat it.
_AS_TEXT = ("tools", "output_schema")


@dataclass(frozen=True, slots=True)
class Exchange:
    """A recorded request and its reply, which a sibling's request can name and continue."""

    name: str
    request: Request
    reply: Message


def turn_name(turn: int) -> str:
    return f"turn-{turn}"


def call_name(turn: int, number: int, tool: str) -> str:
    """The step name for a reply's tool call, counted from 1. Providers' call ids may be missing."""
    return f"{tool[:64]}-{turn}.{number}"


def difference(request: Request, before: Exchange | None = None) -> Json:
    """`request` as the journal keeps it: whole, or as what it adds to `before`."""
    data: Json = {}
    added = request.messages
    if before and added[: (shared := len(before.request.messages))] == before.request.messages:
        data["after"], added = before.name, added[shared:]
        if added[:1] == (before.reply,):
            added = added[1:]
        else:  # The loop changed the reply, as it does when a server gives its calls no ids.
            data["without_reply"] = True
    else:
        before = None
    for key in _SETTINGS:
        value = getattr(request, key)
        if value != (getattr(before.request, key) if before else None):
            data[key] = as_text(value) if key in _AS_TEXT else value
    data["messages"] = request_messages_to_json(added)
    return data


def whole(step: StepState) -> Json:
    """The request that a model step was given, before any hook changed it."""
    return joined(_parts(step))


def messages(step: StepState) -> list[Message]:
    """The messages of `whole`."""
    return [*chain.from_iterable(messages_from_json(part["messages"]) for part in _parts(step))]


def _parts(step: StepState) -> list[Json]:
    parts = [step.input]
    while "after" in parts[-1]:
        assert step.parent is not None
        step = step.parent.children[parts[-1]["after"]]
        reply = [] if "without_reply" in parts[-1] else [step.value["message"]]
        parts += [{"messages": reply}, step.input]
    return parts[::-1]


def exact(step: StepState) -> Json:
    """The request that a model step sent."""
    if step.changed_input is None:
        return whole(step)
    changed = dict(step.changed_input)
    request = whole(step)
    first, last = changed.pop("keeps")
    kept = request["messages"]
    request["messages"] = kept[:first] + changed.pop("messages") + kept[len(kept) - last :]
    return request | _settings(changed)


def edit(before: Request, after: Request) -> Json:
    """What a hook changed, in the form that `exact` reads."""
    old, new = before.messages, after.messages
    first = common_prefix_length(old, new)
    last = min(common_prefix_length(old[::-1], new[::-1]), min(len(old), len(new)) - first)
    data: Json = {
        key: as_text(getattr(after, key)) if key in _AS_TEXT else getattr(after, key)
        for key in _SETTINGS
        if getattr(after, key) != getattr(before, key)
    }
    added = messages_to_json(tuple(new[first : len(new) - last]))
    return data | {"keeps": [first, last], "messages": added}


def joined(parts: Json) -> Json:
    settings: Json = {}
    all_messages: list[Json] = []
    for part in parts:
        settings |= part
        all_messages += part["messages"]
    return _settings(settings) | {"messages": all_messages}


def _settings(data: Json) -> Json:
    return {k: decode(data[k]) if k in _AS_TEXT else data[k] for k in _SETTINGS if k in data}
