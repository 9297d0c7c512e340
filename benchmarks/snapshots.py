"""What it costs to record changes to files, to use a worktree and to undo, in a large repository.

uv run python benchmarks/snapshots.py [FILES]

The baseline of `edit` and `shell` is the same tool with `changes_files` off. Calls of the two
take turns, so that a busy machine slows both.
"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import covey
from covey.tools.files import FILE_TOOLS
from covey.tools.programs import PROGRAM_TOOLS

FILES_PER_FOLDER, LINES_PER_FILE = 50, 40
EDITS, COMMANDS, WORKTREES = 20, 5, 3
UNRECORDED = {e.name: replace(e, changes_files=False) for e in (*FILE_TOOLS, *PROGRAM_TOOLS)}

seconds: dict[str, list[float]] = defaultdict(list)


@contextmanager
def timed(job: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds[job].append(time.perf_counter() - began)


def path_of(number: int) -> str:
    return f"src/package_{number // FILES_PER_FOLDER}/module_{number}.py"


def make_repository(root: Path, files: int) -> None:
    """Every file differs, and has about 1 KB."""
    for number in range(files):
        (path := root / path_of(number)).parent.mkdir(parents=True, exist_ok=True)
        lines = (f"value_{n} = {hash((number, n)) % 10**14}\n" for n in range(LINES_PER_FILE))
        path.write_text("".join(lines))
    git(root, "init", "-q")
    git(root, "-c", "core.bigFileThreshold=1", "add", "-A")  # One pack, as after a clone.
    git(root, "commit", "-qm", "First")


def git(root: Path, *words: str) -> str:
    settings = ("-c", "user.name=Ann", "-c", "user.email=ann@shop.example", "-c", "gc.auto=0")
    return subprocess.check_output(["git", *settings, *words], cwd=root, text=True)


def an_edit(number: int) -> dict[str, str]:
    return {"path": path_of(number), "old": "value_7 =", "new": "value_seven ="}


async def edits(ctx: covey.Context) -> None:
    for number in range(EDITS):
        with timed("edit, unrecorded"):
            await ctx.call_tool(UNRECORDED["edit"], an_edit(EDITS + number))
        with timed("edit"):
            await ctx.call_tool("edit", an_edit(number))


async def commands(ctx: covey.Context) -> None:
    async def append(tool: object, number: int) -> None:
        result = await ctx.call_tool(tool, {"command": f"echo pass >> {path_of(number)}"})
        assert result["success"], result

    await append(UNRECORDED["shell"], 2 * EDITS - 1)  # The sandbox's own first use.
    for number in range(1 + COMMANDS):
        with timed("shell, unrecorded"):
            await append(UNRECORDED["shell"], EDITS + number)
        with timed("shell" if number else "shell, the first"):
            await append("shell", number)


async def fixer(task: covey.Task, ctx: covey.Context) -> list[float]:
    began = time.perf_counter()
    await ctx.call_tool("edit", an_edit(task.input))
    return [began, time.perf_counter()]


async def worktrees(ctx: covey.Context) -> None:
    for number in range(WORKTREES):
        called = time.perf_counter()
        outcome = await ctx.call("fixer", input=2 * EDITS + number, isolation="worktree")
        began, ended = outcome.result
        seconds["making a worktree"].append(began - called)
        seconds["merging and removing a worktree"].append(time.perf_counter() - ended)


async def measure(root: Path) -> None:
    agents = [edits, commands, fixer, worktrees]
    async with covey.Runtime(agents, folder=root, yes=True) as runtime:
        runs = [(await runtime.run(name)) for name in ("edits", "commands", "worktrees")]
        assert all(each.status == "completed" for each in runs), runs
        for outcome in reversed(runs):
            with timed(job := "undo"):
                undone = await runtime.undo(outcome.run)
            files = {path for each in undone.result for path in each.get("files", ())}
            seconds[f"undo of {len(files)} files"] = seconds.pop(job)
    # Only the unrecorded changes are left.
    changed = git(root, "diff", "--name-only").split()
    assert sorted(changed) == sorted(map(path_of, range(EDITS, 2 * EDITS))), changed


def megabytes(folder: Path) -> float:
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file()) / 2**20


def main() -> None:
    files = max(int(sys.argv[1]), 2 * EDITS + WORKTREES) if sys.argv[1:] else 50_000
    with tempfile.TemporaryDirectory() as temporary:
        make_repository(root := Path(temporary), files)
        print(f"{files:,} files, {megabytes(root / 'src'):.0f} MB", flush=True)
        asyncio.run(measure(root))
        for job, times in seconds.items():
            low, median, high = (1000 * each(times) for each in (min, statistics.median, max))
            print(f"{job}: median {median:,.1f} ms ({low:,.1f} to {high:,.1f}, {len(times)} calls)")
        print(f".covey/snapshots: {megabytes(root / '.covey/snapshots'):.0f} MB")


if __name__ == "__main__":
    main()
