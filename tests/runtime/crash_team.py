"""A team with nested delegation, parallel calls and effects, and a process that dies running it."""

import asyncio
import os
import signal
import sqlite3
from pathlib import Path

import covey
from covey.testing import ScriptedModel, call


def append(path, line):
    with path.open("a") as file:
        file.write(f"{line}\n")


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def effect(folder, what):
    append(folder / "effects", what)
    return f"did {what}"


@covey.tool
def act(what: str, ctx: covey.Context) -> str:
    return effect(ctx.deps, what)


@covey.tool(approval=True)
async def act_with_leave(what: str, ctx: covey.Context) -> str:
    return effect(ctx.deps, what)


@covey.tool(read_only=True)
def look(what: str) -> str:
    if what == "missing":
        raise covey.ToolError("there is no such thing")
    return f"saw {what}"


def think(request):
    job = request.messages[0].text
    plan = {
        "lead": [
            [call("delegate", agent="worker", prompt=f"{job}.{n}") for n in (1, 2)],
            [call("act_with_leave", what=f"{job} sign")],
        ],
        "worker": [
            [call("look", what=job), call("look", what="missing")],
            [call("act", what=f"{job} {n}") for n in "abc"],
        ],
    }[request.agent]
    turn = sum(message.role == "assistant" for message in request.messages)
    if turn < len(plan):
        return plan[turn]
    results = [message for message in request.messages if message.role == "tool"]
    assert len({m.call_id for m in results}) == len(results) == sum(map(len, plan))
    return f"{job}({', '.join(message.text for message in results)})"


@covey.agent
async def director(task, ctx):
    opened = await ctx.step("open", lambda what: effect(ctx.deps, what), "open")
    reports = await asyncio.gather(*(ctx.call("lead", job) for job in ("east", "west")))
    await ctx.approve("Close?")
    closed = await ctx.step("close", lambda what: effect(ctx.deps, what), "close")
    return [opened, *(report.result for report in reports), closed]


def make_runtime(folder):
    async def log_model_calls(call, proceed):
        if call.action == "model":
            append(folder / "model-calls", call.ctx.key.partition("/")[2])
        return await proceed(call)

    worker = covey.ModelAgent("worker", tools=[act, look])
    lead = covey.ModelAgent("lead", tools=[act_with_leave], agents=[worker])
    model = ScriptedModel(think, input_usd=1, output_usd=5, max_output=1000)
    return covey.Runtime(
        [director, lead],
        model=model,
        journal=folder / "journal.db",
        middleware=[log_model_calls],
        budget={"usd": 1},
    )


async def finish(runtime, folder):
    """Take the run to its end, as a person would who can look at what has happened."""
    outcome = await runtime.run("director", id="run", deps=folder)
    while outcome.status == "waiting":
        for asked in outcome.approvals:
            what = asked.data and (asked.data.get("what") or asked.data["args"][0])
            if asked.kind == "unknown_outcome" and what in lines(folder / "effects"):
                await runtime.reject(asked.id, data=f"did {what}", resume=False)
            else:
                await runtime.approve(asked.id, resume=False)
        outcome = await runtime.resume("run", deps=folder)
    return outcome


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_commit(folder: Path, moment: str, number: int):
    """Count this process's commits, and die by SIGKILL just before or after commit `number`."""
    commits = 0

    def on_statement(statement):
        nonlocal commits
        if statement == "COMMIT":
            append(folder / "commits", commits := commits + 1)
            if (moment, number) == ("before commit", commits):
                die()

    def connect(*args, connect=sqlite3.connect, factory=sqlite3.Connection, **options):
        class Connection(factory):
            def __exit__(self, *error):  # The journal commits by leaving `with db`.
                super().__exit__(*error)
                if (moment, number) == ("after commit", commits):
                    die()

        db = connect(*args, factory=Connection, **options)
        db.set_trace_callback(on_statement)
        return db

    sqlite3.connect = connect


def live_until(folder: Path, moment: str, number: int):
    """Run, and die by SIGKILL just before commit `number`, or just after entry `number`'s."""

    async def main():
        async with make_runtime(folder) as runtime:
            runtime.subscribe(lambda e: (moment, number) == ("after entry", e.seq) and die())
            await finish(runtime, folder)

    die_at_commit(folder, moment, number)
    asyncio.run(main())


@covey.agent
async def spender(task, ctx):
    for number in range(1, 21):
        await ctx.call("worker", str(number))


def ten_cents_a_call(fatal=None):
    def reply(request):
        if request.messages[0].text == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return covey.Reply(covey.Message("assistant", "done"), usage=covey.Usage(5, 1000))

    return ScriptedModel(reply, input_usd=0, output_usd=100, max_output=1000)


def spend_and_die(folder):
    agents, model = [spender, covey.ModelAgent("worker")], ten_cents_a_call(fatal="9")
    runtime = covey.Runtime(agents, model=model, journal=folder / "journal.db")
    runtime.run_sync("spender", id="run", budget={"usd": 1})
