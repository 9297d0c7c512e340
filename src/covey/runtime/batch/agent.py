"""A batch: one run for each row of a file, or of whatever the caller gives."""

import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Mapping

from covey.execution.context import Context, frame_of
from covey.execution.frame import Frame
from covey.journal.listing import Selection
from covey.journal.store import Store
from covey.runtime.batch.child_runs import Child, ChildRuns, asynchronous
from covey.runtime.batch.file_format import FileFormat
from covey.runtime.batch.input import BatchInput, Item, streamed
from covey.runtime.batch.partitioner import Partitioner, PlacedItem
from covey.runtime.batch.row_runs import find_run, require_no_repeats, row_identity
from covey.runtime.commands import Start
from covey.runtime.inbox import cancel_run
from covey.runtime.manager import RunManager
from covey.types import events as ev
from covey.types.errors import ConfigError, CoveyError, Failure, Rejected, Taken
from covey.types.outcome import UNFINISHED, Outcome
from covey.types.task import Task
from covey.types.values import Json

logger = logging.getLogger("covey")

NAME = "covey:batch"
MAX_WAITING_ROWS_LISTED = 100
CAME_FROM_PYTHON = "got its rows from Python. To go on, call runtime.batch again with its id."


async def fill(batch_input: BatchInput, store: Store, batch_options: Mapping[str, Json]) -> None:
    for name in batch_options["pages"]:
        batch_input.add_page(await store.attachment(name))


async def _cancel_dropped_rows(manager: RunManager, batch: str, batch_input: BatchInput) -> None:
    """Cancel the runs of rows removed from the file, so that nobody can still approve them."""
    for info in await manager.services.store.runs(Selection(statuses=UNFINISHED, parent=batch)):
        if not batch_input.has(row_identity(batch, info.run)):
            await cancel_run(manager, info.run, "its row is no longer in the batch's file")


class Batch:
    """Runs a batch. Its task names the agent and key column, and the run's options the file."""

    def __init__(self, manager: Callable[[], RunManager]) -> None:
        self._manager = manager

    async def run(self, task: Task, ctx: Context) -> Json:
        frame, manager = frame_of(ctx), self._manager()
        run, batch_options = frame.run, frame.run.state.terms.options
        if isinstance(command := manager.live[run.id].command, Start) and command.rows is not None:
            items = streamed(manager.services, task, command.rows)
            return await _BatchExecution(manager, frame, task, None).execute(items)
        if not batch_options:
            raise ConfigError("start a batch with: covey batch NAME FILE")
        if "file" not in batch_options:
            await run.suspend_with_error(
                frame, Failure("config", f"the batch {run.id} {CAME_FROM_PYTHON}")
            )
        services, store = manager.services, manager.services.store
        with contextlib.closing(BatchInput(services, task, batch_options["file"])) as batch_input:
            if services.cluster and "pages" in batch_options:
                await run.journal_call(fill(batch_input, store, batch_options))
            else:
                batch_input.read(FileFormat.of(batch_options))
            await run.journal_call(require_no_repeats(store, run.id, batch_input))
            await run.journal_call(_cancel_dropped_rows(manager, run.id, batch_input))
            return await _BatchExecution(manager, frame, task, batch_input.size).execute(
                batch_input
            )


class _BatchExecution:
    """One execution of a batch's rows. `size` is None if the rows are streamed."""

    def __init__(self, manager: RunManager, frame: Frame, task: Task, size: int | None) -> None:
        self._store, self._frame, self._run = manager.services.store, frame, frame.run
        self._partitioner = Partitioner(manager.services, frame, task.input["agent"])
        self._children = ChildRuns(manager, frame, self._partitioner.shares)
        self._size, self._read = size, 0
        self._counts: Counter[str] = Counter()
        self._first_error: Failure | None = None

    @property
    def _total(self) -> int:
        return self._read if self._size is None else self._size

    async def execute(self, items: Iterable[Item] | AsyncIterable[Item]) -> Json:
        frame, counts = self._frame, self._counts
        async with self._children as children:
            await children.each(
                self._placed(items),
                self._work,
                window=self._partitioner.window,
                widths=self._partitioner.widths,
                partition_of=lambda placed: (placed.agent, placed.priority),
            )
        result = frame.partial = summary(self._total, counts)
        children.raise_if_out_of_budget(result)
        if incomplete := counts["failed"] + counts["cancelled"] + counts["interrupted"]:
            such_as = f", such as {self._first_error}" if self._first_error else ""
            raise CoveyError(
                f"{incomplete:,} of {self._total:,} rows did not complete{such_as}", kind="rows"
            )
        if counts["waiting"]:
            await self._run.block_forever(frame)
        if counts["rejected"]:
            raise Rejected(f"{counts['rejected']:,} of {self._total:,} rows were rejected")
        return result

    async def _placed(
        self, items: Iterable[Item] | AsyncIterable[Item]
    ) -> AsyncIterator[PlacedItem]:
        async for item in asynchronous(items):
            self._read += 1
            yield self._partitioner.place(item)

    async def _work(self, placed: PlacedItem) -> None:
        run, counts, item = self._run, self._counts, placed.item
        outcome = await self._outcome(placed)
        if outcome.status == "failed" and outcome.error and not self._first_error:
            self._first_error = Failure(outcome.error.kind, f"row {item.key}: {outcome.error}")
        if outcome.waits and len(run.waiting_children) < MAX_WAITING_ROWS_LISTED:
            run.waiting_children.append(outcome)
        counts[outcome.status] += 1
        self._frame.partial = summary(self._total, counts)
        run.writer.announce(
            ev.Progress(run=run.id, done=counts.total(), total=self._total, failed=counts["failed"])
        )

    async def _outcome(self, placed: PlacedItem) -> Outcome:
        run, item = self._run, placed.item
        id, ends = await run.journal_call(find_run(self._store, run.id, item))
        if ends and ends[0].task != item.task:
            if self._size is None:  # A file's rows were all compared before any ran.
                problem = item.problem or "it has run with another task. Use a new key or id."
                return Outcome(id, "failed", error=Failure("changed", problem))
            logger.warning("row %s has changed since its run began, and keeps that run", item.key)
        if item.problem and not ends:
            return Outcome(id, "failed", error=Failure("input", item.problem))
        labels = {"batch": run.id, "key": item.key, **placed.labels}
        try:
            return await self._children.outcome(Child(id, placed.agent, item.task, labels), ends)
        except Taken as error:  # Two rows with the same key started at the same time.
            return Outcome(id, "failed", error=Failure("changed", str(error)))


def summary(rows: int, counts: Counter[str]) -> Json:
    statuses = ("completed", "failed", "waiting", "rejected", "cancelled")
    ended = {status: counts[status] for status in statuses}
    return {"rows": rows, **ended, "unfinished": rows - sum(ended.values())}
