"""No framework: a hand-written loop on aiohttp."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from common import ARGS, BY_NAME, INSTRUCTIONS, MODEL, SCHEMAS, Run, main


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:

        async def ask(messages: list[Any]) -> Any:
            body = {"model": MODEL, "messages": messages, "tools": SCHEMAS, "stream": True}
            async with http.post(f"{ARGS.base_url}/chat/completions", json=body) as reply:
                reply.raise_for_status()
                chunks = [json.loads(x[6:]) async for x in reply.content if x[:7] == b"data: {"]
                return chunks[0]["choices"][0]["delta"]

        async def run(_job: str, prompt: str) -> str:
            messages = [
                {"role": "system", "content": INSTRUCTIONS},
                {"role": "user", "content": prompt},
            ]
            while (message := await ask(messages)).get("tool_calls"):
                messages.append(message)
                for call in message["tool_calls"]:
                    function = call["function"]
                    result = await BY_NAME[function["name"]](**json.loads(function["arguments"]))
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            return str(message["content"])

        yield run


main(contender)
