import asyncio
import sys

import pytest

import covey
from tests.workflows.desk import detours, fail, in_turn

ITEMS = "pattern: fan_out, items: input, agent: work"


def odd_only(task):
    return task.input if task.input % 2 else fail(task)


async def test_listed_steps_have_tags_and_inputs_of_their_own(desk):
    desk.flow(
        "pattern: fan_out, steps: [{agent: work, tag: r1, input: A}, {agent: work, tag: r2}]",
        work=lambda task: task.input,
    )

    assert (await desk.run(input="B")).result == {"r1": "A", "r2": "B"}


async def test_items_can_be_tagged_and_named_in_a_prompt(desk):
    desk.flow(
        """pattern: fan_out, items: rows, tag: item.id,
        agent: {agent: work, prompt: '${index}: ${item.id}'}""",
        work=lambda task: [task.prompt, task.input],
    )

    outcome = await desk.run(input={"rows": [{"id": "a/b"}, {"id": 7}]})

    assert outcome.result == {"a/b": ["1: a/b", {"id": "a/b"}], "7": ["2: 7", {"id": 7}]}


@pytest.mark.parametrize(
    ("input", "message"),
    [
        (3, 'items: "input" should be a list, and is 3'),
        ([1, 1], 'tag: two items are both tagged "1"'),
    ],
)
async def test_bad_items_fail_before_any_runs(desk, input, message):
    desk.flow(f"{ITEMS}, tag: item", "work")

    assert (await desk.run(input=input)).error == covey.Failure("condition", message)
    assert desk.calls == []


async def test_no_items_make_an_empty_result(desk):
    desk.flow(ITEMS, "work")

    assert (await desk.run(input=[])).result == {}


async def test_exactly_as_many_run_at_once_as_the_limit_allows(desk):
    three, running, peaks = asyncio.Barrier(3), set(), []

    async def work(task):
        running.add(task.input)
        peaks.append(len(running))
        await three.wait()
        running.remove(task.input)

    desk.flow(f"{ITEMS}, concurrency: 3", work=work)

    assert len((await desk.run(input=list(range(9)))).result) == 9
    assert max(peaks) == 3


async def test_a_failure_starts_no_more_items_and_a_resume_does_the_rest(desk):
    desk.flow(f"{ITEMS}, concurrency: 1", work=in_turn(1, fail, 2, 3))

    failed = await desk.run(input=[1, 2, 3])
    done = await desk.resume(failed)

    assert (failed.error.message, failed.result) == ("1 of 3 failed. item-2: down", {"item-1": 1})
    assert done.result == {"item-1": 1, "item-2": 2, "item-3": 3}
    assert len(desk.calls) == 4


async def test_a_failure_that_came_late_replays_with_the_items_that_had_begun(desk):
    last = asyncio.Event()

    async def work(task):
        if task.input == 1:
            await last.wait()
            fail(task)
        if task.input == 6:
            last.set()

    desk.flow(f"{ITEMS}, concurrency: 2", work=work)

    assert len((await desk.run(input=[1, 2, 3, 4, 5, 6])).result) == 5


async def test_continue_on_error_lists_the_failures_and_needs_one_success(desk):
    desk.flow(f"{ITEMS}, continue_on_error: true", work=odd_only)

    some, none = await desk.run(input=[1, 2, 3]), await desk.run(input=[2, 4])

    assert (some.status, some.result) == ("completed", {"item-1": 1, "item-3": 3})
    assert detours(some) == [("flow/item-2", "failed", "down", None)]
    assert none.error.message == "2 of 2 failed. item-1: down; item-2: down"


async def test_a_stand_in_gets_the_item(desk):
    desk.flow(
        "pattern: fan_out, items: input, agent: {agent: work, prompt: '${item.x}'}, fallback: echo",
        "work",
        echo=lambda task: task.input,
    )

    assert (await desk.run(input=[{"x": 1}, {}])).result == {"item-1": "WORK", "item-2": {}}


@pytest.mark.slow
async def test_five_thousand_items_of_an_earlier_result_cost_the_same_each(runtime):
    async def work(task):
        assert task.context == {"brief": "Be brief."}
        return task.input

    async def cost(count):
        """Python calls and recorded bytes: unlike time, they do not depend on the machine."""
        plan = covey.agent(lambda: {"rows": list(range(count))}, name="plan")
        brief = covey.agent(lambda: "Be brief.", name="brief")
        each = covey.FanOut("each", items="plan.rows", agent=work, concurrency=100)
        rt = runtime(covey.Sequential("flow", agents=[brief, plan, each]), journal=":memory:")
        calls = 0

        def counter(frame, event, argument):
            nonlocal calls
            calls += 1

        before = sys.getprofile()
        sys.setprofile(counter)
        try:
            outcome = await rt.run("flow")
        finally:
            sys.setprofile(before)
        assert list(outcome.result.values()) == list(range(count))
        return calls / count, len(repr(await rt.events(outcome.run))) / count

    few, many = await cost(500), await cost(5000)

    assert many[0] < few[0] * 1.2
    assert many[1] < few[1] * 1.2
