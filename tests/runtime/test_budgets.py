import asyncio
from decimal import Decimal

import pytest

import covey
from covey.execution.context import frame_of
from covey.testing import ScriptedModel, call
from tests.support import until

pytestmark = pytest.mark.both_stores

worker = covey.ModelAgent("worker")


def costly(output_tokens=1000, text="done"):
    """A reply that uses all the output that it may have, up to `output_tokens`."""

    async def reply(request):
        await asyncio.sleep(0.01)
        used = min(output_tokens, request.max_output or output_tokens)
        stop = "end" if used == output_tokens else "length"
        return covey.Reply(covey.Message("assistant", text), stop, covey.Usage(5, used))

    return reply


def priced(script, **options):
    """Ten cents for a full reply."""
    return ScriptedModel(
        script, **{"input_usd": 0, "output_usd": 100, "max_output": 1000} | options
    )


@covey.agent
async def fan(task, ctx):
    calls = [ctx.call("worker", f"{n}") for n in range(task.input)]
    return len(await asyncio.gather(*calls))


@covey.agent
async def chain(task, ctx):
    return len([await ctx.call("worker", f"{n}") for n in range(task.input)])


async def test_of_ten_parallel_calls_only_those_that_fit_reach_the_provider(runtime):
    model = priced(costly())
    rt = runtime(fan, worker, model=model)

    outcome = await rt.run("fan", input=10, budget={"usd": 0.30})

    assert (outcome.status, outcome.error.kind) == ("failed", "budget")
    assert len(model.requests) == len(outcome.result) == 3
    assert outcome.usage.cost_usd == Decimal("0.30")

    resumed = await rt.resume(outcome.run, budget={"usd": 1})
    assert (resumed.result, len(model.requests)) == (10, 10)
    assert resumed.usage.cost_usd == Decimal("1.00")


async def test_a_call_that_fits_once_others_settle_waits_for_them(runtime):
    model = priced(costly(output_tokens=10))

    outcome = await runtime(fan, worker, model=model, budget={"usd": 0.25}).run("fan", input=20)

    assert outcome.result == 20
    assert {request.max_output for request in model.requests} == {1000}


async def test_failed_and_cancelled_calls_release_their_reservation(runtime):
    busy = covey.ModelError("overloaded", retryable=True)
    model = priced([lambda _: asyncio.sleep(1000), busy, busy, costly()])

    @covey.agent
    async def hasty(task, ctx):
        abandoned = asyncio.create_task(ctx.call("worker", "slow"))
        await until(lambda: model.requests)
        abandoned.cancel()
        return (await ctx.call("worker", "again")).result

    outcome = await runtime(hasty, worker, model=model).run("hasty", budget={"usd": 0.10})

    assert (outcome.result, outcome.usage.cost_usd) == ("done", Decimal("0.10"))


async def test_caps_and_usage_are_totals_across_resumes(runtime):
    model = priced([*[costly()] * 8, covey.ModelError("refused"), *[costly()] * 2])
    first = await runtime(chain, worker, model=model).run("chain", input=20, budget={"usd": 1})
    assert first.usage.cost_usd == Decimal("0.80")

    # The new runtime's own, higher, budget is for new runs.
    second = await runtime(chain, worker, model=model, budget={"usd": 99}).resume(first.run)

    assert (second.error.kind, second.usage.cost_usd) == ("budget", Decimal("1.00"))
    assert "$1.00 of $1.00" in second.error.message
    model.assert_done()


async def test_a_small_remainder_lowers_the_output_cap(runtime):
    model = priced(costly(output_tokens=100))

    outcome = await runtime(worker, model=model).run("worker", budget={"usd": 0.025})

    assert (outcome.result, model.requests[0].max_output) == ("done", 250)


async def test_an_answer_cut_off_by_the_budget_is_asked_for_again_with_more(runtime):
    model = priced(costly(text="half an ans"))
    rt = runtime(worker, model=model)

    cut = await rt.run("worker", budget={"usd": 0.05})
    assert (cut.error.kind, cut.result, cut.usage.output_tokens) == ("budget", "half an ans", 500)

    whole = await rt.resume(cut.run, budget={"usd": 1})
    assert (whole.status, whole.usage.output_tokens) == ("completed", 1500)


async def test_a_token_cap_needs_no_price_and_the_cost_stays_unknown(runtime):
    model = ScriptedModel(costly(), max_output=1000)

    outcome = await runtime(fan, worker, model=model).run("fan", input=9, budget={"tokens": 3020})

    assert (outcome.error.kind, outcome.usage.tokens) == ("budget", 3015)
    assert outcome.to_json()["usage"]["cost_usd"] is None


async def test_a_dollar_cap_without_a_price_is_refused_before_the_first_call(runtime):
    model = ScriptedModel(costly())
    rt = runtime(chain, worker, covey.Sequential("flow", agents=["worker"]), model=model)

    for name in ("worker", "flow"):
        with pytest.raises(covey.ConfigError, match="needs a price for scripted/model"):
            await rt.run(name, budget={"usd": 1})
    assert await rt.runs() == []
    hidden_in_code = await rt.run("chain", input=1, budget={"usd": 1})

    assert "needs a price" in hidden_in_code.error.message
    assert model.requests == []


async def test_a_spent_budget_triggers_no_retry_or_fallback(runtime):
    taken = []

    @covey.agent
    async def resourceful(task, ctx):
        try:
            await ctx.call("worker", retry={"initial_delay": 0}, check=False)
        except Exception:
            taken.append("except")
        taken.append("went on")

    cheap = priced(costly(), name="other/cheap", output_usd=0)
    rt = runtime(resourceful, worker, model=[priced(costly()), cheap])
    rt.use(covey.on_error(lambda call, error: taken.append("hook")))

    assert (await rt.run("resourceful", budget={"usd": 0})).error.kind == "budget"
    assert taken == cheap.requests == []


async def test_running_out_lets_calls_in_flight_finish(runtime):
    @covey.agent
    async def mixed(task, ctx):
        slow = ctx.step("slow", lambda: until(lambda: frame_of(ctx).run.suspending))
        await asyncio.gather(slow, ctx.call("chain", input=2))

    rt = runtime(mixed, chain, worker, model=priced(costly()))
    outcome = await rt.run("mixed", budget={"usd": 0.10})

    done = [e.step for e in await rt.events(outcome.run) if type(e) is covey.events.StepCompleted]
    assert outcome.error.kind == "budget"
    assert "mixed/slow" in done


async def test_an_agents_own_budget_covers_its_subtree_and_can_be_raised(runtime):
    def team(usd):
        return covey.agent(chain.function, name="team", budget={"usd": usd})

    @covey.agent
    async def boss(task, ctx):
        await ctx.call("worker", "outside the team")
        return (await ctx.call("team", input=3)).result

    model = priced(costly())
    stopped = await runtime(boss, team(0.2), worker, model=model).run("boss")
    assert 'the budget of "team"' in stopped.error.message
    assert stopped.usage.cost_usd == Decimal("0.30")

    assert (await runtime(boss, team(0.3), worker, model=model).resume(stopped.run)).result == 3


async def test_a_call_can_have_a_budget_and_reports_its_own_usage(runtime):
    @covey.agent
    async def boss(task, ctx):
        first = await ctx.call("chain", input=2, budget={"usd": 0.2})
        assert first.usage.cost_usd == Decimal("0.20")
        await ctx.call("chain", input=3, budget={"usd": 0.2})

    outcome = await runtime(boss, chain, worker, model=priced(costly())).run("boss")

    assert (outcome.error.kind, outcome.usage.cost_usd) == ("budget", Decimal("0.40"))


async def test_a_server_that_reports_no_usage_is_not_free(runtime):
    silent = covey.Reply(covey.Message("assistant", "x" * 3000))

    outcome = await runtime(worker, model=priced([silent])).run("worker")

    assert outcome.usage.output_tokens >= 1000
    assert outcome.usage.cost_usd >= Decimal("0.10")


async def test_a_loop_stops_at_its_token_cap_however_its_history_grows(runtime):
    look = covey.tool(lambda n: f"{n} " * 2000, name="look", read_only=True)
    model = ScriptedModel(lambda request: call("look", n=len(request.messages)), max_output=100)
    rt = runtime(covey.ModelAgent("a", tools=[look]), model=model)

    outcome = await rt.run("a", budget={"tokens": 20_000})

    assert outcome.error.kind == "budget"
    assert 10_000 < outcome.usage.tokens <= 20_000


async def test_a_spent_budget_strands_no_step_in_the_queue_for_a_slot(runtime):
    @covey.agent
    async def crowd(task, ctx):
        steps = [ctx.step(f"s{n}", asyncio.sleep, 0.02) for n in range(10)]
        await asyncio.gather(*steps, ctx.call("worker"))

    rt = runtime(crowd, worker, model=priced(costly()), limits={"concurrency": 2})

    assert (await rt.run("crowd", budget={"usd": 0})).error.kind == "budget"
