"""`covey trace --undo`: takes back the effects and the memories that derive from one source."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

from covey.journal.connection import Db
from covey.journal.memories import MemoryRows
from covey.journal.store import Store
from covey.reports.trace import Trace, TracedMemory
from covey.runtime.manager import RunManager
from covey.runtime.undo.plan import effects_of, full_key_of
from covey.runtime.undo.requests import planned_undo, undo_run, undo_steps
from covey.types import events as ev
from covey.types.outcome import Outcome
from covey.types.values import Json


@dataclass(frozen=True, slots=True)
class RunToUndo:
    run: str
    steps: set[str] | None
    """As `RUN/STEP`. None for a run that could still go on, which is ended and wholly undone."""


async def runs_to_undo(store: Store, trace: Trace) -> list[RunToUndo]:
    """Newest first. A fan-out's part is undone through its root run."""
    by_root: dict[str, set[str]] = defaultdict(set)
    for effect in reversed(trace.effects):
        if effect.has_undo and (ends := await store.ends(effect.run)):
            root = ends[0].origin.home if ends[0].origin else effect.run
            by_root[root].add(f"{effect.run}/{effect.step}")
    found = []
    for run, keys in by_root.items():
        _, last = await store.ends(run) or (None, None)
        steps = None
        if isinstance(last, ev.RunEnded) and last.outcome.is_final:
            steps = keys & {each.full_key for each in await effects_of(store, run)}
        found.append(RunToUndo(run, steps))
    return found


async def planned(store: Store, trace: Trace) -> list[Json]:
    """The effects that `undo_traced` would undo, in that order, and then those with no undo."""
    plan: list[Json] = []
    for each in await runs_to_undo(store, trace):
        for effect in await planned_undo(store, each.run):
            if each.steps is None or full_key_of(effect) in each.steps:
                plan.append(effect | {"ends_run": each.steps is None})
    listed = {(each["run"], each["step"]) for each in plan}
    return plan + [
        {"run": e.run, "step": e.step, "name": e.name, "undo": None, "status": "no_undo"}
        | {"ends_run": False}
        for e in trace.effects
        if not (e.has_undo or (e.run, e.step) in listed)
    ]


async def undo_traced(
    manager: RunManager, trace: Trace, by: str | None, deps: Any
) -> list[Outcome]:
    """Returns the outcomes of the undo runs. The memories go first, so that no run reads them."""
    store, outcomes = manager.services.store, []
    await store.change(partial(_remove, trace.memories))
    for each in await runs_to_undo(store, trace):
        if each.steps is None:
            outcomes.append(await undo_run(manager, each.run, by, deps))
        elif outcome := await undo_steps(manager, each.run, each.steps, by, deps):
            outcomes.append(outcome)
        if outcomes and outcomes[-1].status == "interrupted":
            break
    return outcomes


def _remove(memories: list[TracedMemory], db: Db) -> None:
    """An entry that has been written again since the trace stays."""
    mask = db.keyring.secrets.mask
    for user in {each.user for each in memories}:
        rows, traced = MemoryRows(db, user), {*memories}
        stored = rows.tainted().items()
        rows.remove(k for k, each in stored if TracedMemory(user, mask(k), each.writer) in traced)
