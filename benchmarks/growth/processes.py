"""Several processes that write to one journal."""

import multiprocessing
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path

import covey
from benchmarks.growth.agents import echo, stepper
from benchmarks.growth.measuring import Figures, expect, job

RUNS_A_PROCESS, STEPS_A_RUN = 20, 5


def write_runs(folder: Path, ready: Barrier, done: Barrier) -> None:
    with covey.Runtime([echo, stepper], folder=folder) as runtime:
        runtime.run_sync("echo", "Hello.")
        ready.wait()
        task = {"steps": STEPS_A_RUN, "waits": False}
        outcomes = [runtime.run_sync("stepper", input=task) for _ in range(RUNS_A_PROCESS)]
        done.wait()
    for outcome in outcomes:
        expect("completed", outcome)


@job(5, "processes on one journal", warm_up=False)
async def processes(folder: Path, count: int) -> Figures:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["covey.runtime.runtime"])
    ready, done = (context.Barrier(count + 1, timeout=300) for _ in range(2))
    writers = [context.Process(target=write_runs, args=(folder, ready, done)) for _ in range(count)]
    for writer in writers:
        writer.start()
    ready.wait()
    start = time.perf_counter()
    done.wait()
    wall = time.perf_counter() - start
    for writer in writers:
        writer.join()
    assert not any(writer.exitcode for writer in writers), "a process failed"
    return Figures(
        {f"{RUNS_A_PROCESS} runs of {STEPS_A_RUN} effects in each, wall ms": 1000 * wall}
    )
