"""What reads a whole run again: export, replay, fork and the crash test."""

from pathlib import Path

from benchmarks.growth.agents import clerk_in, kilobyte
from benchmarks.growth.measuring import Figures, expect, job
from covey.testing import assert_durable


@job(100, "recorded turns")
async def replay(folder: Path, count: int) -> Figures:
    figures, file = Figures(), folder / "run.jsonl"
    async with clerk_in(folder, count) as runtime:
        run = expect("completed", await runtime.run("clerk", "Go.")).run
        with figures.cpu("export"):
            await runtime.export(run, file)
        figures["export, KB"] = file.stat().st_size / 1000
        with figures.cpu("replay of the export"):
            replayed = await runtime.replay(file)
        with figures.cpu("fork from the last turn"):
            fork = await runtime.fork(run, f"clerk/turn-{count + 1}")
    assert kilobyte(count - 1) in file.read_text()
    assert (replayed.outcome.result, replayed.differences) == ("Done.", [])
    assert expect("completed", fork).usage.output_tokens == 20  # It paid for one turn.
    figures.journal(folder)
    return figures


@job(15, "steps in a crash test")
async def crash_test(folder: Path, count: int) -> Figures:
    """The points grow with the run until their cap, and each resume goes through the whole run."""
    figures = Figures()
    async with clerk_in(folder, count // 2) as runtime:
        for kind, agent in (("function", "stepper"), ("model", "clerk")):
            outcome = await runtime.run(agent, input={"steps": count, "waits": False})
            with figures.cpu(f"a {kind} agent"):
                tested = await assert_durable(runtime, expect("completed", outcome).run)
            assert tested.points >= min(count, 50) // 2
            figures[f"a {kind} agent, points"] = tested.points
    return figures
