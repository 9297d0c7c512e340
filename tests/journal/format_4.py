"""What format 4 added, and the script that wrote it down. Never run that again.

`format-4.db` has three runs that wait: on a timer, with a signal that came early, and after an
undo that failed. The key beside it protects nothing else.
"""

import asyncio
import contextlib
import sqlite3
from pathlib import Path

import covey
from covey.types.clock import Clock

HERE = Path(__file__).parent
WRITTEN_AT = 1_798_761_600  # 2027-01-01T00:00Z
UNDONE, FAILURES = [], []


class StoppedClock(Clock):
    moment = WRITTEN_AT

    def now(self):
        return self.moment


def charge(number):
    return f"receipt-{number}"


def refund(receipt):
    if receipt in FAILURES:
        raise covey.NothingDone("the bank is closed")
    UNDONE.append(receipt)


async def sleeper(task, ctx):
    await ctx.sleep("2d")
    return "woke"


async def signer(task, ctx):
    await ctx.wait_for("go")
    return [await ctx.wait_for("signed", timeout="3d") for _ in range(2)]


@covey.agent(on_failure="undo")
async def checkout(task, ctx):
    for number in (1, 2, 3):
        await ctx.step(f"charge-{number}", charge, number, undo=refund)
    raise ValueError("out of stock")


def make_runtime(**settings):
    return covey.Runtime([sleeper, signer, checkout], **settings)


async def write():
    FAILURES.append("receipt-2")
    async with make_runtime(journal=HERE / "format-4.db", clock=StoppedClock()) as runtime:
        await runtime.run("sleeper", id="sleeping")
        await runtime.run("signer", id="early")
        await runtime.signal("early", "signed", {"by": "u7"}, id="d1")
        await runtime.run("checkout", id="failed")


if __name__ == "__main__":
    from tests.journal import format_4  # The journal names `refund` by its module.

    asyncio.run(format_4.write())
    with contextlib.closing(sqlite3.connect(HERE / "format-4.db")) as db:
        db.execute("VACUUM")
    (HERE / "format-4.db-owners").rmdir()
