"""The order example from its first webhook to its undo, and a process that dies on the way."""

import asyncio
import os

import httpx2

import covey
from covey.server import Server
from covey.testing import SkippingClock
from tests.runtime.crash_team import append, die_at_commit, lines
from tests.support.order import PIANO, SECRET, SIGNATURE, UNDONE, deliver, ledger

# The line that each step writes, and the data that says it happened. Without data, a no gives up.
EFFECTS = {
    "book": (UNDONE[0], "payment-7"),
    "reserve": (UNDONE[1], "piano"),
    "mail": (UNDONE[2], "done"),
    "ship": ("shipped piano", "done"),
    "release": (UNDONE[3], "done"),
    "refund": (UNDONE[4], "done"),
}


class LastingClock(SkippingClock):
    """Time that one life has skipped stays skipped in the next."""

    def __init__(self, folder):
        super().__init__()
        self._file = folder / "skipped"
        for duration in lines(self._file):
            super().skip(duration)

    def skip(self, duration):
        append(self._file, duration)
        super().skip(duration)


def make_runtime(folder, clock=None):
    """The folders of all lives lie beside the project."""
    return covey.Runtime.load(
        folder.parent / "order",
        journal=folder / "journal.db",
        clock=clock or LastingClock(folder),
        env={"HOOK_SECRET": SECRET},
        notify=[{"on": ["failed"], "url": (folder.parent / "receiver").read_text()}],
    )


async def answer_truthfully(runtime, folder):
    """As a person would who reads the ledger. Only an effect that was cut short may ask."""
    while questions := await runtime.approvals():
        (asked,) = questions
        assert asked.kind == "unknown_outcome", asked
        append(folder / "questions", asked.step)
        line, result = EFFECTS[asked.tool]
        if line in ledger(folder):
            await runtime.reject(asked.id, data=result)
        else:
            await runtime.approve(asked.id)


async def send_webhooks(folder):
    server = Server(runtime := make_runtime(folder), token="t" * 32, hosts=["covey"])
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(server), base_url="http://covey")
    async with server.lifespan(), client:
        for name, body in (("paid", PIANO), ("signed", SIGNATURE)):
            status = await deliver(client, name, body)
            # A delivery that was acknowledged before a crash must still be known after it.
            assert status in ((200,) if name in lines(folder / "accepted") else (200, 202))
            append(folder / "accepted", name)
            while not has_stopped((await runtime.events("order-7"))[-1], name):
                await asyncio.sleep(0.01)


def has_stopped(last, webhook):
    """Whether the order has acted on this webhook, and gone as far as it can."""
    is_ending = isinstance(last, covey.events.RunEnded)
    return is_ending and webhook not in [each.name for each in last.outcome.waits]


async def tick(folder, skip=None):
    async with make_runtime(folder, clock := LastingClock(folder)) as runtime:
        if skip:
            clock.skip(skip)
        await runtime.tick()
        assert not await runtime.runs(status="interrupted")
        await answer_truthfully(runtime, folder)


async def finish(folder):
    await send_webhooks(folder)
    await tick(folder, skip="3d")


def live_until(folder, moment, number):
    os.chdir(folder)
    die_at_commit(folder, moment, number)
    asyncio.run(finish(folder))
