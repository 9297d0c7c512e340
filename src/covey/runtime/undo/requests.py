"""What `runtime.undo` and `runtime.cancel` do about a run's effects."""

from collections import Counter
from dataclasses import replace
from typing import Any

from covey.execution.undo import UNDO_SUFFIX
from covey.journal.listing import Selection
from covey.journal.store import Store
from covey.runtime.commands import Start, require_deps
from covey.runtime.inbox import cancel_run
from covey.runtime.manager import RunManager
from covey.runtime.runner import finish_undo
from covey.runtime.undo.plan import SETTLED, UNDO_AGENT, has_work, plan_of, undo_started
from covey.types import events as ev
from covey.types.errors import ConfigError
from covey.types.outcome import Outcome
from covey.types.values import Json


async def undo_run(manager: RunManager, run: str, by: str | None, deps: Any) -> Outcome:
    """End the run for good, and undo it. Returns the outcome of the undo run."""
    services = manager.services
    started = await _undoable(services.store, run)
    if not services.cluster:
        require_deps(started, deps)
    ended = await cancel_run(manager, run, "the run was undone" + (f" by {by}" if by else ""))
    if not ended.is_final:  # The journal has failed.
        return ended
    if started.terms.for_children:
        return await _undo_rows(manager, run, by, deps)
    terms = started.terms.amended(ev.Terms(default_model=services.default_model()))
    first = replace(undo_started(started, terms, services.clock.now()), by=by)
    return await (
        await manager.start(Start(id=first.run, deps=deps, by=by, started=first))
    ).outcome()


async def _undo_rows(manager: RunManager, batch: str, by: str | None, deps: Any) -> Outcome:
    """Each row has its own undo run, so that a row which is also undone alone is undone once."""
    store, outcomes, effects = manager.services.store, list[Outcome](), list[Json]()
    for row in await store.runs(Selection(parent=batch)):
        if await has_work(store, row.run):
            outcomes.append(outcome := await undo_run(manager, row.run, by, deps))
            if outcome.status in ("interrupted", "running"):
                return replace(outcome, run=batch, result=effects)
        effects += await planned_undo(store, row.run)
    statuses = Counter(each.status for each in outcomes if each.status != "completed")
    return Outcome(
        batch,
        next(iter(statuses), "completed"),
        effects,
        next((each.error for each in outcomes if each.error), None),
        approvals=[approval for each in outcomes for approval in each.approvals],
    )


async def planned_undo(store: Store, run: str) -> list[Json]:
    """What `undo_run` would do now. An undo that has begun is not planned again."""
    if (await _undoable(store, run)).terms.for_children:
        rows = await store.runs(Selection(parent=run))
        return [each for row in rows for each in await planned_undo(store, row.run)]
    done = []
    if await store.ends(run + UNDO_SUFFIX):
        notes = (e for e in await store.events(run + UNDO_SUFFIX) if isinstance(e, ev.Noted))
        done = [each.data for each in notes if each.name.startswith(SETTLED)]
    return [*done, *(each.to_json() for each in (await plan_of(store, run))[len(done) :])]


async def _undoable(store: Store, run: str) -> ev.RunStarted:
    await store.require(run)
    started, _ = await store.ends(run, verified=True) or (None, None)
    if started is None or started.agent == UNDO_AGENT:
        raise ConfigError(f"run {run} undoes another run, and cannot be undone itself")
    if started.origin:
        root = started.origin.home
        raise ConfigError(f"run {run} is a part of run {root}. Undo that: covey undo {root}")
    return started


async def unfinished_undos(store: Store, run: str) -> list[str]:
    """The undo runs of a cancelled run, or of its rows, that have yet to end or to ask."""
    ids = [each + UNDO_SUFFIX for each in (run, *await store.child_ids([run]))]
    return [info.run for info in await store.runs(Selection(ids, ["running", "interrupted"]))]


async def cancel_and_undo(manager: RunManager, run: str, reason: str, deps: Any) -> Outcome:
    outcome = await cancel_run(manager, run, reason)
    for undo in await unfinished_undos(manager.services.store, run):
        await finish_undo(manager.runner_for, undo, deps)
    return outcome
