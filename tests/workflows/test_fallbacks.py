import pytest

import covey
from covey.testing import ScriptedModel
from tests.workflows.desk import detours, fail, gated, hang, in_turn

KINDS = "fallback: {agent_timeout: t, agent_error: e, orchestration_error: o}"


@pytest.mark.parametrize(
    ("step", "stand_in"),
    [
        ("{name: x, agent: slow, timeout: 0.05}", "T"),
        ("{name: x, agent: bad}", "E"),
        ("{name: x, agent: bad, prompt: '${input.nothing}'}", "O"),
    ],
)
async def test_each_kind_of_trouble_has_its_own_fallback(desk, step, stand_in):
    desk.flow(f"agents: [{step}, end], {KINDS}", "t e o end", slow=hang, bad=fail)

    assert (await desk.run(input={})).result == "END"
    assert desk.context("end") == {"x": stand_in}


async def test_a_stand_in_gets_the_steps_task_and_the_failure(desk):
    desk.flow("agents: [a, {agent: bad, prompt: Own.}], fallback: backup", "a backup", bad=fail)

    await desk.run(input=1)

    failure = {"step": "bad", "kind": "error", "message": "down"}
    assert desk.tasks["backup"] == [covey.Task("Own.", 1, context={"a": "A", "failure": failure})]


async def test_a_skipped_step_has_no_result_and_shows_in_the_json(desk):
    desk.flow("agents: [a, bad], fallback: skip_agent", "a", bad=fail)

    shown = (await desk.run()).to_json()

    assert shown["result"] == "A"
    assert shown["detours"] == [
        {"step": "flow/bad", "action": "skipped", "reason": "down", "to": None}
    ]


@pytest.mark.parametrize(
    ("answer", "data", "context"),
    [
        (fail, {"score": 1}, {"x": {"score": 1}}),
        (fail, None, {}),
        ({"status": "FAILED"}, None, {"x": {"status": "FAILED"}}),
    ],
)
async def test_a_reviewer_gives_a_result_or_accepts_what_there_is(desk, answer, data, context):
    keys = "agents: [x, end], handoff_validation: true, fallback: manual_review"
    desk.flow(keys, "end", {"yes": True}, x=answer)

    waiting = await desk.run()
    await desk.approve(waiting, data=data)

    assert [each.step for each in waiting.approvals] == ["flow/x.manual_review"]
    assert (desk.context("end"), desk.calls) == (context, ["x", "end"])


async def test_a_refusal_is_neither_retried_nor_replaced(desk):
    keys = "agents: [a, x], fallback: backup, retry_policy: {initial_delay: 0}"
    desk.flow(keys, "a backup", x=gated(1))

    outcome = await desk.reject(await desk.run())

    assert (outcome.status, outcome.result, desk.calls) == ("rejected", {"a": "A"}, ["a"])


async def test_manual_review_can_be_a_step_and_its_answer_is_not_doubted(desk):
    desk.flow("agents: [a, manual_review], handoff_validation: true", "a", {"yes": True})

    waiting = await desk.run(input=1)

    assert waiting.approvals[0].data == {"input": 1, "results": {"a": "A"}}
    assert (await desk.approve(waiting, data={"status": "FAILED"})).result == {"status": "FAILED"}


async def test_an_agent_called_manual_review_takes_the_persons_place_once(desk):
    keys = "agents: [bad], fallback: escalate, escalation_path: [manual_review]"
    desk.flow(keys, bad=fail, manual_review=fail)

    assert ((await desk.run()).status, desk.calls) == ("failed", ["bad", "manual_review"])


async def test_escalation_climbs_past_failure_and_doubt_and_ends_with_a_person(desk):
    keys = "agents: [bad], fallback: escalate, escalation_path: [one, two]"
    desk.flow(keys, bad=fail, one=fail, two={"confidence": 0.1})

    waiting = await desk.run()

    assert detours(waiting) == [
        ("flow/bad", "escalated", "down", "one"),
        ("flow/bad", "escalated", "down", "two"),
        ("flow/bad", "manual_review", '"two": its confidence of 0.1 is below 0.7', None),
    ]
    assert (await desk.approve(waiting)).result == {"confidence": 0.1}


async def test_a_failure_that_a_fallback_handled_stays_on_a_resume(desk):
    desk.flow(
        "agents: [{agent: x, timeout: 0.05}, y], fallback: {agent_timeout: backup}",
        x=in_turn(hang, "mended"),
        backup=in_turn(fail, "BACKUP"),
        y=in_turn(fail, "Y"),
    )

    done = await desk.resume(await desk.resume(await desk.run()))

    assert desk.calls == ["x", "backup", "backup", "y", "y"]
    assert (done.result, len(done.detours)) == ("Y", 1)


async def test_the_workflows_timeout_falls_back_with_the_results_so_far(desk):
    desk.flow("agents: [a, slow], timeout: 0.1, fallback: manual_review", "a", slow=hang)

    waiting = await desk.run()
    done = await desk.approve(waiting, data="by hand")

    assert waiting.approvals[0].data["results"] == {"a": "A"}
    assert detours(done) == [
        ("flow/flow", "manual_review", '"flow" reached its timeout of 0.1 s', None)
    ]
    assert (done.result, desk.calls) == ("by hand", ["a", "slow"])


async def test_timeouts_that_a_fan_out_combines_are_not_taken_for_its_own(runtime):
    slow = covey.agent(hang, name="slow", limits={"timeout": 0.05})
    fallback = {"orchestration_error": "backup"}
    fan_out = covey.FanOut("w", agents=[slow], timeout=60, fallback=fallback)
    outcome = await runtime(fan_out, covey.agent(lambda task: "B", name="backup")).run("w")
    assert (outcome.status, outcome.error.kind) == ("failed", "timeout")


async def test_a_branch_whose_step_timed_out_replays_the_same(runtime):
    slow, late = (covey.agent(hang, name=n, limits={"timeout": 0.05}) for n in ("slow", "late"))
    branches = {"a": ["slow"], "b": ["ok"]}
    parallel = covey.Parallel(
        "w", branches=branches, fallback={"agent_timeout": "late"}, continue_on_error=True
    )
    rt = runtime(parallel, slow, late, covey.agent(lambda task: "OK", name="ok"))
    assert (await rt.replay((await rt.run("w")).run)).differences == []


async def test_a_steps_timeout_is_not_taken_for_the_workflows(desk):
    keys = "agents: [{agent: slow, timeout: 0.05}], timeout: 60, fallback: {orchestration_error: o}"
    desk.flow(keys, "o", slow=hang)

    assert (await desk.run()).error.message == '"slow" reached its timeout of 0.05 s'


async def test_the_workflow_itself_cannot_be_skipped(desk):
    desk.flow("agents: [slow], timeout: 0.05, fallback: skip_agent", slow=hang)

    assert (await desk.run()).error.message == '"flow" reached its timeout of 0.05 s'


@pytest.mark.parametrize("timeout", ["", ", timeout: 60"])
@pytest.mark.parametrize(
    "keys",
    [
        "pattern: conditional, routing_rules: [{condition: 'false', agents: [a]}]",
        "pattern: fan_out, agents: [a, b], fan_in: consensus",
        "pattern: loop, agents: [a], until: a.nothing, result: a",
    ],
)
async def test_a_fault_of_the_pattern_is_an_orchestration_error(desk, keys, timeout):
    desk.flow(f"{keys}, {KINDS}{timeout}", "a b t e o")

    assert (await desk.run()).result == "O"


async def test_a_spent_budget_triggers_no_retry_and_no_fallback(desk):
    desk.flow(
        "agents: [m], fallback: backup, retry_policy: {initial_delay: 0}",
        "backup",
        {"model": ScriptedModel(["fine"])},
        m=covey.ModelAgent("m"),
    )

    stopped = await desk.runtime.run("flow", "Go.", budget={"tokens": 1})

    assert (stopped.error.kind, stopped.detours, desk.calls) == ("budget", [], [])
    assert (await desk.resume(stopped, budget={"tokens": 100_000})).result == "fine"


async def test_a_nested_workflows_own_fault_is_a_failed_step_to_the_one_around_it(desk):
    inner = "{name: inner, pattern: fan_out, agents: [a, b], fan_in: consensus}"
    desk.flow(f"agents: [{inner}, end], timeout: 60, {KINDS}", "a b t e o end")

    assert (await desk.run()).result == "END"
    assert desk.context("end") == {"inner": "O"}
