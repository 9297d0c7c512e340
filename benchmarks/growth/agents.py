"""The agents, tools and model that several jobs use."""

import asyncio
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import covey
from benchmarks.growth.measuring import expect
from covey.testing import call


def kilobyte(number: int) -> str:
    """Text that does not repeat, and that compression only halves."""
    return random.Random(number).randbytes(512).hex()


@covey.tool(read_only=True)
async def look_up(number: int) -> str:
    """A kilobyte of text."""
    return kilobyte(number)


@covey.tool(approval=True)
async def send() -> str:
    """Wait for a person."""
    return "sent"


@covey.agent
async def echo(task: covey.Task) -> str:
    return task.prompt


@covey.agent
async def stepper(task: covey.Task, ctx: covey.Context) -> None:
    for number in range(task.input["steps"]):
        await ctx.step(f"step-{number}", asyncio.sleep, 0, read_only=task.input["waits"])
    if task.input["waits"]:
        await ctx.approve("Go on?")


class Model:
    """Replies with `script(request)`. `ScriptedModel` would read the whole history each turn."""

    context = max_output = price = cache_minimum = None

    def __init__(self, script: Callable[[covey.Request], Any], name: str = "model") -> None:
        self.name, self.script = f"bench/{name}", script

    async def reply(self, request: covey.Request, listener: Any) -> covey.Reply:
        if isinstance(said := self.script(request), str):
            listener.text(said)
            message = covey.Message("assistant", said)
        else:
            message = covey.Message("assistant", calls=(said,))
        return covey.Reply(message, usage=covey.Usage(150 * len(request.messages), 20))


def says(*replies: Any, name: str = "model") -> Model:
    """A model that gives each run these replies, each of which is a text or a call."""
    return Model(lambda request: replies[len(request.messages) // 2], name)


def clerk_in(folder: Path, turns: int, *, waits: bool = False) -> covey.Runtime:
    """Its `clerk` looks things up for so many turns."""
    lookups = (call("look_up", number=turn) for turn in range(turns))
    model = says(*lookups, *[call("send")] * waits, "Done.")
    agent = covey.ModelAgent("clerk", tools=[look_up, send], model=model)
    return covey.Runtime([agent, stepper], folder=folder, limits={"iterations": turns + 9})


async def run_many(
    runtime: covey.Runtime, agent: str, count: int, status: str = "completed", **options: Any
) -> list[covey.Outcome]:
    """Makes the runs `run-0` and so on, 50 at a time. Each has its number as its prompt."""
    outcomes = []
    for first in range(0, count, 50):
        numbers = range(first, min(first + 50, count))
        started = (runtime.run(agent, str(n), id=f"run-{n}", **options) for n in numbers)
        outcomes += [expect(status, each) for each in await asyncio.gather(*started)]
    return outcomes
