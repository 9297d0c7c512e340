"""covey with its defaults: streamed replies, the SQLite journal on disk, and the whole chain."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from common import API_KEY, ARGS, INSTRUCTIONS, LIMIT, MODEL, TOOLS, Run, main

import covey


@asynccontextmanager
async def contender(*, read_only: bool = True) -> AsyncIterator[Run]:
    tools = [covey.tool(read_only=read_only)(function) for function in TOOLS]
    async with covey.Runtime(
        [covey.ModelAgent("calculator", INSTRUCTIONS, tools=tools)],
        model=f"mock/{MODEL}",
        providers={"mock": {"api": "chat", "base_url": ARGS.base_url}},
        api_keys={"mock": API_KEY},
        limits={"iterations": LIMIT},
        folder=ARGS.state_dir,
    ) as runtime:

        async def run(_job: str, prompt: str) -> str:
            return str((await runtime.run("calculator", prompt)).result)

        yield run


if __name__ == "__main__":
    main(contender)
