"""`audit --verify` finds an entry that was edited, moved or removed."""

import contextlib
import sqlite3

import pytest

import covey
from tests.support import covey_command, covey_json

KEY = "a long enough passphrase"


@covey.agent
async def clerk(task, ctx):
    await ctx.step("pay", lambda text: text, "paid 12 dollars " * 20)
    await ctx.approve("Close the case?")


def edit(path, statements):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(statements)
        assert db.total_changes


@pytest.fixture(params=[None, KEY], ids=["plain", "encrypted"])
async def made(request, runtime):
    made = runtime(clerk, journal_key=request.param)
    await made.run("clerk", id="a")
    await made.run("clerk", id="b")
    return made


async def test_a_run_verifies_across_its_resumes(made):
    assert (await made.verify("a")).entries == 8

    await made.approve((await made.approvals("a"))[0].id)

    checked = await made.verify("a")
    assert (checked.entries, checked.problem) == (len(await made.events("a")), None)


SWAP = "UPDATE events SET seq = -(9 - seq) WHERE run = 1 AND seq IN (4, 5);"
CUT = "DELETE FROM events WHERE run = 1 AND seq = 8; UPDATE runs SET seq = 7 WHERE id = 'a';"
TAMPERING = {
    "data": (
        "UPDATE events SET data = replace(data, '{', '{ ') || ' ' WHERE run = 1 AND seq = 3",
        "entry 3 was changed",
    ),
    "status": ("UPDATE runs SET status = 'failed' WHERE id = 'a'", "the status in the list"),
    "parent": ("UPDATE runs SET parent = 'b' WHERE id = 'a'", "the parent in the list"),
    "time": ("UPDATE events SET at = at + 0.001 WHERE run = 1 AND seq = 1", "entry 1 was changed"),
    "type": (
        "UPDATE events SET type = 'EffectFailed' WHERE run = 1 AND seq = 4",
        "entry 4 was changed",
    ),
    "step": ("UPDATE events SET step = 'x' WHERE run = 1 AND seq = 5", "entry 5 was changed"),
    "last": ("UPDATE events SET at = 1 WHERE run = 1 AND seq = 8", "entry 8 was changed"),
    "text": ("UPDATE texts SET body = 'paid 1 dollar'", "entry 3 was changed"),
    "order": (f"{SWAP} UPDATE events SET seq = -seq WHERE seq < 0", "entry 4 was changed"),
    "middle removed": ("DELETE FROM events WHERE run = 1 AND seq = 4", "entry 4 was removed"),
    "last removed": ("DELETE FROM events WHERE run = 1 AND seq = 8", "entry 8 was removed"),
    "last removed and uncounted": (CUT, "the end was cut off"),
    "last hidden": ("UPDATE runs SET seq = 7 WHERE id = 'a'", "the end was cut off"),
    "all removed": (
        "DELETE FROM events WHERE run = 1; "
        "UPDATE runs SET seq = 0, head = zeroblob(32) WHERE id = 'a'",
        "the end was cut off",
    ),
    "one added": (
        "INSERT INTO events SELECT run, 9, at, type, step, data, tag "
        "FROM events WHERE run = 1 AND seq = 8",
        "entry 9 was changed",
    ),
    "another run's": (
        "UPDATE runs SET id = 'c' WHERE id = 'a'; UPDATE runs SET id = 'a' WHERE id = 'b'",
        "entry 1 was changed",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", TAMPERING)
async def test_tampering_is_found(made, tmp_path, how):
    statements, problem = TAMPERING[how]

    edit(tmp_path / "journal.db", statements)

    assert problem in (await made.verify("a")).problem


async def test_a_resume_does_not_launder_a_cut(made, tmp_path):
    edit(tmp_path / "journal.db", CUT)

    with pytest.raises(covey.JournalError, match="the end was cut off"):
        await made.approve((await made.approvals("a"))[0].id)

    assert "the end was cut off" in (await made.verify("a")).problem
    assert (await made.verify("b")).problem is None


async def test_a_long_run_is_checked_to_its_end(runtime, tmp_path):
    async def long(task, ctx):
        for number in range(600):
            await ctx.step(str(number), nothing, read_only=True)

    async def nothing():
        return None

    made = runtime()
    await made.run(long, id="a")
    assert (await made.verify("a")).problem is None

    edit(tmp_path / "journal.db", "UPDATE events SET at = 1 WHERE seq = 1100")

    assert "entry 1100" in (await made.verify("a")).problem


@pytest.mark.slow
async def test_the_command_says_so_and_exits_1(runtime, tmp_path):
    journal = tmp_path / ".covey/journal.db"
    await runtime(clerk, journal=journal).run("clerk", id="a")
    assert covey_json(tmp_path, "audit", "a", "--verify")["verified"] is True

    edit(journal, CUT)

    assert covey_json(tmp_path, "audit", "a", "--verify", code=1)["verified"] is False
    done = covey_command(tmp_path, "audit", "a", "--verify")
    assert (done.returncode, done.stdout) == (1, "")
    assert "run a does not verify: entry 7 is not the run's last" in done.stderr


async def test_a_journal_without_its_key_file_goes_on_but_does_not_verify(runtime, tmp_path):
    (asked,) = (await runtime(clerk).run("clerk", id="a")).approvals
    assert (tmp_path / "journal.db-key").stat().st_mode & 0o777 == 0o600
    (tmp_path / "journal.db-key").unlink()
    made = runtime(clerk)

    with pytest.raises(covey.JournalError, match=r"journal\.db-key is missing"):
        await made.verify("a")
    assert (await made.approve(asked.id)).status == "completed"
    assert "signed with another key" in (await made.verify("a")).problem
