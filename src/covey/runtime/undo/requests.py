"""What `runtime.undo` and `runtime.cancel` do about a run's effects."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from covey.execution.undo import UNDO_SUFFIX
from covey.journal.listing import Selection
from covey.journal.store import Store
from covey.runtime.commands import Resume, Start, require_deps
from covey.runtime.inbox import cancel_run
from covey.runtime.manager import RunManager
from covey.runtime.runner import Exists, finish_undo
from covey.runtime.services import RuntimeServices
from covey.runtime.undo.plan import (
    SETTLED,
    UNDO_AGENT,
    PlannedUndo,
    effects_from,
    effects_of,
    full_key_of,
    has_work,
    is_skipped_restore,
    partial_undo_id,
    partial_undos,
    plan_of,
    undo_started,
)
from covey.types import events as ev
from covey.types.errors import ConfigError
from covey.types.outcome import FINAL, Outcome
from covey.types.values import Json


async def undo_run(
    manager: RunManager, run: str, by: str | None, deps: Any, to: str | None = None
) -> Outcome:
    """End the run for good, and undo it, or its steps from `to` on. Returns the undo's outcome."""
    store = manager.services.store
    started = await _undoable(store, run)
    if not manager.services.cluster:
        require_deps(started, deps)
    if to is not None:
        await _require_partial_undo(store, run, to)
    if started.agent != UNDO_AGENT:
        reason = f"the run was undone by {by}" if by else "the run was undone"
        ended = await cancel_run(manager, run, reason)
        if not ended.is_final:  # The journal has failed.
            return ended
    if started.terms.is_batch_or_evaluation:
        return await _undo_rows(manager, run, by, deps)
    outcome, has_begun = None, await store.ends(run + UNDO_SUFFIX)
    if to is None or has_begun:
        outcome = await _undo_all(manager, started, by, deps)
        if outcome.status != "completed" or not (has_begun or await partial_undos(store, run)):
            return outcome
    # The undo that a cancellation or a failure has begun leaves files alone.
    effects = await _effects(store, run, to)
    settled = {full_key_of(e) for e in outcome.result if _is_settled(e)} if outcome else set()
    steps = [e.full_key for e in effects if e.full_key not in settled and (to or e.is_file_change)]
    last = await undo_steps(manager, run, steps, by, deps)
    if last is None:
        return outcome or Outcome(run, "completed", [])
    is_done = last.status == "completed"
    return replace(last, result=await planned_undo(store, run, to)) if is_done else last


async def _effects(store: Store, run: str, to: str | None) -> list[PlannedUndo]:
    return await (effects_of(store, run) if to is None else effects_from(store, run, to))


def _is_settled(effect: Json) -> bool:
    return bool(effect["undo"]) and not is_skipped_restore(effect)


def _first_event(
    services: RuntimeServices, original: ev.RunStarted, by: str | None, **input: Json
) -> ev.RunStarted:
    """The first event of an undo that a caller has asked for. `input` goes into its task."""
    terms = original.terms.amended(ev.Terms(default_model=services.default_model()))
    first = undo_started(original, terms, services.clock.now())
    return replace(first, by=by, task={"input": first.task["input"] | input})


async def _undo_all(
    manager: RunManager, started: ev.RunStarted, by: str | None, deps: Any
) -> Outcome:
    first = _first_event(manager.services, started, by, files=True)
    if ends := await manager.services.store.ends(first.run):
        first.task = ends[0].task
    runner = await manager.start(Start(id=first.run, deps=deps, by=by, started=first))
    return await runner.outcome()


async def _require_partial_undo(store: Store, run: str, to: str) -> None:
    """A run that can still be resumed is cancelled, which undoes all of its effects but files."""
    later = {each.full_key for each in await effects_from(store, run, to)}
    (info,) = await store.runs(Selection([run]))
    if info.status in FINAL:
        return
    for each in await plan_of(store, run):
        if each.undo and not (each.is_file_change or each.full_key in later):
            raise ConfigError(
                f"run {run} has not ended for good, and ending it would undo {each.step} too. "
                f"Undo all of it with: covey undo {run}"
            )


async def undo_steps(
    manager: RunManager, run: str, steps: Collection[str], by: str | None, deps: Any
) -> Outcome | None:
    """Undo these effects, given as `RUN/STEP`, of a run that has ended for good.

    Returns the outcome of the last undo run that has some of them, or of one that is unfinished.
    """
    services = manager.services
    started = await _undoable(services.store, run)
    if not services.cluster:
        require_deps(started, deps)
    while True:
        earlier = await partial_undos(services.store, run)
        if not (left := sorted({*steps}.difference(*earlier))):
            break
        first = _first_event(services, started, by, steps=left)
        first.run = partial_undo_id(run, len(earlier) + 1)
        # The id is unique, so of two callers only one takes on an effect.
        with suppress(Exists):
            command = Start(id=first.run, deps=deps, by=by, started=first, only_if_new=True)
            await manager.runner_for(command).outcome()
    outcome = None
    for number, taken in enumerate(earlier, 1):
        if not (set(taken).isdisjoint(steps) or (outcome and outcome.status != "completed")):
            resume = Resume(id=partial_undo_id(run, number), deps=deps, by=by)
            outcome = await manager.runner_for(resume).outcome()
    return outcome


async def _undo_rows(manager: RunManager, batch: str, by: str | None, deps: Any) -> Outcome:
    """Each row has its own undo run, so that a row which is also undone alone is undone once."""
    store, outcomes = manager.services.store, dict[str, Outcome]()
    plans = {
        row.run: await plan_of(store, row.run)
        for row in await store.runs(Selection(parent=batch))
        if await has_work(store, row.run, with_files=True)
    }
    for row, steps in _in_order_of_writes(plans):
        if steps is None:
            outcome: Outcome | None = await undo_run(manager, row, by, deps)
        else:
            await cancel_run(manager, row, "its batch was undone")
            outcome = await undo_steps(manager, row, steps, by, deps)
        if outcome and outcome.status in ("interrupted", "running"):
            return replace(outcome, run=batch, result=await planned_undo(store, batch))
        if outcome:
            outcomes[outcome.run] = outcome
    return Outcome(
        batch,
        next((e.status for e in outcomes.values() if e.status != "completed"), "completed"),
        await planned_undo(store, batch),
        next((each.error for each in outcomes.values() if each.error), None),
        approvals=[approval for each in outcomes.values() for approval in each.approvals],
    )


def _in_order_of_writes(
    plans: Mapping[str, list[PlannedUndo]],
) -> list[tuple[str, list[str] | None]]:
    """The rows, each with the effects to undo, or with None for all that it has left.

    A file's changes are taken back newest first, so a row can appear several times.
    """
    notes = [(row, e, note) for row, plan in plans.items() for e in plan for note in e.file_notes]
    passes: list[tuple[str, list[str]]] = []
    last_of_row, last_of_path = dict[str, int](), dict[str, int]()
    for row, effect, note in sorted(notes, key=lambda each: -each[2]["at"]):
        paths, own = [path for path, _, _ in note["changes"]], last_of_row.get(row)
        if own is None or any(last_of_path.get(path, own) > own for path in paths):
            # Other undos come first, since they may need the files.
            others = [e.full_key for e in plans[row] if own is None and not e.is_file_change]
            own = last_of_row[row] = len(passes)
            passes.append((row, others))
        passes[own][1].append(effect.full_key)
        last_of_path |= dict.fromkeys(paths, own)
    return [
        *((row, None) for row in plans if row not in last_of_row),
        *((row, None if n == last_of_row[row] else steps) for n, (row, steps) in enumerate(passes)),
    ]


async def planned_undo(store: Store, run: str, to: str | None = None) -> list[Json]:
    """What `undo_run` would do now. An undo that has begun is not planned again."""
    if (await _undoable(store, run)).terms.is_batch_or_evaluation:
        rows = await store.runs(Selection(parent=run))
        return [each for row in rows for each in await planned_undo(store, row.run)]
    partial = range(1, len(await partial_undos(store, run)) + 1)
    settled: dict[str, list[Json]] = defaultdict(list)  # A redone step comes twice.
    for undo in (run + UNDO_SUFFIX, *(partial_undo_id(run, number) for number in partial)):
        events = await store.events(undo) if await store.ends(undo) else []
        notes = (e.data for e in events if isinstance(e, ev.Noted) and e.name.startswith(SETTLED))
        for effect in notes:
            if effect["undo"]:
                key = full_key_of(effect)
                settled[key] = [*filter(_is_settled, settled[key]), effect]
    return [
        done.pop(0) if (done := settled[each.full_key]) else each.to_json()
        for each in await _effects(store, run, to)
    ]


async def _undoable(store: Store, run: str) -> ev.RunStarted:
    await store.require(run)
    started, _ = await store.ends(run, verified=True) or (None, None)
    if started is None or (started.agent == UNDO_AGENT and not await _has_restored(store, run)):
        raise ConfigError(
            f"run {run} undoes another run, and cannot be undone itself, except for the files "
            "that it has restored"
        )
    if started.origin:
        root = started.origin.home
        raise ConfigError(f"run {run} is a part of run {root}. Undo that: covey undo {root}")
    return started


async def _has_restored(store: Store, undo: str) -> bool:
    has_completed = await store.runs(Selection([undo], ["completed"]))
    return bool(has_completed) and any(
        each.is_file_change for each in await effects_of(store, undo)
    )


async def unfinished_undos(store: Store, run: str) -> list[str]:
    """The undo runs of a cancelled run, or of its rows, that have yet to end or to ask."""
    ids = [each + UNDO_SUFFIX for each in (run, *await store.child_ids([run]))]
    return [info.run for info in await store.runs(Selection(ids, ["running", "interrupted"]))]


async def cancel_and_undo(manager: RunManager, run: str, reason: str, deps: Any) -> Outcome:
    outcome = await cancel_run(manager, run, reason)
    for undo in await unfinished_undos(manager.services.store, run):
        await finish_undo(manager.runner_for, undo, deps)
    return outcome
