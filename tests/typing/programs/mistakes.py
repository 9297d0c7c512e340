"""Both type checkers must report the lines marked as wrong, and no others. It is never run."""

from dataclasses import dataclass

from pydantic import BaseModel

import covey


class Ticket(BaseModel):
    priority: int


@dataclass
class Shop:
    name: str


triage = covey.ModelAgent("triage", output=Ticket)


async def main(runtime: covey.Runtime, ctx: covey.Context[Shop]) -> None:
    covey.Runtime(modle="openai/gpt-5")  # wrong
    covey.Runtime.load(".", jornal=":memory:")  # wrong
    covey.ModelAgent("a", outptu=Ticket)  # wrong
    await runtime.run(triage, sesion="s")  # wrong
    await ctx.call(triage, timout=1)  # wrong
    await ctx.step("pay", print, readonly=True)  # wrong
    print(ctx.deps.nmae)  # wrong
    print((await runtime.run(triage)).result.urgency)  # wrong
    print(await ctx.step("name", ctx.deps.name.lower) + 1)  # wrong
