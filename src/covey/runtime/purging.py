"""Which runs a purge may erase."""

from dataclasses import replace

from covey.execution.undo import UNDO_SUFFIX
from covey.journal.listing import Selection
from covey.journal.store import Store
from covey.runtime.undo.plan import UNDO_AGENT
from covey.types.errors import ConfigError
from covey.types.outcome import FINAL, Status


async def purgeable(store: Store, chosen: Selection, *, unfinished: bool) -> list[str]:
    if chosen == Selection():
        raise ConfigError("say which runs to purge: by id, label, user or age")
    known = {info.run for info in await store.runs(Selection(ids=chosen.ids or ()))}
    if missing := [run for run in chosen.ids or () if run not in known]:
        raise ConfigError(f'unknown run "{missing[0]}". Nothing was erased.')

    statuses: list[Status] = [*FINAL, "failed"]
    if unfinished:
        statuses += ["waiting", "interrupted"]
    found = {info.run: info for info in await store.runs(replace(chosen, statuses=statuses))}
    parents = list(found)
    while parents := await store.child_ids(parents):  # Purging a run also purges its child runs.
        found |= {row.run: row for row in await store.runs(Selection(parents, statuses))}
    # A batch that can still be resumed would run an erased row again, and forget what it cost.
    above = {info.parent for info in found.values() if info.parent} - found.keys()
    kept = [] if unfinished else await store.runs(Selection(ids=list(above)))
    resumable = {info.run for info in kept if info.status not in FINAL}
    runs = [run for run, info in found.items() if info.parent not in resumable]
    return await _with_their_undo_runs(store, runs, statuses)


async def _with_their_undo_runs(store: Store, runs: list[str], statuses: list[Status]) -> list[str]:
    """A run and its undo run go together. Without its undo run, a run could be undone again."""
    undos = {info.run: info for info in await store.runs(Selection(agent=UNDO_AGENT))}
    originals = await store.runs(Selection([run.removesuffix(UNDO_SUFFIX) for run in undos]))
    needed = {info.run + UNDO_SUFFIX for info in originals}
    chosen = []
    for run in runs:
        if undo := undos.get(run + UNDO_SUFFIX):
            chosen += [run, undo.run] if undo.status in statuses else []
        elif run not in needed:
            chosen.append(run)
    return chosen
