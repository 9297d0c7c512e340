"""The steps of an undo run that take changes to files back: all at once, or none."""

from collections.abc import Sequence
from dataclasses import replace

from covey.execution.context import Context, call_from_code, frame_of
from covey.execution.tool import Arguments, FunctionStep
from covey.runtime.undo.asking import ask_person, attempt_names
from covey.runtime.undo.plan import RESTORE_FILES, PlannedUndo
from covey.snapshots.changes import stored_changes
from covey.snapshots.merging import listed
from covey.snapshots.recorder import FileRecorder
from covey.snapshots.restoring import restore
from covey.types.errors import StepError
from covey.types.values import Json


async def restore_files(
    ctx: Context, recorder: FileRecorder, effects: Sequence[PlannedUndo]
) -> list[PlannedUndo]:
    """Returns the effects, each with its final status."""
    settled = [await _review_changes(ctx, recorder, n, each) for n, each in enumerate(effects, 1)]
    notes = [note for each in settled if each.status == "undone" for note in each.file_notes]
    if not notes:
        return settled

    async def work(_: Arguments, step: Context) -> None:
        await restore(recorder, frame_of(step), notes)

    target = FunctionStep(name=RESTORE_FILES, invoke=work, on_interrupt="retry")
    for name in attempt_names(RESTORE_FILES):
        try:
            await call_from_code(ctx, target, {}, name)
            break
        except StepError as error:
            question = f"{error}. Try again (approve), or leave all files as they are (reject)?"
            question = question[0].upper() + question[1:]
            answer = await ask_person(ctx, f"{name}.failed", question, error.partial)
        if not answer.approved:
            return [replace(each, status="skipped") for each in settled]
    return settled


async def _review_changes(
    ctx: Context, recorder: FileRecorder, number: int, effect: PlannedUndo
) -> PlannedUndo:
    """The changes of a long or an interrupted command may include a person's."""

    async def find(_: Arguments, step: Context) -> Json:
        changes, _unsaved = await recorder.changes_since(before)
        return await stored_changes(frame_of(step), changes, needs_review=True, root=before["root"])

    notes, before = effect.file_notes, effect.how["unfinished"]
    if before:
        target = FunctionStep(name="find-changes", invoke=find, read_only=True)
        notes.append(await call_from_code(ctx, target, {}, f"files-{number}.changes"))
    unsure = sorted({path for e in notes if e.get("needs_review") for path, _, _ in e["changes"]})
    if unsure:
        question = (
            f"{effect.name} ran for long, or was cut off, in step {effect.step}. covey cannot "
            "tell its changes from a person's in that time. "
            f"Restore these files too? {listed(unsure)}"
        )
        answer = await ask_person(ctx, f"files-{number}.doubt", question)
        notes = [each for each in notes if answer.approved or not each.get("needs_review")]
    return replace(effect, status="undone" if notes else "skipped", how={"files": notes})
