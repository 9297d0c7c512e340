"""Pydantic AI with its harness's step persistence, on SQLite, with the defaults of both."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from common import ARGS, TOOLS, Run, main
from pydantic_ai_harness import StepPersistence
from pydantic_ai_harness.step_persistence import SqliteStepStore
from with_pydantic_ai import build, drain


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    store = SqliteStepStore(database=f"{ARGS.state_dir}/state.db")
    persistence = StepPersistence(store=store, agent_name="calculator")
    yield build(drain, tools=TOOLS, capabilities=[persistence])


main(contender)
