"""Takes recorded changes back, as a step whose own changes are recorded in turn."""

from collections import defaultdict
from collections.abc import Awaitable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from covey.execution.calls import Call, Proceed
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.run_state import RunState
from covey.execution.undo import FILES_TO_RESTORE, file_notes
from covey.guard.taint.files import add_again, stored_name
from covey.journal import taints
from covey.snapshots.changes import load_changes, reversed_changes
from covey.snapshots.recorder import FileRecorder
from covey.types.errors import ConfigError, Conflict
from covey.types.values import Json, digest

_RESTORED = "files-restored-"


async def restore(recorder: FileRecorder, frame: Frame, notes: Iterable[Json]) -> None:
    """Later changes by others stay. If that is impossible, this raises and changes nothing."""
    by_root: dict[Path, list[Json]] = defaultdict(list)
    for note in notes:
        by_root[recorder.root_of(note)].append(note)
    for number, (root, own) in enumerate(by_root.items()):
        if f"{_RESTORED}{number}" in (frame.state.notes or ()):
            continue
        if not root.is_dir():
            raise ConfigError(f"the workspace is not here: {root}")
        await require_not_reversed(recorder, own, frame.run.id)
        wanted, ids = reversed_changes(await load_changes(recorder.store, own)), _ids(recorder, own)
        for removed in (each["taints"] for each in own if each.get("taints")):
            await frame.run.journal_call(recorder.store.change(partial(add_again, removed=removed)))
        try:
            await recorder.apply(frame, root, wanted, f"{_RESTORED}{number}", reverses=ids)
        except Conflict as conflict:
            raise Conflict(
                f"no file was restored, since later changes to these would be lost: {conflict}",
                partial=conflict.partial,
            ) from None


async def require_not_reversed(recorder: FileRecorder, notes: Iterable[Json], run: str) -> None:
    """A second reversal could merge cleanly, and remove what someone else has written since."""
    if other := await _reversed_by(recorder, notes, run):
        raise Conflict(
            f"run {other} has already taken back changes of these steps. "
            f"Undo that run first: covey undo {other}"
        )


async def _reversed_by(recorder: FileRecorder, notes: Iterable[Json], own: str) -> str | None:
    """Another run than `own` that has reversed one of the notes, unless that was undone."""
    ids = {*_ids(recorder, notes)}
    for run in await recorder.store.read(partial(taints.readers, names=ids)):
        steps = RunState(await recorder.store.verified_events(run)).all_steps()
        for note in (note for step in steps for note in file_notes(step) if run != own):
            has_reversed = note["changes"] and not ids.isdisjoint(note.get("reverses", ()))
            if has_reversed and not await _reversed_by(recorder, [note], own):
                return run
    return None


def _ids(recorder: FileRecorder, notes: Iterable[Json]) -> list[str]:
    """The journal indexes these, so the runs that reverse a note can be found."""
    ids = []
    for note in notes:
        root = stored_name(recorder.root_of(note).resolve(), recorder.project)
        ids.append(digest([root, note["at"], note["changes"]]))
    return ids


def restore_for_fork(recorder: FileRecorder, call: Call, proceed: Proceed) -> Awaitable[Any]:
    """Middleware for agents."""
    frame = frame_of(call.ctx)
    top = frame.run.top
    notes = (top.state.notes or {}).get(FILES_TO_RESTORE) if frame.parent is top else None
    if not notes:
        return proceed(call)

    async def after_restoring() -> Any:
        await restore(recorder, frame, notes)
        return await proceed(call)

    return after_restoring()
