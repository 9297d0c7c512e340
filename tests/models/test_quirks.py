"""Habits of servers and models that must not turn into a wrong answer or a refused request."""

import pytest

from covey.types.errors import ConfigError, ModelError
from covey.types.messages import Message
from tests.emulator import Fail, Raw, Say
from tests.models.support import FORMATS, GPT, HELLO, OPEN, READ, results
from tests.models.test_streams import DONE, delta, fragment

GEMINI = "gemini/gemini-3.8-flash"


def choice(**fields):
    return {"choices": [fields]}


@pytest.mark.parametrize(
    "reason",
    ["abort", "insufficient_system_resource", "function_call_filter: MALFORMED_FUNCTION_CALL"],
)
async def test_a_reply_that_the_server_gave_up_is_no_answer(caller, emulator, reason):
    emulator.script(Raw([delta(content="Half"), choice(finish_reason=reason), DONE]))
    with pytest.raises(ModelError, match="gave the reply up") as caught:
        await caller.ask(OPEN)
    assert caught.value.retryable


@pytest.mark.parametrize(
    ("reason", "stop"), [("model_length", "length"), ("content_filter: SAFETY", "refusal")]
)
async def test_other_words_for_a_reply_that_was_cut_short(caller, emulator, reason, stop):
    emulator.script(Raw([delta(content="Half"), choice(finish_reason=reason), DONE]))
    assert (await caller.ask(OPEN)).stop == stop


@pytest.mark.parametrize(
    ("model", "events", "problem"),
    [
        (OPEN, [], "broke off"),
        (GPT, [], "broke off"),
        (OPEN, [{"type": "response.output_text.delta", "delta": "Hi"}], "not in the Chat"),
        (OPEN, [choice(text="Hi", finish_reason="stop")], "not in the Chat"),
    ],
)
async def test_a_stream_with_no_reply_is_not_an_empty_answer(
    caller, emulator, model, events, problem
):
    emulator.script(Raw([*events, DONE]))
    with pytest.raises(ModelError, match=problem):
        await caller.ask(model)


@pytest.mark.parametrize(
    "events",
    [
        [delta(content="Hi"), choice(message={"content": "Hi"}, finish_reason="stop")],
        [choice(delta=None, message={"content": "Hi"})],
    ],
    ids=["after its deltas", "beside a null delta"],
)
async def test_a_whole_message_is_read_once(caller, emulator, events):
    emulator.script(Raw([*events, DONE]))
    assert (await caller.ask(OPEN)).message.text == "Hi"


async def test_an_item_whose_content_comes_only_at_the_end(caller, emulator):
    whole = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
    added = {"type": "response.output_item.added", "item": whole | {"content": []}}
    emulator.script(Raw([added, {"type": "response.completed", "response": {"output": [whole]}}]))
    assert (await caller.ask(GPT)).message.text == "Hi"


@pytest.mark.parametrize("size", [1, 4, 100])
@pytest.mark.parametrize(
    ("content", "thinking", "text"),
    [
        ("<thought>a < b</thought>Yes", "a < b", "Yes"),
        ("\n<think>Hm</think>\n\nUse <think>", "Hm", "Use <think>"),
        ("<think>Yes <", "", "<think>Yes <"),
        (" <thing>", "", " <thing>"),
        ("<th", "", "<th"),
    ],
)
async def test_thinking_in_tags_is_not_the_answer(caller, emulator, size, content, thinking, text):
    cuts = range(0, len(content), size)
    emulator.script(Raw([*(delta(content=content[i : i + size]) for i in cuts), DONE]))
    message = (await caller.ask(OPEN)).message
    assert (message.thinking, message.text, "".join(caller.listener.said)) == (thinking, text, text)


async def test_thinking_in_tags_goes_back_with_its_calls(caller, emulator):
    emulator.script(Raw([delta(content="<think>Hm</think>"), fragment("{}", 0, "x", "read"), DONE]))
    reply = await caller.ask(OPEN, tools=(READ,))
    seen = await caller.sent(OPEN, HELLO, *results(reply), tools=(READ,))
    assert seen.messages[1].text == "<think>Hm</think>"


@pytest.mark.parametrize(
    ("model", "level"),
    [(GEMINI, {"thinking_level": "high"}), ("gemini/gemini-2.5-pro", {"thinking_budget": 16_384})],
)
async def test_gemini_is_asked_for_its_thinking(caller, model, level):
    body = (await caller.sent(model, thinking="max")).body
    assert body["extra_body"] == {"google": {"thinking_config": level | {"include_thoughts": True}}}
    assert "reasoning_effort" not in body


@pytest.mark.parametrize(
    ("field", "complaint"),
    [("stream", "Streaming is not supported"), ("stream_options", "Unknown field stream_options")],
)
async def test_a_field_that_the_server_refuses_is_left_out(caller, emulator, field, complaint):
    emulator.respond = lambda seen: Fail(400, complaint) if seen.body.get(field) else Say("Hi")
    assert [(await caller.ask(OPEN)).message.text for _ in range(2)] == ["Hi", "Hi"]
    assert len(emulator.requests) == 3


async def test_a_complaint_that_outlasts_its_remedy_is_the_error(caller, emulator):
    emulator.respond = lambda _: Fail(400, "Streaming is not supported")
    with pytest.raises(ModelError, match="not supported"):
        await caller.ask(OPEN)
    assert len(emulator.requests) == 2


@pytest.mark.parametrize("model", FORMATS)
@pytest.mark.parametrize("name", ["multi_tool_use.parallel", "", "a b" * 40])
async def test_a_made_up_name_goes_back_in_a_form_that_providers_take(
    caller, emulator, model, name
):
    emulator.script(Say(calls=[(name, {"path": "a"})]))
    reply = await caller.ask(model, tools=(READ,))
    seen = await caller.sent(model, HELLO, *results(reply), tools=(READ,))
    sent = seen.messages[1].calls[0].name
    assert sent.replace("_", "").isalnum()
    assert len(sent) <= 64


@pytest.mark.parametrize("model", [GPT, OPEN])
async def test_an_error_is_marked_as_one_once(caller, emulator, model):
    emulator.script(Say(calls=[("read", {}, "x")]))
    asked = (await caller.ask(model, tools=(READ,))).message
    failed = Message("tool", "Error: no such file", call_id="x", is_error=True)
    seen = await caller.sent(model, HELLO, asked, failed, tools=(READ,))
    assert str(seen.body).count("Error: ") == 1


async def test_headers_take_variables(caller, emulator):
    headers = {"X-Token": "Token ${LAB_TOKEN}", "X-Team": "${TEAM:-red}"}
    providers = {"lab": {"base_url": f"{emulator.url}/v1", "headers": headers}}
    with pytest.raises(ConfigError, match="set LAB_TOKEN"):
        caller.build(providers).require(OPEN)

    caller.build(providers, {"LAB_TOKEN": "marker-secret"})
    seen = await caller.sent(OPEN)

    assert (seen.headers["x-token"], seen.headers["x-team"]) == ("Token marker-secret", "red")
    assert caller.secrets.redact("marker-secret") == "[redacted]"
