import pytest

import covey
from tests.workflows.desk import in_turn

LOOP = "pattern: loop, agents: [draft, critic], until: critic.ok"
NO, YES = {"ok": False}, {"ok": True}


async def test_each_round_sees_the_last_until_the_condition_holds(desk):
    desk.flow(f"{LOOP}, result: draft", draft=in_turn("v1", "v2"), critic=in_turn(NO, YES))

    outcome = await desk.run()

    assert (outcome.status, outcome.result) == ("completed", "v2")
    assert [task.context for task in desk.tasks["draft"]] == [{}, {"draft": "v1", "critic": NO}]


@pytest.mark.parametrize("more", ["", ", timeout: 60, fallback: manual_review"])
async def test_running_out_keeps_the_last_draft_and_ends_rejected(desk, more):
    desk.flow(f"{LOOP}, max_rounds: 2{more}", draft=in_turn("v1", "v2"), critic=NO)

    outcome = await desk.run()

    assert (outcome.status, outcome.result) == ("rejected", "v2")
    assert outcome.error.message == '"critic.ok" still does not hold after 2 rounds (max_rounds)'


async def test_a_step_that_is_skipped_loses_its_result_of_the_round_before(desk):
    desk.flow(
        "pattern: loop, agents: [a, b, c], max_rounds: 2, result: b,"
        " handoff_rules: {a_to_b: {skip_if: round == 2}}",
        "a b c",
    )

    outcome = await desk.run()

    assert (outcome.result, desk.context("c")) == (None, {"a": "A", "c": "C"})


async def test_leaving_an_inner_loop_does_not_end_the_outer_one(runtime):
    calls = []

    def step(name):
        return covey.agent(lambda: calls.append(name), name=name)

    inner = covey.Loop("inner", agents=[step("work")], until="round == 2", max_rounds=5)
    outer = covey.Loop("outer", agents=[inner], max_rounds=3)
    flow = covey.Sequential("flow", agents=[outer, step("after")])

    assert (await runtime(flow).run("flow")).status == "completed"
    assert calls == ["work"] * 6 + ["after"]
