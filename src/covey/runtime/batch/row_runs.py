"""Finds the run of each row of a batch, and refuses rows whose work would be done twice."""

import itertools
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from dataclasses import replace

from covey.execution.run_state import RunState
from covey.execution.typed_results import with_validated_json
from covey.journal.listing import Selection
from covey.journal.reading import Ends
from covey.journal.store import Store
from covey.runtime.batch.child_runs import asynchronous
from covey.runtime.batch.input import BatchInput, Item
from covey.types import events as ev
from covey.types.errors import ConfigError, Failure
from covey.types.outcome import UNFINISHED, Outcome
from covey.types.values import Json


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


def row_identity(batch: str, run: str) -> str:
    return run.removeprefix(f"{batch}:").partition(".")[0]


async def require_no_repeats(store: Store, batch: str, batch_input: BatchInput) -> None:
    """Refuse a file in which a row that has already run may now look like a new row.

    Without a key column, any edit causes that, such as adding a column. With a key column, a
    spreadsheet causes it by saving 007 as 7.
    """
    gone: dict[str, str] = {}
    async for started, last in store.children(batch):
        if not batch_input.has(row_identity(batch, started.run)):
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
        elif has_ended(own) and not ends:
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


def has_ended(batch: Ends) -> bool:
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
