"""No effect happens twice on a cluster either, where a fan-out's parts are runs of their own."""

import pytest

import covey
from tests.support.bank import HANG, Bank, only_question

pytestmark = pytest.mark.temporal


def fan_out(agent, **keys):
    return covey.FanOut("fan", items="input", agent=agent, **keys)


async def test_a_parts_timeout_asks_before_its_fallback(cluster):
    bank, other = Bank(HANG), Bank()
    fan = fan_out({"agent": "payer", "timeout": 1}, fallback={"agent_timeout": "backup"})
    client = await cluster(fan, bank.agent(), other.agent("backup", name="wire"))

    asked = only_question(await client.run("fan", input=[7]))
    outcome = await client.reject(asked.id, data="payment 8812")

    assert (outcome.result, bank.paid, other.paid) == ({"item-1": "payment 8812"}, [5], [])


async def test_a_fallback_knows_what_a_failed_part_has_done(cluster):
    bank = Bank()
    tool = bank.tool()

    async def clumsy(task, ctx):
        await ctx.call_tool(tool, {"cents": 5})
        raise OSError("no receipt")

    fan = fan_out("clumsy", fallback={"agent_error": "backup"})
    client = await cluster(fan, clumsy, bank.agent("backup"))

    asked = only_question(await client.run("fan", input=[7]))

    assert ("has already taken effect" in asked.question, bank.paid) == (True, [5])


async def test_a_fallback_knows_what_a_cancelled_part_may_have_done(cluster):
    bank, other = Bank(HANG), Bank()
    step = {"agent": "fan", "timeout": 5}
    flow = covey.Sequential("flow", agents=[step], fallback={"agent_timeout": "backup"})
    client = await cluster(flow, fan_out("payer"), bank.agent(), other.agent("backup", name="wire"))

    asked = only_question(await client.run("flow", input=[7]))

    assert ("may or may not" in asked.question, bank.paid, other.paid) == (True, [5], [])


@pytest.mark.parametrize(("choice", "paid"), [("keep", [5]), ("redo", [5, 6])])
async def test_a_worker_keeps_or_redoes_a_changed_step(cluster, choice, paid):
    bank, cents = Bank(), 5

    async def payer(task, ctx):
        await ctx.step("pay", bank.pay, cents)
        await ctx.approve("Go on?")

    client = await cluster(payer)
    asked = only_question(await client.run("payer"), "gate")
    cents = 6
    assert (await client.approve(asked.id)).error.kind == "changed"

    outcome = await client.resume(asked.run, **{choice: ["pay"]})

    assert (outcome.status, bank.paid) == ("completed", paid)


async def test_a_fork_starts_no_part_on_the_old_yes(cluster):
    bank = Bank()
    flow = covey.Sequential("flow", agents=["manual_review", "fan"])
    client = await cluster(flow, fan_out("payer"), bank.agent())
    asked = only_question(await client.run("flow", input=[7]), "gate")
    await client.approve(asked.id)

    again = only_question(await client.fork(asked.run, "flow/fan"), "gate")
    assert bank.paid == [5]

    assert ((await client.approve(again.id)).status, bank.paid) == ("completed", [5, 5])
