"""Text, tools and files, there and back, on every provider."""

import asyncio
import itertools
import threading
from dataclasses import replace

import pytest

from covey.types.messages import File, Message, ToolUse
from tests.emulator import Call, Raw, Said, Say
from tests.models.support import BEDROCK, CLAUDE, EVERY, FORMATS, GPT, HELLO, OPEN, READ, results


@pytest.mark.parametrize("model", EVERY)
async def test_a_conversation_with_thinking_and_tools(caller, emulator, model):
    emulator.script(
        Say(
            "Let me look. ☃", [("read", {"path": "a"}), ("read", {"path": "b"})], "Two files, then."
        ),
        Say(calls=[("read", {"path": "c"})]),
        Say("All three agree."),
    )
    options = {"tools": (READ,), "thinking": "medium", "temperature": 0.5, "top_p": 0.85}

    first = await caller.ask(model, HELLO, **options)
    assert "".join(caller.listener.said) == first.message.text == "Let me look. ☃"
    assert "".join(caller.listener.thought) == first.message.thinking == "Two files, then."
    assert len(caller.listener.said) > 1
    assert caller.listener.beats
    assert [call.arguments for call in first.message.calls] == [{"path": "a"}, {"path": "b"}]
    assert first.usage == caller.listener.usages[-1]
    assert (first.usage.input_tokens, first.usage.output_tokens) == (
        emulator.requests[0].input_tokens,
        14,
    )

    history = [HELLO, *results(first)]
    history[-1] = replace(history[-1], text="no such file", is_error=True)
    second = await caller.ask(model, *history, **options)
    third = await caller.ask(model, *history, *results(second), **options)

    assert (third.message.text, third.stop, emulator.refusals) == ("All three agree.", "end", [])
    a, b, c = (call.id for call in (*first.message.calls, *second.message.calls))
    seen = emulator.requests[-1]
    assert (seen.model, seen.system, seen.tools) == (model.partition("/")[2], "Be brief.", ["read"])
    assert seen.messages == [
        Said("user", "Hello"),
        Said(
            "assistant",
            "Let me look. ☃",
            [Call(a, "read", {"path": "a"}), Call(b, "read", {"path": "b"})],
        ),
        Said("tool", "contents", call_id=a),
        Said("tool", "no such file", call_id=b, is_error=True),
        Said("assistant", "", [Call(c, "read", {"path": "c"})]),
        Said("tool", "contents", call_id=c),
    ]


@pytest.mark.parametrize("model", EVERY)
async def test_history_from_any_other_model_is_accepted(caller, emulator, model):
    history = [HELLO]
    for other in (each for each in EVERY if each != model):
        id = f"functions.read:{len(history)} " + "x" * 70 if other == OPEN else f"id{len(history)}"
        emulator.script(Say(calls=[("read", {"path": "a"}, id)], thinking="Hm."))
        history += results(await caller.ask(other, *history, tools=(READ,), thinking=2000))
    history += [Message("assistant", ""), Message("user", " ")]

    with_tools = await caller.sent(model, *history, tools=(READ,), thinking=2000)
    without = await caller.sent(model, *history)

    assert with_tools.messages == without.messages
    assert len(without.messages) == len(history)
    assert "Hm." not in str(with_tools.body)
    assert not (without.tools and without.may_call)


@pytest.mark.parametrize("model", [*FORMATS, "gemini/gemini-3.8-flash"])
async def test_calls_go_back_under_the_ids_that_the_loop_gave_them(caller, emulator, model):
    emulator.script(
        Say(calls=[("read", {"path": p}, id) for p, id in zip("abc", ["", "x", "x"], strict=True)])
    )
    reply = await caller.ask(model, tools=(READ,))
    calls = tuple(replace(call, id=f"new{i}") for i, call in enumerate(reply.message.calls))
    renamed = replace(reply, message=replace(reply.message, calls=calls))

    seen = await caller.sent(model, HELLO, *results(renamed), tools=(READ,))

    assert seen.messages[1].calls == [
        Call(f"new{i}", "read", {"path": p}) for i, p in enumerate("abc")
    ]


@pytest.mark.parametrize("model", [*FORMATS, "openrouter/anthropic/claude-sonnet-5.6"])
@pytest.mark.parametrize("text", ["What are these?", ""])
async def test_images_and_pdfs(caller, model, text):
    files = (File("a.png", b"\x89PNG\r\n...."), File("b.pdf", b"%PDF-1.7"))
    seen = await caller.sent(model, Message("user", text, files), instructions="")
    assert seen.messages == [Said("user", text, files=["image/png", "application/pdf"])]


@pytest.mark.parametrize("model", FORMATS)
async def test_a_server_that_ignores_stream(caller, emulator, model):
    emulator.script(
        Say("Here.", [("read", {"path": "a"}), ("read", {"path": "b"})], "Hm.", plain=True)
    )
    reply = await caller.ask(model, tools=(READ,), thinking="low")

    assert (reply.message.text, reply.message.thinking, caller.listener.said) == (
        "Here.",
        "Hm.",
        ["Here."],
    )
    assert [call.arguments["path"] for call in reply.message.calls] == ["a", "b"]
    assert reply.usage.output_tokens == 9
    await caller.sent(model, HELLO, *results(reply), tools=(READ,), thinking="low")


@pytest.mark.parametrize("model", [*FORMATS, BEDROCK])
async def test_stop_reasons(caller, emulator, model):
    emulator.script(Say("word " * 100), Say("No.", stop="refusal"))
    cut = await caller.ask(model, max_output=20)
    assert (cut.stop, cut.usage.output_tokens, len(cut.message.text)) == ("length", 20, 80)
    refused = await caller.ask(model)
    assert (refused.stop, refused.message.text) == ("refusal", "No.")


async def test_a_paused_turn_is_sent_back_to_continue(caller, emulator):
    emulator.script(Say("So far", stop="pause"))
    paused = await caller.ask(CLAUDE)
    seen = await caller.sent(CLAUDE, HELLO, paused.message)
    assert (paused.stop, seen.messages[-1]) == ("pause", Said("assistant", "So far"))


@pytest.mark.parametrize("model", FORMATS)
async def test_a_reply_that_is_all_thinking_can_be_sent_back(caller, emulator, model):
    emulator.script(Say("Never said.", thinking="hm " * 100))
    reply = await caller.ask(model, thinking="low", max_output=20)
    seen = await caller.sent(model, HELLO, reply.message, Message("user", "Go on."), thinking="low")
    assert (reply.stop, reply.message.text) == ("length", "")
    assert [said.role for said in seen.messages] == ["user", "assistant", "user"]


@pytest.mark.parametrize("model", FORMATS)
async def test_answer_now_keeps_the_tools_but_forbids_them(caller, model):
    seen = await caller.sent(model, tools=(READ,), answer_now=True)
    assert (seen.tools, seen.may_call) == (["read"], False)
    assert "tool_choice" not in (await caller.sent(model, answer_now=True)).body


async def test_commentary_is_sent_back_but_is_no_part_of_the_answer(caller, emulator):
    def message(phase, text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return {"type": "message", "role": "assistant", "content": content, "phase": phase}

    output = [message("commentary", "Working on it."), message("final_answer", '{"a": 1}')]
    emulator.script(Raw([{"type": "response.completed", "response": {"output": output}}]))
    reply = await caller.ask(GPT)
    seen = await caller.sent(GPT, HELLO, reply.message, HELLO)
    assert (reply.message.text, seen.body["input"][2:4]) == ('{"a": 1}', output)


async def test_interleaved_thinking_goes_back_in_its_order(caller, emulator):
    emulator.script(Say("Yes.", thinking="Hm."))
    signed = (await caller.ask(CLAUDE, tools=(READ,), thinking="low")).message.native
    blocks = [
        {"type": "text", "text": "One. "},
        signed["data"]["Messages"][0]["echo"],
        {"type": "text", "text": "Two."},
        {"type": "redacted_thinking", "data": "abc"},
        {"type": "tool_use", "id": "t1", "name": "read", "input": {"path": "a"}},
    ]
    emulator.script(Raw([{"type": "message", "content": blocks, "stop_reason": "tool_use"}]))
    reply = await caller.ask(CLAUDE, tools=(READ,))
    seen = await caller.sent(CLAUDE, HELLO, *results(reply), tools=(READ,))
    assert seen.body["messages"][1]["content"] == blocks


@pytest.mark.parametrize("model", FORMATS)
async def test_each_message_is_encoded_once(caller, model):
    old = Message("user", "as first sent")
    await caller.sent(model, old)
    object.__setattr__(old, "text", "encoded again")
    seen = await caller.sent(model, old, Message("assistant", "Yes?"), HELLO)
    assert seen.messages[0].text == "as first sent"


@pytest.mark.parametrize("model", FORMATS)
async def test_a_changed_tool_is_not_served_from_the_encoded_ones(caller, model):
    await caller.sent(model, tools=(READ,))
    seen = await caller.sent(model, tools=(replace(READ, description="Now different."),))
    assert "Now different." in str(seen.body["tools"])


@pytest.mark.parametrize("model", FORMATS)
async def test_text_that_is_not_unicode_is_still_sent(caller, model):
    call = ToolUse("a", "read", {"path": "\udcff"})
    history = [Message("user", "caf\udce9"), Message("assistant", calls=(call,))]
    seen = await caller.sent(model, *history, Message("tool", "", call_id="a"), tools=(READ,))
    assert seen.messages[0].text == "caf?"


@pytest.mark.parametrize("model", [CLAUDE, OPEN])
async def test_more_calls_are_in_flight_than_a_default_pool_allows(caller, emulator, model):
    all_here, numbers = threading.Barrier(120), itertools.count()

    def respond(seen):
        all_here.wait(60)
        return str(next(numbers))

    emulator.respond = respond
    replies = await asyncio.gather(*(caller.ask(model) for _ in range(120)))
    assert len({reply.message.text for reply in replies}) == 120


@pytest.mark.parametrize("model", FORMATS)
async def test_a_call_can_be_cancelled_while_it_streams(caller, emulator, model):
    emulator.script(Say("slow", delay=60))
    call = asyncio.create_task(caller.ask(model))
    while not caller.listener.beats and not call.done():
        await asyncio.sleep(0.01)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    await caller.sent(model)


@pytest.mark.parametrize("model", FORMATS)
async def test_what_was_sent_before_never_stands_in_for_other_messages(caller, model):
    first, reply = Message("user", "First."), Message("assistant", "Reply.")
    for texts in (["A."], ["A.", "B."], ["A.", "C."], ["D.", "C."], ["D."], []):
        rounds = [each for text in texts for each in (reply, Message("user", text))]
        seen = await caller.sent(model, first, *rounds)
        assert [said.text for said in seen.messages] == [each.text for each in (first, *rounds)]
