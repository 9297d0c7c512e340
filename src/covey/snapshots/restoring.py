"""Takes recorded changes back, as a step whose own changes are recorded in turn."""

from collections.abc import Awaitable, Iterable
from typing import Any

from covey.execution.calls import Call, Proceed
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.undo import FILES_TO_RESTORE
from covey.snapshots.changes import load_changes, reversed_changes
from covey.snapshots.recorder import FileRecorder
from covey.types.errors import Conflict
from covey.types.values import Json

_RESTORED = "files-restored"


async def restore(recorder: FileRecorder, frame: Frame, notes: Iterable[Json]) -> None:
    """Later changes by others stay. If that is impossible, this raises and changes nothing."""
    if _RESTORED not in (frame.state.notes or ()):
        wanted = reversed_changes(await load_changes(recorder.store, notes))
        try:
            await recorder.apply(frame, frame.run.workspace, wanted, _RESTORED)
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
