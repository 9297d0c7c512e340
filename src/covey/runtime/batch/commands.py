"""The commands that start a batch, with rows from Python or attached for a cluster's workers."""

from collections.abc import AsyncIterable, Iterable, Mapping
from dataclasses import replace

from covey.runtime.batch.agent import NAME
from covey.runtime.batch.child_runs import checked_concurrency, parent_command
from covey.runtime.batch.input import BatchInput, streamed
from covey.runtime.batch.row_runs import has_ended, require_same_rows
from covey.runtime.checks.preflight import preflight
from covey.runtime.commands import Resume, Start, require_same
from covey.runtime.manager import RunManager
from covey.runtime.run_options import RunOptions
from covey.runtime.services import RuntimeServices
from covey.types import events as ev
from covey.types.errors import ConfigError
from covey.types.outcome import Outcome
from covey.types.task import Task


def stream_command(
    services: RuntimeServices,
    agent: str,
    prompt: str,
    rows: Iterable[object] | AsyncIterable[object],
    key: str | None,
    concurrency: int | None,
    options: RunOptions,
) -> Start:
    """The command for rows from Python. Even on a cluster, this process starts their runs."""
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable | AsyncIterable):
        raise ConfigError(f"a batch takes an iterable of tasks, not {type(rows).__name__}")
    if wrong := options.keys() & {"input", "files", "session"}:
        raise ConfigError(f"a batch takes no {min(wrong)}=")
    batch_options = {"concurrency": checked_concurrency(concurrency)}
    command = parent_command(
        services, NAME, prompt, batch_options, options | {"input": {"agent": agent, "key": key}}
    )
    preflight(services, services.agent(agent), command.terms)
    return replace(command, rows=rows, here=True)


async def run_stream(manager: RunManager, command: Start) -> Outcome:
    assert command.rows is not None
    store = manager.services.store
    ends = await store.ends(command.id, verified=True)
    if ends and has_ended(ends):
        require_same(ends[0], command.started)
        items = streamed(manager.services, Task.from_json(command.started.task), command.rows)
        await require_same_rows(store, command.id, items)
    return await (await manager.start(command)).outcome()


def with_rows(command: Start | Resume, batch_input: BatchInput) -> Start | Resume:
    """Attach the rows to the command, because a cluster's workers do not have the file."""
    batch_options = {
        "rows": batch_input.size,
        "pages": [name for page in batch_input.pages() for name in page],
    }
    terms = command.terms.amended(ev.Terms(options=batch_options))
    if isinstance(command, Start):
        command = replace(command, started=replace(command.started, terms=terms))
    return replace(command, terms=terms, attachments=batch_input.pages())
