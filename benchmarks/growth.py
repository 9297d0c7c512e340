"""Each job at a usual size and at ten times that. Nothing should grow faster than the job does.

uv run python -m benchmarks.growth [CASE...]    # Linux or macOS
"""

import asyncio
import itertools
import json
import multiprocessing
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from multiprocessing.synchronize import Barrier
from pathlib import Path

import covey
from covey.testing import call
from tests.emulator import Emulator, Raw

Figures = dict[str, float]
"""By what was measured, with its unit."""

RUNS_A_PROCESS, STEPS_A_RUN = 20, 5
AGENT_FILE = "---\nname: agent-{0}\ndescription: Does job {0}.\ntools: [read, grep]\n---\n{1}\n"


@covey.tool(read_only=True)
async def look_up(number: int) -> str:
    """A kilobyte that does not repeat, and that compression only halves."""
    return random.Random(number).randbytes(512).hex()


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


class Clerk:
    """A model that looks things up for so many turns, and then says each of `ending`."""

    name, context, max_output, price, cache_minimum = "bench/clerk", None, None, None, None

    def __init__(self, turns: int, *ending: covey.Message) -> None:
        self.turns, self.ending = turns, ending

    async def reply(self, request: covey.Request, _listener: object) -> covey.Reply:
        turn = len(request.messages) // 2
        message = covey.Message("assistant", calls=(call("look_up", number=turn),))
        if turn >= self.turns:
            message = self.ending[turn - self.turns]
        return covey.Reply(message, usage=covey.Usage(300 * turn, 20))


def clerk_in(folder: Path, turns: int, *, waits: bool = False) -> covey.Runtime:
    ending = [covey.Message("assistant", calls=(call("send"),))] * waits
    model = Clerk(turns, *ending, covey.Message("assistant", "Done."))
    agent = covey.ModelAgent("clerk", tools=[look_up, send], model=model)
    return covey.Runtime([agent, stepper], folder=folder, limits={"iterations": turns + 9})


def expect(status: str, outcome: covey.Outcome) -> covey.Outcome:
    if outcome.status != status:
        raise SystemExit(f"expected a run that is {status}: {outcome}")
    return outcome


async def cpu_ms(work: Awaitable[covey.Outcome], clock: Callable[[], float]) -> float:
    start = clock()
    expect("completed", await work)
    return 1000 * (clock() - start)


def command_ms(folder: Path, *words: str) -> float:
    """The least CPU that the command takes in three tries, start-up included."""

    def once() -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-m", "covey", "-C", folder, *words]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(command, check=True, **quiet)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return 1000 * min(once() for _ in range(3))


async def turns(folder: Path, count: int) -> Figures:
    async with clerk_in(folder, count) as runtime:
        await runtime.run("stepper", input={"steps": 1, "waits": False})
        spent = await cpu_ms(runtime.run("clerk", "Go."), time.process_time)
    stored = (folder / ".covey/journal.db").stat().st_size
    return {"journal, KB": stored / 1000, "the run, without a provider, CPU ms": spent}


async def steps(folder: Path, count: int) -> Figures:
    figures = {}
    for kind, agent in (("function", "stepper"), ("model", "clerk")):
        async with clerk_in(folder, count // 2, waits=True) as runtime:
            outcome = await runtime.run(agent, input={"steps": count, "waits": True})
        async with clerk_in(folder, count // 2, waits=True) as runtime:
            resumed = runtime.approve(expect("waiting", outcome).approvals[0].id)
            figures[f"resume of a {kind} agent, CPU ms"] = await cpu_ms(resumed, time.process_time)
    return figures


async def runs(folder: Path, count: int) -> Figures:
    async with covey.Runtime([echo], folder=folder) as runtime:
        for first in range(0, count, 100):
            numbers = range(first, first + 100)
            await asyncio.gather(*(runtime.run("echo", "Hello.", id=f"run-{n}") for n in numbers))
    return {
        "`covey runs`, CPU ms": command_ms(folder, "runs"),
        "`covey runs --agent`, with no match, CPU ms": command_ms(folder, "runs", "--agent", "x"),
        "`covey show`, CPU ms": command_ms(folder, "show", f"run-{count // 2}"),
    }


async def files(folder: Path, count: int) -> Figures:
    (agents := folder / "agents").mkdir()
    for number in range(count):
        (agents / f"agent-{number}.md").write_text(AGENT_FILE.format(number, "Be brief. " * 200))
    (agents / "hello.py").write_text("import covey\n@covey.agent\ndef hello(task): return 'Hi.'\n")
    return {
        "`covey agents`, CPU ms": command_ms(folder, "agents"),
        "`covey run`, CPU ms": command_ms(folder, "run", "hello", "Hi."),
    }


async def chunks(folder: Path, count: int) -> Figures:
    def streamed(*deltas: object) -> Raw:
        """In one write, or the time would hang on how many chunks each read happens to get."""
        events = [*(json.dumps({"choices": [{"delta": delta}]}) for delta in deltas), "[DONE]"]
        return Raw(["".join(f"data: {event}\n\n" for event in events)])

    def arguments(text: str, **more: str) -> object:
        return {"tool_calls": [{"index": 0, "id": "a", "function": {"arguments": text, **more}}]}

    async def watched() -> covey.Outcome:
        return [event async for event in runtime.stream("writer", "Go.")][-1].outcome

    async def note(text: str) -> str:
        return "Noted."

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
            figures = {}
            for name, script in {"text": [text], "a tool's arguments": [use, "Done."]}.items():
                emulator.script(*script * 5)
                # Of this thread alone, since the emulator has others.
                tries = [await cpu_ms(watched(), time.thread_time) for _ in range(5)]
                figures[f"{name}, CPU ms"] = min(tries)
    return figures


def write_runs(folder: Path, ready: Barrier, done: Barrier) -> None:
    with covey.Runtime([echo, stepper], folder=folder) as runtime:
        runtime.run_sync("echo", "Hello.")
        ready.wait()
        task = {"steps": STEPS_A_RUN, "waits": False}
        outcomes = [runtime.run_sync("stepper", input=task) for _ in range(RUNS_A_PROCESS)]
        done.wait()
    for outcome in outcomes:
        expect("completed", outcome)


async def processes(folder: Path, count: int) -> Figures:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["covey.runtime.runtime"])
    ready, done = (context.Barrier(count + 1, timeout=300) for _ in range(2))
    writers = [context.Process(target=write_runs, args=(folder, ready, done)) for _ in range(count)]
    for writer in writers:
        writer.start()
    ready.wait()
    start = time.perf_counter()
    done.wait()
    wall = time.perf_counter() - start
    for writer in writers:
        writer.join()
    if any(writer.exitcode for writer in writers):
        raise SystemExit("a process failed")
    return {f"{RUNS_A_PROCESS} runs of {STEPS_A_RUN} effects in each, wall ms": 1000 * wall}


CASES = {
    turns: (200, "turns with 1 KB results"),
    steps: (1_000, "steps"),
    runs: (10_000, "stored runs"),
    files: (100, "agent files"),
    chunks: (200, "chunks in a reply"),
    processes: (5, "processes on one journal"),
}


def measured(case: Callable[[Path, int], Awaitable[Figures]], count: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(case(Path(folder), count))


def main(wanted: list[str]) -> None:
    if unknown := {*wanted} - {case.__name__ for case in CASES}:
        sys.exit(f"unknown case {min(unknown)}. Choose from: {' '.join(c.__name__ for c in CASES)}")
    print("| Usual size | Measured | At that size | At ten times | Ratio |\n|---|---|---|---|---|")
    for case, (count, what) in CASES.items():
        if case.__name__ in wanted or not wanted:
            usual, large = measured(case, count), measured(case, 10 * count)
            for size, name in itertools.zip_longest([f"{count:,} {what}"], usual, fillvalue=""):
                a, b = usual[name], large[name]
                print(f"| {size} | {name} | {a:,.0f} | {b:,.0f} | {b / a:.1f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
