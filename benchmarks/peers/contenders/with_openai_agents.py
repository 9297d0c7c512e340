"""The OpenAI Agents SDK on its Chat Completions model."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from common import API_KEY, ARGS, INSTRUCTIONS, LIMIT, MODEL, TOOLS, Run, main
from openai import AsyncOpenAI

AGENT = Agent(
    name="calculator",
    instructions=INSTRUCTIONS,
    model=OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=ARGS.base_url, api_key=API_KEY)),
    tools=[function_tool(tool) for tool in TOOLS],
)


async def answer(prompt: str, session: object = None) -> str:
    result = Runner.run_streamed(AGENT, prompt, max_turns=LIMIT, session=session)
    async for _ in result.stream_events():
        pass
    return str(result.final_output)


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    yield lambda _job, prompt: answer(prompt)


if __name__ == "__main__":
    main(contender)
