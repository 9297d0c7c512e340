import asyncio
import itertools
import subprocess
import sys

import pytest

import covey
from covey import aps
from covey.reports.audit import trail
from covey.testing import ScriptedModel, call
from tests.support import collect, until
from tests.support.servers import sql, until_ownerless

pytestmark = pytest.mark.both_stores


@pytest.fixture(params=[None, "a passphrase of some length"], ids=["plain", "encrypted"])
def board(runtime, request, clock):
    return runtime(journal_key=request.param, clock=clock).blackboard("b")


def acting(name, work):
    """An agent that does `work(board)` on the board that its prompt names."""

    async def act(task, ctx):
        return await work(ctx.blackboard.shared(task.prompt) if task.prompt else ctx.blackboard)

    return covey.agent(act, name=name)


async def test_keys_have_versions_that_never_recur(board):
    assert (await board.read("k"), await board.get("k", "none")) == (None, "none")
    assert [await board.write("k", value) for value in ("a", {"b": [1]}, None)] == [1, 2, 3]
    assert ((entry := await board.read("k")).value, entry.version, entry.by) == (None, 3, None)

    assert (await board.delete("k"), await board.delete("k")) == (True, False)

    assert await board.write("k", "again", if_version=0) == 4


async def test_listing_and_clearing_go_by_prefix(board):
    for key in ("b:2", "a", "b:1", "b%", "B:3"):
        await board.write(key, key)

    assert [entry.value for entry in await board.list("b:")] == ["b:1", "b:2"]
    assert await board.clear("b:") == 2
    assert [entry.key for entry in await board.list()] == ["B:3", "a", "b%"]


async def test_an_expired_key_is_absent(board, clock):
    await board.write("short", 1, ttl=500)
    await board.write("long", 1, ttl=1000)
    clock.skip(500)

    assert [entry.key for entry in await board.list()] == ["long"]
    assert await board.write("short", 2, if_version=0) == 2


async def test_a_commit_changes_all_its_keys_or_none(board):
    await board.commit(await board.propose({"a": 1, "b": 1, "gone": 1}))
    first = await board.propose({"a": 2, "b": 2}, delete=["gone"])
    second = await board.propose({"b": 3, "c": 3})
    assert (await board.validate(second), await board.get("a")) == (True, 1)

    assert await board.commit(first) == {"a": 2, "b": 2}

    assert not await board.validate(second)
    with pytest.raises(covey.Conflict, match='"b" is at version 2, and not at version 1'):
        await board.commit(second)
    assert {entry.key: entry.value for entry in await board.list()} == {"a": 2, "b": 2}


async def test_a_proposal_can_rest_on_a_key_that_it_only_read(board):
    rate = await board.write("rate", 2)
    proposal = await board.propose({"total": 20}, versions={"rate": rate})
    await board.write("rate", 3)

    with pytest.raises(covey.Conflict, match="rate"):
        await board.commit(proposal)


@pytest.mark.parametrize(
    ("conflicts", "late", "winner"),
    [
        ("first_commit", "chief", "clerk"),
        ("last_write", "intern", "intern"),
        ("priority", "chief", "chief"),
        ("priority", "clerk2", "clerk"),
        ("priority", "intern", "clerk"),
    ],
)
async def test_conflicts_resolve_as_the_board_says(runtime, conflicts, late, winner):
    async def overtaken(task, ctx):
        proposal = await ctx.blackboard.propose({"k": late})
        await ctx.call(acting("clerk", lambda board: board.write("k", "clerk")))
        try:
            await ctx.blackboard.commit(proposal)
        except covey.Conflict as conflict:
            assert "written by clerk" in str(conflict)  # noqa: PT017
        return await ctx.blackboard.get("k")

    settings = {"conflicts": conflicts, "priorities": {"chief": 9, "clerk*": 5}}
    made = runtime(covey.agent(overtaken, name=late), blackboards={"run": settings})

    assert (await made.run(late)).result == winner


async def test_if_version_is_strict_on_any_board(runtime):
    board = runtime(blackboards={"b": {"conflicts": "last_write"}}).blackboard("b")
    await board.write("k", 1)

    with pytest.raises(covey.Conflict):
        await board.write("k", 2, if_version=0)
    with pytest.raises(covey.Conflict):
        await board.delete("k", if_version=7)


async def test_each_run_has_its_own_board_and_shares_those_with_names(runtime):
    made = runtime(acting("count", lambda board: board.update("n", lambda n: n + 1, default=0)))

    runs = {"r0": "", "r1": "", "r2": "b", "r3": "b"}

    results = [(await made.run("count", name, id=id)).result for id, name in runs.items()]

    assert results == [1, 1, 1, 2]
    assert (await made.blackboard("run:r0").read("n")).by == "count"
    await made.purge("r0", "r2")
    assert await made.blackboards() == {"b": 1, "run:r1": 1}


COUNTER = """
import asyncio, sys, covey

@covey.agent
async def count(task, ctx):
    await add(ctx.blackboard.shared("b"))

async def add(board):
    await board.wait("go")
    for _ in range(500):
        await board.update("n", lambda n: n + 1, default=0)

async def main():
    async with covey.Runtime([count], journal="${TEST_JOURNAL}", lease=1) as runtime:
        await runtime.blackboard("b").write(f"ready:{sys.argv[1]}", True)
        if int(sys.argv[1]) % 2:
            (await runtime.run("count")).check()
        else:
            await add(runtime.blackboard("b"))

asyncio.run(main())
"""


@pytest.mark.slow
async def test_eight_processes_lose_no_increment(runtime):
    board = runtime().blackboard("b")
    processes = [subprocess.Popen([sys.executable, "-c", COUNTER, str(n)]) for n in range(8)]
    try:
        for n in range(8):
            await board.wait(f"ready:{n}")
    finally:
        await board.write("go", True)
        codes = [process.wait() for process in processes]

    entry = await board.read("n")
    assert (codes, entry.value, entry.version) == ([0] * 8, 4000, 4000)


KILLED_AFTER_THE_COMMIT = """
import os, sys, covey

@covey.agent
async def count(task, ctx):
    return await ctx.blackboard.update("n", lambda n: n + 1, default=0)

async def die(call, proceed):
    result = await proceed(call)
    return os._exit(9) if call.name == "blackboard_update" and sys.argv[1:] else result

with covey.Runtime([count], journal="${TEST_JOURNAL}", lease=1, middleware=[die]) as runtime:
    print(runtime.run_sync("count", id="r").result)
"""


@pytest.mark.slow
async def test_a_change_is_not_made_again_after_a_crash(runtime, journal):
    command = [sys.executable, "-c", KILLED_AFTER_THE_COMMIT]
    assert subprocess.run([*command, "die"]).returncode == 9
    await until_ownerless(runtime())
    board = runtime().blackboard("run:r")
    assert await board.get("n") == 1

    assert subprocess.run(command, capture_output=True, text=True).stdout == "1\n"

    assert (await board.read("n")).version == 1
    assert sql(journal, "SELECT * FROM receipts") == []


async def test_a_resume_sees_what_it_read_before(runtime):
    @covey.agent
    async def quote(task, ctx):
        price = await ctx.blackboard.shared("b").get("price")
        await ctx.approve(f"Sell at {price}?")
        return price, await ctx.blackboard.shared("b").get("price")

    made = runtime(quote)
    await made.blackboard("b").write("price", 1)
    waiting = await made.run("quote")
    await made.blackboard("b").write("price", 2)

    assert (await made.approve(waiting.approvals[0].id)).result == [1, 2]


async def test_a_fork_has_the_board_as_it_was_and_a_replay_changes_none(runtime):
    @covey.agent
    async def before(task, ctx):
        await ctx.blackboard.commit(await ctx.blackboard.propose({"a": 1, "b": 1}))
        await ctx.blackboard.update("a", lambda n: n + 1)
        await ctx.blackboard.delete("b")

    @covey.agent
    async def after(task, ctx):
        seen = {entry.key: [entry.value, entry.version] for entry in await ctx.blackboard.list()}
        await ctx.blackboard.shared("b").update("runs", lambda n: n + 1, default=0)
        return seen | {"b": await ctx.blackboard.write("b", "later")}

    made = runtime(covey.Sequential("both", agents=[before, after]))
    first = await made.run("both")

    fork = await made.fork(first.run, "after")
    again = await made.fork(fork.run, "after")

    assert first.result == fork.result == again.result == {"a": [2, 2], "b": 2}
    assert (await made.replay(first.run)).differences == []
    assert await made.blackboard("b").get("runs") == 3


async def test_a_pause_holds_writes_of_every_runtime_and_no_read(runtime):
    made, other = runtime(acting("w", lambda board: board.write("k", "new"))), runtime()
    board = other.blackboard("b")
    await board.write("k", "old")
    await board.pause()

    gave_up = await made.run("w", "b", limits={"call_timeout": 0.05})
    writing = await made.start("w", "b")

    assert (gave_up.error.kind, (await board.controls()).paused) == ("paused", True)
    assert await made.blackboard("b").get("k") == "old"
    await board.resume()
    assert ((await writing).result, (await made.resume(gave_up.run)).result) == (2, 3)


@pytest.mark.parametrize("set_by", ["settings", "call"])
async def test_a_throttle_spaces_the_writes_of_all(runtime, set_by):
    settings = {"blackboards": {"b": {"throttle": 0.05}}} if set_by == "settings" else {}
    boards = [runtime(**settings).blackboard("b") for _ in range(2)]
    if set_by == "call":
        await boards[0].throttle(0.05)

    await asyncio.gather(*(boards[n % 2].write(str(n), n) for n in range(4)))

    times = sorted(entry.at for entry in await boards[1].list())
    assert [b - a > 0.0499 for a, b in itertools.pairwise(times)] == [True] * 3
    assert (await boards[1].controls()).throttle == 0.05


async def test_waiting_holds_no_slot_and_ends_with_the_write(runtime):
    async def write(board):
        await until(lambda: any("/waiter/" in each.step for each in started))
        await board.write("k", "old")
        await board.write("k", "new")

    waiter = acting("waiter", lambda board: board.wait("k", after=1))
    both = covey.FanOut("both", agents=[waiter, acting("writer", write)])

    rt = runtime(both, limits={"concurrency": 1})
    started = collect(rt, covey.events.StepStarted)

    outcome = await rt.run("both")

    assert outcome.result["waiter"]["value"] == "new"


async def test_a_wait_ends_when_another_runtime_writes_or_in_time(runtime):
    made = runtime(acting("waiter", lambda board: board.wait("k")))
    running = await made.start("waiter", id="r")

    with pytest.raises(covey.StepError, match='nobody wrote "k"'):
        await made.blackboard("run:r").wait("k", timeout=0.3)
    await runtime().blackboard("run:r").write("k", "from outside")

    assert (await running).result["value"] == "from outside"


async def test_a_run_parks_while_its_waiters_hang_on_an_approval(runtime):
    @covey.agent
    async def writer(task, ctx):
        await ctx.approve("Publish?")
        await ctx.blackboard.write("k", "yes")

    waiters = [acting(f"w{n}", lambda board: board.wait("k")) for n in range(20)]
    made = runtime(covey.FanOut("all", agents=[*waiters, writer], concurrency=50))

    waiting = await made.run("all")
    done = await made.approve(waiting.approvals[0].id)

    assert (waiting.status, done.result["w19"]["value"]) == ("waiting", "yes")


async def test_cancelling_ends_a_wait(runtime):
    made, events = runtime(acting("waiter", lambda board: board.wait("k"))), []
    made.subscribe(events.append)
    running = await made.start("waiter")
    await until(lambda: any(getattr(each, "name", "") == "blackboard_wait" for each in events))

    await made.cancel(running.id)

    assert (await running).status == "cancelled"


ACCESS = {"seer": {"write": ["seer:*"], "read": "public:"}, "master": {"write": "*"}}
WAYS = {
    "read": lambda board: board.get("wolf:k"),
    "wait": lambda board: board.wait("wolf:k"),
    "write": lambda board: board.write("public:k", 0),
    "delete": lambda board: board.delete("public:k"),
    "clear": lambda board: board.clear("se"),
    "update": lambda board: board.update("wolf:k", print),
    "probe": lambda board: board.propose({"seer:k": 0}, versions={"wolf:k": 1}),
    "pause": lambda board: board.pause(),
}


@pytest.mark.parametrize("way", WAYS)
async def test_an_agent_stays_in_its_namespaces(runtime, way):
    made = runtime(acting("seer", WAYS[way]), blackboards={"b": {"access": ACCESS}})
    board = made.blackboard("b")
    await board.commit(await board.propose({"wolf:k": "secret", "public:k": 1, "seer:k": 1}))
    before = await board.list()

    outcome = await made.run("seer", "b")

    *_, decision = (
        e for x in trail(await made.events(outcome.run)) if "rule" in (e := x.to_json())
    )
    assert (decision["verdict"], decision["rule"]) == ("deny", "blackboard access")
    assert (outcome.status, await board.list()) == ("rejected", before)


async def test_a_list_shows_what_access_and_a_delegation_chain_both_allow(runtime):
    async def keys(board):
        return [entry.key for entry in await board.list()]

    root, agents = aps.key_pair(), [acting(name, keys) for name in ("seer", "master", "other")]
    guardian = {"aps": {"keys": {"root": root.public}, "roots": ["root"]}}
    made = runtime(*agents, blackboards={"b": {"access": ACCESS}}, guardian=guardian)
    for key in ("wolf:k", "public:k", "seer:k"):
        await made.blackboard("b").write(key, 1)

    async def seen():
        return [(await made.run(agent, "b")).result for agent in agents]

    assert await seen() == [["public:k", "seer:k"], ["public:k", "seer:k", "wolf:k"], []]
    link = {"delegator": "root", "scope": ["wolf:read", "seer:read"], "current_depth": 1}
    for name in ("seer", "master"):
        await made.trust(aps.sign(link | {"delegatee": name, "max_depth": 2}, root.private))
    assert await seen() == [["seer:k"], ["seer:k", "wolf:k"], []]


@pytest.mark.parametrize(
    ("rule", "way"), [("write", "update"), ("read", "update"), ("write", "pause"), ("read", "wait")]
)
async def test_a_rule_covers_every_way_of_reading_or_writing(runtime, rule, way):
    made = runtime(acting("a", WAYS[way]), policy={"deny": [f"blackboard_{rule}"]})

    assert (await made.run("a")).status == "rejected"


async def test_an_update_keeps_the_expiry_and_a_write_does_not(board):
    await board.write("k", 1, ttl=1000)
    expiry = (await board.read("k")).expires_at

    await board.update("k", lambda n: n + 1)
    assert (await board.read("k")).expires_at == expiry
    await board.write("k", 1)
    assert (await board.read("k")).expires_at is None


async def test_named_updates_are_not_taken_for_one_another_on_a_resume(runtime):
    orders = [[100], [1, 100]]

    @covey.agent
    async def add(task, ctx):
        for n in orders.pop(0):
            await ctx.blackboard.update("k", lambda v, n=n: v + n, default=0, name=f"add-{n}")
        assert not orders
        return await ctx.blackboard.get("k")

    made = runtime(add)

    assert (await made.resume((await made.run("add")).run)).result == 101


async def test_a_throttle_holds_a_write_no_longer_than_the_timeout(runtime):
    board = runtime(limits={"call_timeout": 0.05}).blackboard("b")
    await board.write("k", 1)
    await board.throttle(1000)

    with pytest.raises(covey.StepError, match="paused or throttled"):
        await board.write("k", 2)


async def test_a_model_uses_the_tools_on_the_boards_that_are_declared(runtime):
    model = ScriptedModel(
        [
            [call("blackboard_write", key="k", value={"n": 1}), call("blackboard_read", key="k")],
            call("blackboard_write", key="k", value=2, if_version=0),
            call("blackboard_commit", values={"k": 2}, versions={"k": 5}, dry_run=True),
            call("blackboard_commit", values={"j": 2}, versions={"k": 1}, delete=["k"]),
            [call("blackboard_list"), call("blackboard_wait", key="k", timeout=0.01)],
            [call("blackboard_read", key="k", board=name) for name in ("open", "private")],
            "Done.",
        ]
    )
    agent = covey.ModelAgent("m", tools=["blackboard_*"], model=model)
    made = runtime(agent, blackboards={"open": {}})
    await made.blackboard("private").write("k", "another user's")

    await made.run("m")

    results = [each.text for each in model.requests[-1].messages if each.role == "tool"]
    assert results == [
        '{"version":1}',
        '{"key":"k","value":{"n":1},"version":1,"by":"m"}',
        'Error: "k" is at version 1, written by m, and not absent. Nothing was changed. '
        "Read it, and try again.",
        '{"valid":false}',
        '{"versions":{"j":1}}',
        '[{"key":"j","value":2,"version":1,"by":"m"}]',
        'Error: nobody wrote "k" to the blackboard within 0.01 s',
        '{"key":"k","version":0}',
        'Error: unknown board "private". Choose from: open, run.',
    ]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda board: board.write("", 1), "key: .*at least 1 character"),
        (lambda board: board.write(7, 1), "key: should be a valid string"),
        (lambda board: board.write("k", object()), "must be JSON"),
        (lambda board: board.write("k", "x" * 2**20), "over the limit of 1 MB"),
        (lambda board: board.write("k", 1, ttl=0), "ttl: should be greater than 0"),
        (lambda board: board.write("k", 1, ttl=1.8e12), "ttl: should be less"),
        (lambda board: board.throttle(float("inf")), "should be a number of seconds"),
        (lambda board: board.update("k", 5), "takes a function"),
        (lambda board: board.update("k", lambda _: object()), "must be JSON"),
        (lambda board: board.propose({"k": 1}, delete="k"), "both written and deleted"),
        (lambda board: board.commit({"k": 1}), "is not a proposal"),
        (lambda board: board.shared("a b").get("k"), "should be up to 100 letters"),
        (lambda board: board.shared("run:nobody").get("k"), 'unknown run "nobody"'),
    ],
)
async def test_mistakes_are_named_and_change_nothing(runtime, mistake, message):
    made = runtime()

    with pytest.raises(covey.ConfigError, match=message):
        await mistake(made.blackboard("b"))

    assert await made.blackboards() == {}


async def test_a_value_with_a_secret_comes_back_whole(runtime):
    board = runtime(secrets=["hunter2-hunter2"]).blackboard("b")

    await board.write("a", ["hunter2-hunter2"])
    await board.update("b", lambda _: "hunter2-hunter2")

    assert [entry.value for entry in await board.list()] == [["hunter2-hunter2"], "hunter2-hunter2"]
