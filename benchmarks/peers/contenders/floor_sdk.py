"""No framework: a hand-written loop on the official openai SDK."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from common import API_KEY, ARGS, BY_NAME, INSTRUCTIONS, MODEL, SCHEMAS, Run, main
from openai import AsyncOpenAI


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    async with AsyncOpenAI(base_url=ARGS.base_url, api_key=API_KEY) as client:

        async def ask(messages: list[Any]) -> Any:
            reply = await client.chat.completions.create(
                model=MODEL, messages=messages, tools=SCHEMAS, stream=True
            )
            chunks = [chunk async for chunk in reply]
            return chunks[0].choices[0].delta

        async def run(_job: str, prompt: str) -> str:
            messages = [
                {"role": "system", "content": INSTRUCTIONS},
                {"role": "user", "content": prompt},
            ]
            while (message := await ask(messages)).tool_calls:
                messages.append(message.to_dict())
                for call in message.tool_calls:
                    function = call.function
                    result = await BY_NAME[function.name](**json.loads(function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            return str(message.content)

        yield run


main(contender)
