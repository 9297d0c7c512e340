"""LangGraph, through LangChain's create_agent."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from common import API_KEY, ARGS, BUDGET_CALLS, INSTRUCTIONS, LIMIT, MODEL, PRICED, TOOLS, Run, main
from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from langchain_openai import ChatOpenAI


def build(durability: str | None = None, **options: Any) -> Run:
    model = ChatOpenAI(model=MODEL, base_url=ARGS.base_url, api_key=API_KEY, streaming=True)
    if PRICED:
        limit = ModelCallLimitMiddleware(run_limit=BUDGET_CALLS, exit_behavior="error")
        options["middleware"] = [limit]
    agent = create_agent(model, TOOLS, system_prompt=INSTRUCTIONS, **options)

    async def run(job: str, prompt: str) -> str:
        state = await agent.ainvoke(
            {"messages": [{"role": "user", "content": prompt}]},
            {"recursion_limit": LIMIT, "configurable": {"thread_id": job}},
            durability=durability,
        )
        return str(state["messages"][-1].content)

    return run


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    yield build()


if __name__ == "__main__":
    main(contender)
