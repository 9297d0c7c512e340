"""Commands in a large project. Their figures include their start-up."""

import subprocess
import sys
from pathlib import Path

import covey
from benchmarks.growth.agents import echo, run_many
from benchmarks.growth.measuring import Figures, cpu_seconds, job

AGENT_FILE = "---\nname: agent-{0}\ndescription: Does job {0}.\ntools: [read, grep]\n---\n{1}\n"


def command_ms(folder: Path, *words: str, prints: str) -> float:
    """The least CPU that the command takes in two tries."""

    def once() -> float:
        start = cpu_seconds()
        command = [sys.executable, "-m", "covey", "-C", folder, *words]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done
        assert prints in done.stdout, done
        return cpu_seconds() - start

    return 1000 * min(once() for _ in range(2))


@job(1_000, "stored runs", warm_up=False)
async def runs(folder: Path, count: int) -> Figures:
    async with covey.Runtime([echo], folder=folder) as runtime:
        await run_many(runtime, "echo", count)
    middle, figures = f"run-{count // 2}", Figures()
    figures["`covey runs`, CPU ms"] = command_ms(folder, "runs", prints=f"run-{count - 1}")
    unmatched = command_ms(folder, "runs", "--agent", "x", prints="")
    figures["`covey runs --agent`, with no match, CPU ms"] = unmatched
    figures["`covey show`, CPU ms"] = command_ms(folder, "show", middle, prints=middle)
    return figures


@job(100, "agent files", warm_up=False)
async def files(folder: Path, count: int) -> Figures:
    (agents := folder / "agents").mkdir()
    for number in range(count):
        (agents / f"agent-{number}.md").write_text(AGENT_FILE.format(number, "Be brief. " * 200))
    (agents / "hello.py").write_text("import covey\n@covey.agent\ndef hello(task): return 'Hi.'\n")
    figures = Figures()
    figures["`covey agents`, CPU ms"] = command_ms(folder, "agents", prints=f"agent-{count - 1}")
    figures["`covey run`, CPU ms"] = command_ms(folder, "run", "hello", "Go.", prints="Hi.")
    return figures
