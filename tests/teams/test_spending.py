import time
from decimal import Decimal

import pytest

from tests.emulator import Fail, Say
from tests.teams.support import (
    CLAUDE,
    GPT,
    agent,
    by_agent,
    completed,
    delegate,
    dollars,
    speaker,
)

HANDBOOK = "Follow the handbook to the letter. " * 300
FAN = """
    import asyncio
    import covey

    @covey.agent
    async def fan(task, ctx):
        calls = [ctx.call("worker", f"part {n}", check=False) for n in range(10)]
        return [outcome.status for outcome in await asyncio.gather(*calls)]
"""
caching = pytest.mark.parametrize("model", [CLAUDE, GPT])


@caching
async def test_usage_shows_cached_tokens_their_cost_and_the_saving(load, emulator, model):
    emulator.script(Say(calls=[("list", {})]), Say(calls=[("list", {})]), "Done.")
    runtime = load(model, agent("worker", HANDBOOK, tools=["list"]))

    usage = (await runtime.run("worker", "Go.")).usage

    seen = emulator.requests
    assert [each.cached_tokens for each in seen] == [0, seen[0].input_tokens, seen[1].input_tokens]
    assert usage.input_tokens == sum(each.input_tokens for each in seen)
    assert usage.cached_tokens == sum(each.cached_tokens for each in seen)
    assert usage.cost_usd == dollars(usage.input_tokens, usage.output_tokens, usage.cached_tokens)
    assert usage.saved_usd == dollars(usage.input_tokens, usage.output_tokens) - usage.cost_usd


@caching
async def test_siblings_with_a_long_shared_prefix_let_one_request_lead(load, emulator, model):
    def slow_to_start(seen):
        # Time for siblings that did not wait to arrive, and so to miss the cache.
        if not seen.cached_tokens:
            time.sleep(0.2)
        return "Ok."

    tasks = delegate(*(("worker", f"part {n}") for n in range(6)))
    emulator.respond = by_agent(lead=[tasks, "Done."], worker=[slow_to_start])
    files = agent("lead", agents=["worker"]) | agent("worker", HANDBOOK)

    completed(await load(model, files).run("lead", "Go."))

    hits = [seen.cached_tokens > 2000 for seen in emulator.requests if speaker(seen) == "worker"]
    assert hits == [False] + [True] * 5


class Meter:
    """Writes as much as each request allows, up to 1,000 tokens, and adds up the bill."""

    def __init__(self):
        self.bills = []

    def __call__(self, seen):
        written = min(1000, seen.max_output)
        self.bills.append((dollars(seen.input_tokens, written, seen.cached_tokens), written))
        return Say("word" * 1000)

    @property
    def total(self):
        return sum(cost for cost, _ in self.bills)

    @property
    def whole_answers(self):
        return sum(written == 1000 for _, written in self.bills)


async def test_ten_parallel_calls_keep_to_a_budget_for_three_and_go_on_with_more(
    load, emulator, model
):
    emulator.respond = meter = Meter()
    files = agent("worker", "Write at length.", max_output=1000) | {"agents/fan.py": FAN}

    stopped = await load(model, files).run("fan", budget={"usd": "0.0302"})

    assert (stopped.status, stopped.error.kind) == ("failed", "budget")
    assert len(emulator.requests) == 3
    assert stopped.usage.cost_usd == meter.total <= Decimal("0.0302")

    finished = await load(model).resume(stopped.run, budget={"usd": 1})

    assert completed(finished) == ["completed"] * 10
    assert len(emulator.requests) == 10
    assert finished.usage.cost_usd == meter.total


async def test_the_last_of_a_budget_lowers_the_output_cap(load, emulator, model):
    emulator.respond = meter = Meter()
    files = agent("worker", HANDBOOK) | {"agents/fan.py": FAN}

    stopped = await load(model, files).run("fan", budget={"usd": "0.045"})

    assert stopped.error.kind == "budget"
    assert 0 < meter.whole_answers < 10
    assert stopped.usage.cost_usd == meter.total <= Decimal("0.045")


async def test_calls_that_fail_give_back_what_they_reserved(load, emulator, model):
    emulator.script(*[Fail(400, "Not today.")] * 7)
    emulator.respond = meter = Meter()
    files = agent("worker", "Write at length.", max_output=1000) | {"agents/fan.py": FAN}

    outcome = await load(model, files).run("fan", budget={"usd": "0.0302"})

    assert sorted(completed(outcome)) == ["completed"] * 3 + ["failed"] * 7
    assert outcome.usage.cost_usd == meter.total
