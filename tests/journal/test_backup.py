"""`covey backup`, and the restore that the manual describes."""

import asyncio
import shutil

import pytest

import covey
from tests.support import covey_command, covey_json

KEY = "a long enough passphrase"


@covey.agent
async def payer(task, ctx):
    for number in range(20):
        await ctx.step(f"pay-{number}", ctx.deps.append, number)
    await ctx.approve("Close the case?")


def restore(backup, journal):
    for file in journal.parent.glob(f"{journal.name}*"):
        shutil.move(file, file.with_name(f"old-{file.name}"))
    for suffix in ("", "-key"):
        if (file := backup.with_name(backup.name + suffix)).exists():
            shutil.copy(file, journal.with_name(journal.name + suffix))


@pytest.mark.parametrize("key", [None, KEY])
async def test_a_restored_backup_repeats_no_effect_from_before_it(runtime, journal, tmp_path, key):
    made, paid = runtime(payer, journal_key=key), []
    (asked,) = (await made.run(payer, id="a", deps=paid)).approvals

    written = await made.backup(backup := tmp_path / "backups/monday.db")
    assert sorted(backup.parent.iterdir()) == written
    await made.aclose()
    restore(backup, journal)

    assert [file.stat().st_mode & 0o777 for file in written] == [0o600] * (1 if key else 2)
    restored = runtime(payer, journal_key=key)
    assert (await restored.approve(asked.id, deps=paid)).status == "completed"
    assert (paid, (await restored.verify("a")).problem) == (list(range(20)), None)


async def test_backups_that_are_made_while_runs_go_on_verify(runtime, tmp_path):
    made = runtime(payer)
    runs = [await made.start(payer, id=str(number), deps=[]) for number in range(5)]

    for number in range(3):
        await made.backup(tmp_path / f"backup-{number}.db")

    assert {outcome.status for outcome in await asyncio.gather(*runs)} == {"waiting"}
    for number in range(3):
        copy = runtime(journal=tmp_path / f"backup-{number}.db")
        assert [(await copy.verify(run.id)).problem for run in runs] == [None] * 5


async def test_a_restore_beside_the_old_journals_log_is_refused(runtime, tmp_path):
    made = runtime(payer)
    await made.run(payer, id="a", deps=[])
    (tmp_path / "crashed").mkdir()
    restored, _ = await made.backup(tmp_path / "crashed/journal.db")
    await made.run(payer, id="b", deps=[])
    shutil.copy(tmp_path / "journal.db-wal", tmp_path / "crashed")

    with pytest.raises(covey.JournalError, match=r"move journal\.db-wal and journal\.db-shm away"):
        await runtime(journal=restored).runs()

    (tmp_path / "crashed/journal.db-wal").unlink()
    assert [info.run for info in await runtime(journal=restored).runs()] == ["a"]


async def test_only_an_earlier_backup_of_the_same_journal_is_replaced(runtime, tmp_path):
    made, other = runtime(payer), runtime(payer, journal=tmp_path / "other.db")
    for each in (made, other):
        await each.run(payer, deps=[])
    await other.backup("others-backup.db")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "link.db").symlink_to("journal.db")

    for name in ("journal.db", "journal.db-wal", "journal.db-key", "link.db", "other.db", "."):
        with pytest.raises(covey.ConfigError, match="Choose another file name"):
            await made.backup(name)
    with pytest.raises(covey.ConfigError, match="is not an earlier backup"):
        await made.backup("notes.txt")
    with pytest.raises(covey.ConfigError, match="has another journal's key"):
        await made.backup("others-backup.db")
    with pytest.raises(covey.JournalError, match="cannot back up"):
        await made.backup("notes.txt/backup.db")

    await made.backup("backup.db")
    await made.run(payer, deps=[])
    await made.backup("backup.db")
    assert len(await runtime(journal="backup.db").runs()) == 2


@pytest.mark.slow
async def test_the_command(runtime, tmp_path):
    assert "nothing to back up" in covey_command(tmp_path, "backup", "b.db").stderr
    await runtime(payer, journal=tmp_path / ".covey/journal.db").run(payer, deps=[])

    assert covey_json(tmp_path, "backup", "b.db") == {"files": ["b.db", "b.db-key"]}


@pytest.mark.postgres
async def test_postgresql_is_left_to_pg_dump(runtime, postgres):
    with pytest.raises(covey.ConfigError, match="pg_dump --schema="):
        await runtime(journal=postgres.new_journal()).backup("b.db")


@pytest.mark.parametrize("name", ["backups/monday.db", "backups/monday.db-key"])
async def test_a_backup_in_the_workspace_is_closed_to_tools(runtime, tmp_path, name):
    made = runtime(payer)
    await made.run(payer, deps=[])
    await made.backup(tmp_path / "backups/monday.db")
    (tmp_path / "backups/shop.db").touch()

    outcome = await made.call_tool("read", {"path": name, "encoding": "latin-1"})

    assert "belongs to covey's record of runs" in outcome.error.message
    assert (await made.call_tool("list", {"path": "backups"})).result.startswith("shop.db")
