import pytest

import covey
from covey.bus import Feedback, Reject
from tests.workflows.patterns.supervisor.team import Team, statuses, subtask


async def test_the_report_and_the_messages_tell_the_whole_run(runtime):
    team = Team([subtask("a")], verdicts={"a": ["REVISE", "APPROVE"]})
    made = runtime(team.supervisor())

    outcome = await made.run("boss", "Task.", correlation_id="order-7")

    assert {key: value for key, value in outcome.result.items() if key != "subtasks"} == {
        "task": "Task.",
        "answer": "42",
        "approved": True,
        "quality_score": 0.6,
        "review_justification": "Why.",
        "result": {"a": "a2"},
        "subtask_count": 1,
        "correlation_id": "order-7",
    }
    messages = await made.bus.messages(outcome.run)
    attempt = ["TaskAssign boss worker", "Result worker boss"]
    attempt += ["TaskAssign boss critic", "Feedback critic boss"]
    assert [f"{each.type} {each.sender} {each.recipient}" for each in messages] == [
        *("TaskAssign boss planner", "Result planner boss"),
        *attempt * 2,
        *("TaskAssign boss reviewer", "Approve reviewer boss"),
    ]
    assert {each.correlation_id for each in messages} == {"order-7"}
    assert [m.verdict for m in messages if isinstance(m, Feedback)] == ["REVISE", "APPROVE"]


@pytest.mark.parametrize(
    ("reviewer_approves", "verdict", "why"),
    [(False, "APPROVE", "Why."), (True, "REJECT", "No subtask completed")],
)
async def test_a_rejection_keeps_the_report(runtime, reviewer_approves, verdict, why):
    team = Team([subtask("a")], verdicts={"a": [verdict]}, reviews=[reviewer_approves])
    made = runtime(team.supervisor())

    outcome = await made.run("boss", "Task.")

    assert (outcome.status, outcome.result["approved"]) == ("rejected", False)
    (message,) = await made.bus.messages(outcome.run, type=Reject)
    assert why in message.justification == outcome.result["review_justification"]


async def test_after_an_outage_a_resume_mends_the_subtasks_and_reviews_them_afresh(runtime):
    async def work(id, ctx):
        if team.worked == ["a", "b"]:
            raise RuntimeError("down")

    plan = [subtask("a"), subtask("b", "a"), subtask("c", "b")]
    team = Team(plan, work=work, reviews=[RuntimeError("down"), True])
    made = runtime(team.supervisor())

    failed = await made.run("boss", "Task.")
    mended = await made.resume(failed.run)

    assert (failed.status, failed.result) == ("failed", {"a": None})
    assert (set(statuses(mended).values()), mended.detours) == ({"completed"}, [])
    assert team.worked == ["a", "b", "b", "c"]


@pytest.mark.parametrize("down", ["worker", "critic"])
async def test_an_outage_below_the_reviewer_is_no_rejection(runtime, down):
    async def work(id, ctx):
        if down == "worker" and len(team.worked) == 1:
            raise covey.ModelError("overloaded")

    verdicts = {"a": [covey.ModelError("overloaded")] if down == "critic" else ["APPROVE"]}
    team = Team([subtask("a")], work=work, verdicts=verdicts, reviews=[False, True])
    made = runtime(team.supervisor())

    failed = await made.run("boss", "Task.")
    verdicts["a"] = ["APPROVE"]

    assert (failed.status, failed.error.kind, statuses(failed)) == (
        "failed",
        "model",
        {"a": "failed"},
    )
    assert (await made.resume(failed.run)).status == "completed"
    assert len(team.worked) == (2 if down == "worker" else 1)


async def test_what_it_remembers_goes_with_a_rejection_or_a_purge(runtime):
    made = runtime(Team([subtask("a")], reviews=[False, True]).supervisor())
    await made.memory("u").put("r1/mine", "stays")
    for run in ("r0", "r1", "r10"):
        await made.run("boss", "Task.", id=run, user="u")

    await made.purge("r1")

    assert await made.memory("u").keys() == ["r1/mine", "run:r10/boss/a"]


async def test_a_resume_asks_again_for_a_review_that_was_unusable(runtime):
    team = Team([subtask("a")], reviews=["perhaps", True])
    made = runtime(team.supervisor())

    failed = await made.run("boss", "Task.")

    assert (failed.error.kind, (await made.resume(failed.run)).status) == ("output", "completed")


async def test_it_replays_forks_and_nests(runtime):
    team = Team(
        [subtask("a"), subtask("b"), subtask("c", "a", "b")],
        verdicts={"b": ["REVISE"] * 2 + ["APPROVE"]},
    )
    first = covey.agent(lambda task: "earlier", name="first")
    made = runtime(covey.Sequential("outer", agents=[first, team.supervisor()]))
    outcome = await made.run("outer", "Task.")
    assert team.calls["worker"][0].context == {"first": "earlier"}

    fork = await made.fork(outcome.run, "boss/c")

    assert (team.worked.count("b"), team.worked.count("c")) == (3, 2)
    assert fork.result["result"] == outcome.result["result"] | {"c": "c2"}
    team.calls["worker"].clear()
    assert (await made.replay(outcome.run)).differences == []
