import pytest

import covey
from covey.testing import ScriptedModel
from tests.workflows.patterns.supervisor.team import Team, subtask

GOOD = [subtask("a")]
FAULTS = {
    "cycle": ([subtask("a", "b"), subtask("b", "a")], "have a cycle: a -> b -> a"),
    "itself": ([subtask("a", "a")], "have a cycle: a -> a"),
    "agent": ([subtask("a", agent="wroker")], 'unknown agent "wroker". Did you mean "worker"?'),
    "a role": ([subtask("a", agent="critic")], 'unknown agent "critic"'),
    "dependency": ([subtask("a", "z")], 'depends on an unknown id "z"'),
    "twins": ([subtask("a.1"), subtask("a_1")], '2 subtasks have the id "a_1"'),
    "empty": ([], "It has 0 subtasks, and should have 1 to 20"),
    "long": ([subtask(f"s{n}") for n in range(21)], "It has 21 subtasks"),
    "prose": ("First, we think.", "gave no usable plan"),
    "form": ({"subtasks": [{"id": "a"}]}, "subtasks.0.description: is required"),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_faulty_plan_goes_back_with_the_reason(runtime, fault):
    plan, reason = FAULTS[fault]
    team = Team(plan, GOOD)

    outcome = await runtime(team.supervisor()).run("boss", "Task.")

    assert (outcome.status, team.worked) == ("completed", ["a"])
    assert reason in team.calls["planner"][1].prompt


async def test_the_third_faulty_plan_fails_the_run_and_a_resume_buys_three_more(runtime):
    team = Team(*[FAULTS["cycle"][0]] * 4, GOOD)
    made = runtime(team.supervisor())

    failed = await made.run("boss", "Task.")

    assert (failed.error.kind, len(team.calls["planner"]), team.worked) == ("plan", 3, [])
    assert (await made.resume(failed.run)).status == "completed"
    assert len(team.calls["planner"]) == 5


async def test_a_model_that_never_gives_json_has_three_attempts_too(runtime):
    planner = covey.ModelAgent("talker", model=ScriptedModel(lambda request: "Well."))
    made = runtime(Team().supervisor(planner=planner))

    outcome = await made.run("boss", "Task.")

    assert (outcome.error.kind, "in 3 attempts" in outcome.error.message) == ("plan", True)


async def test_any_registered_agent_is_offered_by_its_description(runtime):
    team = Team([subtask("a", agent="poet")])
    poet = covey.agent(lambda task: "A poem.", name="poet", description="Writes verse.")
    outer = covey.Sequential("outer", agents=["boss"])
    roles = [team.agent(name) for name in ("planner", "critic", "reviewer")]
    boss = team.supervisor(workers="*", planner="planner", critic="critic", reviewer="reviewer")
    made = runtime(boss, outer, poet, covey.Supervisor("other"), *roles)

    outcome = await made.run("outer", "Task.", input={"n": 1})

    assert team.calls["planner"][0].input == {
        "task": "Task.",
        "input": {"n": 1},
        "workers": {"poet": "Writes verse."},
        "max_subtasks": 20,
    }
    assert outcome.result["result"] == {"a": "A poem."}


async def test_a_gated_plan_waits_and_stays_the_same_when_an_agent_is_added(runtime):
    team = Team(GOOD)
    boss = team.supervisor(approval=True, workers="*")
    waiting = await runtime(boss, team.agent("worker")).run("boss", "Task.")
    (asked,) = waiting.approvals
    assert (asked.data["subtasks"][0]["id"], team.worked) == ("a", [])

    later = runtime(boss, team.agent("worker"), covey.agent(lambda task: "", name="newcomer"))

    assert (await later.approve(asked.id)).result["result"] == {"a": "a1"}
    assert len(team.calls["planner"]) == 1


async def test_a_person_can_refuse_a_plan_or_give_their_own(runtime):
    team = Team(GOOD)
    made = runtime(team.supervisor(approval=True))
    first, second = [(await made.run("boss", "Task.")).approvals[0].id for _ in range(2)]

    refused = await made.reject(first)
    (again,) = (await made.approve(second, data={"subtasks": [subtask("b", "b")]})).approvals
    await made.approve(again.id, data={"subtasks": [subtask("b")]})

    assert (refused.status, "cycle" in again.question, team.worked) == ("rejected", True, ["b"])


async def test_mistakes_are_found_before_anything_is_planned(runtime):
    team = Team(GOOD)

    with pytest.raises(covey.ConfigError, match='The built-in one is called "covey:coder"'):
        await runtime(team.supervisor(workers=["coder"])).run("boss", "Task.")
    with pytest.raises(covey.ConfigError, match="critic: should be an agent"):
        team.supervisor(critic="manual_review")
    assert (await runtime(team.supervisor()).run("boss")).error.kind == "input"
    nobody = await runtime(team.supervisor(workers="x*")).run("boss", "Task.")
    assert ("no agent matches" in nobody.error.message, team.calls["planner"]) == (True, [])
