import asyncio
import os
import signal
import subprocess
import sys

import pytest

import covey
from tests.support import ROOT, until
from tests.workflows.patterns.supervisor.team import SCORES, Team, statuses, subtask


async def test_a_subtask_starts_as_soon_as_its_own_dependencies_are_done(runtime):
    async def work(id, ctx):
        if id == "slow":  # It ends only once a subtask of the next level has begun.
            await until(lambda: "next" in team.worked)
        return id.upper()

    plan = [subtask("last", "slow", "next"), subtask("next", "quick")]
    team = Team([*plan, subtask("slow"), subtask("quick")], work=work)

    await runtime(team.supervisor()).run("boss", "Task.", input=7)

    given = dict(zip(team.worked, team.calls["worker"], strict=True))
    assert team.worked == ["slow", "quick", "next", "last"]
    assert given["next"] == covey.Task("Do next.", 7, context={"quick": "QUICK"})
    assert given["last"].context == {"slow": "SLOW", "next": "NEXT"}


async def test_no_more_run_at_once_than_the_concurrency(runtime):
    running, counts = set(), []

    async def work(id, ctx):
        running.add(id)
        await asyncio.sleep(0.02)
        counts.append(len(running))
        running.remove(id)

    team = Team([subtask(f"s{n}") for n in range(6)], work=work)

    await runtime(team.supervisor(concurrency=2)).run("boss", "Task.")

    assert (len(counts), max(counts) <= 2) == (6, True)


async def test_a_revision_gets_the_feedback_and_its_last_result(runtime):
    team = Team([subtask("a")], verdicts={"a": ["REVISE", "revise", "APPROVE"]})

    outcome = await runtime(team.supervisor()).run("boss", "Task.")

    last = team.calls["worker"][-1]
    assert last.prompt == "Do a.\n\nYour last result, a, needs revising: note 2"
    assert (last.context, outcome.result["result"]) == ({"a": "a2"}, {"a": "a3"})
    assert outcome.result["subtasks"]["a"] == {
        "description": "Do a.",
        "agent": "worker",
        "depends_on": [],
        "status": "completed",
        "attempts": 3,
        "scores": SCORES,
        "reason": None,
    }


@pytest.mark.parametrize(
    ("verdict", "attempts", "reason"),
    [
        ("REVISE", 4, "it still needs revising after attempt 4: note 4"),
        ("REJECT", 1, "the critic rejected it: note 1"),
        ("MAYBE", 1, 'it could not be checked: "critic" gave no usable critique: verdict'),
        (RuntimeError("down"), 1, "it could not be checked: RuntimeError: down"),
    ],
)
async def test_a_failed_subtask_skips_its_dependants_and_no_other(
    runtime, verdict, attempts, reason
):
    plan = [subtask("a"), subtask("b", "a"), subtask("c", "b"), subtask("d")]
    team = Team(plan, verdicts={"a": [verdict]})

    outcome = await runtime(team.supervisor()).run("boss", "Task.")

    assert statuses(outcome) == {"a": "failed", "b": "skipped", "c": "skipped", "d": "completed"}
    assert (team.worked.count("a"), outcome.result["result"]) == (attempts, {"d": "d1"})
    seen = team.calls["reviewer"][0].input["subtasks"]["a"]
    assert (seen["reason"].startswith(reason), seen["result"]) == (True, f"a{attempts}")
    assert [each.action for each in outcome.detours] == ["failed", "skipped", "skipped"]


async def failing(id, ctx):
    if id == "a":
        raise RuntimeError("broken")
    return id


@pytest.mark.parametrize(
    ("fallback", "status"), [("fail", "failed"), ("skip_agent", "skipped"), ("spare", "completed")]
)
async def test_a_workers_error_meets_the_workflows_fallback(runtime, fallback, status):
    team = Team([subtask("a"), subtask("b")], work=failing)
    spare = covey.agent(lambda task: "stand-in", name="spare")

    outcome = await runtime(team.supervisor(fallback=fallback), spare).run("boss", "Task.")

    assert statuses(outcome) == {"a": status, "b": "completed"}


async def test_a_subtask_that_waits_for_a_person_holds_up_only_its_dependants(runtime):
    async def work(id, ctx):
        return id == "a" and (await ctx.approve("May I?")).approved

    team = Team([subtask("a"), subtask("b", "a"), subtask("c")], work=work)
    made = runtime(team.supervisor())

    waiting = await made.run("boss", "Task.")
    assert (waiting.status, team.worked) == ("waiting", ["a", "c"])

    done = await made.approve(waiting.approvals[0].id)
    assert (done.status, team.worked) == ("completed", ["a", "c", "a", "b"])


@pytest.mark.parametrize(
    ("keys", "policy", "found"),
    [({}, {}, ["a1"]), ({"remember": False}, {}, []), ({}, {"deny": ["memory_*"]}, [])],
)
async def test_approved_results_are_remembered_for_their_user(runtime, keys, policy, found):
    team = Team([subtask("a"), subtask("b")], verdicts={"b": ["REJECT"]})
    made = runtime(team.supervisor(**keys), policy=policy, memory={"embedder": "tfidf"})

    outcome = await made.run("boss", "Task.", user="u")

    assert outcome.status == "completed"
    assert [each.value["result"] for each in await made.memory("u").search("a1")] == found


KILLED_IN_A_REVISION = """
import os, signal, sys, covey
from tests.workflows.patterns.supervisor.team import Team, subtask

async def work(id, ctx):
    print(ctx.key, flush=True)
    if "revision-2" in ctx.key and sys.argv[1:]:
        os.kill(os.getpid(), signal.SIGKILL)
    return id

plan = [subtask("a"), subtask("b", "a"), subtask("c", "b")]
team = Team(plan, verdicts={"b": ["REVISE", "REVISE", "APPROVE"]}, work=work)
with covey.Runtime([team.supervisor()], journal="journal.db") as runtime:
    print(runtime.run_sync("boss", "Task.", id="r").status)
print({role: len(tasks) for role, tasks in team.calls.items()})
"""


async def test_a_run_that_is_killed_in_a_revision_repeats_nothing_that_was_finished(runtime):
    def process(*words):
        command = [sys.executable, "-c", KILLED_IN_A_REVISION, *words]
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.run(command, capture_output=True, text=True, env=env)

    killed, resumed = process("die"), process()

    assert (killed.returncode, len(killed.stdout.split())) == (-signal.SIGKILL, 4)
    assert resumed.stdout.splitlines() == [
        "r/boss/b.revision-2",
        "r/boss/c",
        "completed",
        "{'planner': 0, 'worker': 2, 'critic': 2, 'reviewer': 1}",
    ]
    assigned = await runtime().bus.messages("r", recipient="worker")
    assert [f"{each.subtask}{each.attempt}" for each in assigned] == ["a1", "b1", "b2", "b3", "c1"]
