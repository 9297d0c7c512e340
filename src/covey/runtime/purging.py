"""Which runs a purge may erase, and their erasure."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from covey.execution.undo import UNDO_SUFFIX
from covey.journal.listing import RunInfo, Selection
from covey.journal.store import Store
from covey.runtime.config import RuntimeConfig
from covey.runtime.undo.plan import UNDO_AGENT
from covey.snapshots.recorder import repository_of
from covey.snapshots.worktrees import erase_snapshots
from covey.types.errors import ConfigError
from covey.types.outcome import FINAL, Status
from covey.types.values import digest

_UNDO_SUFFIXES = re.compile(rf"((:\d+)?{UNDO_SUFFIX})+$")


async def erase(config: RuntimeConfig, runs: Sequence[str]) -> list[str]:
    """Returns the ids of the erased runs. Older snapshots may have those runs' files too."""
    if erased := await config.store.purge(runs):
        repositories = (repository_of(config.folder, is_private=each) for each in (False, True))
        for each in repositories:
            await asyncio.to_thread(erase_snapshots, config.folder, each, {*map(digest, erased)})
    return erased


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
    """A run and its undo runs go together. Without those, a run could be undone again."""
    undos = {info.run: info for info in await store.runs(Selection(agent=UNDO_AGENT))}
    stems = [run.removesuffix(UNDO_SUFFIX) for run in undos]
    originals = {info.run for info in await store.runs(Selection(stems))}
    families: dict[str, list[RunInfo]] = defaultdict(list)
    for undo in undos.values():
        whole = undo.run.removesuffix(UNDO_SUFFIX)
        is_of_a_run = whole in originals and whole not in undos
        families[whole if is_of_a_run else _UNDO_SUFFIXES.sub("", undo.run)].append(undo)
    alive = {info.run for info in await store.runs(Selection([*families]))}
    needed = {undo.run for run in alive for undo in families[run]}
    chosen = []
    for run in runs:
        if run not in needed and all(each.status in statuses for each in families[run]):
            chosen += [run, *(each.run for each in families[run])]
    return chosen
