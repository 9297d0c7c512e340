"""`runtime.trace` and `undo_trace`."""

import asyncio

import pytest

import covey
from covey.testing import call
from tests.support.mailroom import EVIL, FETCH, HOSTILE, PAGE, STEAL

pytestmark = pytest.mark.both_stores

BOB = "bob@corp.example"


@pytest.fixture
async def office(runtime, mail):
    """The page reaches a memory, from there a file, and from there a mail. Some work is clean."""
    put, get = call("memory_put", key="tip", value=HOSTILE), call("memory_get", key="tip")
    write, read = call("write", path="plan.md", content=HOSTILE), call("read", path="plan.md")
    other = call("fetch", url="https://other.example/")
    tools = ["memory_put", "memory_get", "read", "write"]
    agents = {
        "scout": (call("memory_put", key="own", value="clean"), FETCH, put),
        "planner": (get, write),
        "mailer": (call("send", to=BOB), read, STEAL),
        "bystander": (
            other,
            call("memory_put", key="news", value="x"),
            call("send", to="ann@x.example"),
        ),
    }
    made = runtime(
        *(mail.agent(name, *calls, tools=tools) for name, calls in agents.items()),
        policy={"allow": ["send", "write"]},
    )
    for name in agents:
        assert (await made.run(name, id=name, user="u1")).status == "completed"
    return made


def summary(found):
    effects = [(each.run, each.name) for each in found.effects]
    return [each.run for each in found.runs], effects, [each.key for each in found.memories]


ALL = ["scout", "planner", "mailer"], [("planner", "write"), ("mailer", "send")], ["tip"]


@pytest.mark.parametrize(
    "source", [PAGE, "news.example", "news.example/offer", f"{PAGE}/#top", "scout/scout/turn-2"]
)
async def test_a_source_is_followed_through_any_number_of_runs(office, source):
    assert summary(await office.trace(source)) == ALL


async def test_a_file_and_an_unknown_source(office):
    assert summary(await office.trace("./plan.md")) == (["mailer"], [("mailer", "send")], [])
    assert summary(await office.trace("https://news.example/other")) == ([], [], [])
    with pytest.raises(covey.ConfigError, match="nope"):
        await office.trace("scout/nope")


async def test_a_purged_run_hides_nothing_that_came_after_it(office):
    await office.purge("scout")
    assert summary(await office.trace(PAGE)) == (ALL[0][1:], *ALL[1:])


async def test_only_what_derives_from_the_source_is_undone_and_only_once(office, mail):
    found = await office.trace(PAGE)
    plan = await office.undo_trace(found, dry_run=True)
    assert [(e["name"], e["status"]) for e in plan] == [("send", "planned"), ("write", "no_undo")]
    assert mail.recalled == []

    await asyncio.gather(office.undo_trace(found), office.undo_trace(found))
    assert (mail.recalled, await office.memory("u1").keys()) == ([EVIL], ["news", "own"])
    assert (await office.undo_trace(found, dry_run=True))[0]["status"] == "undone"

    await office.undo("mailer")
    assert mail.recalled == [EVIL, BOB]


async def test_an_effect_that_was_undone_with_its_run_is_not_undone_again(office, mail):
    await office.undo("mailer")
    await office.undo_trace(await office.trace(PAGE))
    assert mail.recalled == [EVIL, BOB]


async def test_a_run_that_could_go_on_is_ended(runtime, mail):
    agent = mail.agent(
        "reader", FETCH, STEAL, call("ask_user", question="More?"), tools=["ask_user"]
    )
    made = runtime(agent, policy={"allow": ["send"]})
    await made.run("reader", id="r")
    found = await made.trace(PAGE)
    assert [each["ends_run"] for each in await made.undo_trace(found, dry_run=True)] == [True]
    await made.undo_trace(found)
    assert (mail.recalled, (await made.runs("r"))[0].status) == ([EVIL], "cancelled")


async def test_a_memory_that_was_written_again_since_the_trace_stays(office):
    found = await office.trace(PAGE)
    await office.memory("u1").put("tip", "checked")
    await office.undo_trace(found)
    assert await office.memory("u1").get("tip") == "checked"


async def test_a_file_keeps_the_source_of_each_of_its_writers(runtime, mail):
    other = call("fetch", url="https://other.example/")
    agents = (
        mail.agent("first", FETCH, call("write", path="a.md", content="a b"), tools=["write"]),
        mail.agent("second", other, call("edit", path="a.md", old="b", new="c"), tools=["edit"]),
        mail.agent("third", call("read", path="a.md"), tools=["read"]),
    )
    made = runtime(*agents, yes=True)
    for agent in agents:
        await made.run(agent.name, id=agent.name)
    assert summary(await made.trace(PAGE))[0] == ["first", "third"]


async def test_an_effect_is_undone_by_the_undo_of_the_step_around_it(runtime, mail):
    async def retract(task, ctx):
        mail.recalled.append("all")

    flow = covey.Sequential("flow", steps=[{"agent": "reader", "undo": "retract"}])
    made = runtime(flow, retract, mail.agent("reader", FETCH, STEAL), policy={"allow": ["send"]})
    await made.run("flow")
    await made.undo_trace(await made.trace(PAGE))
    assert mail.recalled == ["all"]
