import asyncio

import pytest

import covey
from tests.workflows.desk import detours, fail, gated, hang


async def test_branches_run_together_and_their_agents_in_order(desk):
    both = asyncio.Barrier(2)
    desk.flow(
        "pattern: parallel, branches: {left: [a, meet1], right: [meet2, b]}, aggregator: end",
        "a b end",
        meet1=lambda task: both.wait(),
        meet2=lambda task: both.wait(),
    )

    assert (await desk.run()).result == "END"
    assert list(desk.context("meet1")) == ["a"]
    assert list(desk.context("b")) == ["meet2"]
    assert list(desk.context("end")) == ["a", "meet1", "left", "meet2", "b", "right"]


async def test_without_an_aggregator_the_result_has_each_branch(runtime):
    def double(task):
        return task.input * 2

    inner = covey.Sequential("inner", agents=[covey.agent(lambda: "x", name="x")])
    flow = covey.Parallel("flow", branches={"z": double, "a": inner})

    outcome = await runtime(flow).run("flow", input=2)

    assert list(outcome.result.items()) == [("z", 4), ("a", "x")]


async def test_a_failed_branch_fails_the_run_once_the_others_have_finished(desk):
    desk.flow("pattern: parallel, branches: {l: [a, bad], r: b}, aggregator: c", "a b c", bad=fail)

    outcome = await desk.run()

    assert outcome.error.message == "1 of 2 failed. l: down"
    assert outcome.result == {"a": "A", "b": "B", "r": "B"}


async def test_with_continue_on_error_the_aggregator_gets_the_other_branches(desk):
    desk.flow(
        "pattern: parallel, branches: {l: [a, bad], r: b}, aggregator: c, continue_on_error: true",
        "a b c",
        bad=fail,
    )

    outcome = await desk.run()

    assert desk.context("c") == {"b": "B", "r": "B"}
    assert detours(outcome) == [("flow/l", "failed", "down", None)]


async def test_a_branch_has_a_timeout_of_its_own(desk):
    desk.flow(
        """pattern: parallel, branches: {l: {agents: [a, slow], timeout: 0.1}, r: b},
        aggregator: c, fallback: {agent_timeout: skip_agent}""",
        "a b c",
        slow=hang,
    )

    outcome = await desk.run()

    assert desk.context("c") == {"a": "A", "b": "B", "r": "B"}
    assert detours(outcome) == [("flow/l", "skipped", '"l" reached its timeout of 0.1 s', None)]


async def test_a_doubted_result_does_not_leak_from_a_branch_that_timed_out(desk):
    async def unsure(task):
        return await hang(task) if task.prompt else {"confidence": 0.1}

    desk.flow(
        """pattern: parallel, branches: {l: {agents: [unsure], timeout: 0.1}}, aggregator: c,
        handoff_validation: true, fallback: skip_agent""",
        "c",
        unsure=unsure,
    )

    await desk.run()

    assert desk.context("c") == {}


async def test_a_branch_whose_input_cannot_be_made_is_an_orchestration_error(desk):
    desk.flow(
        """pattern: parallel, branches: {l: {agents: [a], input: '${input.x}'}, r: b},
        fallback: {orchestration_error: c}""",
        "a b c",
    )

    assert (await desk.run(input={})).result == {"l": "C", "r": "B"}


@pytest.mark.parametrize(("strategy", "merged"), [("vote", 1), ("first_success", 2)])
async def test_the_aggregator_gets_what_a_strategy_chose_as_merged(desk, strategy, merged):
    others = 1 if strategy == "vote" else hang
    desk.flow(
        f"pattern: parallel, branches: {{a: a, b: b, c: c}}, merge_strategy: {strategy}, "
        "aggregator: end",
        "end",
        a=others,
        b=2,
        c=others,
    )

    await desk.run()

    assert desk.context("end")["merged"] == merged


async def test_each_branch_can_wait_for_a_person_on_its_own(desk):
    desk.flow("pattern: parallel, branches: {l: x, r: [b, y]}", "b", x=gated(1), y=gated(2))

    both = await desk.run()
    one = await desk.approve(both)
    done = await desk.approve(one)

    assert [len(each.approvals) for each in (both, one, done)] == [2, 1, 0]
    assert (done.result, desk.calls) == ({"l": 1, "r": 2}, ["b"])


async def test_a_branch_may_be_a_workflow(runtime):
    once = covey.agent(lambda: "ran", name="once")
    flow = covey.Parallel("flow", branches={"inner": {"pattern": "loop", "agents": ["once"]}})

    assert (await runtime(flow, once).run("flow")).result == {"inner": "ran"}
