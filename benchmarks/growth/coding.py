"""Changes to files, worktrees and the project's instructions. CPU includes git's."""

import itertools
from pathlib import Path
from typing import Any

import covey
from benchmarks.growth.agents import Model, kilobyte
from benchmarks.growth.measuring import Figures, expect, job
from covey.testing import call


def fill(folder: Path, files: int) -> None:
    for number in range(files):
        (path := folder / name_of(number)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"old\n{kilobyte(number)}\n")


def name_of(number: int) -> str:
    return f"src/package_{number // 50}/module_{number}.py"


def edited(folder: Path) -> int:
    return sum(each.read_text().startswith("new") for each in (folder / "src").rglob("*.py"))


@covey.tool(changes_files=True)
def rewrite(number: int, ctx: covey.Context) -> None:
    """Is recorded as a command is, and needs no sandbox."""
    Path(ctx.workspace, name_of(number)).write_text("new\n")


@covey.agent
async def editor(task: covey.Task, ctx: covey.Context) -> None:
    for number in task.input:
        await ctx.call_tool("edit", {"path": name_of(number), "old": "old", "new": "new"})


@covey.agent
async def rewriter(task: covey.Task, ctx: covey.Context) -> None:
    await ctx.call_tool(rewrite, {"number": task.input})


@covey.agent
async def lead(task: covey.Task, ctx: covey.Context) -> None:
    for number in task.input:
        await ctx.call("editor", input=[number], isolation="worktree")


def team_in(folder: Path, files: int) -> covey.Runtime:
    fill(folder, files)
    return covey.Runtime([editor, rewriter, lead], folder=folder, yes=True)


@job(30, "edited files")
async def edits(folder: Path, count: int) -> Figures:
    figures = Figures()
    async with team_in(folder, count) as runtime:
        await runtime.runs()
        with figures.cpu("the run"):
            run = expect("completed", await runtime.run("editor", input=[*range(count)])).run
        with figures.cpu("its diff"):
            patch = await runtime.diff(run)
        assert patch.count("\n+new\n") == edited(folder) == count
        with figures.cpu("undoing it"):
            expect("completed", await runtime.undo(run))
    assert not edited(folder)
    figures.journal(folder)
    return figures


@job(300, "files in the workspace")
async def workspace(folder: Path, count: int) -> Figures:
    figures = Figures()
    async with team_in(folder, count) as runtime:
        for number, which in enumerate(("the first", "a later")):
            with figures.cpu(f"{which} call with `changes_files`"):
                outcome = await runtime.run("rewriter", input=number)
            assert name_of(number) in await runtime.diff(expect("completed", outcome).run)
        with figures.cpu("a call in a worktree, and its merge"):
            expect("completed", await runtime.run("lead", input=[2]))
    assert edited(folder) == 3
    return figures


@job(3, "worktrees in one run")
async def worktrees(folder: Path, count: int) -> Figures:
    figures = Figures()
    async with team_in(folder, 50) as runtime:
        with figures.cpu("the run"):
            expect("completed", await runtime.run("lead", input=[*range(count)]))
    assert edited(folder) == count
    return figures


@job(20, "folders with instructions")
async def instructions(folder: Path, count: int) -> Figures:
    def script(request: covey.Request) -> Any:
        if (number := next(turns)) < count:
            return call("read", path=f"part_{number}/notes.txt")
        given = request.instructions + "".join(each.text for each in request.messages)
        return str(given.count("Local rule"))

    for number in range(count):
        (part := folder / f"part_{number}").mkdir()
        (part / "CLAUDE.md").write_text(f"Local rule {number}.")
        (part / "notes.txt").write_text(kilobyte(number))
    (agents := folder / ".claude/agents").mkdir(parents=True)
    (agents / "reader.md").write_text(
        "---\nname: reader\ndescription: Reads.\ntools: Read\n---\nRead.\n"
    )
    figures, turns = Figures(), itertools.count()
    settings = {"model": Model(script), "limits": {"iterations": count + 9}}
    with figures.cpu("loading, and a run that reads a file in each"):
        async with covey.Runtime.load(folder, **settings) as runtime:
            outcome = await runtime.run("reader", "Go.")
    assert expect("completed", outcome).result == str(count), outcome
    figures.journal(folder)
    return figures
