"""Agno."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from common import API_KEY, ARGS, BUDGET_CALLS, INSTRUCTIONS, MODEL, PRICED, TOOLS, Run, main


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    model = OpenAIChat(id=MODEL, base_url=ARGS.base_url, api_key=API_KEY)
    agent = Agent(
        model=model,
        instructions=INSTRUCTIONS,
        tools=TOOLS,
        tool_call_limit=BUDGET_CALLS if PRICED else None,
        telemetry=False,
    )

    async def run(job: str, prompt: str) -> str:
        events = agent.arun(prompt, session_id=job, stream=True)
        return "".join([event.content or "" async for event in events])

    yield run


main(contender)
