"""What prompt caching saves a delegating team, by the bill of the providers' emulator.

uv run python -m benchmarks.cache_saving
"""

import asyncio
from functools import partial

import covey
from tests.emulator import Emulator, Say, Seen, bill

MODELS = ("anthropic/claude-sonnet-5-6", "anthropic/claude-haiku-4-5", "openai/gpt-6.2-sol")
# Reviews, and the tokens of the reviewer's instructions.
TEAMS = ((8, 100), (8, 5_000), (80, 5_000), (8, 50_000), (80, 50_000))
FILES_A_REVIEW, FILE_TOKENS, REPORT_TOKENS = 3, 500, 100


def text(about: str, tokens: int) -> str:
    return about.ljust(4 * tokens, "-")


@covey.tool(read_only=True)
async def source(path: str) -> str:
    """Read a file."""
    return text(path, FILE_TOKENS)


def respond(reviews: int, seen: Seen) -> Say:
    results = sum(message.role == "tool" for message in seen.messages)
    if "delegate" in seen.tools and not results:
        tasks = [{"agent": "reviewer", "prompt": f"part-{n}"} for n in range(reviews)]
        return Say(calls=[("delegate", task) for task in tasks])
    task = seen.messages[0].text
    if "source" in seen.tools and results < FILES_A_REVIEW:
        return Say(calls=[("source", {"path": f"{task}/{results}.py"})])
    return Say(text(task, REPORT_TOKENS))


async def savings(model: str, reviews: int, instructions: int) -> str:
    reviewer = covey.ModelAgent("reviewer", text("The handbook.", instructions), tools=[source])
    lead = covey.ModelAgent("lead", "Have each part reviewed, and sum up.", agents=[reviewer])
    with Emulator() as emulator:
        emulator.respond = partial(respond, reviews)
        env = {"ANTHROPIC_BASE_URL": emulator.url, "OPENAI_BASE_URL": f"{emulator.url}/v1"}
        async with covey.Runtime([lead], model=model, env=env, journal=":memory:") as runtime:
            outcome = await runtime.run("lead", "Review the change.")
    billed = bill(emulator.requests)
    if outcome.status != "completed" or outcome.usage.cost_usd != billed.input + billed.output:
        raise SystemExit(f"the run and its bill differ: {outcome}, {billed}")
    saved = billed.input_without_cache - billed.input
    of_all = saved / (billed.input_without_cache + billed.output)
    return f"{saved / billed.input_without_cache:.0%} ({of_all:.0%})"


async def main() -> None:
    print("Saved of the input's cost (and of the whole bill):\n")
    names = " | ".join(f"`{model.partition('/')[2]}`" for model in MODELS)
    print(f"| Reviews | Tokens of instructions | {names} |\n{'|---' * (2 + len(MODELS))}|")
    for reviews, instructions in TEAMS:
        cells = [await savings(model, reviews, instructions) for model in MODELS]
        print(f"| {reviews} | {instructions:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
