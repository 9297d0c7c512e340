"""A resume, a retry, a redo or a fork contradicts nothing that was done or said."""

import asyncio

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support.bank import Bank, only_question

pytestmark = pytest.mark.both_stores


class Shop:
    """Its first shipment fails."""

    def __init__(self):
        self.ledger, self._tries = [], 0

    def ship(self):
        self._tries += 1
        if self._tries == 1:
            raise OSError("no truck")
        self.ledger.append("ship")

    def do(self, ctx, what):
        return ctx.step(what, self.ledger.append, what)

    async def with_except(self, task, ctx):
        await self.do(ctx, "charge")
        try:
            await ctx.step("ship", self.ship)
        except covey.StepError:
            await self.do(ctx, "refund")
            raise

    async def with_own_code(self, task, ctx):
        await self.do(ctx, "charge")
        try:
            self.ship()
        except OSError as error:
            await self.do(ctx, "refund")
            raise RuntimeError("refunded") from error

    async def with_check(self, task, ctx):
        await self.do(ctx, "charge")
        shipped = await ctx.call(covey.agent(lambda: self.ship(), name="ship"), check=False)
        if shipped.error:
            await self.do(ctx, "refund")
        shipped.check()


@pytest.mark.parametrize("style", ["with_except", "with_own_code", "with_check"])
@pytest.mark.parametrize("approved", [True, False])
async def test_a_failure_that_the_code_responded_to_is_reopened_by_a_person(
    runtime, style, approved
):
    shop = Shop()
    rt = runtime(covey.agent(getattr(shop, style), name="order"), yes=True)
    assert (await rt.run("order", id="r")).status == "failed"

    asked = only_question(await rt.run("order", id="r"), "gate")
    assert ("order/refund" in asked.question, shop.ledger) == (True, ["charge", "refund"])
    outcome = await (rt.approve if approved else rt.reject)(asked.id)

    assert outcome.status == ("completed" if approved else "rejected")
    assert shop.ledger == ["charge", "refund", *["ship"] * approved]


async def test_a_retry_policy_asks_too(runtime):
    shop = Shop()
    retry = {"max_attempts": 3, "initial_delay": 0}
    rt = runtime(covey.Sequential("flow", agents=[shop.with_except], retry_policy=retry))

    asked = only_question(await rt.run("flow"), "gate")

    assert ((await rt.reject(asked.id)).status, shop.ledger) == ("rejected", ["charge", "refund"])


@pytest.mark.parametrize("tries", [1, 2])
async def test_a_fork_that_keeps_the_charge_asks_too(runtime, tries):
    shop = Shop()
    rt = runtime(covey.agent(shop.with_except, name="order"))
    for _ in range(tries):
        await rt.run("order", id="r")

    asked = only_question(await rt.fork("r", "ship"), "gate")

    assert (asked.data, shop.ledger) == ({"effects": ["order/refund"]}, ["charge", "refund"])


async def test_work_that_ran_beside_a_failure_is_no_response_to_it(runtime):
    shop = Shop()

    async def order(task, ctx):
        await asyncio.gather(ctx.step("ship", shop.ship), shop.do(ctx, "mail"))

    rt = runtime(order)

    assert (await rt.resume((await rt.run("order")).run)).status == "completed"


@pytest.mark.parametrize("responds", [False, True])
async def test_nor_is_work_that_was_queued_beside_it(runtime, responds):
    shop = Shop()

    async def order(task, ctx):
        one_at_a_time = asyncio.Semaphore()

        async def queued(step):
            async with one_at_a_time:
                await step

        steps = [ctx.step("ship", shop.ship), shop.do(ctx, "mail")]
        if error := (await asyncio.gather(*map(queued, steps), return_exceptions=True))[0]:
            await asyncio.gather(*[shop.do(ctx, "refund") for _ in range(responds)])
            raise error

    rt = runtime(order)
    outcome = await rt.resume((await rt.run("order")).run)

    assert [each.data for each in outcome.approvals] == [{"effects": ["order/refund"]}] * responds


def gated(bank, style):
    async def ask(task, ctx):
        await ctx.approve("Pay?", data={"cents": 5}, needs_person=True)

    async def pay(task, ctx):
        return await ctx.step("payment", bank.pay)

    async def inline(task, ctx):
        await ask(task, ctx)
        return await pay(task, ctx)

    if style == "phases":
        phase = {"name": "settle", "agents": [pay], "approval": "before"}
        return covey.Phases("flow", phases=[phase])
    if style == "inline":
        return covey.agent(inline, name="flow")
    return covey.Sequential("flow", agents=[ask, pay])


@pytest.mark.parametrize("style", ["inline", "phases", "in an earlier agent"])
async def test_a_fork_does_not_pay_on_the_old_yes_nor_does_a_fork_of_it(runtime, style):
    bank = Bank()
    rt = runtime(gated(bank, style))
    first = only_question(await rt.run("flow", id="r"), "gate")
    await rt.approve(first.id)

    again = only_question(await rt.fork("r", "payment", id="f"), "gate")
    assert (again.question, again.data, again.run) == (first.question, first.data, "f")
    assert (again.needs_person, bank.paid) == (first.needs_person, [5])
    assert ((await rt.approve(again.id)).status, bank.paid) == ("completed", [5, 5])

    third = only_question(await rt.fork("f", "payment"), "gate")
    assert ((await rt.reject(third.id)).status, bank.paid) == ("rejected", [5, 5])


async def test_effects_that_run_together_share_one_new_question(runtime):
    bank = Bank()

    async def flow(task, ctx):
        await ctx.approve("Pay?")
        await asyncio.gather(*(ctx.step(f"pay-{n}", bank.pay, n) for n in (1, 2)))

    asked = []
    rt = runtime(flow, on_approval=lambda approval: asked.append(approval.run) or True)
    await rt.run("flow", id="r")
    await rt.fork("r", "pay-1", id="f")

    assert (asked, sorted(bank.paid)) == (["r", "f"], [1, 1, 2, 2])


async def test_a_fork_without_effects_asks_nothing(runtime):
    async def flow(task, ctx):
        await ctx.approve("Go on?")
        return await ctx.step("look", lambda: "seen", read_only=True)

    rt = runtime(flow)
    await rt.approve((await rt.run("flow", id="r")).approvals[0].id)

    assert (await rt.fork("r", "look")).result == "seen"


async def test_a_new_yes_cannot_bring_data_that_the_kept_steps_never_saw(runtime):
    bank = Bank()

    async def flow(task, ctx):
        await ctx.step("pay", bank.pay, (await ctx.approve("How much?")).data)

    rt = runtime(flow)
    await rt.approve((await rt.run("flow", id="r")).approvals[0].id, data=900)

    outcome = await rt.approve((await rt.fork("r", "pay")).approvals[0].id, data=9)

    assert (outcome.status, bank.paid) == ("rejected", [900])


async def test_a_redo_asks_the_gates_before_it_and_the_tools_own_approval_again(runtime):
    bank = Bank()
    tool = bank.tool(approval=True)

    async def flow(task, ctx):
        await ctx.approve("Pay?")
        await ctx.call_tool(tool, name="pay")
        await ctx.approve("Ship?")
        await ctx.approve("Close?")

    rt = runtime(flow)
    outcome = await rt.run("flow", id="r")
    for _ in range(3):
        outcome = await rt.approve(outcome.approvals[0].id)

    outcome, questions = await rt.resume("r", redo=["pay"]), []
    while outcome.status == "waiting":
        questions.append((outcome.approvals[-1].question, len(bank.paid)))
        outcome = await rt.approve(outcome.approvals[-1].id)

    assert questions == [("Pay?", 1), ("Let flow call pay?", 1), ("Close?", 2)]


async def test_a_run_with_deps_goes_on_only_where_there_are_some(runtime, caplog):
    pay = covey.tool(lambda ctx: f"paid from {ctx.deps}", name="pay", approval=True)

    async def payer(task, ctx):
        return await ctx.call_tool(pay, name="pay")

    app, terminal = runtime(payer), runtime(payer)
    asked = only_question(await app.run("payer", id="r", deps="the bank"), "tool")

    assert (await terminal.approve(asked.id)).status == "waiting"
    assert "the answer is recorded, but run r was started with deps" in caplog.text
    assert await terminal.recover() == []
    for attempt in (terminal.resume("r"), terminal.fork("r", "pay")):
        with pytest.raises(covey.ConfigError, match="was started with deps"):
            await attempt
    assert [each.result for each in await app.recover(deps="the bank")] == ["paid from the bank"]
    assert (await terminal.resume("r")).status == "completed"


async def test_a_run_with_deps_can_be_cancelled_without_them(runtime):
    rt = runtime(Bank().agent(approval=True))
    waiting = await rt.run("payer", deps="the bank")

    assert (await rt.cancel(waiting.run)).status == "cancelled"


async def test_the_model_is_told_of_a_correction_now_and_in_later_turns(runtime):
    bank, model = Bank(), ScriptedModel([call("pay", cents=50000), "done", "5000"])
    rt = runtime(covey.ModelAgent("clerk", tools=[bank.tool(approval=True)]), model=model)
    waiting = await rt.run("clerk", id="r", session="s")

    await rt.approve(waiting.approvals[0].id, arguments={"cents": 5000}, note="One zero too many.")
    await rt.run("clerk", "How much?", session="s")

    told = '[A person corrected this call. Its arguments were: {"cents":5000}. '
    told += "Their note: One zero too many.]\npaid"
    assert [request.messages[2].text for request in model.requests[1:]] == [told, told]
    assert (await rt.replay("r")).differences == []
