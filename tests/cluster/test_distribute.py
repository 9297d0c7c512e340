"""Batches, pools and fan-outs over several workers."""

import asyncio
import itertools
from collections import Counter

import pytest

import covey
from covey.runtime.remote.cluster import MIN_CHILDREN_TO_SAMPLE
from covey.runtime.runner import Runner
from covey.testing import ScriptedModel
from tests.support import until

pytestmark = pytest.mark.temporal


def each_item(agent, name="fan", **keys):
    return covey.FanOut(name, items="input.items", agent=agent, **keys)


class Crowd:
    """Counts those who are inside at once. None leaves until `together` have been."""

    def __init__(self, together=1):
        self.together = together
        self.inside = self.most = self.count = 0

    async def stay(self, seconds):
        self.count += 1
        self.inside += 1
        self.most = max(self.most, self.inside)
        await until(lambda: self.most >= self.together)
        await asyncio.sleep(seconds)
        self.inside -= 1


def spender(crowd):
    async def reply(request):
        await crowd.stay(0.05)
        return covey.Reply(covey.Message("assistant", "ok"), usage=covey.Usage(50, 50))

    return covey.ModelAgent("spender", model=ScriptedModel(reply, max_output=50))


async def test_a_batch_reaches_every_worker_in_chunks(cluster, temporal):
    from temporalio.client import Client

    workers = set()

    @covey.agent
    async def where(task, ctx):
        workers.add(ctx.deps)
        await until(lambda: len(workers) == 3)
        return ctx.deps

    client = await cluster(where, workers=3, slots=20)
    outcome = await client.batch("where", range(256), concurrency=256)

    assert outcome.result["completed"] == 256
    assert {each.result async for _, each in client.results(outcome.run)} == {0, 1, 2}
    theirs = await Client.connect(temporal.url.removeprefix("temporal://"))
    counted = await theirs.count_workflows(f"TaskQueue = '{cluster.settings['engine']['queue']}'")
    assert 0 < counted.count < 128


async def test_a_large_batch_of_slow_rows_does_not_wait_for_its_first_chunks_to_end(cluster):
    running, all_running = set(), asyncio.Event()

    @covey.agent
    async def slow(task):
        running.add(task.input)
        if len(running) == MIN_CHILDREN_TO_SAMPLE:
            all_running.set()
        await all_running.wait()  # So waiting for the first rows to end would be a deadlock.

    client = await cluster(slow, workers=2, slots=MIN_CHILDREN_TO_SAMPLE)

    outcome = await client.batch(
        "slow", range(MIN_CHILDREN_TO_SAMPLE), concurrency=MIN_CHILDREN_TO_SAMPLE
    )

    assert outcome.result["completed"] == MIN_CHILDREN_TO_SAMPLE


async def test_a_pools_capacity_holds_across_workers(cluster):
    crowd, workers = Crowd(together=2), set()

    @covey.agent
    async def work(task, ctx):
        workers.add(ctx.deps)
        await crowd.stay(0.1)

    client = await cluster(covey.Pool("p", agent=work, capacity=4), workers=3, slots=4)
    singles = asyncio.gather(*(client.run("p") for _ in range(10)))

    assert (await client.batch("p", range(30))).status == "completed"
    assert {each.status for each in await singles} == {"completed"}
    assert 1 < crowd.most <= 4
    assert (crowd.count, len(workers) > 1) == (40, True)


async def test_a_budget_and_its_shares_hold_across_workers(cluster):
    crowd = Crowd()
    agent = spender(crowd)
    pools = [covey.Pool(name, agent=agent, capacity=8) for name in ("main", "cheap")]
    routes = [pools[0], {"priority": "low", "pool": pools[1]}]
    swarm = covey.Strategy("s", routes=routes, budget={"tokens": 2000}, shares={"cheap": 0.25})
    client = await cluster(swarm, workers=3, slots=4)
    tasks = [{"priority": "low"}] * 10 + [{}] * 10

    stopped = await client.batch("s", tasks, id="b")

    assert stopped.error.message.startswith('the share of the pool "cheap" cannot cover')
    done = Counter(info.agent for info in await client.runs(status="completed"))
    assert (done, stopped.usage.tokens, crowd.count) == ({"main": 10, "cheap": 5}, 1500, 15)
    stopped = await client.batch("s", tasks + [{}] * 30, id="b")
    assert (stopped.error.kind, stopped.usage.tokens, crowd.count) == ("budget", 2000, 20)
    done = await client.batch("s", tasks + [{}] * 30, id="b", budget={"tokens": 10_000})
    assert (done.status, done.usage.tokens, crowd.count) == ("completed", 5000, 50)


async def test_a_fan_out_spreads_and_shares_its_runs_state(cluster):
    class Seen(covey.bus.Message):
        item: int

    workers = set()

    @covey.agent
    async def part(task, ctx):
        workers.add(ctx.deps)
        await until(lambda: len(workers) == 2)
        await ctx.blackboard.update("sum", lambda n: n + task.input, default=0)
        ctx.publish(Seen(item=task.input))
        return [ctx.deps, ctx.user, ctx.session]

    @covey.agent
    async def whole(task, ctx):
        parts = (await ctx.call("fan", input={"items": [1, 2, 3, 4]})).result
        seen = sorted(each.item for each in await ctx.messages(type=Seen))
        return [*parts.values()], await ctx.blackboard.get("sum"), seen

    # One slot each, so the parent must not keep its own from its children.
    client = await cluster(part, whole, each_item("part"), workers=2, slots=1)
    outcome = await client.run("whole", user="u", session="s")

    parts, total, seen = outcome.result
    assert ({tuple(each) for each in parts}, total) == ({(0, "u", "s"), (1, "u", "s")}, 10)
    assert seen == [1, 2, 3, 4]
    assert (await client.replay(outcome.run)).differences == []
    assert len(await client.purge(outcome.run)) == 5


async def test_a_fan_outs_parts_draw_on_its_budget(cluster):
    crowd = Crowd()
    client = await cluster(spender(crowd), each_item("spender"), workers=3, slots=2)

    stopped = await client.run("fan", input={"items": [*range(9)]}, budget={"tokens": 500})

    assert (stopped.error.kind, stopped.usage.tokens, crowd.count) == ("budget", 500, 5)
    done = await client.resume(stopped.run, budget={"tokens": 5000})
    assert (done.status, done.usage.tokens, crowd.count) == ("completed", 900, 9)


async def test_a_fan_out_waits_for_its_parts_questions_and_then_goes_on(cluster):
    @covey.agent
    async def asks(task, ctx):
        return (await ctx.approve(f"{task.input}?")).approved

    client = await cluster(asks, each_item("asks"))
    waiting = await client.run("fan", input={"items": ["a", "b"]})
    first, second = sorted(waiting.approvals, key=lambda each: each.question)

    still = await client.approve(first.id)
    assert (still.run, still.status, still.approvals) == (waiting.run, "waiting", [second])
    assert (await client.approve(second.id)).result == {"item-1": True, "item-2": True}
    agreeable = cluster.client(asks, each_item("asks"), yes=True)
    assert (await agreeable.run("fan", input={"items": ["a"]})).status == "completed"


async def test_a_fan_outs_rules_bind_its_parts(cluster):
    tries = Counter()

    @covey.tool
    def risky() -> str:
        """Act."""
        return "done"

    @covey.agent
    async def part(task, ctx):
        tries[task.input] += 1
        if task.input == "flaky":
            return 1 / (tries["flaky"] - 1)
        return await ctx.call_tool("risky")

    retry = {"max_attempts": 2, "initial_delay": 0}
    fan = each_item("part", policy={"deny": ["risky"]}, retry_policy=retry, continue_on_error=True)
    client = await cluster(part, fan, tools=[risky])
    outcome = await client.run("fan", input={"items": ["flaky", "bold"]})

    assert (outcome.result, tries) == ({"item-1": 1}, {"flaky": 2, "bold": 1})
    assert "risky" in outcome.detours[0].reason


@pytest.mark.parametrize("trouble", ["error", "timeout"])
async def test_a_nested_part_goes_on_from_where_it_was_with_the_same_keys(cluster, trouble):
    effects, keys, mended = [], [], []

    @covey.agent
    async def part(task, ctx):
        keys.append(ctx.key)
        await ctx.call("spender", "Go.")
        await ctx.step("once", effects.append, 1)
        if not mended:
            await asyncio.sleep(60 if trouble == "timeout" else 1 / 0)
        return "done"

    inner, outer = each_item("part", "inner"), each_item("inner", timeout=4)
    client = await cluster(spender(Crowd()), part, inner, outer)
    failed = await client.run("fan", input={"items": [{"items": [1]}]})
    assert failed.error.kind == trouble
    mended.append(True)

    done = await client.resume(failed.run)

    assert (done.result, done.usage.tokens) == ({"item-1": {"item-1": "done"}}, 100)
    assert (effects, len(keys), len(set(keys))) == ([1], 2, 1)


async def test_what_a_part_spent_before_it_timed_out_is_counted(cluster):
    @covey.agent
    async def part(task, ctx):
        await ctx.call("spender", "Go.")
        await ctx.approve("Go on?")
        await asyncio.Event().wait()

    client = await cluster(spender(Crowd()), part, each_item("part", timeout=3))
    waiting = await client.run("fan", input={"items": [1]})
    assert await client.approvals(waiting.run) == waiting.approvals

    failed = await client.approve(waiting.approvals[0].id)

    assert (failed.run, failed.error.kind, failed.usage.tokens) == (waiting.run, "timeout", 100)


async def test_a_races_losers_are_cancelled_however_far_they_had_got(cluster):
    @covey.agent
    async def gate(task, ctx):
        if task.prompt:
            await ctx.approve("Win?")
        await asyncio.sleep(0.005)
        return "won"

    @covey.agent
    async def payer(task, ctx):
        await ctx.approve("Pay?")

    @covey.agent
    async def late(task, ctx):
        await asyncio.sleep(0.3 * bool(task.prompt))
        await ctx.call("fan", input={"items": [*range(5)]})

    race = covey.FanOut("race", agents=["gate", "late"], fan_in="first_success", spread=False)
    client = await cluster(gate, payer, late, each_item("payer"), race)
    waiting = await client.run("race", "Ask first.")
    (win,) = [each for each in waiting.approvals if each.question == "Win?"]

    assert (await client.approve(win.id)).result == (await client.run("race")).result == "won"
    while await client.runs(status=["running", "waiting"]):
        await asyncio.sleep(0.05)
    assert await client.approvals() == []


async def test_a_budget_that_comes_with_an_answer_is_the_whole_runs(cluster):
    @covey.agent
    async def part(task, ctx):
        await ctx.approve("Go?")
        await ctx.call("spender", "Go.")

    client = await cluster(spender(Crowd()), part, each_item("part"))
    waiting = await client.run("fan", input={"items": [1]}, budget={"tokens": 1})

    done = await client.approve(waiting.approvals[0].id, budget={"tokens": 500})
    assert (done.status, done.usage.tokens) == ("completed", 100)


async def test_a_batch_from_before_the_cluster_keeps_its_budget_there(cluster):
    @covey.agent
    async def row(task, ctx):
        await ctx.call("spender", "Go.")
        await ctx.approve("Go?")
        for turn in range(9):
            await ctx.call("spender", str(turn))

    agents = spender(crowd := Crowd()), row
    waiting = await cluster.client(*agents, engine="local").batch(
        "row", [1], budget={"tokens": 300}
    )

    stopped = await (await cluster(*agents)).approve(waiting.approvals[0].id)
    assert (stopped.error.kind, crowd.count) == ("budget", 3)


async def test_tasks_that_wait_for_a_slot_hold_up_neither_others_nor_a_higher_priority(cluster):
    seen, go = [], asyncio.Event()

    @covey.agent
    async def work(task):
        seen.append(task.prompt)
        await go.wait()

    pool, other = covey.Pool("p", agent=work, capacity=1), covey.agent(lambda: 1, name="other")
    client = await cluster(pool, other, workers=1, slots=2)
    priorities = ["low"] * 6 + ["high"]
    handles = [await client.start("p", each, labels={"priority": each}) for each in priorities]
    while (await client.pools())[0].waiting < 6:
        await asyncio.sleep(0.05)

    assert (await client.run("other")).status == "completed"
    go.set()
    await asyncio.gather(*handles)
    assert "high" in seen[:2]


async def test_a_cancellation_reaches_the_parts_on_every_worker(cluster):
    present = set()

    @covey.agent
    async def endless(task):
        present.add(task.input)
        try:
            await asyncio.Event().wait()
        finally:
            present.remove(task.input)

    client = await cluster(endless, each_item("endless"), workers=2, slots=2)
    handle = await client.start("fan", input={"items": [*range(8)]})
    await until(lambda: len(present) == 4)

    await client.cancel(handle.id)

    runs = [info for info in await client.runs() if info.run != f"{handle.id}:undo"]
    assert (present, [info.status for info in runs]) == (set(), ["cancelled"] * 9)


async def test_a_part_that_is_cancelled_before_its_parent_starts_no_fallback(cluster, monkeypatch):
    begun, polls, read_inbox = [], itertools.count(), Runner.read_inbox

    def read_late(runner, items):
        if runner.id != "r" or (items and next(polls) >= 10):
            read_inbox(runner, items)

    async def endless(task):
        begun.append("endless")
        await asyncio.Event().wait()

    async def backup(task):
        begun.append("backup")

    monkeypatch.setattr(Runner, "read_inbox", read_late)
    flow = covey.Sequential("flow", agents=["fan"], fallback={"agent_error": "backup"})
    client = await cluster(flow, endless, backup, each_item("endless"))
    running = asyncio.create_task(client.run("flow", input={"items": [1]}, id="r"))
    await until(lambda: begun)

    await client.cancel("r")

    assert ((await running).status, begun) == ("cancelled", ["endless"])


async def test_spread_can_be_turned_off(cluster):
    client = await cluster(covey.agent(lambda: 1, name="one"), each_item("one", spread=False))

    assert (await client.run("fan", input={"items": [1, 2]})).status == "completed"
    assert len(await client.runs()) == 1
