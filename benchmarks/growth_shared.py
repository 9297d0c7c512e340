"""Jobs whose steps share a value that grows with the job, or whose run is resumed many times."""

import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

import covey

Figures = dict[str, float]


def words(seed: object, size: int) -> str:
    """Text that does not repeat, and that compression only halves."""
    return random.Random(str(seed)).randbytes(size // 2).hex()


class Talker:
    """A model that answers every message with 300 bytes, and has no window."""

    name, context, max_output, price, cache_minimum = "bench/talker", None, None, None, None

    async def reply(self, request: covey.Request, _listener: object) -> covey.Reply:
        text = words((len(request.messages), request.messages[-1].text[:60]), 300)
        return covey.Reply(covey.Message("assistant", text), usage=covey.Usage(request.tokens, 99))


def expect(status: str, outcome: covey.Outcome) -> covey.Outcome:
    if outcome.status != status:
        raise SystemExit(f"expected a run that is {status}: {outcome}")
    return outcome


class Meter:
    """The CPU time since its creation, and the journal's growth, without its empty tables."""

    def __init__(self, folder: Path) -> None:
        self._journal = folder / ".covey/journal.db"
        self._bytes, self._cpu = self._stored(), time.process_time()

    def _stored(self) -> int:
        import contextlib
        import sqlite3

        with contextlib.closing(sqlite3.connect(self._journal)) as db:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return db.execute(query).fetchone()[0]

    def read(self, what: str = "") -> Figures:
        cpu = 1000 * (time.process_time() - self._cpu)
        return {f"{what}CPU ms": cpu, f"{what}journal, KB": (self._stored() - self._bytes) / 1000}


async def conversation(folder: Path, count: int) -> Figures:
    agent = covey.ModelAgent("chat", model=Talker())
    (folder / ".env").write_text("SHOP_API_KEY=a-secret-to-look-for-1234\n")
    async with covey.Runtime.load(folder, agents=[agent]) as runtime:
        await runtime.run("chat", "Hello.", session="first")
        meter = Meter(folder)
        for turn in range(count):
            expect("completed", await runtime.run("chat", words(turn, 300), session="long"))
        return meter.read()


@covey.agent
async def rate(task: covey.Task) -> dict[str, object]:
    return {"item": task.input, "text": words(task.input, 100)}


async def fan_outs(folder: Path, count: int) -> Figures:
    figures = {}
    for kind, agent in (("functions", rate), ("models", covey.ModelAgent("a", model=Talker()))):
        first = covey.FanOut("first", items="input.items", agent=rate)
        second = covey.FanOut("second", items="input.items", agent=agent)
        async with covey.Runtime(
            [covey.Sequential("both", agents=[first, second])], folder=folder
        ) as runtime:
            await runtime.run("both", input={"items": [0]})
            meter = Meter(folder)
            outcome = await runtime.run("both", input={"items": [*range(count)]})
            figures |= meter.read(f"{kind}: ")
            assert len(expect("completed", outcome).result) == count
    return figures


@covey.tool(approval=True)
async def pay(item: int) -> str:
    """Pay for an item."""
    return "paid"


@covey.agent
async def payer(task: covey.Task, ctx: covey.Context) -> str:
    return await ctx.call_tool(pay, {"item": task.input})


async def approvals(folder: Path, count: int) -> Figures:
    figures = {}
    for kind, concurrency in (("10 at a time", 10), ("all at once", count)):
        fan_out = covey.FanOut("all", items="input.items", agent=payer, concurrency=concurrency)
        async with covey.Runtime([fan_out], folder=folder) as runtime:
            await runtime.approve((await runtime.run("all", input={"items": [0]})).approvals[0].id)
            meter = Meter(folder)
            outcome = await runtime.run("all", input={"items": [*range(count)]})
            for _ in range(count):
                outcome = await runtime.approve(expect("waiting", outcome).approvals[0].id)
            figures |= meter.read(f"{kind}: ")
            assert len(expect("completed", outcome).result) == count
    return figures


if __name__ == "__main__":
    for name in sys.argv[1:]:
        name, _, only = name.partition("=")
        count = {"approvals": 20}.get(name, 100)
        got = []
        for n in [int(only)] if only else (count, 10 * count):
            with tempfile.TemporaryDirectory() as folder:
                got.append(asyncio.run(globals()[name](Path(folder), n)))
        for k in got[0]:
            print(name, k, f"{got[0][k]:.0f} {got[-1][k]:.0f} {got[-1][k] / got[0][k]:.1f}")
