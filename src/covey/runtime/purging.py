"""Which runs a purge may erase."""

from dataclasses import replace

from covey.journal.listing import Selection
from covey.journal.store import Store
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
    return [run for run, info in found.items() if info.parent not in resumable]
