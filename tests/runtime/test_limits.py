import asyncio
import sqlite3
import threading

import pytest

import covey
from covey.testing import ScriptedModel, call
from tests.support import until

count = covey.tool(lambda n: n, name="count", read_only=True)


def busy(request):
    return [f"at {len(request.messages)}", call("count", n=len(request.messages))]


async def test_the_iteration_limit_warns_first_and_keeps_the_partial_work(runtime):
    model = ScriptedModel(busy)
    agent = covey.ModelAgent("a", tools=[count], limits={"iterations": 5})

    outcome = await runtime(agent, model=model).run("a")

    warned = ["2 replies left" in request.messages[-1].text for request in model.requests]
    assert warned == [False, False, False, True, False]
    assert (outcome.error.kind, outcome.result) == ("iterations", "at 10")
    assert "limits.iterations" in outcome.error.message


async def test_a_resume_keeps_the_limits_unless_given_new_ones(runtime):
    model = ScriptedModel([busy, busy, busy, "done"])
    agent = covey.ModelAgent("a", tools=[count])
    stopped = await runtime(agent, model=model, limits={"iterations": 3}).run("a")
    rt = runtime(agent, model=model)

    assert (await rt.resume(stopped.run)).error.kind == "iterations"
    assert (await rt.resume(stopped.run, limits={"iterations": 9})).result == "done"
    before, after = (request.messages for request in model.requests[-2:])
    assert after[: len(before)] == before
    assert "limit was raised" in after[-1].text
    assert (await rt.replay(stopped.run)).differences == []


def five_copies(request):
    if len(request.messages) > 1:
        return " ".join({message.text for message in request.messages[2:]})
    return [call("delegate", agent="copy", prompt="Go on.") for _ in range(5)]


async def test_depth_holds_across_a_tree_of_copies(runtime):
    model = ScriptedModel(five_copies)
    copy = covey.ModelAgent("copy", agents=["copy"])

    outcome = await runtime(copy, model=model, limits={"depth": 2}).run("copy")

    assert len(model.requests) == 2 * (1 + 5 + 25)
    assert "past the depth limit of 2 (limits.depth)" in outcome.result


async def test_the_total_of_delegations_holds_across_the_tree(runtime):
    model = ScriptedModel(five_copies)
    copy = covey.ModelAgent("copy", agents=["copy"])

    outcome = await runtime(copy, model=model, limits={"delegations": 40}).run("copy")

    assert len(model.requests) == 2 * (1 + 40)
    assert "limit of 40 delegations (limits.delegations)" in outcome.result


async def test_an_agents_own_depth_counts_from_that_agent(runtime):
    @covey.agent
    async def down(task, ctx):
        below = await ctx.call("down", check=False)
        return 1 + (below.result if below.status == "completed" else 0)

    @covey.agent(limits={"depth": 3})
    async def middle(task, ctx):
        return (await ctx.call("down")).result

    rt = runtime(down, middle, covey.Sequential("top", agents=["middle"]))

    assert (await rt.run("top")).result == 3
    assert (await rt.run("down")).result == 11


async def test_a_timeout_ends_with_its_name_and_resumes_where_it_stopped(runtime):
    slow = True

    @covey.agent
    async def second(task):
        await asyncio.sleep(1000 if slow else 0)
        return [*task.context.values(), "second"]

    first = covey.agent(lambda: "first", name="first")
    rt = runtime(covey.Sequential("flow", agents=[first, second]), limits={"timeout": 0.5})

    stopped = await rt.run("flow")
    assert (stopped.error.kind, stopped.result) == ("timeout", {"first": "first"})

    slow = False
    assert (await rt.resume(stopped.run)).result == ["first", "second"]


@pytest.mark.slow
async def test_each_call_keeps_its_own_time_among_others(runtime):
    release = asyncio.Event()
    ended = []

    @covey.agent
    async def waits(task):
        await release.wait()
        return "in time"

    @covey.agent
    async def lead(task, ctx):
        async def within(seconds):
            outcome = await ctx.call(waits, str(seconds), timeout=seconds, check=False)
            ended.append((seconds, outcome.result or outcome.error.kind))
            if len(ended) == 2:
                release.set()

        await asyncio.gather(within(1000), within(1), within(0.05))

    await runtime(lead).run("lead")

    assert ended == [(0.05, "timeout"), (1, "timeout"), (1000, "in time")]


async def test_a_silent_model_is_retried(runtime):
    model = ScriptedModel([lambda _: asyncio.sleep(1000), "awake"])
    rt = runtime(covey.ModelAgent("a"), model=model, limits={"call_timeout": 0.3})

    assert (await rt.run("a")).result == "awake"


@pytest.mark.slow
async def test_a_model_that_keeps_streaming_is_not_silent(runtime):
    class Dripping(ScriptedModel):
        async def reply(self, request, listener):
            for _ in range(12):
                await asyncio.sleep(0.1)
                listener.on_progress()
            return await super().reply(request, listener)

    limits, retry = {"call_timeout": 0.8}, {"max_attempts": 1}
    rt = runtime(covey.ModelAgent("a"), model=Dripping(["slow"]), limits=limits, retry=retry)

    assert (await rt.run("a")).result == "slow"


async def test_parents_do_not_starve_their_children_of_slots(runtime):
    in_flight, most = 0, 0

    async def answer(request):
        nonlocal in_flight, most
        most = max(most, in_flight := in_flight + 1)
        if request is not model.requests[0]:  # The root's first call has no company.
            await until(lambda: most >= 2)
        await asyncio.sleep(0.001)
        in_flight -= 1
        return five_copies(request)

    copy = covey.ModelAgent("copy", agents=["copy"])
    model = ScriptedModel(answer)
    rt = runtime(copy, model=model, limits={"depth": 2, "concurrency": 2})

    assert ((await rt.run("copy")).status, most) == ("completed", 2)


async def test_an_oversized_prompt_is_refused_before_anything_is_recorded(runtime):
    rt = runtime(covey.agent(lambda: "ran", name="a"), limits={"input_bytes": 100})

    with pytest.raises(covey.ConfigError, match=r"limit of 100 bytes \(limits.input_bytes\)"):
        await rt.run("a", "é" * 51)
    assert await rt.runs() == []


@pytest.mark.parametrize("from_elsewhere", [False, True])
async def test_cancel_stops_what_it_can_and_reports_what_it_cannot(runtime, from_elsewhere):
    started, stopped, release = [], [], threading.Event()

    @covey.tool(read_only=True)
    async def gentle():
        started.append("gentle")
        try:
            await asyncio.sleep(1000)
        finally:
            stopped.append("gentle")

    @covey.tool(read_only=True)
    def blocking():
        started.append("blocking")
        release.wait()

    model = ScriptedModel([[call("gentle"), call("blocking")]])
    worker = covey.ModelAgent("worker", tools=[gentle, blocking])

    @covey.agent
    async def boss(task, ctx):
        try:
            await ctx.call("worker", name="worker")
        finally:
            await ctx.step("more", started.append, "more")

    rt = runtime(boss, worker, model=model)
    handle = await rt.start("boss")
    await until(lambda: len(started) == 2)
    outcome = await (runtime() if from_elsewhere else rt).cancel(handle.id, by="ops")
    release.set()

    assert outcome == await handle == await rt.resume(handle.id)
    assert outcome.status == "cancelled"
    assert outcome.error.message == (
        "the run was cancelled by ops. These steps could not be stopped, and may still be "
        "running: boss/worker/blocking-1.2"
    )
    assert (sorted(started), stopped) == (["blocking", "gentle"], ["gentle"])
    model.assert_done()


async def test_cancel_leaves_a_finished_run_as_it_is(runtime):
    rt = runtime(covey.agent(lambda: "done", name="a"))
    outcome = await rt.run("a")

    assert await rt.cancel(outcome.run) == outcome


async def test_cancelling_the_caller_interrupts_the_run(runtime):
    begun = asyncio.Event()

    @covey.agent
    async def slow(task):
        begun.set()
        await asyncio.sleep(1000)

    rt = runtime(slow)
    caller = asyncio.create_task(rt.run("slow"))
    await begun.wait()
    caller.cancel()
    await asyncio.wait([caller])

    assert [info.status for info in await rt.runs()] == ["interrupted"]


async def test_waiting_for_the_disk_does_not_count_against_a_tools_timeout(runtime, journal):
    @covey.before(tool="pay")
    async def make_the_journal_slow(call):
        other = sqlite3.connect(journal, isolation_level=None)
        other.execute("BEGIN IMMEDIATE")
        asyncio.get_running_loop().call_later(0.3, other.close)

    @covey.tool(timeout=0.1)
    async def pay():
        return "paid"

    made = runtime(tools=[pay], middleware=[make_the_journal_slow])

    assert (await made.call_tool("pay")).result == "paid"
