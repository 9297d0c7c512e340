import asyncio
import json
import subprocess
import time

import pytest

import covey
from tests.support import COVEY, collect, until, write_files

pytestmark = pytest.mark.both_stores

HOUR = 3600


@covey.tool(read_only=True)
def ping():
    return time.time()


@covey.tool(read_only=True)
def pong():
    return time.time()


async def calls(task, ctx):
    """Calls each tool of its input, and says which ran."""
    ran = []
    for tool in task.input or ():
        try:
            ran.append(bool(await ctx.call_tool(tool)))
        except covey.Rejected:
            ran.append(False)
    return ran


@pytest.fixture
def limited(runtime, clock):
    def make(*limits, agents=()):
        usual = {"calls": 1, "seconds": HOUR, "then": "refuse"}
        policy = {"rate_limits": [usual | limit for limit in limits]}
        callers = [covey.agent(calls, name=name) for name in ("ann", "bob")]
        return runtime(*callers, *agents, tools=[ping, pong], policy=policy, clock=clock)

    return make


async def ran(team, agent, *tools):
    return (await team.run(agent, input=tools)).result


def rate_notes(events):
    notes = [each.data for each in events if isinstance(each, covey.events.Noted)]
    return [note for note in notes if note.get("rule", "").startswith("rate limit")]


async def test_a_call_over_the_limit_is_refused_and_recorded(limited):
    team = limited({"tool": "ping", "calls": 2})

    outcomes = [await team.call_tool("ping") for _ in range(3)]

    assert [each.status for each in outcomes] == ["completed", "completed", "rejected"]
    assert "ping is over its rate limit of 2 calls in 3600 s" in outcomes[2].error.message
    assert rate_notes(await team.events(outcomes[2].run)) == [
        {"verdict": "deny", "rule": "rate limit: 2 calls in 3600 s", "risk": "low"}
    ]


@pytest.mark.parametrize(
    ("limit", "ann", "bob"),
    [
        ({"tool": "ping"}, [True, False, True], [False, False, True]),
        ({"tool": "PING"}, [True, False, True], [False, False, True]),
        ({"tool": "p*"}, [True, False, False], [False, False, False]),
        ({"tool": "ping", "agent": "*"}, [True, False, True], [True, False, True]),
        ({"tool": "ping", "agent": "ann"}, [True, False, True], [True, True, True]),
    ],
    ids=str,
)
async def test_who_shares_a_count(limited, limit, ann, bob):
    team = limited(limit)

    assert await ran(team, "ann", "ping", "ping", "pong") == ann
    assert await ran(team, "bob", "ping", "ping", "pong") == bob


async def test_a_limit_on_agents_counts_their_calls_and_not_their_tools(limited):
    team = limited({"agent": "*"})

    assert await ran(team, "ann", "ping", "ping") == [True, True]
    assert [(await team.run(name)).status for name in ("ann", "bob")] == ["rejected", "completed"]


async def test_a_refused_call_counts_against_no_other_limit(limited):
    team = limited({"tool": "ping"}, {"tool": "*", "calls": 2})

    assert await ran(team, "ann", "ping", "ping", "pong", "pong") == [True, False, True, False]


async def test_a_limit_that_refuses_wins_over_one_that_waits(limited):
    team = limited({"tool": "ping", "then": "wait", "seconds": 2 * HOUR}, {"tool": "ping"})

    assert await ran(team, "ann", "ping", "ping") == [True, False]


async def test_there_is_room_again_after_the_window(limited, clock):
    team = limited({"tool": "ping"})
    assert await ran(team, "ann", "ping", "ping") == [True, False]

    clock.skip(HOUR)

    assert await ran(team, "ann", "ping", "ping") == [True, False]


async def test_calls_that_wait_all_run_and_none_too_early(limited, clock):
    times = []
    stamp = covey.tool(lambda: times.append(clock.now()), name="stamp", read_only=True)

    @covey.agent
    async def crowd(task, ctx):
        await asyncio.gather(*(ctx.call_tool(stamp) for _ in range(6)))

    team = limited({"tool": "stamp", "calls": 2, "then": "wait"}, agents=[crowd])
    began, notes = clock.now(), collect(team, covey.events.Noted)

    handle = await team.start("crowd")
    await until(lambda: len(times) >= 2 and len(times) + len(rate_notes(notes)) >= 6)
    assert len(times) == 2
    while len(times) < 6:
        await asyncio.sleep(0.005)
        clock.skip(HOUR / 10)

    assert (await handle).status == "completed"
    assert all(at >= began + number // 2 * HOUR for number, at in enumerate(sorted(times)))


async def test_a_waiting_call_holds_up_no_other_and_can_be_interrupted(limited):
    team, events = limited({"tool": "ping", "then": "wait"}), []
    team.subscribe(events.append)
    handle = await team.start("ann", input=["ping", "ping"])
    await until(lambda: rate_notes(events))

    assert await ran(team, "bob", "pong") == [True]
    team.interrupt()

    assert (await handle).status == "interrupted"
    assert [(note["verdict"], note["waited"]) for note in rate_notes(events)] == [("allow", True)]
    assert (await limited().resume(handle.id)).result == [True, True]


async def test_a_resume_counts_nothing_twice(limited):
    @covey.agent
    async def patient(task, ctx):
        await ctx.call_tool("ping")
        await ctx.approve("Go on?")
        return await calls(task, ctx)

    team = limited({"agent": "patient"}, {"tool": "ping", "calls": 2}, agents=[patient])
    waiting = await team.run("patient", input=["ping", "ping"])

    assert (await team.approve(waiting.approvals[0].id)).result == [True, False]


@pytest.mark.parametrize(
    ("limit", "problem"),
    [({}, "should name an agent"), ({"tool": "a", "calls": 0}, "calls")],
)
def test_mistakes_in_a_limit(limit, problem):
    with pytest.raises(covey.ConfigError, match=problem):
        covey.Runtime(policy={"rate_limits": [{"calls": 1} | limit]})


@pytest.mark.slow
def test_two_processes_share_one_count(tmp_path):
    files = {
        "covey.yaml": """
            policy:
              rate_limits: [{tool: ping, calls: 7, seconds: 3600, then: refuse}]
        """,
        "agents/caller.py": """
            import asyncio
            import covey

            @covey.tool
            def ping(): ...

            @covey.agent
            async def caller(task, ctx):
                calls = (ctx.call_tool(ping) for _ in range(6))
                return (await asyncio.gather(*calls, return_exceptions=True)).count(None)
        """,
    }
    command = [*COVEY, "-C", write_files(tmp_path, files), "run", "caller", "Go.", "--json"]

    both = [
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) for _ in "ab"
    ]

    assert sum(json.loads(each.communicate()[0])["result"] for each in both) == 7
