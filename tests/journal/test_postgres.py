"""What only PostgreSQL has. Tests that are marked `both_stores` hold it to all the rest."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import covey
from covey.journal import schema
from tests.journal import format_1
from tests.support import covey_command, covey_json, until, write_files
from tests.support.servers import free_port, sql, until_ownerless

pytestmark = pytest.mark.postgres

KEY, OTHER_KEY = "a passphrase of some length", "another passphrase altogether"
echo = covey.agent(lambda task: task.input, name="echo")


@pytest.fixture
def journal(postgres, monkeypatch):
    monkeypatch.setenv("TEST_JOURNAL", url := postgres.new_journal())
    return url


@covey.agent
async def saver(task, ctx):
    await ctx.blackboard.shared("b").write("k", task.prompt)
    await ctx.memory.put("k", task.prompt)
    await ctx.approve("Go on?", data=task.prompt)
    return task.prompt


async def test_a_run_outlives_a_crash_of_the_server(runtime, postgres):
    effects = []

    @covey.agent
    async def steady(task, ctx):
        for n in range(30):
            await ctx.step(f"s{n}", effects.append, (ctx.run, n))
            await ctx.blackboard.shared("b").update("n", lambda n: n + 1, default=0)

    made = runtime(steady)
    runs = asyncio.gather(*(made.run("steady") for _ in range(5)))
    await until(lambda: len(effects) > 20)
    await asyncio.to_thread(postgres.stop)
    done_before = len(effects)
    await asyncio.to_thread(postgres.start)

    assert {outcome.status for outcome in await runs} == {"completed"}
    assert done_before < len(effects) == len(set(effects)) == 150
    assert await made.blackboard("b").get("n") == 150


async def test_a_commit_whose_reply_is_lost_is_not_made_twice(runtime, postgres, journal):
    cuts, relays = [], set()

    async def relay(reader, writer, is_reply):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                if is_reply and b"COMMIT\0" in data and cuts:
                    cuts.pop()
                    break
                writer.write(data)

    async def serve(reader, writer):
        relays.add(asyncio.current_task())
        up_reader, up_writer = await asyncio.open_connection("127.0.0.1", postgres.port)
        await asyncio.gather(relay(reader, up_writer, False), relay(up_reader, writer, True))

    async with await asyncio.start_server(serve, "127.0.0.1", port := free_port()):
        async with runtime(journal=journal.replace(str(postgres.port), str(port))) as made:
            await made.blackboard("b").write("k", "first")
            cuts.append("once")
            await made.blackboard("b").write("k", "second")
        await asyncio.gather(*relays)

    assert (cuts, (await runtime().blackboard("b").read("k")).version) == ([], 2)


FROZEN = """
import os, signal, covey

@covey.agent
async def payer(task, ctx):
    await ctx.step("look", os.kill, os.getpid(), signal.SIGSTOP, read_only=True)
    await ctx.step("pay", print, "paid")

with covey.Runtime([payer], journal="${TEST_JOURNAL}", lease=1) as runtime:
    print(runtime.run_sync("payer", id="r").error)
"""


async def test_a_frozen_owner_is_replaced_and_can_do_nothing_when_it_thaws(runtime):
    paid = []

    @covey.agent
    async def payer(task, ctx):
        await ctx.step("look", max, process.pid, signal.SIGSTOP, read_only=True)
        await ctx.step("pay", paid.append, "paid")

    made = runtime(payer)
    with subprocess.Popen([sys.executable, "-c", FROZEN], stdout=subprocess.PIPE) as process:
        try:
            os.waitpid(process.pid, os.WUNTRACED)
            await until_ownerless(made)
            assert (await made.resume("r")).status == "completed"
        finally:
            process.send_signal(signal.SIGCONT)
        said = process.stdout.read()

    assert (paid, said) == (["paid"], b"run r has a new owner or was erased; this process stops\n")
    assert (await made.verify("r")).problem is None


async def test_a_live_owner_keeps_its_run_for_longer_than_a_lease(runtime):
    refused = asyncio.Event()

    @covey.agent
    async def slow(task):
        await refused.wait()

    handle = await runtime(slow, lease=1).start("slow")
    await asyncio.sleep(2)  # Leases go by the server's clock.

    with pytest.raises(covey.ConfigError, match="running in another process"):
        await runtime(slow).resume(handle.id)
    refused.set()
    assert (await handle).status == "completed"


async def test_a_write_that_waits_for_a_lock_delays_only_its_own_run(runtime, journal):
    import psycopg

    is_locked, url, schema = asyncio.Event(), *journal.split("?schema=")

    @covey.agent
    async def counter(task, ctx):
        await is_locked.wait()
        return await asyncio.gather(*(count(ctx, n) for n in range(5)))

    async def count(ctx, n):
        await asyncio.sleep(n * 0.03)  # Some of these writes are queued once the first is slow.
        return await ctx.step(f"step-{n}", lambda: n)

    made = runtime(counter, echo)
    handle = await made.start("counter", id="locked")
    while len(await made.events("locked")) < 2:
        await asyncio.sleep(0.01)
    blocked = (
        "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
        " AND datname = current_database() AND query_start < clock_timestamp() - '0.2 s'::interval"
    )
    with psycopg.connect(url) as other:
        other.execute(f"SELECT 1 FROM {schema}.runs WHERE id = 'locked' FOR UPDATE")
        is_locked.set()
        await until(lambda: sql(journal, blocked))

        others = await asyncio.gather(*(made.run("echo", input=n) for n in range(20)))

    assert [each.result for each in others] == [*range(20)]
    assert (await handle).result == [*range(5)]
    assert (await made.verify("locked")).problem is None


async def test_many_at_once_make_one_journal_with_one_key(runtime):
    made = [runtime(echo, journal_key=KEY) for _ in range(6)]

    outcomes = await asyncio.gather(*(each.run("echo") for each in made))

    assert [(await made[0].verify(each.run)).problem for each in outcomes] == [None] * 6


async def test_an_older_format_is_migrated_and_a_newer_one_is_refused(
    runtime, journal, monkeypatch
):
    await runtime(echo).run("echo", input=1, id="old")
    later = [*schema.MIGRATIONS, ["ALTER TABLE runs ADD colour TEXT DEFAULT 'red'"]]
    with monkeypatch.context() as patch:
        patch.setattr("covey.journal.postgres.connection.MIGRATIONS", later)
        patch.setattr("covey.journal.postgres.connection.FORMAT", len(later))
        patch.setattr("covey.journal.postgres.connection.require_readable", lambda *_: None)
        await asyncio.gather(*(runtime().runs() for _ in range(4)))

    assert sql(journal, "SELECT id, colour FROM runs") == [("old", "red")]
    with pytest.raises(covey.JournalError, match="written by a newer covey"):
        await runtime().runs()


async def test_another_programs_tables_are_left_alone(runtime, journal):
    name = journal.rpartition("=")[2]
    sql(journal, f"CREATE SCHEMA {name}", "CREATE TABLE events (theirs INT)")

    with pytest.raises(covey.JournalError, match=r"another program's tables.*\?schema=NAME"):
        await runtime(echo).run("echo")


async def test_a_write_that_the_server_refuses_fails_alone(runtime):
    made = runtime(echo)
    too_long = os.urandom(5000).hex()

    results = await asyncio.gather(
        *(made.run("echo", session=each) for each in ("a", too_long, "b")), return_exceptions=True
    )

    assert [type(each) for each in results] == [covey.Outcome, covey.JournalError, covey.Outcome]


@pytest.mark.parametrize("fault", ["password", "port", "database"])
def test_a_wrong_address_is_named_at_once_and_without_its_password(tmp_path, postgres, fault):
    url = {
        "password": postgres.url.replace("marker-pg", "marker-no"),
        "port": postgres.url.replace(str(postgres.port), str(free_port())),
        "database": f"{postgres.url}s",
    }[fault]
    write_files(tmp_path, {"covey.yaml": f"journal: {url}"})

    done = covey_command(tmp_path, "runs")

    assert (done.returncode, "marker" in done.stderr) == (1, False)
    assert "cannot use the journal postgresql://127.0.0.1" in done.stderr


async def test_a_password_can_come_from_the_environment_and_is_a_secret(runtime, postgres, journal):
    url = journal.replace("marker-pg%2Fp%40ss", "${DB_PASSWORD}")
    made = runtime(echo, journal=url, env={"DB_PASSWORD": postgres.PASSWORD})

    outcome = await made.run("echo", input=postgres.PASSWORD)

    assert outcome.result == postgres.PASSWORD
    assert (await made.events(outcome.run))[-1].outcome.result == "[redacted]"
    with pytest.raises(covey.ConfigError, match="journal: needs DB_PASSWORD, which is not set"):
        runtime(journal=url)


async def test_text_that_postgresql_cannot_hold_comes_back_whole(runtime):
    odd = "nul\0 \x01b \x010 %s ?1 $1 ' \\"
    made = runtime(saver)

    waiting = await made.run("saver", odd * 20, user=odd, session=odd, labels={odd: odd})

    assert (await made.approve(waiting.approvals[0].id)).result == odd * 20
    assert [info.run for info in await made.runs(user=odd, labels={odd: odd})] == [waiting.run]


async def test_a_sqlite_journal_is_copied_whole_and_its_runs_go_on(tmp_path, journal):
    shutil.copy(Path(format_1.__file__).with_name("format-1.db"), old := tmp_path / "old.db")
    async with format_1.make_runtime(old)[0] as before:
        fresh = await before.run(saver, "hello")
        runs = await before.runs()
        events = [await before.events(info.run) for info in runs]

    assert covey_json(tmp_path, "journal", "copy", "old.db", journal)["runs"] == len(runs)

    async with format_1.make_runtime(journal)[0] as after:
        after.add(saver)
        assert await after.runs() == runs
        assert [await after.events(info.run) for info in runs] == events
        assert (await after.approve(fresh.approvals[0].id)).result == "hello"
        assert (await after.verify(fresh.run)).problem is None
        assert await after.memory().get("k") == await after.blackboard("b").get("k") == "hello"
        assert (await after.run(saver, "new")).status == "waiting"
    again = covey_command(tmp_path, "journal", "copy", "old.db", journal)
    assert (again.returncode, "holds a journal already" in again.stderr) == (2, True)


async def test_a_copy_encrypts_a_journal_and_changes_its_key(
    runtime, tmp_path, postgres, journal, monkeypatch
):
    async with runtime(saver, journal=tmp_path / "old.db") as plain:
        waiting = await plain.run("saver", "marker " * 50, user="marker")
    second = postgres.new_journal()

    monkeypatch.setenv("COVEY_JOURNAL_KEY", KEY)
    covey_json(tmp_path, "journal", "copy", "old.db", journal)
    monkeypatch.setenv("COVEY_JOURNAL_OLD_KEY", KEY)
    monkeypatch.setenv("COVEY_JOURNAL_KEY", OTHER_KEY)
    covey_json(tmp_path, "journal", "copy", journal, second)

    for table in {table for table, *_ in schema.SEALED}:
        assert "marker" not in str(sql(second, f"SELECT * FROM {table}"))
    after = runtime(saver, journal=second)
    assert (await after.approve(waiting.approvals[0].id)).result == "marker " * 50
    assert await after.memory("marker").get("k") == "marker " * 50
    assert (await after.verify(waiting.run)).problem is None
    with pytest.raises(covey.ConfigError, match="the key is wrong"):
        await runtime(journal=second, journal_key=KEY).runs()


async def test_a_journal_in_use_is_not_copied(runtime, tmp_path, journal):
    @covey.agent
    async def slow(task):
        await asyncio.Event().wait()

    await runtime(slow, journal=tmp_path / "old.db").start("slow", id="r")

    done = covey_command(tmp_path, "journal", "copy", "old.db", journal)
    assert (done.returncode, "run r is running" in done.stderr) == (2, True)
