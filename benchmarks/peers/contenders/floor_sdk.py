"""No framework: a hand-written loop on the official openai SDK."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from common import (
    API_KEY,
    ARGS,
    BY_NAME,
    COSTS,
    INSTRUCTIONS,
    MODEL,
    PRICED,
    SCHEMAS,
    Budget,
    Run,
    joined,
    main,
)
from openai import AsyncOpenAI


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    async with AsyncOpenAI(base_url=ARGS.base_url, api_key=API_KEY) as client:

        async def ask(messages: list[Any], budget: Budget) -> Any:
            reply = await client.chat.completions.create(
                model=MODEL, messages=messages, tools=SCHEMAS, stream=True
            )
            chunks = [chunk async for chunk in reply]
            if PRICED:
                budget.charge(chunks.pop().usage.to_dict())
                return joined([chunk.choices[0].delta.to_dict() for chunk in chunks])
            return chunks[0].choices[0].delta.to_dict()

        async def run(_job: str, prompt: str) -> str:
            messages = [
                {"role": "system", "content": INSTRUCTIONS},
                {"role": "user", "content": prompt},
            ]
            budget = Budget()
            while (message := await ask(messages, budget)).get("tool_calls"):
                messages.append(message)
                for call in message["tool_calls"]:
                    function = call["function"]
                    result = await BY_NAME[function["name"]](**json.loads(function["arguments"]))
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            COSTS.append(budget.spent)
            return str(message["content"])

        yield run


main(contender)
