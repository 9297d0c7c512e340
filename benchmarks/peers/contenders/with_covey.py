"""covey with its defaults: streamed replies, the SQLite journal on disk, and the whole chain."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from common import (
    API_KEY,
    ARGS,
    BUDGET_USD,
    COSTS,
    INSTRUCTIONS,
    LIMIT,
    MODEL,
    PRICED,
    TOOLS,
    Run,
    main,
)

import covey


@asynccontextmanager
async def contender(*, read_only: bool = not PRICED) -> AsyncIterator[Run]:
    tools = [covey.tool(read_only=read_only)(function) for function in TOOLS]
    provider = "openai" if PRICED else "mock"  # The price list goes by the provider.
    async with covey.Runtime(
        [covey.ModelAgent("calculator", INSTRUCTIONS, tools=tools)],
        model=f"{provider}/{MODEL}",
        providers={provider: {"api": "chat", "base_url": ARGS.base_url}},
        api_keys={provider: API_KEY},
        limits={"iterations": LIMIT},
        budget={"usd": BUDGET_USD} if PRICED else {},
        folder=ARGS.state_dir,
    ) as runtime:

        async def run(_job: str, prompt: str) -> str:
            outcome = await runtime.run("calculator", prompt)
            COSTS.append(float(outcome.usage.cost_usd or 0))
            return str(outcome.result)

        yield run


if __name__ == "__main__":
    main(contender)
