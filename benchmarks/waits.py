"""What sleeping runs cost: an idle server, `check --runs`, and a loop of sleeps. Linux only.

uv run python benchmarks/waits.py [SLEEPING_RUNS]
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import covey
from covey.testing import SkippingClock

IDLE_SECONDS = 20
AGENT = """
import covey

@covey.agent
async def order(task, ctx):
    for number in range(task.input):
        await ctx.step(f"step-{number}", lambda: number)
    await ctx.sleep("30d")
"""


def project(parent: str, name: str) -> Path:
    (folder := Path(parent, name) / "agents").mkdir(parents=True)
    (folder / "order.py").write_text(AGENT)
    return folder.parent


async def fill(folder: Path, runs: int, steps: int) -> None:
    async with covey.Runtime.load(folder) as runtime:
        for start in range(0, runs, 500):
            count = min(500, runs - start)
            await asyncio.gather(*(runtime.run("order", input=steps) for _ in range(count)))


def command(folder: Path, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "covey", "-C", str(folder), *arguments]


def idle_server(folder: Path) -> str:
    def cpu_seconds() -> float:
        fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    serve = command(folder, "serve", "--port", "0")
    with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        server.stdout.readline()
        time.sleep(3)
        before = cpu_seconds()
        time.sleep(IDLE_SECONDS)
        share = (cpu_seconds() - before) / IDLE_SECONDS
        pages = int(Path(f"/proc/{server.pid}/statm").read_text().split()[1])
        server.terminate()
    return f"{pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.0f} MB, {share:.1%} of a core"


async def sleeps(journal: Path, count: int) -> tuple[float, float]:
    """The CPU and wall seconds of one run that is suspended and woken `count` times."""

    async def daily(task, ctx):
        for _ in range(count):
            await ctx.sleep("1d")

    clock = SkippingClock()
    async with covey.Runtime([daily], journal=journal, clock=clock) as runtime:
        await runtime.runs()
        cpu, wall = time.process_time(), time.perf_counter()
        await runtime.run("daily")
        (outcome,) = await clock.advance(runtime, f"{count + 1}d")
        assert outcome.status == "completed"
        return time.process_time() - cpu, time.perf_counter() - wall


def main() -> None:
    many = int(sys.argv[1]) if sys.argv[1:] else 100_000
    with tempfile.TemporaryDirectory() as temporary:
        for count in (30, 100, 1000):
            cpu, wall = asyncio.run(sleeps(Path(temporary, f"{count}.db"), count))
            print(f"{count:,} sleeps: {cpu:.2f} s of CPU, {wall:.2f} s in all", flush=True)

        asyncio.run(fill(folder := project(temporary, "check"), 1000, steps=10))
        began = time.perf_counter()
        subprocess.run(command(folder, "check", "--runs"), check=True)
        print(f"check of 1,000 runs of 10 steps: {time.perf_counter() - began:.1f} s", flush=True)

        for runs in (1, many):
            asyncio.run(fill(folder := project(temporary, f"idle-{runs}"), runs, steps=0))
            print(f"idle server with {runs:,} sleeping runs: {idle_server(folder)}", flush=True)


if __name__ == "__main__":
    main()
