"""Thinking, sampling and output caps, as each model takes them."""

import pytest

from covey.types.messages import Message, ToolUse
from tests.emulator import Say
from tests.emulator.anthropic import CLAUDES
from tests.emulator.gpt import GPTS
from tests.models.support import CLAUDE, EVERY, GPT, HELLO, OPEN, READ, ROUTED, results

HAIKU = "anthropic/claude-haiku-4-5"
SONNET_4 = "anthropic/claude-sonnet-4-6"
LUNA = "openai/gpt-6-luna"
KNOWN = [*(f"anthropic/claude-{name}" for name in CLAUDES), *(f"openai/{name}" for name in GPTS)]
SAMPLING = {"temperature": 0.2, "top_p": 0.6}


def only(body, *names):
    return {name: body[name] for name in names if name in body}


@pytest.mark.parametrize("model", sorted({*KNOWN, *EVERY}))
async def test_every_setting_is_accepted_and_keeps_to_the_cap(caller, model):
    for thinking in (None, "off", 0, 1, 5000, 10**6, "low", "xhigh", "max"):
        for cap in (None, 500, 3000, 10**6):
            options = {"thinking": thinking, "max_output": cap}
            seen = await caller.sent(model, tools=(READ,), **options, **SAMPLING)
            assert cap is None or seen.max_output <= cap


ADAPTIVE = {"type": "adaptive", "display": "summarized"}


def budget(tokens):
    return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


@pytest.mark.parametrize(
    ("model", "thinking", "expected"),
    [
        (CLAUDE, None, {}),
        (CLAUDE, "xhigh", {"thinking": ADAPTIVE, "output_config": {"effort": "xhigh"}}),
        (CLAUDE, 5000, {"thinking": ADAPTIVE, "output_config": {"effort": "medium"}}),
        (CLAUDE, "off", {"thinking": ADAPTIVE, "output_config": {"effort": "low"}}),
        ("anthropic/claude-haiku-5-5", "off", {"thinking": {"type": "disabled"}}),
        ("anthropic/claude-sonnet-5-5", "off", {"thinking": {"type": "between_tools"}}),
        (
            SONNET_4,
            "xhigh",
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}},
        ),
        (SONNET_4, 5000, budget(5000)),
        (HAIKU, "medium", budget(8192)),
        (HAIKU, 10, budget(1024)),
        (HAIKU, "off", {}),
        ("minimax/MiniMax-M4", "low", budget(2048)),
        (GPT, 30_000, {"reasoning": {"effort": "xhigh", "summary": "auto"}}),
        (GPT, "off", {"reasoning": {"effort": "low"}}),
        (LUNA, "off", {"reasoning": {"effort": "none"}}),
        ("openai/gpt-4o", "high", {}),
        (ROUTED, 5000, {"reasoning": {"effort": "medium"}}),
        ("openrouter/qwen/qwen3:nitro", 5000, {"reasoning": {"max_tokens": 5000}}),
        ("openrouter/qwen/qwen3:floor", "off", {"reasoning": {"enabled": False}}),
        ("lab/gemini-3.8-flash", "max", {"reasoning_effort": "high"}),
        ("ollama/qwen3:8b", "off", {"reasoning_effort": "none"}),
        ("lab/deepseek-v4", "off", {"thinking": {"type": "disabled"}}),
        (OPEN, 1000, {"reasoning_effort": "low"}),
    ],
)
async def test_thinking_is_translated(caller, model, thinking, expected):
    body = (await caller.sent(model, thinking=thinking)).body
    assert only(body, "thinking", "output_config", "reasoning", "reasoning_effort") == expected


async def test_a_budget_raises_the_default_cap_but_yields_to_a_given_one(caller):
    async def sent(**options):
        body = (await caller.sent(HAIKU, **options)).body
        return body["max_tokens"], body.get("thinking", {}).get("budget_tokens")

    assert await sent() == (caller.models.get(HAIKU).max_output, None) == (32_000, None)
    assert await sent(thinking=40_000) == (56_000, 40_000)
    assert await sent(thinking=40_000, max_output=4000) == (4000, 3000)
    assert await sent(thinking=40_000, max_output=1000) == (1000, None)
    assert await sent(max_output=10**6) == (64_000, None)


async def test_an_unknown_model_gets_a_cap_only_if_configured(caller, emulator):
    models = {"small": {"max_output": 400, "context": 8000}}
    caller.build({"lab": {"base_url": f"{emulator.url}/v1", "models": models}})
    small = caller.models.get("lab/small")
    assert (small.max_output, small.context, caller.models.get(OPEN).max_output) == (
        400,
        8000,
        None,
    )
    assert (await caller.sent(OPEN)).max_output is None
    assert (await caller.sent("lab/small", thinking="high")).max_output == 400


async def test_a_turn_that_lost_its_thinking_goes_on_without(caller):
    turn = [Message("assistant", calls=(ToolUse("a", "read"),)), Message("tool", "x", call_id="a")]
    options = {"tools": (READ,), "thinking": 2000}
    within = await caller.sent(HAIKU, HELLO, *turn, Message("user", "Hurry."), **options)
    after = await caller.sent(HAIKU, HELLO, *turn, Message("assistant", "Done."), HELLO, **options)
    assert ("thinking" in within.body, "thinking" in after.body) == (False, True)


async def test_a_turn_needs_thinking_only_at_its_start(caller, emulator):
    history = [HELLO]
    for _ in range(3):
        emulator.script(Say(calls=[("read", {})]))
        history += results(await caller.ask(HAIKU, *history, tools=(READ,), thinking=2000))
    assert [seen.body["thinking"]["budget_tokens"] for seen in emulator.requests] == [2000] * 3


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (CLAUDE, {}, {}),
        (HAIKU, {}, {"temperature": 0.2}),
        (HAIKU, {"thinking": "low"}, {}),
        (
            "bedrock/us.anthropic.claude-opus-4-6-v1",
            {},
            {"temperature": 0.2},
        ),
        ("vertex/claude-haiku-4-5@20251001", {}, {"temperature": 0.2}),
        ("minimax/MiniMax-M4", {}, SAMPLING),
        (LUNA, {}, {}),
        (LUNA, {"thinking": "off"}, SAMPLING),
        ("azure/my-deployment", {}, {}),
        ("openai/gpt-4o", {}, SAMPLING),
        ("openai/some-open-model", {}, SAMPLING),
        (OPEN, {}, SAMPLING),
    ],
)
async def test_sampling_is_sent_where_it_is_taken(caller, model, options, expected):
    seen = await caller.sent(model, **SAMPLING, **options)
    assert only(seen.body, "temperature", "top_p") == expected


async def test_only_chosen_sampling_earns_a_warning_and_only_once(caller, caplog):
    await caller.sent(CLAUDE)
    await caller.sent(OPEN, **SAMPLING)
    assert caplog.messages == []
    for _ in range(2):
        await caller.sent(CLAUDE, **SAMPLING)
    assert caplog.messages == [f"{CLAUDE} does not take temperature or top_p here; left out"]


async def test_gpt_over_chat_gets_tools_by_not_reasoning(caller):
    body = (await caller.sent("lab/gpt-6-luna", tools=(READ,), max_output=99)).body
    assert (body["reasoning_effort"], body["max_completion_tokens"]) == ("none", 99)
