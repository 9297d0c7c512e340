"""CrewAI: one Agent without a Crew, its lightest form."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from common import API_KEY, ARGS, INSTRUCTIONS, LIMIT, MODEL, SYNC_TOOLS, Run, main
from crewai import LLM, Agent
from crewai.tools import tool


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    # Model and tool calls block a thread each, so the default pool would cap the fanout.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(max(ARGS.runs, 8)))
    tools = [tool(function) for function in SYNC_TOOLS]
    llm = LLM(
        MODEL,
        provider="openai",
        base_url=ARGS.base_url,
        api_key=API_KEY,
        stream=True,
        context_window_size=1_000_000,  # or it summarizes the history with extra model calls
    )

    async def run(_job: str, prompt: str) -> str:
        agent = Agent(  # an Agent holds the state of its run, so each job gets its own
            role="calculator",
            goal="Answer.",
            backstory=INSTRUCTIONS,
            llm=llm,
            tools=tools,
            max_iter=LIMIT,
        )
        return str((await agent.akickoff(prompt)).raw)

    yield run


main(contender)
