"""SIGKILL in a command, and at each stage of a merge and of an undo."""

import asyncio
import os
import shutil
import signal
import sys

import pytest

import covey
from tests.runtime.crash_team import die
from tests.runtime.test_crashes import processes
from tests.snapshots.conftest import LINES, edit, shell
from tests.support import until

pytestmark = pytest.mark.slow

# It hangs the first time, with a part of its work done.
COMMAND = (
    "echo more >> a.txt; rm -f src/b.py; "
    "if [ ! -e started ]; then touch started; sleep 600; fi; echo done > last.txt"
)
EDITED = LINES.replace("line 2\n", "two\n")


@covey.agent
async def builder(ctx: covey.Context):
    await edit(ctx, "line 2\n", "two\n", name="edit")
    await shell(ctx, COMMAND, name="build")


@covey.agent
async def fixer(ctx: covey.Context):
    await edit(ctx, "line 2\n", "two\n")
    await edit(ctx, "1", "2", path="src/b.py")
    return "fixed"


@covey.agent
async def lead(ctx: covey.Context):
    return (await ctx.call(fixer, isolation="worktree")).result


@covey.agent
async def reporter(ctx: covey.Context):
    await ctx.step("report", (ctx.workspace / "report.log").write_text, "Found it.")
    await ctx.call(fixer)


@covey.agent
async def editor(ctx: covey.Context):
    await ctx.call(reporter, isolation="worktree")


@covey.agent
async def doubter(ctx: covey.Context):
    await ctx.call(fixer)
    return {"status": "FAILED"}


reviewed = covey.Sequential(
    "reviewed",
    agents=[{"agent": doubter, "isolation": "worktree"}],
    handoff_validation=True,
    fallback="manual_review",
)


def runtime_in(folder):
    return covey.Runtime([builder, lead, editor, reviewed], folder=folder, yes=True)


@pytest.fixture
async def runtime(tree):
    async with runtime_in(tree.root) as runtime:
        yield runtime


def build(folder):
    runtime_in(folder).run_sync("builder", id="run")


@pytest.fixture
async def before_the_killed_command(tree):
    """Kills a run within its command. Gives the state of the files before that run."""
    before = tree.state()
    process = processes.Process(target=build, args=(tree.root,))
    process.start()
    await until(lambda: (tree.root / "started").exists() or not process.is_alive())
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    # The sandbox removes its stand-in folders from a process that outlives covey.
    await until(lambda: {*os.listdir(tree.root)} == {".covey", "a.txt", "src", "started"})
    return before


@pytest.mark.parametrize("is_run_again", [True, False])
async def test_a_killed_command_is_resumed_and_then_undone(
    before_the_killed_command, runtime, tree, is_run_again
):
    (asked,) = (await runtime.resume("run")).approvals
    assert asked.kind == "unknown_outcome"
    tree.write("mine.txt", "Written while the question was open.")
    if is_run_again:
        outcome = await runtime.approve(asked.id)
    else:
        outcome = await runtime.reject(asked.id, data={"success": True, "stdout": "", "stderr": ""})
    assert outcome.status == "completed"
    assert tree.read("a.txt") == EDITED + "more\n" * (1 + is_run_again)

    (asked,) = (await runtime.undo("run")).approvals
    assert asked.question.endswith("Restore these files too? a.txt, src/b.py, started")
    assert (await runtime.approve(asked.id)).status == "completed"
    (tree.root / "mine.txt").unlink()
    assert tree.state() == before_the_killed_command


async def test_a_killed_command_is_undone_without_a_resume(
    before_the_killed_command, runtime, tree
):
    plan = await runtime.undo("run", dry_run=True)
    assert [each["status"] for each in plan] == ["in_doubt", "planned"]
    (asked,) = (await runtime.undo("run")).approvals
    assert asked.needs_person
    undone = await runtime.approve(asked.id)
    assert [each["status"] for each in undone.result] == ["undone", "undone"]
    assert tree.state() == before_the_killed_command


@pytest.mark.usefixtures("before_the_killed_command")
async def test_what_a_person_wrote_after_the_kill_is_named_and_can_be_kept(runtime, tree):
    tree.write("mine.txt", "mine")
    (asked,) = (await runtime.undo("run")).approvals
    assert "mine.txt" in asked.question
    undone = await runtime.reject(asked.id)
    assert [each["status"] for each in undone.result] == ["skipped", "undone"]
    assert (tree.read("mine.txt"), tree.read("a.txt")) == ("mine", LINES + "more\n")


def die_at(moment, folder, work):
    """`moment` is the name of a note, which is committed by then, or else "first file"."""
    inodes = {path: path.stat().st_ino for path in (folder / "a.txt", folder / "src/b.py")}

    def after_the_first_file(event, _):  # A file is written by replacing it.
        if event == "open" and any(path.stat().st_ino != old for path, old in inodes.items()):
            die()

    async def main():
        async with runtime_in(folder) as runtime:
            runtime.subscribe(
                lambda e: isinstance(e, covey.events.Noted) and e.name == moment and die()
            )
            outcome = await (runtime.undo("run") if work == "undo" else runtime.run(work, id="run"))
            await runtime.approve(outcome.approvals[0].id)  # Only `reviewed` gets this far.

    if moment == "first file":
        sys.addaudithook(after_the_first_file)
    asyncio.run(main())


def kill_at(moment, tree, work):
    """Returns whether each of the two files then has its change."""
    process = processes.Process(target=die_at, args=(moment, tree.root, work))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    return tree.read("a.txt") == EDITED, tree.read("src/b.py") == "b = 2\n"


MERGE_STAGES = {
    "files-changed-1": (False, False),
    "first file": (True, False),
    "worktree-merged-1": (True, True),
}


@pytest.mark.parametrize("moment", MERGE_STAGES)
async def test_a_resume_finishes_a_killed_merge(runtime, tree, moment):
    tree.commit()
    before = tree.state()
    assert kill_at(moment, tree, "lead") == MERGE_STAGES[moment]

    assert (await runtime.resume("run")).result == "fixed"
    assert (tree.read("a.txt"), tree.read("src/b.py")) == (EDITED, "b = 2\n")
    assert [*(tree.root / ".covey/worktrees").iterdir()] == []
    assert len(tree.git("worktree", "list").splitlines()) == 1
    assert (await runtime.undo("run")).status == "completed"
    assert tree.state() == before


@pytest.mark.parametrize("moment", MERGE_STAGES)
async def test_a_resume_finishes_the_killed_merge_of_an_accepted_result(runtime, tree, moment):
    before = tree.state()
    assert kill_at(moment, tree, "reviewed") == MERGE_STAGES[moment]

    assert (await runtime.resume("run")).result == {"status": "FAILED"}
    assert (tree.read("a.txt"), tree.read("src/b.py")) == (EDITED, "b = 2\n")
    assert [*(tree.root / ".covey/worktrees").iterdir()] == []
    assert (await runtime.undo("run")).status == "completed"
    assert tree.state() == before


async def test_a_kill_just_after_an_invalid_result_merges_nothing(runtime, tree):
    before = tree.state()
    assert kill_at("worktree-invalid-1", tree, "reviewed") == (False, False)

    assert ((await runtime.resume("run")).status, tree.state()) == ("waiting", before)


@pytest.mark.parametrize("is_cache_erased", [False, True])
async def test_a_resume_after_a_merge_keeps_the_unmerged_files(runtime, tree, is_cache_erased):
    tree.write(".gitignore", "*.log\n")
    assert kill_at("worktree-merged-1", tree, "editor") == (True, True)
    if is_cache_erased:
        shutil.rmtree(tree.root / ".covey/snapshots")

    (detour,) = (await runtime.resume("run")).detours
    (kept,) = (tree.root / ".covey/worktrees").glob("*/report.log")
    assert (detour.reason.endswith(": report.log"), kept.read_text()) == (True, "Found it.")


@pytest.mark.parametrize("moment", MERGE_STAGES)
async def test_a_killed_merge_is_undone_without_a_resume(runtime, tree, moment):
    before = tree.state()
    assert kill_at(moment, tree, "lead") == MERGE_STAGES[moment]

    assert (await runtime.undo("run")).status == "completed"
    assert tree.state() == before


@pytest.mark.parametrize(
    ("moment", "changed"),
    [("files-changed-1", 2), ("first file", 1), ("files-restored-0", 0)],
)
async def test_a_killed_undo_is_finished_by_the_next_one(runtime, tree, moment, changed):
    before = tree.state()
    await runtime.run("lead", id="run")
    after = tree.state()
    assert sum(kill_at(moment, tree, "undo")) == changed

    undone = await runtime.undo("run")
    assert (undone.status, tree.state()) == ("completed", before)
    await runtime.undo(undone.run)
    assert tree.state() == after
