"""Long runs, long replies and many tools."""

import json
import time
from pathlib import Path
from typing import Any

import covey
from benchmarks.growth.agents import Model, clerk_in, kilobyte
from benchmarks.growth.measuring import Figures, expect, job
from covey.testing import call
from tests.emulator import Emulator, Raw


@job(200, "turns with 1 KB results")
async def turns(folder: Path, count: int) -> Figures:
    figures = Figures()
    async with clerk_in(folder, count) as runtime:
        await runtime.run("stepper", input={"steps": 1, "waits": False})
        with figures.cpu("the run, without a provider"):
            outcome = await runtime.run("clerk", "Go.")
    assert expect("completed", outcome).usage.output_tokens == 20 * (count + 1)
    figures.journal(folder)
    return figures


@job(1_000, "steps")
async def steps(folder: Path, count: int) -> Figures:
    figures = Figures()
    for kind, agent in (("function", "stepper"), ("model", "clerk")):
        async with clerk_in(folder, count // 2, waits=True) as runtime:
            outcome = await runtime.run(agent, input={"steps": count, "waits": True})
        (approval,) = expect("waiting", outcome).approvals
        async with clerk_in(folder, count // 2, waits=True) as runtime:
            with figures.cpu(f"resume of a {kind} agent"):
                expect("completed", await runtime.approve(approval.id))
    return figures


@job(200, "chunks in a reply")
async def chunks(folder: Path, count: int) -> Figures:
    def streamed(*deltas: object) -> Raw:
        """In one write, or the time would hang on how many chunks each read happens to get."""
        events = [*(json.dumps({"choices": [{"delta": delta}]}) for delta in deltas), "[DONE]"]
        return Raw(["".join(f"data: {event}\n\n" for event in events)])

    def arguments(text: str, **more: str) -> object:
        return {"tool_calls": [{"index": 0, "id": "a", "function": {"arguments": text, **more}}]}

    async def watched_ms() -> float:
        start = time.thread_time()  # Of this thread alone, since the emulator has others.
        events = [event async for event in runtime.stream("writer", "Go.")]
        spent = time.thread_time() - start
        result = expect("completed", events[-1].outcome).result
        assert (notes.pop() if notes else result).count("word") == count
        return 1000 * spent

    async def note(text: str) -> str:
        notes.append(text)
        return "Noted."

    notes: list[str] = []
    text = streamed(*[{"content": "word "}] * count)
    use = streamed(
        arguments('{"text": "', name="note"), *[arguments("word ")] * count, arguments('"}')
    )
    with Emulator() as emulator:
        async with covey.Runtime(
            [covey.ModelAgent("writer", tools=[covey.tool(note, read_only=True)])],
            model="lab/model",
            providers={"lab": {"base_url": f"{emulator.url}/v1"}},
            folder=folder,
        ) as runtime:
            figures = Figures()
            for name, script in {"text": [text], "a tool's arguments": [use, "Done."]}.items():
                emulator.script(*script * 5)
                figures[f"{name}, CPU ms"] = min([await watched_ms() for _ in range(5)])
    return figures


@job(100, "tools")
async def tool_search(folder: Path, count: int) -> Figures:
    def make(number: int) -> Any:
        async def report(month: str) -> str:
            return f"report {number}"

        report.__name__ = f"report_{number}"
        report.__doc__ = f"The monthly report of branch b{number}. {kilobyte(number)[:400]}"
        return covey.tool(report, read_only=True)

    def script(request: covey.Request) -> Any:
        searches = [call("tool_search", query=f"branch b{n}") for n in range(10)]
        replies = [*searches, call("report_1", month="May"), request.messages[-1].text]
        assert len(request.tools) < count
        return replies[len(request.messages) // 2]

    figures, count = Figures(), max(count, 100)  # Fewer tools would all be shown.
    with figures.cpu("declaring them, ten searches and a call"):
        agent = covey.ModelAgent("clerk", tools=[*map(make, range(count))], model=Model(script))
        async with covey.Runtime([agent], folder=folder) as runtime:
            assert expect("completed", await runtime.run("clerk", "Go.")).result == "report 1"
    return figures
