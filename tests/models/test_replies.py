"""Details of replies and errors that differ from one provider to the next."""

import json
from decimal import Decimal

import pytest

from covey import ModelError
from covey.types.messages import ToolSpec
from tests.emulator import Fail, Raw, Say
from tests.models.support import EVERY, FORMATS, HELLO, OPEN, READ, results

GEMINI, MISTRAL = "gemini/gemini-3.8-flash", "lab/magistral-medium"


def chunk(delta, **more):
    return {"choices": [{"delta": delta, "finish_reason": "stop"}], **more}


@pytest.mark.parametrize(
    "message",
    [
        "The input token count exceeds the maximum number of tokens allowed 1048576.",
        "The input token count (2000000) exceeds the maximum number of tokens allowed (1048576).",
        "This model's maximum prompt length is 131072 but the request contains 200000 tokens.",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "Input too long: 9000 input tokens, limit is 8192.",
        "This model's maximum input length is 8192 tokens.",
        "`inputs` tokens + `max_new_tokens` must be <= 4096.",
        "Please reduce the length of the messages or completion.",
    ],
)
async def test_an_overflow_is_recognised(caller, emulator, message):
    emulator.script(Fail(400, message))
    with pytest.raises(ModelError) as raised:
        await caller.ask(GEMINI)
    assert raised.value.kind == "context"


async def test_googles_wait_is_in_the_body(caller, emulator):
    details = [{"@type": "QuotaFailure"}, {"@type": "RetryInfo", "retryDelay": "45.5s"}]
    body = [{"error": {"code": 429, "message": "Quota exceeded.", "details": details}}]
    emulator.script(Raw([json.dumps(body)], 429))
    with pytest.raises(ModelError) as raised:
        await caller.ask(GEMINI)
    assert (raised.value.retryable, raised.value.retry_after) == (True, 45.5)


@pytest.mark.parametrize("model", EVERY)
async def test_reasoning_tokens_and_the_answering_model(caller, emulator, model):
    emulator.script(Say("Yes.", thinking="x" * 40))
    reply = await caller.ask(model, thinking="low")
    assert (reply.usage.reasoning_tokens, reply.usage.output_tokens) == (10, 11)
    assert reply.model == model.partition("/")[2]


async def test_mistrals_cached_tokens(caller, emulator):
    usage = {"prompt_tokens": 100, "completion_tokens": 2, "num_cached_tokens": 64}
    emulator.script(Raw([chunk({"content": "Hi."}, usage=usage)]))
    assert (await caller.ask(MISTRAL)).usage.cached_tokens == 64


async def test_mistrals_thinking_is_read_and_sent_back(caller, emulator):
    emulator.script(Say("Looking.", [("read", {})], "One file will do."))
    reply = await caller.ask(MISTRAL, tools=(READ,))
    assert (reply.message.text, reply.message.thinking) == ("Looking.", "One file will do.")

    seen = await caller.sent(MISTRAL, HELLO, *results(reply), tools=(READ,))
    assert seen.body["messages"][2]["content"] == [
        {"type": "thinking", "thinking": [{"type": "text", "text": "One file will do."}]},
        {"type": "text", "text": "Looking."},
    ]


async def test_thinking_that_comes_only_as_details(caller, emulator):
    details = [{"type": "reasoning.text", "text": piece, "index": 0} for piece in ("Hm", "m.")]
    emulator.script(
        Raw([*(chunk({"reasoning_details": [e]}) for e in details), chunk({"content": "Hi."})])
    )
    reply = await caller.ask(OPEN)
    assert reply.message.thinking == "".join(caller.listener.thought) == "Hmm."


async def test_geminis_signature_on_a_message_is_sent_back(caller, emulator):
    emulator.script("Hi.")
    seen = await caller.sent(GEMINI, HELLO, *results(await caller.ask(GEMINI)), HELLO)
    assert seen.body["messages"][2]["extra_content"]["google"]["thought_signature"]


async def test_openrouters_cost_on_responses(caller, emulator):
    settings = {"openrouter": {"api": "responses", "base_url": f"{emulator.url}/api/v1"}}
    caller.build(settings)
    emulator.script("Hi.")
    assert (await caller.ask("openrouter/acme/m")).usage.cost_usd == Decimal("0.25")


@pytest.mark.parametrize("model", FORMATS)
async def test_json_text_is_decoded_only_where_text_is_not_allowed(caller, emulator, model):
    properties = {
        "home": {"anyOf": [{"$ref": "#/$defs/Address"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "note": {"type": "string"},
        "either": {"type": ["object", "string"]},
        "any": {},
        "broken": {"type": "object"},
    }
    schema = {"type": "object", "properties": properties, "$defs": {"Address": {"type": "object"}}}
    given = dict.fromkeys(properties, '{"n": 1}') | {"tags": '["a"]', "broken": "{oops"}
    emulator.script(Say(calls=[("save", given), ("save", json.dumps(json.dumps({"note": "x"})))]))

    first, second = (await caller.ask(model, tools=(ToolSpec("save", "", schema),))).message.calls

    assert first.arguments == given | {"home": {"n": 1}, "tags": ["a"]}
    assert second.arguments == {"note": "x"}
