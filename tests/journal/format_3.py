"""What format 3 added, and the script that wrote it down. Never run that again.

`format-3.db` has four runs that wait: after a timeout that cut a payment short, in a fork, after a
redo, and with a secret. The key beside it protects nothing else.
"""

import asyncio
import contextlib
import sqlite3
from pathlib import Path

import covey
from tests.support.bank import HANG, Bank

HERE = Path(__file__).parent
SECRET = "format-3-secret"


def make_runtime(bank, **settings):
    async def gated(task, ctx):
        await ctx.approve("Pay?")
        await ctx.step("pay", bank.pay)
        await ctx.approve("Close?")
        return task.prompt

    step = {"agent": "payer", "timeout": 1}
    timed = covey.Sequential("timed", agents=[step], fallback={"agent_timeout": "payer"})
    return covey.Runtime([gated, timed, bank.agent()], **settings)


async def write():
    async with make_runtime(Bank(HANG), journal=HERE / "format-3.db", secrets=[SECRET]) as runtime:
        await runtime.run("timed", id="timed")
        for run, prompt in (("secret", SECRET), ("redone", "Pay.")):
            await runtime.approve((await runtime.run("gated", prompt, id=run)).approvals[0].id)
        await runtime.fork("redone", "pay", id="fork")
        await runtime.resume("redone", redo=["pay"])


if __name__ == "__main__":
    asyncio.run(write())
    with contextlib.closing(sqlite3.connect(HERE / "format-3.db")) as db:
        db.execute("VACUUM")
    (HERE / "format-3.db-owners").rmdir()
