"""`covey --help` beside a click command that does nothing, taking turns.

uv run python benchmarks/help_time.py
"""

import os
import statistics
import subprocess
import sys
import time

PROGRAMS = {
    "bare click": "import click; click.command('bare')(lambda: None)()",
    "covey": "from covey.cli import main; main()",
}
ROUNDS = 40


def milliseconds(program: str) -> float:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    command = [sys.executable, "-c", program, "--help"]
    subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
    return 1000 * (time.perf_counter() - start)


if __name__ == "__main__":
    rounds = [[*map(milliseconds, PROGRAMS.values())] for _ in range(ROUNDS)]
    bare, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"bare click {bare:.0f} ms, covey {ours:.0f} ms: {ours / bare:.2f} times")
