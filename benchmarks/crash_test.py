"""How long a crash test takes: `uv run python benchmarks/crash_test.py [STEPS]`."""

import asyncio
import sys
import time

import covey
from covey.testing import ScriptedModel, assert_durable, call

STEPS = int(sys.argv[1]) if sys.argv[1:] else 200


@covey.agent
async def stepper(task: covey.Task, ctx: covey.Context) -> None:
    for number in range(STEPS):
        await ctx.step(f"step-{number}", str, number)


@covey.tool(read_only=True)
def stock(item: int) -> int:
    """How many of an item are in stock."""
    return item


async def main() -> None:
    model = ScriptedModel([*(call("stock", item=n) for n in range(STEPS - 1)), "Done."])
    clerk = covey.ModelAgent("clerk", tools=[stock], limits={"iterations": STEPS})
    async with covey.Runtime([stepper, clerk], model=model, journal=":memory:") as runtime:
        for name, what in (("stepper", "steps of a function"), ("clerk", "turns of a model")):
            outcome = await runtime.run(name, "Go.")
            outcome.check()
            started = time.perf_counter()
            tested = await assert_durable(runtime, outcome.run)
            seconds = time.perf_counter() - started
            print(f"{STEPS} {what} agent: {tested.points} points in {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
