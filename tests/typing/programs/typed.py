"""A program that both type checkers must pass. It is never run."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, assert_type

from pydantic import BaseModel

import covey
from covey.testing import context


class Ticket(BaseModel):
    priority: int


@dataclass
class Shop:
    name: str


async def instructions(ctx: covey.Context[Shop]) -> str:
    assert_type(ctx.deps, Shop)
    return ctx.deps.name


triage = covey.ModelAgent("triage", instructions, output=Ticket)
several = covey.ModelAgent("several", lambda ctx: ctx.agent, output=list[Ticket])
by_schema = covey.ModelAgent("by_schema", output={"type": "object"})


async def charge(cents: int) -> dict[str, int]:
    return {"cents": cents}


def open_shop() -> Shop:
    return Shop("Kettles")


@covey.agent
async def desk(task: covey.Task, ctx: covey.Context) -> Ticket:
    assert_type(ctx.deps, Any)
    assert_type(await ctx.step("now", time.time, read_only=True), float)
    assert_type(await ctx.step("charge", charge, 700), dict[str, int])
    assert_type(await ctx.step("open", open_shop), Any)  # A dataclass arrives as a dict.
    assert_type(await ctx.call("triage"), covey.Outcome[Any])
    return assert_type(await ctx.call(triage, task.prompt), covey.Outcome[Ticket]).result


@covey.agent(name="echo")
def echo(task: covey.Task) -> str:
    return task.prompt


@covey.agent(output=Ticket)
def declared(task: covey.Task) -> dict[str, int]:
    return {"priority": 1}


@covey.agent
def untyped(task: covey.Task) -> Shop:
    return Shop(task.prompt)


async def main() -> None:
    runtime = covey.Runtime(
        [triage], model="openai/gpt-5", journal=Path("a.db"), policy={"deny": ["shell"]}
    )
    assert_type(await runtime.run(triage, "Help", deps=Shop("a")), covey.Outcome[Ticket])
    assert_type((await runtime.run(several)).result, list[Ticket])
    assert_type((await runtime.run(by_schema)).result, Any)
    assert_type((await runtime.run("triage")).result, Any)
    assert_type((await (await runtime.start(desk))).result, Ticket)
    assert_type(runtime.run_sync(echo).result, str)
    assert_type(runtime.run_sync(declared).result, Ticket)
    assert_type(runtime.run_sync(untyped).result, Any)
    assert_type(context(deps=Shop("a")).deps, Shop)
    assert_type(covey.Runtime.load(".", yes=True, agents=[desk]), covey.Runtime)
