"""`budgets`: caps across runs."""

import asyncio
import multiprocessing
import os
from decimal import Decimal

import pytest

import covey
from covey.testing import ScriptedModel

pytestmark = pytest.mark.both_stores

PER_USER = [{"per": "user", "window": "1d", "usd": 0.03}]


def cent_a_call(on_call=None):
    async def reply(request):
        await asyncio.sleep(0.005)
        if on_call:
            on_call()
        return covey.Reply(covey.Message("assistant", "ok"), usage=covey.Usage(5, 100))

    model = ScriptedModel(reply, input_usd=0, output_usd=100)
    return covey.ModelAgent("a", model=model, max_output=100)


async def completed(rt, count, **options):
    outcomes = await asyncio.gather(*(rt.run("a", **options) for _ in range(count)))
    assert {each.error.kind for each in outcomes if each.error} <= {"budget"}
    return sum(each.status == "completed" for each in outcomes)


async def test_a_cap_holds_for_its_user_and_frees_with_time_but_not_with_a_purge(runtime, clock):
    rt = runtime(cent_a_call(), budgets=PER_USER, clock=clock)
    assert await completed(rt, 10, user="u1", budget={"usd": 5}) == 3
    assert (await completed(rt, 2, user="u2"), await completed(rt, 4)) == (2, 4)

    await rt.purge(user="u1")
    clock.skip("23h")
    stopped = await rt.run("a", user="u1")
    assert 'the cap on user "u1"' in stopped.error.message
    assert "free again at" in stopped.error.message
    assert {e["user"]: e["cost_usd"] for e in await rt.spend()} == {
        "u1": 0.03,
        "u2": 0.02,
        None: 0.04,
    }
    clock.skip("2h")
    assert (await rt.resume(stopped.run)).status == "completed"


@pytest.mark.parametrize(
    ("per", "first", "second"),
    [
        (None, {"user": "u1"}, None),
        ("session", {"session": "s", "user": "u1"}, {"session": "s", "user": "u2"}),
        ("label.team", {"labels": {"team": "red"}}, {"labels": {"team": "blue"}}),
    ],
)
async def test_what_a_cap_is_per(runtime, per, first, second):
    rt = runtime(cent_a_call(), budgets=[{"per": per, "window": "1h", "usd": 0.02}])
    assert await completed(rt, 4, **first) == 2
    assert await completed(rt, 1, **second or {}) == bool(second)


async def test_a_batch_and_a_raised_cap(runtime):
    batch = await runtime(cent_a_call(), budgets=PER_USER).batch("a", [*"abcde"], user="u1")
    assert batch.usage.cost_usd == Decimal("0.03")
    raised = runtime(cent_a_call(), budgets=[PER_USER[0] | {"usd": 0.04}])
    assert await completed(raised, 3, user="u1") == 1


def turns(journal, count, dies=False):
    async def main():
        agent = cent_a_call((lambda: os._exit(9)) if dies else None)
        caps = [PER_USER[0] | {"usd": 0.5}]
        async with covey.Runtime([agent], journal=journal, budgets=caps, lease=1) as rt:
            await completed(rt, count, user="u1")

    asyncio.run(main())


@pytest.mark.slow
async def test_200_turns_from_four_processes_never_pass_the_cap(runtime, journal):
    spawn = multiprocessing.get_context("spawn").Process
    for group in ([(1, True)], [(50, False)] * 4):
        processes = [spawn(target=turns, args=(journal, *each)) for each in group]
        for each in processes:
            each.start()
        for each in processes:
            await asyncio.to_thread(each.join)
    assert [each.exitcode for each in processes] == [0] * 4
    # The call that was cut off by its process's death keeps its cent.
    assert len(await runtime().runs(status="completed")) == 49


@pytest.mark.parametrize(
    ("cap", "problem"),
    [
        ({"window": "1d"}, "usd or tokens"),
        ({"usd": 1}, "window"),
        ({"usd": 1, "window": "daily"}, "daily"),
        ({"usd": 1, "window": "1d", "per": "team"}, "per"),
    ],
)
def test_a_bad_cap(cap, problem):
    with pytest.raises(covey.ConfigError, match=problem):
        covey.Runtime(budgets=[cap])


async def test_a_call_that_is_cancelled_before_any_reply_counts_with_its_input(runtime):
    called = asyncio.Event()

    async def hang(request):
        called.set()
        await asyncio.Event().wait()

    agent = covey.ModelAgent("a", model=ScriptedModel(hang), max_output=100)
    rt = runtime(agent, budgets=[{"per": "user", "window": "1d", "tokens": 1500}])
    handle = await rt.start("a", "x" * 3000, user="u1")
    await called.wait()
    await rt.cancel(handle.id)

    assert (await rt.run("a", "x" * 3000, user="u1", limits={"timeout": 20})).error.kind == "budget"
