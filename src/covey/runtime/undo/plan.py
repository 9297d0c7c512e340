"""Reads from the journal what there is to undo in a run, and decides when an ending begins that."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.execution.undo import (
    FILES_TO_RESTORE,
    ON_FAILURE,
    TAINTS_REMOVED,
    UNDO,
    UNDO_SUFFIX,
    file_notes,
    pending_snapshot,
)
from covey.execution.worktrees import (
    FAILED_VALIDATION,
    IN_WORKTREE,
    MERGE_OF,
    has_worktree,
    latest_note,
)
from covey.journal.listing import Selection
from covey.journal.store import Store
from covey.types import events as ev
from covey.types.errors import ConfigError
from covey.types.outcome import UNFINISHED, Outcome
from covey.types.values import Json, plain

UNDO_AGENT = "covey:undo"

RESTORE_FILES = "restore-files"

SETTLED = "settled-"
"""The prefix of the undo run's notes, which hold the final status of each effect, in order."""

UndoStatus = Literal["planned", "in_doubt", "no_undo", "undone", "skipped"]


@dataclass(frozen=True, slots=True)
class PlannedUndo:
    """One effect. It is `in_doubt` if it has an undo, but may not have happened."""

    run: str
    step: str
    name: str
    status: UndoStatus
    how: dict[str, Json]
    """The step's `UNDO` note, or else its notes on `files` and its `unfinished` snapshot."""
    input: Json
    result: Json
    taint: Json = None
    """The step's taint, which an agent that undoes the step gets with the result."""

    @property
    def full_key(self) -> str:
        return f"{self.run}/{self.step}"

    @property
    def is_file_change(self) -> bool:
        return "files" in self.how

    @property
    def file_notes(self) -> list[Json]:
        return [*self.how.get("files", ())]

    @property
    def undo(self) -> str | None:
        if self.is_file_change:
            return RESTORE_FILES
        name = self.how.get("agent") or self.how.get("function", "").partition(":")[2]
        return str(name) or None

    def to_json(self) -> Json:
        data = {key: getattr(self, key) for key in ("run", "step", "name", "undo", "status")}
        paths = {path for note in self.file_notes for path, _, _ in note["changes"]}
        return data | {"files": sorted(paths)} if paths else data


def full_key_of(effect: Json) -> str:
    """`PlannedUndo.full_key`, for the result of `to_json`."""
    return f"{effect['run']}/{effect['step']}"


def is_skipped_restore(effect: Json) -> bool:
    """Whether a person chose to leave an effect's files. One more undo can restore them."""
    return "files" in effect and effect["status"] == "skipped"


def partial_undo_id(run: str, number: int) -> str:
    """The id of a run that undoes only some of this run's effects."""
    return f"{run}:{number}{UNDO_SUFFIX}"


async def partial_undos(store: Store, run: str) -> list[list[str]]:
    """The effects, as `RUN/STEP`, that each partial undo of the run has taken on, oldest first."""
    found: list[list[str]] = []
    while ends := await store.ends(partial_undo_id(run, len(found) + 1), verified=True):
        found.append(ends[0].task["input"]["steps"])
    return found


async def plan_of(store: Store, run: str) -> list[PlannedUndo]:
    """The run's effects that no partial undo has taken on, newest first."""
    taken = {step for steps in await partial_undos(store, run) for step in steps}
    return [each for each in await effects_of(store, run) if each.full_key not in taken]


async def effects_of(store: Store, run: str) -> list[PlannedUndo]:
    """The effects of the run and of its fan-outs' child runs, newest first."""
    state = RunState(await store.verified_events(run))
    plan: list[PlannedUndo] = []
    for step in sorted(_steps_that_acted(state), key=_latest_seq, reverse=True):
        if step.adopted and not _undo_covers_children(step):
            if await store.ends(step.adopted.child):  # A crash may have come before its start.
                plan += await effects_of(store, step.adopted.child)
        else:
            plan += _planned(run, step)
    return plan


async def effects_from(store: Store, run: str, key: str) -> list[PlannedUndo]:
    """The effects of this step, of the steps within it, and of those that ended after it began."""
    from covey.reports.tree import find_step

    state = RunState(await store.verified_events(run))
    step = find_step(state, key)
    if isolated := isolated_call_above(step):
        raise ConfigError(
            f"step {step.key} ran in a worktree, which was merged whole. Name {isolated.key}."
        )
    later = [each for each in state.all_steps() if _latest_seq(each) >= step.first_seq]
    keys = {f"{run}/{each.key}" for each in later}
    children = {each.adopted.child for each in later if each.adopted}
    effects = await effects_of(store, run)
    if state.root and step is not state.root and FILES_TO_RESTORE in (state.top.notes or ()):
        # A fork took those changes back before all of its steps.
        root = f"{run}/{state.root.key}"
        effects = [e for e in effects if not (e.is_file_change and e.full_key == root)]
    return [e for e in effects if e.full_key in keys or e.run.startswith(tuple(children))]


def _steps_that_acted(state: RunState) -> Iterator[StepState]:
    for step in state.all_steps():
        is_covered = step.parent and any(map(_undo_covers_children, step.parent.lineage()))
        if merged := (step.notes or {}).get(MERGE_OF):
            is_covered = is_covered or _undo_covers_children(state.step(merged))
        has_effect = step.effect and step.effect.may_have_happened
        has_acted = (
            has_effect or step.adopted or _undo_covers_children(step) or _is_unfinished_agent(step)
        )
        if (has_acted or _files_of(step)) and not is_covered:
            yield step


def isolated_call_above(step: StepState) -> StepState | None:
    """The outermost ancestor of the step that has a worktree."""
    above = step.parent.lineage() if step.parent else ()
    return next(reversed([*filter(has_worktree, above)]), None)


async def file_notes_of(store: Store, run: str) -> list[Json]:
    """All changes of a run and of its child runs, whatever is to undo them."""
    steps = RunState(await store.verified_events(run)).all_steps()
    notes = [note for step in steps for note in _files_of(step).get("files", ())]
    for child in await store.child_ids([run]):
        notes += await file_notes_of(store, child)
    return notes


def _files_of(step: StepState) -> dict[str, Json]:
    """What a call merges into a worktree is undone with that worktree's own merge."""
    if step.notes and isolated_call_above(step):
        return {}
    taints, unfinished = (step.notes or {}).get(TAINTS_REMOVED), pending_snapshot(step)
    notes = [each | {"taints": taints} for each in file_notes(step) if each["changes"]]
    return {"files": notes, "unfinished": unfinished} if notes or unfinished else {}


def _is_unfinished_agent(step: StepState) -> bool:
    """An agent with an undo did not complete, but may have done what only that undo takes back."""
    if step.action != "agent" or _has_result(step) or UNDO not in (step.notes or ()):
        return False
    if step.adopted or any(UNDO in (each.notes or ()) for each in step.walk()):
        return False
    was_cut_short = step.is_user_code and not step.children and step.status != "failed"
    return was_cut_short or step.may_have_acted


def _undo_covers_children(step: StepState) -> bool:
    """The undo of a step that has completed takes the place of the undos of its own steps."""
    did_work = step.action == "agent" or step.effect is not None
    return _has_result(step) and did_work and UNDO in (step.notes or ())


def _has_result(step: StepState) -> bool:
    """An isolated call whose result is not valid has failed, but its agent did all of its work."""
    return step.status == "completed" or bool(latest_note(step, FAILED_VALIDATION))


def _latest_seq(step: StepState) -> int:
    return max(step.last_seq, step.restarted_seq)


def _planned(run: str, step: StepState) -> list[PlannedUndo]:
    """A step's own undo takes the place of restoring its files."""
    how = (step.notes or {}).get(UNDO, {})
    if not how and (files := _files_of(step)):
        is_unsure = files["unfinished"] or any(e.get("needs_review") for e in files["files"])
        status: UndoStatus = "in_doubt" if is_unsure else "planned"
        return [PlannedUndo(run, step.key, step.name, status, files, None, None)]
    if not how and not {IN_WORKTREE, MERGE_OF}.isdisjoint(step.notes or ()):
        return []
    in_doubt = step.effect.state == "unknown" if step.effect else not _has_result(step)
    status = "no_undo" if not how else "in_doubt" if in_doubt else "planned"
    result = step.late_result[0] if step.late_result else step.value
    input = how.get("defaults", {}) | step.exact_input
    taint = plain(step.taint or None)
    return [PlannedUndo(run, step.key, step.name, status, how, input, result, taint)]


def may_begin_undo(state: RunState, outcome: Outcome) -> bool:
    """A fan-out's part is undone with its root run, and a batch's rows each by themselves."""
    if state.started.origin or state.terms.is_batch_or_evaluation:
        return False
    if outcome.status == "failed":
        return state.root is not None and _undoes_on_failure(state, state.root)
    return outcome.status in ("cancelled", "rejected") and (state.has_undo or state.has_child_runs)


def _undoes_on_failure(state: RunState, step: StepState) -> bool:
    """A spent budget or changed code stops a run without failing a step, and undoes nothing."""
    if step.status != "failed":
        return False
    causes = (state.step(key) for key in step.causes)
    return ON_FAILURE in (step.notes or ()) or any(_undoes_on_failure(state, e) for e in causes)


async def has_work(store: Store, run: str, *, with_files: bool = False) -> bool:
    """A child run that has yet to stop may still act. Files are restored only on request."""
    children = await store.runs(Selection(statuses=UNFINISHED, parent=run))
    if any(child.status == "running" for child in children):
        return True
    plan = await plan_of(store, run)
    return any(e.status != "no_undo" and (with_files or not e.is_file_change) for e in plan)


def undo_started(original: ev.RunStarted, terms: ev.Terms, now: float) -> ev.RunStarted:
    """The undo run's first event. `terms` are the original run's, whose budget is not shared."""
    return ev.RunStarted(
        run=original.run + UNDO_SUFFIX,
        seq=1,
        at=now,
        agent=UNDO_AGENT,
        task={"input": {"run": original.run}},
        terms=replace(terms, reject_if=None, shared={}),
        user=original.user,
        labels=original.labels,
        correlation_id=original.correlation_id or original.run,
        has_deps=original.has_deps,
    )
