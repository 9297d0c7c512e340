import pytest

from covey.types.messages import Message
from tests.emulator import Say, bill
from tests.models.support import BEDROCK, CLAUDE, GPT, HELLO, READ, ROUTED, results

CACHING = [CLAUDE, BEDROCK, ROUTED, GPT, "vertex/claude-haiku-4-5", "azure/gpt-6-luna"]
OPTIONS = {"instructions": "A long and stable prompt. " * 800, "tools": (READ,)}


@pytest.mark.parametrize("model", CACHING)
async def test_each_turn_reads_all_of_the_turn_before(caller, emulator, model):
    history, usages = [HELLO], []
    for width in (1, 30, 2, 1):
        emulator.script(Say(calls=[("read", {"path": str(i)}) for i in range(width)]))
        reply = await caller.ask(model, *history, **OPTIONS)
        history += results(reply)
        usages.append(reply.usage)

    assert [usage.cached_tokens for usage in usages] == [0, *(u.input_tokens for u in usages[:-1])]
    assert all(u.cached_tokens + u.cache_write_tokens == u.input_tokens for u in usages)


@pytest.mark.parametrize("model", CACHING)
async def test_siblings_share_their_prefix(caller, model):
    first = await caller.sent(model, Message("user", "One task."), **OPTIONS)
    second = await caller.sent(model, Message("user", "Another."), **OPTIONS)
    assert second.cached_tokens > 5200 > caller.models.get(model).cache_minimum
    for key in ("prompt_cache_key", "session_id"):
        assert first.body.get(key) == second.body.get(key)


@pytest.mark.parametrize("model", [CLAUDE, GPT, "anthropic/claude-haiku-4-5"])
async def test_cost_and_saving_are_what_the_provider_bills(caller, emulator, model):
    emulator.script("One.", "Two.")
    usages = [(await caller.ask(model, Message("user", task), **OPTIONS)).usage for task in "AB"]
    first, second = map(caller.models.get(model).price.charge, usages)

    billed = bill(emulator.requests)
    assert (first + second).cost_usd == billed.input + billed.output
    assert (first + second).saved_usd == billed.input_without_cache - billed.input > 0


async def test_openai_stores_nothing_and_gets_a_key_per_prefix(caller):
    one, other = [(await caller.sent(GPT, instructions=text)).body for text in ("One.", "Other.")]
    assert (one["store"], one["input"][0]) == (False, {"role": "system", "content": "One."})
    assert one["prompt_cache_key"] != other["prompt_cache_key"]


@pytest.mark.parametrize("model", ["minimax/MiniMax-M4", "lab/qwen3:8b"])
async def test_other_servers_get_no_marks(caller, model):
    assert "cache" not in str((await caller.sent(model, **OPTIONS)).body)
    assert caller.models.get(model).cache_minimum is None
