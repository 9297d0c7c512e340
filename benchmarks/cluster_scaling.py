"""How a cluster's work grows with its workers, and where it stops. Run it from the checkout:

uv run python -m benchmarks.cluster_scaling

It starts PostgreSQL and Temporal's development server, whose programs must be on PATH.
"""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import covey
from tests.cluster.project import workers, write_project
from tests.support.servers import Postgres, Temporal

SLOTS, MODEL_SECONDS, MODEL_TASKS, QUICK_TASKS, SINGLE_RUNS = 10, 2, 300, 10_000, 30
BATCH_SIZES = 5000, 30_000
AGENTS = f"""
    import asyncio, covey
    from covey.testing import ScriptedModel

    async def reply(request):
        await asyncio.sleep({MODEL_SECONDS})
        return "Done."

    thinker = covey.ModelAgent("thinker", model=ScriptedModel(reply))

    @covey.agent
    async def quick():
        return 1

    @covey.agent
    async def stuck(ctx):
        await ctx.step("began", lambda: None, read_only=True)
        await asyncio.sleep(10)
"""


async def rate(client: covey.Runtime, agent: str, count: int, concurrency: int) -> float:
    started = time.perf_counter()
    tasks, budget = ["Go."] * count, {"tokens": 10**9}
    outcome = await client.batch(agent, tasks, concurrency=concurrency, budget=budget)
    assert outcome.status == "completed", outcome
    return count / (time.perf_counter() - started)


async def compare(single: covey.Runtime, cluster: covey.Runtime, count: int) -> None:
    """The two take turns, since a shared machine's speed drifts."""
    rounds = [
        [await rate(each, "quick", count, 1000) for each in (single, cluster)] for _ in range(3)
    ]
    one, many = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{count:,} tasks that do nothing: {one:.0f} a second in one process on SQLite, "
        f"and {many:.0f} on the cluster, or {many / one:.0%}"
    )


async def latency(client: covey.Runtime) -> float:
    seconds = []
    for _ in range(SINGLE_RUNS):
        started = time.perf_counter()
        await client.run("quick")
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


async def killed_halfway(client: covey.Runtime, project: Path) -> int:
    """How many tasks of a batch complete, if one of its two workers is killed halfway."""
    with workers(project, 2) as (first, _):

        def tasks() -> Iterator[str]:
            for number in range(QUICK_TASKS):
                if number == QUICK_TASKS // 2:
                    first.kill()
                yield "Go."

        outcome = await client.batch("quick", tasks(), concurrency=1000)
    return sum([each.result == 1 async for _, each in client.results(outcome.run)])


async def main(project: Path, alone: Path) -> None:
    async with covey.Runtime.load(project) as client:
        rates = {}
        for count in (1, 3):
            with workers(project, count, "--slots", str(SLOTS)):
                rates[count] = await rate(client, "thinker", MODEL_TASKS, 60)
            print(
                f"{count} worker(s), a {MODEL_SECONDS} s model: {rates[count]:.1f} tasks a second"
            )
        print(f"three workers do {rates[3] / rates[1]:.2f} times the work of one")

        with workers(project, 1):
            print(f"a run that does nothing: {await latency(client) * 1000:.0f} ms, the median")
            async with covey.Runtime.load(alone) as single:
                for count in BATCH_SIZES:
                    await compare(single, client, count)

        completed = await killed_halfway(client, project)
        assert completed == QUICK_TASKS, f"only {completed} tasks completed"
        print(f"with a worker killed halfway, all {completed:,} completed")

        with workers(project, 1) as (first,):
            handle = await client.start("stuck")
            while len(await client.events(handle.id)) < 4:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            with workers(project, 1):
                first.kill()
                killed = time.time()
                await handle
        resumed = [e for e in await client.events(handle.id) if type(e) is covey.events.RunResumed]
        print(f"from a worker's death to its run going on: {resumed[-1].at - killed:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name, each) for each in ("postgres", "temporal", "project", "alone")]
        for folder in folders:
            folder.mkdir()
        with Postgres(folders[0]) as postgres, Temporal(folders[1]) as temporal:
            settings = {"journal": postgres.url, "engine": temporal.url}
            files = {"agents/a.py": AGENTS}
            alone = write_project(folders[3], {}, files)
            asyncio.run(main(write_project(folders[2], settings, files), alone))
