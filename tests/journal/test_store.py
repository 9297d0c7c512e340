import asyncio
import contextlib
import random
import sqlite3
import stat
import subprocess
import sys
import zlib
from datetime import timedelta

import pytest

import covey
from covey.journal import schema
from covey.journal.sqlite import connection
from covey.testing import ScriptedModel, call
from tests.support import until, write_files
from tests.support.servers import sql, stored_in

pytestmark = pytest.mark.both_stores

echo = covey.agent(lambda task: task.input, name="echo")


@covey.agent
async def gate(task, ctx):
    await ctx.approve("Go on?")


@pytest.fixture
def _uncompressed(monkeypatch):
    """Or a text that is stored again and again would hardly show in the journal's size."""
    monkeypatch.setattr("covey.journal.keyring._COMPRESSED_LENGTHS", ())


def random_json(rng, depth=0):
    text = "".join(
        rng.choices(["\0", "\\u0000", "é", "\u2028", '"', "x" * 150], k=rng.randrange(4))
    )
    if depth == 3 or rng.random() < 0.4:
        return rng.choice([text, text, None, False, 0, -1.5, 10**30, "", [], {}])
    items = [random_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    return rng.choice(
        [
            items,
            {"messages": [text, *items[:1]] * 9},
            {f"{text}{n}": item for n, item in enumerate(items)},
        ]
    )


@pytest.mark.slow
async def test_any_json_value_comes_back_as_it_went_in(runtime, tmp_path):
    rng, rt = random.Random(7), runtime(echo)
    for number in range(100):
        value = random_json(rng)
        await rt.run("echo", input=value, id=f"r{number}")
        await rt.export(f"r{number}", tmp_path / "run.jsonl")

        assert repr((await rt.resume(f"r{number}")).result) == repr(value)
        assert repr((await rt.replay(tmp_path / "run.jsonl")).outcome.result) == repr(value)


async def test_the_journal_is_private_and_ignores_itself(tmp_path):
    async with covey.Runtime([echo]) as rt:
        assert await rt.runs() == []
        assert list(tmp_path.iterdir()) == [], "looking creates nothing"
        await rt.run("echo")

    assert (tmp_path / ".covey/.gitignore").read_text() == "*\n"
    assert stat.S_IMODE((tmp_path / ".covey").stat().st_mode) == 0o700
    assert stat.S_IMODE((tmp_path / ".covey/journal.db").stat().st_mode) == 0o600


@pytest.mark.sqlite_only
@pytest.mark.usefixtures("_uncompressed")
async def test_the_journal_grows_linearly_and_keeps_a_definition_once(runtime, tmp_path):
    def turns(request):
        done = len(request.messages) // 2
        return call("fetch", n=done) if done < int(request.messages[0].text) else "done"

    fetch = covey.tool(lambda n: f"{n}".ljust(1000, "."), name="fetch", read_only=True)
    agent = covey.ModelAgent("a", "Rules. " * 1000, tools=[fetch], limits={"iterations": 999})
    rt = runtime(agent, model=ScriptedModel(turns))
    query = "SELECT (SELECT sum(length(data)) FROM events) + (SELECT sum(length(body)) FROM texts)"

    sizes = []
    for count in (0, 0, 20, 200):
        await rt.run("a", str(count))
        sizes.append(sql(tmp_path / "journal.db", query)[0][0])

    assert sizes[1] - sizes[0] < 2000
    assert sizes[3] - sizes[2] < 200 * 2000


@pytest.mark.slow
async def test_eight_processes_share_one_new_journal_while_another_reads(runtime, tmp_path):
    script = """
        import asyncio, sys, covey

        @covey.agent
        async def busy(task, ctx):
            return sum([await ctx.step(f"s{n}", int, n) for n in range(10)])

        async def main():
            async with covey.Runtime([busy], journal="${TEST_JOURNAL}") as runtime:
                print("ready", flush=True)
                sys.stdin.read()
                outcomes = await asyncio.gather(*(runtime.run("busy") for _ in range(10)))
                assert {outcome.result for outcome in outcomes} == {45}, outcomes

        asyncio.run(main())
    """
    write_files(tmp_path, {"writer.py": script})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    reader = runtime()
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "writer.py"]
        writers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(8)]
        assert [writer.stdout.readline() for writer in writers] == [b"ready\n"] * 8
        for writer in writers:
            writer.stdin.close()
        while any(writer.poll() is None for writer in writers):
            for info in await reader.runs(limit=3):
                await reader.events(info.run)
            await asyncio.sleep(0.01)

    assert [writer.returncode for writer in writers] == [0] * 8
    runs = await reader.runs(status="completed")
    assert [len(await reader.events(info.run)) for info in runs] == [34] * 80


async def test_the_store_rejects_writes_from_an_earlier_owner(runtime, journal):
    effects = []

    @covey.agent
    async def usurped(task, ctx):
        await ctx.step("usurp", sql, str(journal), "UPDATE runs SET owner = 'new-1'")
        await ctx.step("pay", effects.append, 1)

    outcome = await runtime(usurped).run("usurped")

    assert (outcome.error.kind, effects) == ("journal", [])
    assert "has a new owner" in outcome.error.message


async def test_a_lost_lease_fails_only_its_own_run_in_a_shared_commit(runtime, journal):
    waiting, go_on = set(), asyncio.Event()

    @covey.agent
    async def one(task, ctx):
        await ctx.step("first", lambda: None)
        waiting.add(ctx.run)
        await go_on.wait()
        return await ctx.step("second", lambda: ctx.run) if task.input % 2 else ctx.run

    made, ids = runtime(one), [f"run-{n}" for n in range(40)]
    lost = {"run-20", "run-21"}  # The next write of 20 ends the run. 21 has another step first.
    runs = asyncio.gather(*(made.run("one", input=n, id=id) for n, id in enumerate(ids)))
    await until(lambda: len(waiting) == len(ids))
    before = {id: len(await made.events(id)) for id in ids}
    sql(journal, "UPDATE runs SET owner = 'new-1' WHERE id IN ('run-20', 'run-21')")
    go_on.set()

    outcomes = await runs

    assert {each.run for each in outcomes if each.result != each.run} == lost
    assert {id for id in ids if len(await made.events(id)) == before[id]} == lost
    assert [(await made.verify(id)).problem for id in ids] == [None] * 40


@pytest.mark.slow
async def test_a_full_disk_stops_the_run_and_loses_nothing_recorded(tmp_path):
    script = """
        import asyncio, os, resource, signal, sys, covey

        def work(n):
            open(f"did-{n}", "x").close()
            return os.urandom(10_000).hex()

        @covey.agent
        async def filler(task, ctx):
            for n in range(40):
                try:
                    await ctx.step(f"s{n}", work, n)
                except Exception:
                    print("fell back")
            return "full"

        async def main():
            async with covey.Runtime([filler], journal="journal.db") as runtime:
                soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, hard))
                outcome = await runtime.run("filler", id="r")
                print(outcome.status, outcome.error.kind, outcome.error.message)
                resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
                outcome = await runtime.resume("r")
                for asked in outcome.approvals:
                    outcome = await runtime.reject(asked.id, data="it did happen")
                print(outcome.result)

        asyncio.run(main())
    """
    write_files(tmp_path, {"filler.py": script})

    done = subprocess.run([sys.executable, "filler.py"], capture_output=True, text=True)

    stopped, resumed = done.stdout.splitlines()
    assert stopped.startswith("failed journal cannot use the journal")
    assert "Check that the disk has room" in stopped
    assert (resumed, done.stderr, len(list(tmp_path.glob("did-*")))) == ("full", "", 40)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda path: sql(path, "PRAGMA user_version = 99"), "written by a newer covey"),
        (lambda path: sql(path, "PRAGMA application_id = 5"), "another program's database"),
        (lambda path: path.write_bytes(b"not a database" * 500), "damaged, or is not a journal"),
        (lambda path: path.write_bytes(path.read_bytes()[:6000]), "damaged, or is not a journal"),
    ],
)
@pytest.mark.sqlite_only
async def test_a_newer_or_damaged_journal_is_refused_and_left_as_it_is(
    runtime, tmp_path, spoil, problem
):
    path = tmp_path / "journal.db"
    async with runtime(echo) as rt:
        await rt.run("echo")
    spoil(path)
    before = path.read_bytes()

    async with runtime(echo) as rt:
        for use in (rt.runs, lambda: rt.run("echo")):
            with pytest.raises(covey.JournalError, match=problem):
                await use()

    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM events WHERE run = 1 AND seq = 2",
        "UPDATE events SET data = '{\"actio' WHERE run = 1 AND seq = 2",
        "DELETE FROM texts",
    ],
)
async def test_a_damaged_run_is_named_and_others_are_not_affected(runtime, journal, damage):
    rt = runtime(gate)
    await rt.run("gate", "long " * 100, id="hurt")
    whole = await rt.run("gate")
    sql(journal, damage)

    with pytest.raises(covey.JournalError, match=r"in run hurt, entry [12] was (chan|remov)"):
        await rt.resume("hurt")
    assert (await rt.approve(whole.approvals[0].id)).status == "completed"
    assert await rt.purge("hurt", unfinished=True) == ["hurt"]


@pytest.mark.sqlite_only
async def test_a_journal_that_cannot_be_created_says_why(runtime, tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(covey.JournalError, match="the folder is writable"):
        await runtime(echo, journal=tmp_path / "file/journal.db").run("echo")


@pytest.mark.sqlite_only
async def test_a_migration_happens_whole_or_not_at_all(runtime, tmp_path):
    path = tmp_path / "journal.db"
    async with runtime(echo) as rt:
        await rt.run("echo", id="old")
    add = "ALTER TABLE runs ADD COLUMN colour TEXT DEFAULT 'red'"

    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        with pytest.raises(sqlite3.OperationalError):
            connection.migrate(db, "journal", [*schema.MIGRATIONS, [add, "NOT SQL"]])
        assert connection.format_of(db, "journal") == schema.FORMAT
        for _ in range(2):
            connection.migrate(db, "journal", [*schema.MIGRATIONS, [add]])

    assert sql(path, "SELECT id, colour FROM runs") == [("old", "red")]
    assert sql(path, "PRAGMA user_version") == [(schema.FORMAT + 1,)]


async def test_runs_are_filtered_by_status_agent_label_and_age(runtime):
    rt = runtime(echo, gate)
    await rt.run("echo", id="a", labels={"team": "x", "it's": '"odd"'})
    await rt.run("gate", id="b", labels={"team": "x"})
    await rt.run("echo", id="c", user="u1")

    async def ids(**filters):
        return "".join(info.run for info in await rt.runs(**filters))

    assert await ids() == await ids(newer_than=timedelta(hours=1)) == "cba"
    assert await ids(status="waiting") == await ids(agent="gate") == "b"
    assert await ids(labels={"team": "x"}) == "ba"
    assert await ids(labels={"team": "x", "it's": '"odd"'}) == "a"
    assert await ids(user="u1") == await ids(limit=1) == "c"
    assert await ids(older_than=timedelta(hours=1)) == ""


@pytest.mark.sqlite_only
async def test_purge_erases_content_from_the_file_and_spares_unfinished_runs(runtime, tmp_path):
    rt, shared = runtime(echo, gate), "shared " * 100
    attached = covey.File("scan.txt", b"scanned-marker " * 100)
    old = {"age": "old"}
    await rt.run("echo", "short-marker", input=[shared], files=[attached], id="done", labels=old)
    await rt.run("gate", id="waits", labels=old)
    await rt.run("echo", input=shared, id="keep")

    assert await rt.purge(labels=old, dry_run=True) == ["done"]
    assert await rt.purge(older_than=timedelta(days=1)) == []
    assert len(await rt.runs()) == 3
    bodies = [body for (body,) in sql(tmp_path / "journal.db", "SELECT body FROM texts")]
    (compressed,) = [each for each in bodies if zlib.decompress(each).decode() == attached.base64]
    assert await rt.purge(labels=old) == ["done"]

    stored = stored_in(tmp_path / "journal.db")
    assert b"short-marker" not in stored
    assert compressed not in stored
    assert (await rt.resume("keep")).result == shared
    assert await rt.purge("waits", unfinished=True) == ["waits"]
    assert await rt.approvals() == []
    with pytest.raises(covey.ConfigError, match="say which runs to purge"):
        await rt.purge()


@pytest.mark.sqlite_only
@pytest.mark.usefixtures("_uncompressed")
async def test_a_long_conversation_does_not_store_its_messages_again_each_turn(runtime, tmp_path):
    model = ScriptedModel(lambda request: f"Answer {len(request.messages)}, " + "word " * 20)
    rt = runtime(covey.ModelAgent("a"), model=model)
    query = "SELECT (SELECT sum(length(data)) FROM events) + (SELECT sum(length(body)) FROM texts)"
    for number in range(80):
        outcome = await rt.run("a", f"Question {number}, " + "word " * 20, session="s")

    assert sql(tmp_path / "journal.db", query)[0][0] < 80 * 5000
    assert len(model.requests[-1].messages) == 159
    assert (await rt.replay(outcome.run)).differences == []


@pytest.mark.slow
def test_a_runtime_made_before_a_server_forks_works_in_each_worker(tmp_path, journal):
    script = """
        import os, covey

        runtime = covey.Runtime([covey.agent(os.getpid, name="pid")], journal="${TEST_JOURNAL}")
        runtime.run_sync("pid")
        workers = []
        for _ in range(3):
            if (worker := os.fork()) == 0:
                results = {runtime.run_sync("pid").result for _ in range(5)}
                os._exit(results != {os.getpid()})
            workers.append(worker)
        print([os.waitpid(worker, 0)[1] for worker in workers], runtime.run_sync("pid").status)
    """
    write_files(tmp_path, {"server.py": script})

    done = subprocess.run([sys.executable, "server.py"], capture_output=True, text=True)

    assert done.stdout == "[0, 0, 0] completed\n", done.stderr
    assert sql(journal, "SELECT count(*) FROM runs") == [(17,)]
