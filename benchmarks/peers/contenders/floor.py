"""No framework: a hand-written loop on aiohttp."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from common import (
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


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:

        async def ask(messages: list[Any], budget: Budget) -> Any:
            body = {"model": MODEL, "messages": messages, "tools": SCHEMAS, "stream": True}
            async with http.post(f"{ARGS.base_url}/chat/completions", json=body) as reply:
                reply.raise_for_status()
                chunks = [json.loads(x[6:]) async for x in reply.content if x[:7] == b"data: {"]
                if PRICED:
                    budget.charge(chunks.pop()["usage"])
                    return joined([chunk["choices"][0]["delta"] for chunk in chunks])
                return chunks[0]["choices"][0]["delta"]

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
