"""How long `runtime.trace` takes among many runs, when few derive from the source and when all do.

uv run python benchmarks/trace.py [RUNS]
"""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

import covey

FEW, CONCURRENT, REPEATS = 100, 500, 3


@covey.tool(read_only=True, untrusted=True)
async def fetch(url: str) -> str:
    return "An offer. " * 100


@covey.tool(targets=["to"])
async def send(to: str) -> str:
    return to


async def reader(task, ctx):
    await ctx.call_tool(fetch, {"url": task.prompt})
    await ctx.call_tool(send, {"to": "ann@shop.example"})


async def fill(journal: Path, runs: int) -> None:
    """Every run reads a page of one host. `FEW` of them, evenly spread, read the same page."""
    pages = [n if n % (runs // FEW) else "offer" for n in range(runs)]
    async with covey.Runtime([reader], journal=journal) as runtime:
        for start in range(0, runs, CONCURRENT):
            urls = (f"https://news.example/{each}" for each in pages[start : start + CONCURRENT])
            outcomes = await asyncio.gather(*(runtime.run("reader", url) for url in urls))
            assert all(each.status == "completed" for each in outcomes)


async def timed(journal: Path, source: str) -> tuple[float, int]:
    """The seconds that a new runtime takes, and the number of runs that it finds."""
    async with covey.Runtime(journal=journal) as runtime:
        began = time.perf_counter()
        found = await runtime.trace(source)
        seconds = time.perf_counter() - began
    assert len(found.effects) == len(found.runs)
    return seconds, len(found.runs)


def main() -> None:
    runs = max(int(sys.argv[1]), FEW) if sys.argv[1:] else 10_000
    with tempfile.TemporaryDirectory() as temporary:
        began = time.perf_counter()
        asyncio.run(fill(journal := Path(temporary, "journal.db"), runs))
        print(f"{runs:,} runs made in {time.perf_counter() - began:.0f} s", flush=True)
        for source in ("https://news.example/offer", "news.example"):
            times, found = zip(
                *(asyncio.run(timed(journal, source)) for _ in range(REPEATS)), strict=True
            )
            spread = f"{min(times):.2f} to {max(times):.2f}"
            print(f"{found[0]:,} derive: median {statistics.median(times):.2f} s ({spread})")


if __name__ == "__main__":
    main()
