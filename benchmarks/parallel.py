"""Times the loan example in order and in parallel, with a wait in each agent as a model has."""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import covey

LOAN = Path(__file__).parents[1] / "examples/loan"
SECONDS = {"intake": 0.2, "credit": 0.8, "income": 0.6, "risk": 0.2}
MAX_PATHS = {
    "loan": ["intake", "credit", "income", "risk"],
    "loan-parallel": ["intake", "credit", "risk"],
}
APPLICATION = {
    "id": "A-1",
    "credit_score": 680,
    "annual_income": 72_000,
    "monthly_debt": 2_100,
    "employment_years": 3,
    "loan_amount": 18_000,
}
RUNS = 7


async def latency(call: covey.Call, proceed: covey.Proceed) -> Any:
    if isinstance(call, covey.AgentCall):
        await asyncio.sleep(SECONDS.get(call.name, 0))
    return await proceed(call)


async def timed(runtime: covey.Runtime, workflow: str) -> float:
    start = time.perf_counter()
    outcome = await runtime.run(workflow, input=APPLICATION)
    if outcome.status != "completed":
        raise SystemExit(f"{workflow}: {outcome.error}")
    return time.perf_counter() - start


async def main(journal: Path) -> None:
    async with covey.Runtime.load(LOAN, journal=journal) as runtime:
        await timed(runtime, "loan")  # Starts the MCP server.
        runtime.use(latency)
        print(", ".join(f"{agent} waits {seconds} s" for agent, seconds in SECONDS.items()))
        print(f"{'workflow':<15}{'longest path':>14}{f'median of {RUNS}':>14}")
        for workflow, path in MAX_PATHS.items():
            median = statistics.median([await timed(runtime, workflow) for _ in range(RUNS)])
            print(f"{workflow:<15}{sum(map(SECONDS.__getitem__, path)):>12.2f} s{median:>12.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder) / "journal.db"))
