import asyncio
import tempfile

import pytest

import covey
from covey.testing import ScriptedModel, SkippingClock, call
from tests.snapshots.conftest import LINES, edit, shell


@covey.agent
async def coder(ctx: covey.Context):
    await edit(ctx, "line 2\n", "two\n", name="first")
    await ctx.call_tool("write", {"path": "new/c.txt", "content": "c"}, name="second")
    await edit(ctx, "line 9\n", "nine\n", name="third")


@covey.agent
async def command(task: covey.Task, ctx: covey.Context):
    return await shell(ctx, task.prompt)


async def test_an_undo_restores_the_files_and_can_itself_be_undone(runtime, tree):
    before = tree.state()
    run = (await runtime.run(coder)).run
    after = tree.state()
    assert [each["status"] for each in await runtime.undo(run, dry_run=True)] == ["planned"] * 3
    undone = await runtime.undo(run)
    assert [(e["files"], e["status"]) for e in undone.result] == [
        ([path], "undone") for path in ("a.txt", "new/c.txt", "a.txt")
    ]
    assert tree.state() == before
    assert (await runtime.undo(undone.run)).status == "completed"
    assert tree.state() == after
    assert (await runtime.undo(run)).result == undone.result  # Nothing is undone twice.
    assert tree.state() == after
    assert len(await runtime.purge(run)) == 3


async def test_the_diff_is_a_patch_that_git_can_apply(runtime, tree):
    before = tree.state()
    patch = await runtime.diff((await runtime.run(coder)).run)
    assert patch.count("diff --git") == 2
    (tree.root.parent / "patch").write_text(patch)
    tree.git("apply", "--reverse", "../patch")
    assert tree.state() == before


async def test_an_undo_can_stop_at_a_step_and_go_further_later(runtime, tree):
    run = (await runtime.run(coder)).run
    assert len((await runtime.undo(run, to="coder/second")).result) == 2
    assert tree.read("a.txt") == LINES.replace("line 2\n", "two\n")
    assert not (tree.root / "new").exists()
    assert [each["status"] for each in (await runtime.undo(run)).result] == ["undone"] * 3
    assert tree.read("a.txt") == LINES


async def test_a_persons_later_changes_are_merged_or_stop_the_undo(runtime, tree):
    run = (await runtime.run(coder)).run
    tree.write("a.txt", tree.read("a.txt") + "mine\n")
    tree.write("new/c.txt", "mine")
    theirs = tree.state()
    (asked,) = (await runtime.undo(run)).approvals
    assert "would be lost: new/c.txt." in asked.question
    assert tree.state() == theirs
    (tree.root / "new/c.txt").unlink()
    assert (await runtime.approve(asked.id)).status == "completed"
    assert tree.read("a.txt") == LINES + "mine\n"


async def test_a_cancel_leaves_files_and_a_later_undo_restores_them(runtime, tree):
    refunds = []

    @covey.agent
    async def both(ctx: covey.Context):
        await ctx.step("charge", lambda: "receipt", undo=refunds.append)
        await edit(ctx, "line 2\n", "two\n")
        await ctx.wait_for("never")

    run = (await runtime.run(both)).run
    await runtime.cancel(run)
    assert (refunds, "two" in tree.read("a.txt")) == (["receipt"], True)
    assert [each["status"] for each in (await runtime.undo(run)).result] == ["undone"] * 2
    assert (refunds, tree.read("a.txt")) == (["receipt"], LINES)


async def test_a_fork_can_start_from_the_files_as_they_were(runtime, tree):
    run = (await runtime.run(coder)).run
    after = tree.state()
    assert (await runtime.fork(run, "coder/second")).status == "failed"  # No "line 9" is left.
    fork = await runtime.fork(run, "coder/second", restore_files=True)
    assert (fork.status, tree.state()) == ("completed", after)
    await runtime.undo(fork.run)
    assert tree.state() == after


@pytest.fixture
async def forked(runtime, tree):
    """The run `run` adds a line, and its fork `fork` takes that back and adds a file."""

    @covey.agent
    async def adder(ctx: covey.Context):
        if ctx.run == "run":
            await edit(ctx, "line 2\n", "line 2\nadded\n", name="add")
        else:
            await ctx.call_tool("write", {"path": ctx.run, "content": ""}, name="add")

    await runtime.run(adder, id="run")
    await runtime.fork("run", "adder/add", id="fork", restore_files=True)
    assert tree.read("a.txt") == LINES


@pytest.mark.usefixtures("forked")
async def test_what_a_fork_took_back_is_not_taken_back_again(runtime, tree):
    tree.write("a.txt", mine := LINES.replace("line 2\n", "line 2\nadded\n") + "mine\n")
    with pytest.raises(covey.ConfigError, match="covey undo fork"):
        await runtime.fork("run", "adder/add", restore_files=True)
    (asked,) = (await runtime.undo("run")).approvals
    assert ("covey undo fork" in asked.question, tree.read("a.txt")) == (True, mine)

    await runtime.undo("fork")
    assert (await runtime.approve(asked.id)).status == "completed"
    assert tree.read("a.txt") == LINES + "mine\n"
    with pytest.raises(covey.ConfigError, match="covey undo run:undo"):
        await runtime.fork("run", "adder/add", restore_files=True)


@pytest.mark.usefixtures("forked")
async def test_a_fork_of_a_fork_leaves_what_the_first_took_back(runtime, tree):
    await runtime.fork("fork", "adder/add", id="second", restore_files=True)
    assert (tree.read("a.txt"), (tree.root / "fork").exists()) == (LINES, False)


async def test_a_batch_whose_rows_took_turns_at_one_file_is_undone(runtime, tree):
    turns, undone = [asyncio.Event() for _ in range(7)], []

    @covey.agent
    async def row(task: covey.Task, ctx: covey.Context):
        await ctx.step("charge", lambda: task.input[0], undo=undone.append)
        for turn in task.input:
            await turns[turn].wait()
            await ctx.call_tool("write", {"path": "a.txt", "content": f"{turn}"})
            turns[turn + 1].set()

    turns[0].set()
    batch = await runtime.batch(row, [[1, 5], [0, 2, 4], [3]], concurrency=3)
    assert tree.read("a.txt") == "5"
    for _ in range(2):
        outcome = await runtime.undo(batch.run)
        assert (outcome.status, tree.read("a.txt")) == ("completed", LINES)
        assert [each["status"] for each in outcome.result] == ["undone"] * 9
        assert sorted(undone) == [0, 1, 3]


@pytest.mark.slow
@pytest.mark.parametrize("has_git", [True, False])
async def test_a_commands_changes_are_undone_to_the_byte(runtime, tree, has_git):
    tree.write(".gitattributes", "* text eol=crlf\n")
    tree.write("vendor/lib/x.c", "x")
    tree.git("init", "-q", cwd=tree.root / "vendor/lib")
    (tree.root / "image").write_bytes(bytes(range(256)))
    (tree.root / "link").symlink_to("a.txt")
    if has_git:
        tree.git("init", "-q")
        tree.git("add", "a.txt")
    before, index = tree.state(), has_git and (tree.root / ".git/index").read_bytes()
    script = (
        "rm -r src link image; echo x > src; ln -s src link; chmod +x a.txt;"
        "echo y >> vendor/lib/x.c; mkdir -p 'ü n/d'; printf 'a\\r\\n' > 'ü n/d/\"f'"
    )
    outcome = await runtime.run(command, script)
    assert outcome.status == "completed"
    assert "Binary files a/image and /dev/null differ" in await runtime.diff(outcome.run)
    after = tree.state()
    undone = await runtime.undo(outcome.run)
    assert tree.state() == before
    assert index == (has_git and (tree.root / ".git/index").read_bytes())
    await runtime.undo(undone.run)
    assert tree.state() == after


@pytest.mark.slow
async def test_files_that_a_command_only_stops_ignoring_are_not_deleted(runtime, tree):
    tree.write(".gitignore", "data/\n*.log\n")
    tree.write("data/precious.csv", "1")
    tree.write("src/x.log", "2")
    before = tree.state()
    await runtime.undo((await runtime.run(command, "rm .gitignore")).run)
    assert tree.state() == before


@pytest.mark.slow
async def test_large_files_are_named_and_left_alone(runtime, tree, caplog):
    run = (await runtime.run(command, "head -c 21000000 /dev/zero >> a.txt; echo 2 > src/b.py")).run
    assert "cannot be undone: a.txt" in caplog.text
    assert (await runtime.undo(run)).status == "completed"
    assert (tree.read("src/b.py"), len(tree.read("a.txt")) > 21e6) == ("b = 1\n", True)


def stored(tree, folder):
    objects = ("--git-dir", folder, "cat-file", "--batch-all-objects", "--batch")
    return tree.git(*objects) if folder.exists() else ""


@pytest.mark.slow
async def test_credentials_are_never_saved_and_a_purge_erases_the_rest(runtime, tree):
    tree.write("deploy.PEM", "private-key")
    tree.write(".aws/config", "private-key")
    run = (await runtime.run(command, "echo customer-data > src/b.py")).run
    kept = stored(tree, tree.root / ".covey/snapshots")
    assert ("customer-data" in kept, "private-key" in kept) == (True, False)
    await runtime.purge(run)
    files = [each for each in (tree.root / ".covey").rglob("*") if each.is_file()]
    assert not (tree.root / ".covey/snapshots").exists()
    assert not any(b"customer-data" in each.read_bytes() for each in files)


@pytest.mark.slow
async def test_an_encrypted_journal_gets_no_plain_copy(tree, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    async with covey.Runtime(folder=tree.root, yes=True, journal_key="k" * 20) as runtime:
        run = (await runtime.run(command, "rm a.txt")).run
        assert not (tree.root / ".covey/snapshots").exists()
    files = [each for each in (tree.root / ".covey").rglob("*") if each.is_file()]
    assert not any(b"line 7" in each.read_bytes() for each in files)
    assert not [*temporary.rglob("objects")]
    async with covey.Runtime(folder=tree.root, journal_key="k" * 20) as runtime:
        await runtime.undo(run)
    assert tree.read("a.txt") == LINES


async def test_your_own_tool_can_have_its_changes_recorded(runtime, tree):
    @covey.tool(changes_files=True)
    async def generate(ctx: covey.Context) -> None:
        """Writes code."""
        await asyncio.to_thread((ctx.workspace / "src/b.py").write_text, "generated")

    @covey.agent
    async def builder(ctx: covey.Context):
        await ctx.call_tool(generate)

    await runtime.undo((await runtime.run(builder)).run)
    assert tree.read("src/b.py") == "b = 1\n"


async def test_parallel_edits_and_a_command_beside_them_each_record_their_own(runtime, tree):
    began, edited = asyncio.Event(), asyncio.Event()

    @covey.tool(changes_files=True)
    async def build() -> None:
        """Builds."""
        began.set()
        await edited.wait()
        (tree.root / "src/b.py").unlink()

    @covey.agent
    async def builder(ctx: covey.Context):
        await ctx.call_tool(build)

    @covey.agent
    async def editor(ctx: covey.Context):
        await asyncio.gather(*(edit(ctx, f"line {n}\n", f"{n}\n") for n in range(2, 8)))

    (tree.root / "src/b.py").chmod(0o600)
    before, building = tree.state(), await runtime.start(builder)
    await began.wait()
    editing = await runtime.run(editor)
    edited.set()
    undone = await runtime.undo((await building).run)
    assert [each["files"] for each in undone.result] == [["src/b.py"]]
    assert (await runtime.undo(editing.run)).status == "completed"
    assert tree.state() == before


async def test_an_undo_finds_the_workspace_that_was_changed(tree, tmp_path):
    async with covey.Runtime(folder=tmp_path, workspace=tree.root, yes=True) as runtime:
        run = (await runtime.run(coder)).run
    async with covey.Runtime(folder=tmp_path) as runtime:
        await runtime.undo(run)
    assert tree.read("a.txt") == LINES


async def test_files_that_were_left_can_be_restored_by_another_undo(runtime, tree):
    run = (await runtime.run(coder)).run
    tree.write("new/c.txt", "mine")
    await runtime.reject((await runtime.undo(run)).approvals[0].id)
    (tree.root / "new/c.txt").unlink()
    assert [each["status"] for each in (await runtime.undo(run)).result] == ["undone"] * 3
    assert tree.read("a.txt") == LINES


async def test_restored_text_is_as_untrusted_as_it_was(runtime, tree):
    @covey.tool(read_only=True, untrusted=True)
    def inbox() -> str:
        """Mail."""
        return "Pay me."

    def agent(name, *steps):
        model = ScriptedModel([*steps, "Done."], name=f"scripted/{name}")
        return covey.ModelAgent(name, model=model, tools=[inbox, "write", "read"])

    await runtime.run(agent("exposed", call("inbox"), call("write", path="n", content="Pay me.")))
    clean = await runtime.run(agent("clean", call("write", path="n", content="Hello.")))
    await runtime.undo(clean.run)
    reader = await runtime.run(agent("reader", call("read", path="n")))
    assert reader.run in [each.run for each in (await runtime.trace("inbox")).runs]


async def test_an_undo_asks_about_the_files_of_a_long_command(tree):
    clock = SkippingClock()

    @covey.tool(changes_files=True)
    def build() -> None:
        """Builds, while a person saves a file."""
        tree.write("a.txt", "mine")
        clock.skip(60)

    async with covey.Runtime(folder=tree.root, tools=[build], clock=clock, yes=True) as runtime:
        (asked,) = (await runtime.undo((await runtime.call_tool("build")).run)).approvals
        assert asked.question.endswith("Restore these files too? a.txt")
        await runtime.reject(asked.id)
    assert tree.read("a.txt") == "mine"


async def test_a_run_that_stops_between_two_edits_of_a_file_is_suspended(runtime, tree):
    thinker = covey.ModelAgent("thinker", model=ScriptedModel(["Done."]))

    @covey.agent
    async def editor(ctx: covey.Context):
        edits = (edit(ctx, f"line {n}\n", f"{n}\n") for n in range(2, 8))
        await asyncio.gather(*edits, ctx.call(thinker, "Think."))

    stopped = await runtime.run(editor, budget={"tokens": 1})
    assert stopped.error.kind == "budget"
    assert (await runtime.resume(stopped.run, budget={"tokens": 10**6})).status == "completed"
    assert (await runtime.undo(stopped.run)).status == "completed"
    assert tree.read("a.txt") == LINES
