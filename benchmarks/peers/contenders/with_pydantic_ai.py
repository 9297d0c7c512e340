"""Pydantic AI."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any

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
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


async def drain(_context: object, events: AsyncIterable[object]) -> None:
    async for _ in events:
        pass


def build(handler: object = None, **options: Any) -> Run:
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=ARGS.base_url, api_key=API_KEY))
    agent = Agent(model, name="calculator", instructions=INSTRUCTIONS, **options)
    limits = UsageLimits(request_limit=LIMIT, cost_limit=Decimal(BUDGET_USD) if PRICED else None)

    async def run(_job: str, prompt: str) -> str:
        result = await agent.run(prompt, usage_limits=limits, event_stream_handler=handler)
        COSTS.append(float(result.usage.cost or 0))
        return str(result.output)

    return run


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    yield build(drain, tools=TOOLS)


if __name__ == "__main__":
    main(contender)
