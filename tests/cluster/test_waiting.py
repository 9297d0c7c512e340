"""Timers, signals, undo, schedules and notifications on a cluster."""

import asyncio
import json
import runpy
from pathlib import Path

import pytest

import covey
from covey.project.examples import copy_example
from covey.runtime.runtime import config_of
from tests.cluster.project import workers
from tests.runtime.test_notifier import receiver
from tests.runtime.test_schedules import at
from tests.server.support import serve_command
from tests.support import until
from tests.support.bank import HANG, Bank
from tests.support.order import PAID, PIANO, SECRET, SIGNATURE, UNDONE, deliver, ledger, until_run

__all__ = ["receiver"]

pytestmark = pytest.mark.temporal

LOG = []


@pytest.fixture(autouse=True)
def _empty():
    LOG.clear()


def charge(item):
    LOG.append(f"charged {item}")
    return item


def refund(item):
    LOG.append(f"refunded {item}")


async def signer(task, ctx):
    return await ctx.wait_for("signed")


async def payer(task, ctx):
    await ctx.step("charge", charge, task.input, undo=refund)
    await ctx.wait_for("signed")


def fan_out(agent, **keys):
    return covey.FanOut("fan", items="input", agent=agent, **keys)


async def until_sent(client, receiver):
    await until(lambda: receiver.requests)
    while await config_of(client).store.notifications.counts():
        await asyncio.sleep(0.02)
    return [(each["type"], each["run"]) for each in receiver.messages]


async def test_the_order_example_outlasts_its_worker(tmp_path, settings, receiver, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    monkeypatch.setenv("COOLING_OFF", "0.01s")
    copy_example("order", project := tmp_path / "order")
    more = settings | {"notify": [{"on": ["failed"], "url": f"http://{receiver.host}/"}]}
    with (project / "covey.yaml").open("a") as file:
        file.writelines(f"{key}: {json.dumps(value)}\n" for key, value in more.items())

    async with covey.Runtime.load(project) as client, serve_command(project) as served:
        with workers(project, 1):
            assert await deliver(served.client, "paid", PIANO) == 202
            await until_run(client, "order-7", "waiting", "signal")
        assert await deliver(served.client, "paid", PIANO) == 200
        assert await deliver(served.client, "signed", SIGNATURE) == 202
        assert ledger(project) == PAID

        with workers(project, 2):
            await until_run(client, "order-7:undo", "completed")
            assert await until_sent(client, receiver) == [("failed", "order-7")]
        assert await deliver(served.client, "signed", SIGNATURE) == 200

    assert ledger(project) == UNDONE


async def test_workers_take_the_order_example_through_two_days(cluster, clock, monkeypatch):
    monkeypatch.delenv("COOLING_OFF", raising=False)
    copy_example("order", project := Path("order"))
    client = await cluster(runpy.run_path(project / "agents/order.py")["order"], clock=clock)

    await client.run("order", input=PIANO, id="order-7")
    (timer,) = (await client.signal("order-7", "signed", SIGNATURE)).waits
    assert (timer.kind, ledger()) == ("timer", PAID)
    clock.skip("2d")

    await until_run(client, "order-7:undo", "completed")
    assert ledger() == UNDONE


@pytest.mark.parametrize(
    ("agent", "result"), [("sleeper", "woke"), ("fan", {"item-1": "woke", "item-2": "woke"})]
)
async def test_a_worker_wakes_a_timer(cluster, clock, agent, result):
    async def sleeper(task, ctx):
        await ctx.sleep("2d")
        return "woke"

    client = await cluster(sleeper, fan_out("sleeper"), clock=clock)
    waiting = await client.run(agent, input=[1, 2])
    assert {each.kind for each in waiting.waits} == {"timer"}

    clock.skip("2d")

    assert (await until_run(client, waiting.run, "completed")).result == result


async def test_a_signal_to_the_root_reaches_a_part(cluster):
    client = await cluster(signer, fan_out("signer"))
    waiting = await client.run("fan", input=[1])
    assert [(each.kind, each.name) for each in waiting.waits] == [("signal", "signed")]
    assert len(await client.runs()) == 2

    outcome = await client.signal(waiting.run, "signed", "u7")

    assert (outcome.run, outcome.result) == (waiting.run, {"item-1": "u7"})


async def test_an_early_signal_is_kept_for_a_part_that_has_not_started(cluster):
    async def gated(task, ctx):
        await ctx.wait_for("go")
        return (await ctx.call("fan", input=[1])).result

    client = await cluster(gated, signer, fan_out("signer"))
    run = (await client.run("gated")).run
    assert (await client.signal(run, "signed", "u7")).status == "waiting"

    assert (await client.signal(run, "go")).result == {"item-1": "u7"}
    assert len(await client.runs()) == 2


async def test_two_parts_that_wait_on_one_name_get_a_signal_each(cluster):
    client = await cluster(signer, fan_out("signer"))
    waiting = await client.run("fan", input=[1, 2])
    assert len(waiting.waits) == 2

    for _ in range(2):
        half = await client.signal(waiting.run, "signed", "u7", id="first")
        assert (half.status, len(half.waits)) == ("waiting", 1)
    outcome = await client.signal(waiting.run, "signed", "u8", id="second")

    assert sorted(outcome.result.values()) == ["u7", "u8"]


async def test_parts_that_start_together_share_out_the_early_signals(cluster):
    async def gated(task, ctx):
        await ctx.wait_for("go")
        return (await ctx.call("fan", input=[*range(6)])).result

    client = await cluster(gated, signer, fan_out("signer"))
    run = (await client.run("gated")).run
    for number in range(6):
        await client.signal(run, "signed", number, resume=False)

    assert sorted((await client.signal(run, "go")).result.values()) == [*range(6)]


async def test_cancelling_undoes_the_effects_of_finished_and_waiting_parts(cluster):
    client = await cluster(payer, fan_out("payer"))
    run = (await client.run("fan", input=[1, 2, 3])).run
    await client.signal(run, "signed")

    outcome = await client.cancel(run)

    assert (outcome.status, outcome.undo) == ("cancelled", f"{run}:undo")
    assert sorted(LOG) == [f"{did} {n}" for did in ("charged", "refunded") for n in (1, 2, 3)]
    statuses = sorted(each.status for each in await client.runs())
    assert statuses == ["cancelled"] * 3 + ["completed"] * 2
    assert (len((await client.undo(run)).result), len(LOG)) == (3, 6)


async def test_cancelling_asks_about_a_parts_effect_that_it_cut_short(cluster):
    bank = Bank(HANG)

    async def part(task, ctx):
        await ctx.step("pay", bank.pay, undo=refund)

    client = await cluster(part, fan_out("part"))
    running = asyncio.create_task(client.run("fan", input=[1], id="r"))
    await until(lambda: bank.paid)

    await client.cancel("r")

    (asked,) = (await until_run(client, "r:undo", "waiting", "approval")).approvals
    assert ((await running).status, LOG) == ("cancelled", [])
    assert ((await client.approve(asked.id, data=5)).status, LOG) == ("completed", ["refunded 5"])


async def test_a_failure_undoes_the_parts_between_the_roots_own_effects(cluster):
    @covey.agent(on_failure="undo")
    async def checkout(task, ctx):
        await ctx.step("first", charge, "first", undo=refund)
        await ctx.call("fan", input=[1, 2])
        await ctx.step("last", charge, "last", undo=refund)
        raise ValueError("out of stock")

    async def part(task, ctx):
        await ctx.step("charge", charge, task.input, undo=refund)

    client = await cluster(checkout, part, fan_out("part"))

    outcome = await client.run("checkout")

    assert (outcome.status, len(await client.runs())) == ("failed", 4)
    last, *parts, first = LOG[4:]
    assert (last, first) == ("refunded last", "refunded first")
    assert sorted(parts) == ["refunded 1", "refunded 2"]


async def test_a_part_that_fails_undoes_itself_and_the_others(cluster):
    async def part(task, ctx):
        await payer(task, ctx)
        if task.input == 2:
            raise ValueError("out of stock")

    client = await cluster(part, fan_out("part", on_failure="undo"))
    run = (await client.run("fan", input=[1, 2])).run
    for _ in range(2):
        await client.signal(run, "signed", resume=False)

    await until_run(client, f"{run}:undo", "completed")

    assert sorted(LOG) == ["charged 1", "charged 2", "refunded 1", "refunded 2"]


async def test_two_workers_fire_each_due_time_once(cluster):
    def close(task, ctx):
        LOG.append(task.input)
        return ctx.deps

    clock = at("2040-01-01T00:00Z")
    nightly = {"cron": "30 2 * * *", "run": "close", "input": "${due}"}
    client = await cluster(close, clock=clock, triggers={"nightly": nightly})
    await client.tick()  # The journal knows the schedule from here on.

    for day in (1, 2, 3):
        clock.skip("1d")
        outcome = await until_run(client, f"nightly@2040-01-0{day}T02:30:00Z", "completed")
        assert outcome.result in (0, 1)

    assert [f"2040-01-0{day}T02:30:00+00:00" for day in (1, 2, 3)] == LOG
    assert len(await client.runs()) == 3


async def test_a_fan_out_notifies_of_each_question_and_of_one_ending(cluster, receiver):
    async def asker(task, ctx):
        await ctx.approve("Ship?")

    notify = [{"on": ["approval", "completed"], "url": f"http://{receiver.host}/"}]
    client = await cluster(asker, fan_out("asker"), notify=notify)
    waiting = await client.run("fan", input=[1, 2])
    await until(lambda: len(receiver.requests) >= 2)
    for asked in waiting.approvals:
        await client.approve(asked.id)

    *questions, ending = await until_sent(client, receiver)

    assert sorted(questions) == sorted(("approval", each.run) for each in waiting.approvals)
    assert ending == ("completed", waiting.run)
