"""The many ways in which servers cut a reply into pieces."""

import json

import pytest

from covey.types.errors import ModelError
from covey.types.messages import ToolSpec
from tests.emulator import Raw, Say
from tests.models.support import BEDROCK, CLAUDE, FORMATS, GPT, HELLO, OPEN, READ, results

DONE = "data: [DONE]\n\n"


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def fragment(arguments, index=None, id=None, name=None):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return delta(tool_calls=[{key: value for key, value in call.items() if value is not None}])


def outline(reply):
    return [(call.name, call.arguments, call.problem) for call in reply.message.calls]


OPENS, A, B = '{"path":', '"a"}', '"b"}'
TWO_READS = [("read", {"path": "a"}, ""), ("read", {"path": "b"}, "")]
TWO_CALLS = {
    "interleaved": [(OPENS, 0, "x", "read"), (OPENS, 1, "y", "read"), (A, 0), (B, 1)],
    "all index 0": [(OPENS, 0, "x", "read"), (A, 0), (OPENS, 0, "y", "read"), (B, 0)],
    "interleaved at index 0": [
        (OPENS, 0, "x", "read"),
        (OPENS, 0, "y", "read"),
        (A, 0, "x"),
        (B, 0, "y"),
    ],
    "no index": [(OPENS, None, "x", "read"), (A,), (OPENS, None, "y", "read"), (B,)],
    "no index or id": [(OPENS + A, None, None, "read"), ("", None, None, "read"), (OPENS + B,)],
    "equal ids": [(OPENS, 0, "x", "read"), (OPENS, 1, "x", "read"), (A, 0), (B, 1)],
    "equal ids at index 0": [(OPENS + A, 0, "x", "read"), (OPENS + B, 0, "x", "read")],
    "a new id on each fragment": [
        (OPENS, 0, "1", "read"),
        (A, 0, "2"),
        (OPENS + B, 1, "3", "read"),
    ],
    "the name on each fragment": [
        (OPENS, 0, "x", "read"),
        (A, 0, "x", "read"),
        ("", 0, "x", "read"),
        (OPENS + B, 1, "y", "read"),
    ],
    "the name last": [(OPENS + A, 0, "x"), ("", 0, None, "read"), (OPENS + B, 1, "y", "read")],
    "objects, not text": [({"path": "a"}, 0, "x", "read"), ({"path": "b"}, 0, "y", "read")],
}


@pytest.mark.parametrize("fragments", TWO_CALLS.values(), ids=TWO_CALLS)
async def test_two_streamed_calls_keep_their_own_arguments(caller, emulator, fragments):
    emulator.script(Raw([*(fragment(*each) for each in fragments), DONE]))
    assert outline(await caller.ask(OPEN, tools=(READ,))) == TWO_READS


def at(index, name):
    return {} if index is None else {name: index}


@pytest.mark.parametrize(
    "steps",
    [
        [(0, None), (1, None), (0, OPENS), (1, OPENS), (1, B), (0, A)],
        [(0, None), (0, OPENS + A), (0, None), (0, OPENS + B)],
        [(None, None), (None, OPENS + A), (None, None), (None, OPENS + B)],
    ],
    ids=["interleaved", "all index 0", "no index"],
)
async def test_two_streamed_calls_in_the_other_formats(caller, emulator, steps):
    blocks, items = [], []
    for index, piece in steps:
        if piece is None:
            blocks.append(
                {
                    "type": "content_block_start",
                    "content_block": {"type": "tool_use", "name": "read"},
                }
            )
            items.append(
                {
                    "type": "response.output_item.added",
                    "item": {"type": "function_call", "name": "read"},
                }
            )
        else:
            blocks.append({"type": "content_block_delta", "delta": {"partial_json": piece}})
            items.append({"type": "response.function_call_arguments.delta", "delta": piece})
        blocks[-1] |= at(index, "index")
        items[-1] |= at(index, "output_index")
    emulator.script(
        Raw([*blocks, {"type": "message_stop"}]),
        Raw([*items, {"type": "response.completed", "response": {}}]),
    )
    assert outline(await caller.ask(CLAUDE, tools=(READ,))) == TWO_READS
    assert outline(await caller.ask(GPT, tools=(READ,))) == TWO_READS


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("plain", [False, True])
async def test_a_tool_without_parameters_gets_no_arguments(caller, emulator, model, plain):
    emulator.script(Say(calls=[("now", ""), ("now", '{}""'), ("now", "{}")], plain=plain))
    assert outline(await caller.ask(model, tools=(READ,))) == [("now", {}, "")] * 3


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("stop", [None, "length"])
async def test_cut_off_arguments_are_flagged_and_never_sent_back(caller, emulator, model, stop):
    emulator.script(Say(calls=[("read", '{"path": "a/very/lo')], stop=stop))
    reply = await caller.ask(model, tools=(READ,))
    seen = await caller.sent(model, HELLO, *results(reply), tools=(READ,))
    assert "cut off" in reply.message.calls[0].problem
    assert seen.messages[1].calls[0].arguments == {}


@pytest.mark.parametrize("model", FORMATS)
async def test_a_call_cut_off_before_its_arguments_is_not_one_without_any(caller, emulator, model):
    emulator.script(Say(calls=[("read", "")], stop="length"))
    assert "cut off" in (await caller.ask(model, tools=(READ,))).message.calls[0].problem


@pytest.mark.parametrize(
    "ending", [DONE, "data: [DONE]", {"choices": [], "usage": {"completion_tokens": 1}}]
)
async def test_a_stream_may_end_without_a_finish_reason(caller, emulator, ending):
    emulator.script(Raw([delta(content="Hi"), ending]))
    reply = await caller.ask(OPEN)
    assert (reply.message.text, reply.stop) == ("Hi", "end")


@pytest.mark.parametrize("model", [*FORMATS, BEDROCK, "gemini/gemini-3.8-flash"])
async def test_a_stream_that_breaks_off_is_worth_retrying(caller, emulator, model):
    emulator.script(Say("Half of it", cut=True), Raw([]), Raw(['data: {"cho']))
    for _ in range(3):
        with pytest.raises(ModelError, match="broke off") as caught:
            await caller.ask(model)
        assert caught.value.retryable


async def test_input_tokens_are_heard_before_the_reply_ends(caller, emulator):
    emulator.script(Say("Half of it", usage=(700, 9), cut=True))
    with pytest.raises(ModelError):
        await caller.ask(CLAUDE)
    assert caller.listener.usages[-1].input_tokens == 700


async def test_events_may_be_split_at_any_byte(caller, emulator):
    event = json.dumps(delta(content="naïve ☃\u2028"), ensure_ascii=False, indent=1)
    lines = "".join(f"data:{line}\r\n" for line in event.split("\n"))
    stream = f": wait\r\n\r\nid: 1\r\n{lines}\r\n{DONE}".encode()
    emulator.script(Raw([bytes([byte]) for byte in stream]))
    assert (await caller.ask(OPEN)).message.text == "naïve ☃\u2028"


BLOCK = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
KEEP_ALIVES = [
    *((model, [], ": still thinking\n\n") for model in FORMATS),
    (OPEN, [delta(role="assistant")], delta()),
    (OPEN, [delta(content="Hi")], delta(content="", reasoning="", tool_calls=[])),
    (OPEN, [fragment("", 0, "x", "read")], fragment("", 0, "x", "read")),
    (OPEN, [delta(content="Hi")], {"choices": [], "usage": {"prompt_tokens": 5}}),
    (CLAUDE, [BLOCK], {"type": "ping"}),
    (CLAUDE, [BLOCK], {"type": "content_block_delta", "index": 0, "delta": {"text": ""}}),
    (GPT, [{"type": "response.created"}], {"type": "keepalive"}),
    (GPT, [{"type": "response.created"}], {"type": "response.in_progress"}),
    (
        GPT,
        [{"type": "response.output_text.delta", "delta": "Hi"}],
        {"type": "response.output_text.delta", "delta": ""},
    ),
]


@pytest.mark.parametrize(("model", "start", "keep_alive"), KEEP_ALIVES)
async def test_keep_alives_do_not_restart_the_timeout(caller, emulator, model, start, keep_alive):
    restarts = []
    for count in (0, 5):
        emulator.script(Raw([*start, *[keep_alive] * count]))
        with pytest.raises(ModelError, match="broke off"):
            await caller.ask(model)
        restarts.append(caller.listener.beats)
    assert restarts[0] == restarts[1]


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize(
    "said", [Say("word " * 20), Say("a", thinking="word " * 20), Say(calls=[("read", "a" * 100)])]
)
async def test_each_piece_of_content_restarts_the_timeout(caller, emulator, model, said):
    emulator.script(said)
    await caller.ask(model, tools=(READ,), thinking="low")
    assert caller.listener.beats >= 100 // 7


def opened_call(model, name):
    """A stream that ends in good form, but with no reason, right after a call's name."""
    if model == CLAUDE:
        block = {"type": "tool_use", "id": "x", "name": name, "input": {}}
        return [BLOCK | {"content_block": block}, {"type": "message_stop"}]
    if model == GPT:
        item = {"type": "function_call", "call_id": "x", "name": name, "arguments": ""}
        return [{"type": "response.output_item.added", "item": item}, DONE]
    return [fragment("", 0, "x", name), DONE]


@pytest.mark.parametrize("model", FORMATS)
async def test_a_stream_with_no_finish_reason_runs_no_tool_on_its_defaults(caller, emulator, model):
    tools = (READ, ToolSpec("now", "The time.", {"type": "object", "properties": {}}))
    emulator.script(Raw(opened_call(model, "read")), Raw(opened_call(model, "now")))
    assert "cut off" in (await caller.ask(model, tools=tools)).message.calls[0].problem
    assert outline(await caller.ask(model, tools=tools)) == [("now", {}, "")]


ARGUMENTS = {
    '{"n": 99999999999999.99, "x": 0.5}': ({"n": "99999999999999.99", "x": 0.5}, ""),
    '{"n": 9007199254740993.0}': ({"n": 9007199254740993}, ""),
    '{"a": {"n": 1, "n": 999}}': ({}, 'the arguments cannot be used: the key "n" appears twice'),
    '{"n": 1e999}': ({}, "the arguments cannot be used: the number 1e999 is out of range"),
}


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("text", ARGUMENTS)
async def test_arguments_are_read_exactly(caller, emulator, model, text):
    emulator.script(Say(calls=[("read", text)]))
    assert outline(await caller.ask(model, tools=(READ,))) == [("read", *ARGUMENTS[text])]


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("text", ARGUMENTS)
async def test_arguments_that_come_as_an_object_are_read_exactly(caller, emulator, model, text):
    document = {
        CLAUDE: {"type": "message", "content": [{"type": "tool_use", "name": "read", "input": 7}]},
        GPT: {"output": [{"type": "function_call", "name": "read", "arguments": 7}]},
        OPEN: {"choices": [{"message": fragment(7, name="read")["choices"][0]["delta"]}]},
    }[model]
    emulator.script(Raw([json.dumps(document).replace("7", text)]))
    assert outline(await caller.ask(model, tools=(READ,))) == [("read", *ARGUMENTS[text])]


async def test_half_a_character_does_not_cost_the_reply(caller, emulator):
    emulator.script(Raw([delta(content="a\ud83d"), delta(content="b"), DONE]))
    assert (await caller.ask(OPEN)).message.text == "a?b"


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize(
    "body", ["<html>Sign in</html>", "data: not json\n\n", "data: 5\n\n", '{"ok": 1}']
)
async def test_something_else_at_the_address_is_named_as_such(caller, emulator, model, body):
    emulator.script(Raw([body]))
    with pytest.raises(ModelError, match=r"not in the .* format.*Check base_url") as caught:
        await caller.ask(model)
    assert not caught.value.retryable
