"""What happens when nobody knows whether a tool took effect."""

import asyncio

import pytest

import covey
from covey.execution.context import frame_of
from covey.testing import ScriptedModel, call
from tests.support import until
from tests.support.bank import HANG, Bank

pytestmark = pytest.mark.both_stores


async def cut_short(runtime, bank, model, **settings):
    """A run that was stopped dead inside its tool, and a fresh runtime to resume it."""
    options = settings.pop("tool", {})
    clerk = covey.ModelAgent("clerk", tools=[bank.tool(**options)])
    first = runtime(clerk, model=model, **settings)
    handle = await first.start("clerk", id="r")
    await until(lambda: bank.paid)
    first.interrupt()
    first.interrupt()
    assert (await handle).status == "interrupted"
    return runtime(clerk, model=model, **settings)


async def test_an_unknown_outcome_waits_for_a_person_even_with_yes(runtime):
    bank = Bank(HANG)
    rt = await cut_short(runtime, bank, ScriptedModel([call("pay", cents=7), "done"]), yes=True)

    waiting = await rt.resume("r")
    (asked,) = waiting.approvals
    assert (asked.kind, asked.tool, asked.data) == ("unknown_outcome", "pay", {"cents": 7})
    assert bank.paid == [7]

    assert (await rt.approve(asked.id)).result == "done"
    assert bank.paid == [7, 7]


@pytest.mark.parametrize(
    ("data", "told"), [(None, "its outcome is unknown"), ("paid, says the bank", "says the bank")]
)
async def test_rejecting_a_repeat_tells_the_model_what_is_known(runtime, data, told):
    bank, model = Bank(HANG), ScriptedModel([call("pay"), "done"])
    rt = await cut_short(runtime, bank, model)

    await rt.reject((await rt.resume("r")).approvals[0].id, data=data)

    result = model.requests[-1].messages[-1]
    assert told in result.text
    assert result.is_error == (data is None)
    assert bank.paid == [5]


@pytest.mark.parametrize(
    ("options", "payments"),
    [
        ({"idempotent": True}, 2),
        ({"read_only": True}, 2),
        ({"on_interrupt": "retry"}, 2),
        ({"on_interrupt": "report"}, 1),
    ],
)
async def test_a_tool_can_say_what_to_do_instead_of_asking(runtime, options, payments):
    bank = Bank(HANG)
    rt = await cut_short(runtime, bank, ScriptedModel([call("pay"), "done"]), tool=options)

    assert (await rt.resume("r")).status == "completed"
    assert len(bank.paid) == payments


async def test_a_repeat_uses_the_arguments_that_a_person_corrected(runtime):
    bank = Bank(HANG)

    def correct(approval):
        return covey.Answer(True, arguments={"cents": 3}) if approval.kind == "tool" else None

    model = ScriptedModel([call("pay", cents=900), "done"])
    rt = await cut_short(runtime, bank, model, tool={"approval": True}, on_approval=correct)

    (asked,) = (await rt.resume("r")).approvals
    await rt.approve(asked.id)

    assert asked.data == {"cents": 3}
    assert bank.paid == [3, 3]


async def test_a_timeout_leaves_the_outcome_unknown_too(runtime):
    bank = Bank(HANG)
    clerk = covey.ModelAgent("clerk", tools=[bank.tool(timeout=0.2)])
    rt = runtime(clerk, model=ScriptedModel([call("pay"), "done"]))

    waiting = await rt.run("clerk")

    assert [each.kind for each in waiting.approvals] == ["unknown_outcome"]
    assert (await rt.approve(waiting.approvals[0].id)).result == "done"


async def test_an_idempotent_tool_that_keeps_timing_out_is_not_repeated_for_ever(runtime):
    bank, model = Bank(*[HANG] * 9), ScriptedModel([call("pay"), "gave up"])
    clerk = covey.ModelAgent("clerk", tools=[bank.tool(timeout=0.1, idempotent=True)])

    await runtime(clerk, model=model).run("clerk")

    assert len(bank.paid) == 2
    assert "pay timed out, and its outcome is unknown" in model.requests[-1].messages[-1].text


async def test_an_interruption_lets_an_effect_under_way_finish(runtime):
    begun, paid = asyncio.Event(), []

    async def pay(n, ctx):
        begun.set()
        if n == 1:
            await until(lambda: frame_of(ctx).run.suspending)
        paid.append(n)

    @covey.agent
    async def payer(task, ctx):
        await ctx.step("one", lambda: pay(1, ctx))
        await ctx.step("two", lambda: pay(2, ctx))

    rt = runtime(payer)
    handle = await rt.start("payer")
    await begun.wait()
    rt.interrupt()

    assert ((await handle).status, paid) == ("interrupted", [1])
    assert ((await rt.resume(handle.id)).status, paid) == ("completed", [1, 2])


@pytest.mark.parametrize("fault", ["unstorable result", "after hook"])
async def test_a_failure_after_the_effect_does_not_repeat_it_unasked(runtime, fault):
    paid = []

    def pay():
        paid.append(1)
        return object() if fault == "unstorable result" else "paid"

    @covey.agent
    async def payer(task, ctx):
        return await ctx.step("pay", pay)

    rt = runtime(payer)
    if fault == "after hook":
        rt.use(covey.after(lambda call, result: 1 / 0, action="step"))
    failed = await rt.run("payer")
    resumed = await rt.resume(failed.run)

    assert (failed.status, resumed.status) == ("failed", "waiting")
    assert (resumed.approvals[0].kind, paid) == ("unknown_outcome", [1])


async def test_a_tool_that_a_spent_budget_stops_half_way_is_in_doubt(runtime):
    paid = []

    @covey.tool
    async def pay(ctx: covey.Context) -> str:
        paid.append(1)
        return (await ctx.call("writer", "A receipt.")).result

    @covey.agent
    async def payer(task, ctx):
        return await ctx.call_tool(pay)

    rt = runtime(payer, covey.ModelAgent("writer"), model=ScriptedModel(["receipt"]))
    stopped = await rt.run("payer", budget={"tokens": 0})
    resumed = await rt.resume(stopped.run, budget={"tokens": 10_000})

    assert ([each.kind for each in resumed.approvals], paid) == (["unknown_outcome"], [1])


async def test_an_agents_timeout_names_the_effects_that_it_left_in_doubt(runtime):
    bank = Bank(HANG)
    clerk = covey.ModelAgent("clerk", tools=[bank.tool()], limits={"timeout": 0.5})
    rt = runtime(clerk, model=ScriptedModel([call("pay", cents=7)]))

    outcome = await rt.run("clerk")

    assert outcome.error.message.endswith('may or may not have taken effect: pay({"cents":7})')
    assert [each.kind for each in (await rt.resume(outcome.run)).approvals] == ["unknown_outcome"]
