"""A batch: one run for each row of a file, or of whatever the caller gives."""

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Mapping
from dataclasses import replace

from covey.execution.context import Context, frame_of
from covey.execution.frame import Frame
from covey.execution.run_state import RunState
from covey.execution.typed_results import with_validated_json
from covey.journal.listing import Selection
from covey.journal.reading import Ends
from covey.journal.store import Store
from covey.runtime.batch.child_runs import (
    Child,
    ChildRuns,
    asynchronous,
    checked_concurrency,
    parent_command,
)
from covey.runtime.batch.file_format import FileFormat
from covey.runtime.batch.input import BatchInput, Item, streamed
from covey.runtime.batch.partitioner import Partitioner, PlacedItem
from covey.runtime.checks.preflight import preflight
from covey.runtime.commands import Resume, Start, require_same
from covey.runtime.inbox import cancel_run
from covey.runtime.manager import RunManager
from covey.runtime.run_options import RunOptions
from covey.runtime.services import RuntimeServices
from covey.types import events as ev
from covey.types.errors import ConfigError, CoveyError, Failure, Rejected, Taken
from covey.types.outcome import UNFINISHED, Outcome
from covey.types.task import Task
from covey.types.values import Json

logger = logging.getLogger("covey")

NAME = "covey:batch"
MAX_WAITING_ROWS_LISTED = 100
CAME_FROM_PYTHON = "got its rows from Python. To go on, call runtime.batch again with its id."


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
    if ends and _has_ended(ends):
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


async def fill(batch_input: BatchInput, store: Store, batch_options: Mapping[str, Json]) -> None:
    for name in batch_options["pages"]:
        batch_input.add_page(await store.attachment(name))


async def find_run(store: Store, batch: str, item: Item) -> tuple[str, Ends | None]:
    """A row's latest run. If that run failed and the row was edited, the id of a new run.

    A new run starts from scratch, so a failed run that has had effects is never replaced.
    """
    id = first = f"{batch}:{item.identity}"
    ends = await store.ends(id, verified=True)
    for version in itertools.count(2):
        if ends is None or _outcome_of(ends).status != "failed":
            break
        later = await store.ends(f"{first}.{version}", verified=True)
        if later is None and (ends[0].task == item.task or await _had_effects(store, id)):
            break
        id, ends = f"{first}.{version}", later
    return id, ends


async def _had_effects(store: Store, run: str) -> bool:
    effects = RunState(await store.verified_events(run), forget=True).top.all_effects
    return any(each.may_have_happened and each.on_interrupt != "retry" for each in effects)


def _identity(batch: str, run: str) -> str:
    return run.removeprefix(f"{batch}:").partition(".")[0]


async def require_no_repeats(store: Store, batch: str, batch_input: BatchInput) -> None:
    """Refuse a file in which a row that has already run may now look like a new row.

    Without a key column, any edit causes that, such as adding a column. With a key column, a
    spreadsheet causes it by saving 007 as 7.
    """
    gone: dict[str, str] = {}
    async for started, last in store.children(batch):
        if not batch_input.has(_identity(batch, started.run)):
            completed = _outcome_of((started, last)).status == "completed"
            if completed or await _had_effects(store, started.run):
                key = started.labels.get("key", "")
                gone.setdefault(_normalized(key) if batch_input.has_key else "", key)
    if not gone:
        return
    for item in batch_input:
        old = gone.get(_normalized(item.key) if batch_input.has_key else "")
        if old is not None and not await store.ends(f"{batch}:{item.identity}"):
            raise ConfigError(
                f"the batch {batch} has already run row {old}, which is no longer in the file as "
                f"it was, and row {item.key} is new. If they are the same row, its work would be "
                "done twice. Restore the rows that have run and resume, or put only the rows that "
                "are still to do in a new file, and start a new batch with it."
            )


def _normalized(key: str) -> str:
    return key.casefold().lstrip("0").removesuffix(".0")


async def require_same_rows(
    store: Store, batch: str, items: Iterable[Item] | AsyncIterable[Item]
) -> None:
    """Refuse to reuse a batch's id for different rows, which would get the old rows' results."""
    if (own := await store.ends(batch, verified=True)) is None:
        return
    async for item in asynchronous(items):
        _, ends = await find_run(store, batch, item)
        if ends and ends[0].task != item.task:
            problem = f"has run row {item.key} with other values. Restore the row, or use a new id"
        elif _has_ended(own) and not ends:
            problem = f"has ended, and row {item.key} was not in it. Use a new id"
        else:
            continue
        raise ConfigError(f"the batch {batch} {problem}.")


async def results(store: Store, batch: Outcome, batch_input: BatchInput) -> AsyncIterator[Json]:
    """Each row's outcome and key, in file order. A row that has not started has no status."""
    for item in batch_input:
        id, ends = await find_run(store, batch.run, item)
        if ends is None:
            error = Failure("input", item.problem) if item.problem else None
            shown = Outcome(id, "failed", error=error).to_json()
            yield {"key": item.key} | shown | {"run": None, "status": error and "failed"}
            continue
        outcome = with_validated_json(_outcome_of(ends), batch_input.agent_named(ends[0].agent))
        if batch.status == "cancelled" and outcome.status in UNFINISHED:  # Its cancel is pending.
            outcome = replace(outcome, status="cancelled", approvals=[], waits=[])
        yield {"key": item.key} | outcome.to_json()


def _outcome_of(ends: Ends) -> Outcome:
    started, last = ends
    return last.outcome if isinstance(last, ev.RunEnded) else Outcome(started.run, "interrupted")


def _has_ended(batch: Ends) -> bool:
    return _outcome_of(batch).status in ("completed", "rejected")


async def outcomes(store: Store, batch: str) -> AsyncIterator[tuple[str, Outcome]]:
    """Each row's key and latest outcome, from the journal alone, in the order that they began."""
    await store.require(batch)
    async for started, last in store.children(batch, verified=True):
        outcome = _outcome_of((started, last))
        if outcome.status == "failed":
            identity, _, version = started.run.removeprefix(f"{batch}:").partition(".")
            if await store.ends(f"{batch}:{identity}.{int(version or 1) + 1}"):
                continue
        elif outcome.status == "interrupted":
            (info,) = await store.runs(Selection([started.run]))
            outcome = replace(outcome, status=info.status)
        yield started.labels.get("key", started.run), outcome


async def _cancel_dropped_rows(manager: RunManager, batch: str, batch_input: BatchInput) -> None:
    """Cancel the runs of rows removed from the file, so that nobody can still approve them."""
    for info in await manager.services.store.runs(Selection(statuses=UNFINISHED, parent=batch)):
        if not batch_input.has(_identity(batch, info.run)):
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
