"""Takes recorded changes back, as a step whose own changes are recorded in turn."""

from collections import defaultdict
from collections.abc import Awaitable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from covey.execution.calls import Call, Proceed
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.undo import FILES_TO_RESTORE
from covey.guard.taint.files import add_again
from covey.snapshots.changes import load_changes, reversed_changes
from covey.snapshots.recorder import FileRecorder
from covey.types.errors import ConfigError, Conflict
from covey.types.values import Json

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
        wanted = reversed_changes(await load_changes(recorder.store, own))
        for removed in (each["taints"] for each in own if each.get("taints")):
            await frame.run.journal_call(recorder.store.change(partial(add_again, removed=removed)))
        try:
            await recorder.apply(frame, root, wanted, f"{_RESTORED}{number}")
        except Conflict as conflict:
            raise Conflict(
                f"no file was restored, since later changes to these would be lost: {conflict}",
                partial=conflict.partial,
            ) from None


def restore_for_fork(recorder: FileRecorder, call: Call, proceed: Proceed) -> Awaitable[Any]:
    """Middleware for agents."""
    frame = frame_of(call.ctx)
    notes = frame.parent is frame.run.top and (frame.run.top.state.notes or {}).get(
        FILES_TO_RESTORE
    )

    async def after_restoring() -> Any:
        await restore(recorder, frame, notes or ())
        return await proceed(call)

    return after_restoring() if notes else proceed(call)
