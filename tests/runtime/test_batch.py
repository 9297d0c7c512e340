"""Batches from Python. Those of a file are tested through the command line."""

import asyncio

import pytest

import covey
from covey.runtime.batch.child_runs import parent_command
from covey.runtime.runtime import manager_of
from covey.testing import ScriptedModel
from tests.support import covey_command, until, write_files

pytestmark = pytest.mark.both_stores

echo = covey.agent(lambda task: [task.prompt, task.input], name="echo")


async def results(runtime, batch):
    return {key: outcome.result or outcome.status async for key, outcome in runtime.results(batch)}


async def test_a_task_is_a_prompt_an_input_or_a_task(runtime):
    async def tasks():
        for each in ("say", {"n": 1}, covey.Task("own", 2)):
            yield each

    made = runtime(echo)
    outcome = await made.batch(echo, tasks(), prompt="all")

    assert (outcome.status, outcome.result["rows"]) == ("completed", 3)
    expected = {"1": ["say", None], "2": ["all", {"n": 1}], "3": ["own", 2]}
    assert await results(made, outcome.run) == expected


async def test_tasks_are_read_only_as_far_as_the_window(runtime):
    read, began, go = [], [], asyncio.Event()

    @covey.agent
    async def slow(task):
        began.append(task.input)
        await go.wait()

    swarm = covey.Strategy("s", routes=[covey.Pool("p", agent=slow, capacity=2)], window=10)
    batch = asyncio.ensure_future(runtime(swarm).batch("s", (read.append(n) for n in range(40))))
    await until(lambda: len(began) == 2)

    assert len(read) == 10
    go.set()
    assert (await batch).result["completed"] == 40


async def test_the_same_id_goes_on_where_it_was_cut_short(runtime):
    calls = []

    @covey.agent
    async def work(task):
        calls.append(task.input["id"])
        if len(calls) == 4:
            made.interrupt()
            await asyncio.Event().wait()
        return task.input["id"]

    made, tasks = runtime(work), [{"id": each} for each in "abcdef"]
    options = {"id": "b", "key": "id", "concurrency": 1}
    assert (await made.batch("work", tasks, **options)).status == "interrupted"
    assert await results(made, "b") == {"a": "a", "b": "b", "c": "c", "d": "interrupted"}

    assert (await made.batch("work", reversed(tasks), **options)).status == "completed"
    assert "".join(calls) == "abcdfed"


@pytest.mark.parametrize("tasks", [[1, 2], [3]])
async def test_a_completed_batch_does_not_stand_for_other_tasks(runtime, tasks):
    made = runtime(echo)
    first = await made.batch("echo", [1], id="b")

    assert await made.batch("echo", [1], id="b") == first
    with pytest.raises(covey.ConfigError, match="a new id"):
        await made.batch("echo", tasks, id="b")


async def test_a_failed_task_is_tried_again_and_a_corrected_one_replaces_it(runtime):
    made = runtime(covey.agent(lambda task: 6 // task.input, name="divide"))
    failed = await made.batch("divide", [1, 0], id="b")

    assert str(failed.error).startswith("1 of 2 rows did not complete, such as row 2: ZeroDiv")
    assert (await made.batch("divide", [1, 3], id="b")).status == "completed"
    assert [(key, each.result) async for key, each in made.results("b")] == [("1", 6), ("2", 2)]


@pytest.mark.parametrize(
    ("tasks", "problem"),
    [
        ([{"id": 1}, {}], 'row 2: its input has no "id"'),
        ([{"id": 1}, {"id": 2, "x": object()}], "row 2: a task's input and context must be JSON"),
        ([{"id": 1}, {"id": 1, "other": True}], "row 1: "),
    ],
)
async def test_a_task_that_cannot_be_used_fails_alone(runtime, tasks, problem):
    outcome = await runtime(echo).batch("echo", tasks, key="id")

    assert (outcome.result["completed"], outcome.result["failed"]) == (1, 1)
    assert problem in outcome.error.message


async def test_a_source_that_breaks_fails_the_batch_and_what_it_gave_is_done(runtime):
    def tasks():
        yield from "ab"
        raise OSError("the queue has gone")

    made = runtime(echo)
    outcome = await made.batch("echo", tasks(), id="b")

    assert (str(outcome.error), outcome.result["completed"]) == ("OSError: the queue has gone", 2)
    assert (await made.batch("echo", [*"abc"], id="b")).result["completed"] == 3


@pytest.mark.parametrize("given", [{"tasks": "abc"}, {"concurrency": 0}, {"session": "s"}])
async def test_a_wrong_argument_starts_nothing(runtime, given):
    with pytest.raises(covey.ConfigError):
        await runtime(echo).batch("echo", **{"tasks": [1]} | given)
    assert await runtime().runs() == []


@pytest.mark.slow
async def test_only_its_caller_can_resume_it(runtime, tmp_path):
    made = runtime(covey.agent(lambda task: 1 / 0, name="broken"))
    await made.batch("broken", [1], id="b")
    write_files(tmp_path, {"covey.yaml": "journal: ${TEST_JOURNAL}"})

    assert "call runtime.batch again" in (await made.resume("b")).error.message
    assert "call runtime.batch again" in covey_command(tmp_path, "resume", "b").stderr


async def test_rows_get_the_batchs_deps_also_after_an_approval(runtime):
    @covey.agent
    async def gated(task, ctx):
        before = ctx.deps
        if task.prompt == "ask":
            await ctx.approve("Go on?")
        return [before, ctx.deps]

    made = runtime(gated)
    waiting = await made.batch("gated", ["go", "ask"], id="b", deps="shop")
    await made.approve(waiting.approvals[0].id, resume=False)
    await made.batch("gated", ["go", "ask"], id="b", deps="shop")

    assert [*(await results(made, "b")).values()] == [["shop", "shop"]] * 2


async def test_a_batch_that_goes_on_after_a_crash_retries_no_failed_row(runtime, tmp_path):
    tried, hangs = [], [True]

    @covey.agent
    async def work(task):
        tried.append(task.input["n"])
        if task.input["n"] == 1:
            raise ValueError("no")
        if hangs:
            await asyncio.Event().wait()

    (rows := tmp_path / "rows.jsonl").write_text('{"n": 1}\n{"n": 2}\n')
    first = runtime(work)
    manager = await manager_of(first)
    command = parent_command(
        manager.services,
        "covey:batch",
        "",
        {"file": str(rows), "concurrency": 1},
        {"id": "b", "input": {"agent": "work", "key": None}},
    )
    await (await manager.start(command)).in_background()
    await until(lambda: tried == [1, 2])
    await first.aclose()
    hangs.clear()

    second = runtime(work)
    assert [each.status for each in await second.recover()] == ["failed"]
    assert tried == [1, 2, 2]
    await second.resume("b")
    assert tried == [1, 2, 2, 1]


async def test_rows_that_are_approved_at_once_in_two_processes_share_the_budget(runtime):
    calls = []

    class Greedy:
        name, context, max_output, price, cache_minimum = "test/greedy", None, 1000, None, None

        async def reply(self, request, _listener):
            calls.append(request.max_output)
            # Stay in flight until the other row has had its chance to reserve.
            await until(lambda: len(reached) == 2)
            for _ in range(3):
                await asyncio.gather(*(each.runs() for each in both))
            usage = covey.Usage(1, request.max_output)
            return covey.Reply(covey.Message("assistant", "Done."), usage=usage)

    async def row(task, ctx):
        await ctx.approve("Go on?")
        reached.append(task.input)
        await ctx.call("writer")

    reached, writer = [], covey.ModelAgent("writer", model=Greedy())
    both = [runtime(row, writer) for _ in range(2)]
    waiting = await both[0].batch("row", [1, 2], budget={"tokens": 1500})

    pairs = zip(both, waiting.approvals, strict=True)
    outcomes = await asyncio.gather(*(made.approve(asked.id) for made, asked in pairs))

    assert len(calls) == 2
    assert sum(each.usage.tokens for each in outcomes) <= 1500


@pytest.mark.slow
async def test_a_budget_that_is_set_again_counts_what_was_used_without_it(runtime):
    reply = covey.Reply(covey.Message("assistant", "Done."), usage=covey.Usage(50, 50))
    writer = covey.ModelAgent("writer", model=ScriptedModel(lambda _: reply, max_output=300))
    is_down = True

    async def row(task, ctx):
        await ctx.call("writer", "first")
        if is_down:
            raise ValueError("outage")
        await ctx.call("writer", "second")

    async def tokens_after_batch(**budget):
        pool = covey.Pool("pool", agent="row", capacity=2)
        made = runtime(writer, row, pool, covey.Strategy("all", routes=["pool"], **budget))
        return (await made.batch("all", range(30), id="b")).usage.tokens

    assert await tokens_after_batch(budget={"tokens": 600}) == 600
    assert await tokens_after_batch() == 3000
    is_down = False
    assert 3000 < await tokens_after_batch(budget={"tokens": 3500}) <= 3500
