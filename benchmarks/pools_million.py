"""Tasks through a strategy's pools with the journal on, killed once halfway. Linux or macOS.

uv run python benchmarks/pools_million.py [TASKS]

A machine's speed drifts over such a time. So beside the job, ten that are a tenth of its size run
one after another, and the two sizes meet the same conditions.
"""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import covey


@covey.agent
async def square(task: covey.Task) -> int:
    return task.input["n"] ** 2


def tasks(count: int, killed_at: int | None) -> Iterator[dict[str, object]]:
    for n in range(count):
        if n == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        yield {"n": n, "priority": ("high", "normal", "low")[n % 3]}


async def work(count: int, phase: str) -> None:
    fast, bulk = (covey.Pool(name, agent=square, capacity=100) for name in ("fast", "bulk"))
    routes = [{"priority": "high", "pool": fast, "weight": 3}, {"priority": "high", "pool": bulk}]
    swarm = covey.Strategy("swarm", routes=[*routes, bulk])
    async with covey.Runtime([swarm], journal="journal.db") as runtime:
        if phase == "read":
            total = 0
            async for _, outcome in runtime.results("b"):
                total += outcome.result
            assert total == sum(n**2 for n in range(count)), "a result is missing or wrong"
            return
        killed_at = count // 2 if phase == "first" else None
        outcome = await runtime.batch(swarm, tasks(count, killed_at), id="b")
        assert outcome.result["completed"] == count, outcome


def measure(count: int) -> tuple[float, ...]:
    seconds, cpu, megabytes = {}, {}, 0.0
    with tempfile.TemporaryDirectory() as folder:
        for phase, code in (("first", -signal.SIGKILL), ("second", 0), ("read", 0)):
            command = [sys.executable, Path(__file__).resolve(), str(count), phase]
            started = time.perf_counter()
            with subprocess.Popen(command, cwd=folder) as process:
                _, status, usage = os.wait4(process.pid, 0)
            assert os.waitstatus_to_exitcode(status) == code, f"the {phase} process failed"
            seconds[phase], cpu[phase] = time.perf_counter() - started, sum(usage[:2])
            peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            megabytes = max(megabytes, peak)
        size = sum(file.stat().st_size for file in Path(folder).glob("journal.db*"))
    wall, used = (1000 * (each["first"] + each["second"]) / count for each in (seconds, cpu))
    return megabytes, wall, used, 1000 * seconds["read"] / count, size / 1e6


def compare(count: int) -> None:
    with ThreadPoolExecutor() as threads:
        large = threads.submit(measure, count)
        small = [measure(count // 10) for _ in range(10)]
    print("    tasks  peak MB ms a task  CPU ms  ms read  journal MB")
    for size, figures in (
        (count // 10, map(mean, zip(*small, strict=True))),
        (count, large.result()),
    ):
        print("{:>9,} {:>8.0f} {:>9.2f} {:>7.2f} {:>8.2f} {:>11.0f}".format(size, *figures))


if __name__ == "__main__":
    match sys.argv[1:]:
        case [count, phase]:
            asyncio.run(work(int(count), phase))
        case given:
            compare(int(given[0]) if given else 1_000_000)
