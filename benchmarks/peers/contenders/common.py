"""What every contender shares: the command line, the five tools and the timed section."""

import argparse
import asyncio
import functools
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

API_KEY = "unused"
INSTRUCTIONS = "You are a calculator. Use the tools."
LIMIT = 10_000  # replaces each peer's cap on turns

Run = Callable[[str, str], Awaitable[str]]  # (job id, prompt) -> final answer

parser = argparse.ArgumentParser()
parser.add_argument("workload", choices=["cold", "loop", "fanout", "priced"])
parser.add_argument("--base-url", required=True)
parser.add_argument("--state-dir", default=".")
parser.add_argument("--runs", type=int, default=1)
parser.add_argument("--tool-turns", type=int, default=0)
parser.add_argument("--result-bytes", type=int, default=0)
ARGS = parser.parse_args()

PRICED = ARGS.workload == "priced"
MODEL = "gpt-4.1" if PRICED else "mock"  # a name in the frameworks' price lists, or in none
BUDGET_USD, BUDGET_CALLS = 5, 100  # for one job of `priced`, which reaches neither
COSTS: list[float] = []  # of each job, from the contenders that know prices


def add(a: int, b: int) -> str:
    """Add two integers."""
    if PRICED:
        with Path(ARGS.state_dir, "effects.txt").open("a") as effects:
            effects.write(f"{a}\n")
    return str(a + b).ljust(ARGS.result_bytes, ".")


def subtract(a: int, b: int) -> str:
    """Subtract b from a."""
    return str(a - b)


def multiply(a: int, b: int) -> str:
    """Multiply two integers."""
    return str(a * b)


def divide(a: int, b: int) -> str:
    """Divide a by b."""
    return str(a / b)


def power(a: int, b: int) -> str:
    """Raise a to the power b."""
    return str(a**b)


def as_async(function: Callable[..., str]) -> Callable[..., Awaitable[str]]:
    @functools.wraps(function)
    async def tool(a: int, b: int) -> str:
        return function(a, b)

    return tool


SYNC_TOOLS = [add, subtract, multiply, divide, power]
TOOLS = [as_async(function) for function in SYNC_TOOLS]  # async: no peer needs a thread hop

# For the hand-written loops only; the peers derive their schemas from TOOLS.
BY_NAME = {tool.__name__: tool for tool in TOOLS}
PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
}
SCHEMAS: list[Any] = [
    {
        "type": "function",
        "function": {"name": name, "description": tool.__doc__, "parameters": PARAMETERS},
    }
    for name, tool in BY_NAME.items()
]


class Budget:
    """For the hand-written loops only: one job's cost, at the model's list prices."""

    spent = 0.0

    def charge(self, usage: dict[str, int]) -> None:
        self.spent += (2 * usage["prompt_tokens"] + 8 * usage["completion_tokens"]) / 1e6
        if self.spent > BUDGET_USD:
            raise RuntimeError("over budget")


def joined(deltas: list[Any]) -> Any:
    """For the hand-written loops only: the message that a reply of many chunks makes."""
    calls: dict[int, Any] = {}
    for delta in deltas:
        for part in delta.get("tool_calls", ()):
            if (call := calls.setdefault(part["index"], part)) is not part:
                call["function"]["arguments"] += part["function"]["arguments"]
    text = "".join(delta.get("content") or "" for delta in deltas)
    return {"role": "assistant", "content": text, "tool_calls": [*calls.values()]}


def main(contender: Callable[[], AbstractAsyncContextManager[Run]]) -> None:
    async def measure() -> None:
        async with contender() as run:

            def job(name: str, tool_turns: int) -> Awaitable[str]:
                return run(name, f"Job {name}: call the add tool {tool_turns} times")

            if ARGS.workload != "cold":
                await job("warmup", 1)  # keeps lazy imports out of the timed section
                COSTS.clear()
            wall, cpu = time.perf_counter(), time.process_time()
            jobs = (job(str(n), ARGS.tool_turns) for n in range(ARGS.runs))
            answers = await asyncio.gather(*jobs)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        correct = sum(answer.endswith(f"done {ARGS.tool_turns}") for answer in answers)
        print(json.dumps({"wall_s": wall, "cpu_s": cpu, "correct": correct, "usd": sum(COSTS)}))

    asyncio.run(measure())
