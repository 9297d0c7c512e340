"""Pydantic AI in a DBOS workflow on SQLite; each model call and each tool call is a step."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from common import ARGS, TOOLS, Run, main
from dbos import DBOS
from pydantic_ai.durable_exec.dbos import DBOSDurability
from with_pydantic_ai import build, drain


@asynccontextmanager
async def contender() -> AsyncIterator[Run]:
    url = f"sqlite:///{ARGS.state_dir}/state.db"
    DBOS(config={"name": "peerbench", "system_database_url": url, "log_level": "WARNING"})
    steps = [DBOS.step(name=tool.__name__)(tool) for tool in TOOLS]
    run = build(tools=steps, capabilities=[DBOSDurability(event_stream_handler=drain)])
    workflow = DBOS.workflow(name="job")(run)
    DBOS.launch()
    yield workflow
    DBOS.destroy()


main(contender)
