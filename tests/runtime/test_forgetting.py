"""`forget`."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

import covey
from covey.testing import ScriptedModel
from tests.support.servers import sql, stored_in

pytestmark = pytest.mark.both_stores


async def test_nothing_of_the_user_is_left(runtime, journal):
    undone, running = [], asyncio.Event()

    async def helper(task, ctx):
        await ctx.memory.put("pet", f"a {task.prompt}")
        await ctx.blackboard.write("pet", task.prompt)
        await ctx.step("charge", lambda: task.prompt, undo=undone.append)
        await ctx.call("writer", task.prompt)
        if task.input == "wait":
            await ctx.ask(f"Which {task.prompt}?")
            await ctx.approve(f"Keep the {task.prompt}?")
        if task.input == "run":
            running.set()
            await asyncio.Event().wait()

    writer = covey.ModelAgent("writer", model=ScriptedModel(lambda r: r.messages[0].text))
    rt = runtime(helper, writer, budgets=[{"per": "user", "window": "1d", "tokens": 10**6}])
    theirs = {"user": "wombat", "labels": {"pet": "quokka"}}
    done = await rt.run("helper", "quokka", files=[covey.File("a.txt", b"quokka")], **theirs)
    await rt.fork(done.run, "charge")
    waiting = await rt.run("helper", "quokka", input="wait", session="quokka", **theirs)
    await rt.answer(waiting.run, "The quokka.")
    await rt.steer(waiting.run, "Mind the quokka.")
    await rt.batch("helper", ["quokka"], **theirs)
    handle = await rt.start("helper", "quokka", input="run", **theirs)
    other = await rt.run("helper", "heron", user="u2")
    await running.wait()
    assert await rt.memory("wombat").search("quokka")
    spent = sum(each["output_tokens"] for each in await rt.spend())

    assert len(await runtime().forget("wombat")) == 6

    assert ((await handle).status, undone) == ("cancelled", [])
    assert [each.run for each in await rt.runs()] == [other.run]
    assert await rt.memory("wombat").search("quokka") == []
    assert await rt.memory("u2").get("pet") == "a heron"
    assert sum(each["output_tokens"] for each in await rt.spend()) == spent
    assert len(sql(journal, "SELECT DISTINCT account FROM charges")) == 1
    if "?schema=" not in str(journal):
        stored = stored_in(journal)
        assert (b"quokka" in stored, b"wombat" in stored, b"heron" in stored) == (
            False,
            False,
            True,
        )


@pytest.mark.sqlite_only
async def test_it_says_so_if_a_reader_keeps_the_old_bytes_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.journal.sqlite.connection.SCRUB_MILLISECONDS", 10)
    agent = covey.ModelAgent("a", model=ScriptedModel(["Hi."]))
    async with covey.Runtime([agent], journal=tmp_path / "j.db") as rt:
        await rt.run("a", "wombat", user="u1")
        with closing(sqlite3.connect(tmp_path / "j.db")) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM events").fetchall()
            with pytest.raises(covey.CoveyError, match="forget the user again"):
                await rt.forget("u1")
        await rt.forget("u1")
        assert (tmp_path / "j.db-wal").stat().st_size == 0
