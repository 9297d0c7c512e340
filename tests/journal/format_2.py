"""What format 2 added, and the script that wrote it down. Never run that again.

`format-2.db` has a batch over pools. `format-2.sql` is a PostgreSQL journal with a fan-out whose
parts are runs on a cluster.
"""

import asyncio
import contextlib
import re
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import covey
from covey.testing import ScriptedModel
from tests.support.servers import Postgres, Temporal

HERE = Path(__file__).parent
TASKS = [{"priority": "low"}, {"priority": "low"}, {"asks": True}, {}]
REPLY = covey.Reply(covey.Message("assistant", "ok"), usage=covey.Usage(50, 50))


@covey.agent
async def clerk(task, ctx):
    await ctx.call("thinker", "Think.")
    await ctx.step("long", str, "A text that is stored compressed. " * 30)
    if task.input.get("asks"):
        await ctx.approve("Go on?")
    return await ctx.blackboard.update("done", lambda n: n + 1, default=0)


def make_runtime(**settings):
    thinker = covey.ModelAgent("thinker", model=ScriptedModel(lambda _: REPLY, max_output=50))
    main, cheap = (covey.Pool(name, agent=clerk, capacity=1) for name in ("main", "cheap"))
    routes = [main, {"priority": "low", "pool": cheap}]
    swarm = covey.Strategy("swarm", routes=routes, shares={"cheap": 0.1})
    fan = covey.FanOut("fan", items="input", agent="clerk")
    return covey.Runtime([thinker, clerk, swarm, fan], **settings)


async def write(journal, engine):
    from covey.cluster import Worker

    async with make_runtime(journal=HERE / "format-2.db") as runtime:
        await runtime.batch("swarm", TASKS, id="batch", budget={"tokens": 1000})
    async with make_runtime(journal=journal, engine=engine) as runtime:
        working = asyncio.create_task((worker := Worker(runtime)).run())
        await runtime.run("fan", input=TASKS[2:], id="fan", budget={"tokens": 1000})
        worker.stop()
        await working


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres(Path(folder)) as postgres,
        Temporal(Path(folder, "data")) as temporal,
    ):
        asyncio.run(write(f"{postgres.url}?schema=format_2", temporal.url))
        command = ["pg_dump", "--inserts", "--no-owner", "--schema=format_2", postgres.url]
        dump = subprocess.check_output(command, text=True)
    (HERE / "format-2.sql").write_text(re.sub(r"(?m)^(--.*|\\.*|SET .*|)\n", "", dump))
    with contextlib.closing(sqlite3.connect(HERE / "format-2.db")) as db:
        db.execute("VACUUM")
    (HERE / "format-2.db-key").unlink()
    (HERE / "format-2.db-owners").rmdir()
