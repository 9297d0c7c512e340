"""`isolation: worktree`: a call works on its own copy of the files, which is then merged."""

import contextlib
import os
import shutil
from collections.abc import Awaitable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from covey.execution.calls import AgentCall, Call, Proceed
from covey.execution.context import Context, call_from_code, frame_of
from covey.execution.frame import Frame
from covey.execution.protocols import traits_of
from covey.execution.step_state import StepState
from covey.execution.threads import invoke
from covey.execution.tool import Arguments, FunctionStep
from covey.execution.typed_results import validation_failure
from covey.execution.worktrees import (
    CREATED,
    FAILED_VALIDATION,
    MERGE_OF,
    RESULT,
    has_worktree,
    latest_note,
    latest_number,
)
from covey.guard.workspace import Workspace
from covey.snapshots.diff import patch
from covey.snapshots.git import GitError, as_input, git, names_in
from covey.snapshots.locks import make_private
from covey.snapshots.merging import listed
from covey.snapshots.recorder import WRITTEN, FileRecorder, note_written, snapshot_name
from covey.snapshots.repository import Repository
from covey.snapshots.versions import Change
from covey.types.errors import Conflict, CoveyError
from covey.types.outcome import Detour
from covey.types.values import Json, digest, plain

MAX_DIFF_SHOWN = 20_000
_MERGED, _UNMERGED = "worktree-merged-", "worktree-unmerged-"


def worktrees_in(project: Path) -> Path:
    return project / ".covey/worktrees"


class Worktrees:
    """The middleware. A call that does not complete keeps its worktree, until a purge."""

    def __init__(self, recorder: FileRecorder) -> None:
        self._recorder, self._repository = recorder, recorder.repository
        self._folder = worktrees_in(recorder.project)

    def __call__(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        assert isinstance(call, AgentCall)
        is_isolated = call.isolation or traits_of(call.target).isolation
        # A resume goes on in its worktree, even if the setting has been removed since.
        has_begun = has_worktree(frame_of(call.ctx).state)
        return self._isolated(call, proceed) if is_isolated or has_begun else proceed(call)

    async def _isolated(self, call: AgentCall, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        outer, number = self._recorder.workspace_for(frame), _worktree_number(frame)
        name = snapshot_name(frame.run.state, frame.state, number)
        root = self._folder.resolve() / name
        if f"{CREATED}{number}" not in (frame.state.notes or ()):
            try:
                await invoke(partial(self._create, name, outer, root))
            except (OSError, GitError) as error:
                raise CoveyError(f'"{call.name}" cannot get a worktree: {error}') from None
            frame.note(f"{CREATED}{number}", {"folder": name, "redone": _times_redone(frame)})
        notes, frame.scope = frame.state.notes or {}, replace(frame.scope, worktree=root)
        if f"{_MERGED}{number}" not in notes:
            self._require_worktree(root, frame.state, f"do that work again with --redo {frame.key}")
            if f"{RESULT}{number}" not in notes:
                result = await proceed(call)
                # Record the failure before the result, or a resume could merge an invalid result.
                if failure := validation_failure(call, result):
                    diff = _shown_diff(frame, await self._changes(frame, notes))
                    frame.note(f"{FAILED_VALIDATION}{number}", plain(failure) | {"diff": diff})
                frame.note(f"{RESULT}{number}", result)
            if invalid := latest_note(frame.state, FAILED_VALIDATION):
                raise CoveyError(
                    f"{invalid['message']}, so this step did not merge its worktree, {root}",
                    kind=invalid["kind"],
                    partial=notes[f"{RESULT}{number}"],
                )
            await self._merge(frame, notes, outer, number)
        await self._remove_or_keep(frame, outer, number)
        return plain(notes[f"{RESULT}{number}"])

    async def merge_accepted_worktree(self, ctx: Context, call_key: str) -> None:
        """Merge, as a step of `ctx`, the worktree of a call whose result a person has accepted."""
        run = frame_of(ctx).run.state
        call = run.step(call_key)
        number, name = latest_number(call), latest_note(call, CREATED)["folder"]
        root = self._folder.resolve() / name

        async def merge(_: Arguments, ctx: Context) -> None:
            frame = frame_of(ctx)
            frame.note(MERGE_OF, call_key)
            outer = self._recorder.workspace_for(frame)
            frame.scope = replace(frame.scope, worktree=root)
            if f"{_MERGED}{number}" not in (frame.state.notes or ()):
                self._require_worktree(root, call, f"fork from {call_key} to do that work again")
                await self._merge(frame, call.notes, outer, number)
            if name == snapshot_name(run, call, number):  # A fork leaves the original run's.
                await self._remove_or_keep(frame, outer, number)

        step = FunctionStep(name="merge", invoke=merge, on_interrupt="retry")
        # The key differs for each worktree, so that the work of a redo is merged too.
        await call_from_code(ctx, step, {}, f"merge-{call.name}-{digest(name, 4)}")

    def _require_worktree(self, root: Path, call: StepState, remedy: str) -> None:
        if not (root.is_dir() and self._repository.has(root.name)):
            raise CoveyError(
                f'the worktree of "{call.name}", or its snapshot, is missing: {root}. '
                f"Resume the run where it began, or {remedy}"
            )

    def _create(self, name: str, source: Workspace, root: Path) -> None:
        """The copy has the source's files as they are, and the history of its repository."""
        make_private(self._folder.parent)
        remove_worktree(root, self._repository)  # A crash may have left a part of it.
        root.mkdir(parents=True)
        self._repository.keep(name, source)
        has_commits = _has_commits(source.original)
        if has_commits:  # A clone has its own branches and stash, and borrows the objects.
            options = ("--quiet", "--shared", "--no-checkout", "--template=")
            git("clone", *options, source.original, root, cwd=root)
            git("read-tree", "HEAD", cwd=root)
        self._repository.check_out(name, root)
        if has_commits:
            _hide_missing_files(source, root)
        else:
            git("init", "--quiet", cwd=root)
            git("add", "--all", cwd=root)
            git("commit", "--quiet", "--allow-empty", "-m", "The files at the start", cwd=root)

    async def _changes(self, frame: Frame, call_notes: Json) -> list[Change]:
        inner, written = self._recorder.workspace_for(frame), _written(call_notes)
        find = partial(self._repository.changes_since, inner.root.name, inner, written)
        changes: list[Change] = (await invoke(find))[0]
        return changes

    async def _merge(self, frame: Frame, call_notes: Json, outer: Workspace, number: int) -> None:
        """`frame` is the isolated call, or the later step that merges its accepted result."""
        inner, written = self._recorder.workspace_for(frame), _written(call_notes)
        changes = await self._changes(frame, call_notes)
        try:
            if unguarded := await invoke(partial(_unguarded, changes, written, inner, outer)):
                raise Conflict(listed(unguarded), partial={"files": unguarded})
            await self._recorder.apply(frame, outer.root, changes, f"{_MERGED}{number}")
        except Conflict as conflict:
            diff, result = _shown_diff(frame, changes), call_notes[f"{RESULT}{number}"]
            raise _merge_conflict(conflict, diff, result, inner.root) from None
        if frame.parent and frame.parent.scope.worktree:
            note_written(frame.parent, (each.path for each in changes))

    async def _remove_or_keep(self, frame: Frame, outer: Workspace, number: int) -> None:
        """A merged worktree stays if it has the only copy of a file."""
        if f"{_UNMERGED}{number}" in (frame.state.notes or ()):
            return
        root = (inner := self._recorder.workspace_for(frame)).root
        left_out = await invoke(partial(self._repository.left_out, inner)) if root.is_dir() else []
        if left := [path for path in left_out if _differs(root / path, outer.root / path)]:
            reason = f"ignored, large and credential files stay in {root}: {listed(left)}"
            detour = Detour(
                frame.key, "left_unmerged", os.fsencode(reason).decode(errors="replace")
            )
            frame.note(f"{_UNMERGED}{number}", plain(detour), "detour")
        else:
            await invoke(partial(remove_worktree, root, self._repository))


def _written(call_notes: Json) -> list[str]:
    return [path for key, path in call_notes.items() if key.startswith(WRITTEN)]


def _worktree_number(frame: Frame) -> int:
    """After a merge, only a redo of one of its steps runs the call again, in a new worktree."""
    notes = frame.state.notes or {}
    number = latest_number(frame.state)
    has_result = f"{RESULT}{number}" in notes
    return number + (has_result and notes[f"{CREATED}{number}"]["redone"] != _times_redone(frame))


def _times_redone(frame: Frame) -> int:
    return sum(n for key, n in frame.run.state.redone.items() if key.startswith(f"{frame.key}/"))


def _has_commits(root: Path) -> bool:
    with contextlib.suppress(GitError):
        if (root / ".git").exists():
            return bool(git("rev-parse", "--verify", "HEAD", cwd=root))
    return False


def _unguarded(
    changes: list[Change], written: list[str], inner: Workspace, outer: Workspace
) -> list[str]:
    """The project's own files whose copies a command could change, since they looked ordinary."""

    def guarded(workspace: Workspace) -> set[str]:
        imported = workspace.instruction_paths()
        paths = (each.path for each in changes if each.path not in written)
        return {
            p for p in paths if workspace.own_depth(p) is not None or workspace.root / p in imported
        }

    return sorted(guarded(outer) - guarded(inner))


def _differs(copy: Path, original: Path) -> bool:
    if not (copy.exists() and original.exists()):
        return copy.exists()
    return len({(each.stat().st_size, each.stat().st_mtime_ns) for each in (copy, original)}) > 1


def _shown_diff(frame: Frame, changes: list[Change]) -> str:
    # Mask before clipping, or the clip could leave half of a secret.
    masked: str = frame.run.services.secrets.mask(patch(changes))
    return masked[:MAX_DIFF_SHOWN]


def _merge_conflict(conflict: Conflict, diff: str, result: Json, root: Path) -> Conflict:
    return Conflict(
        f"its changes were not merged, since these files are in conflict: {conflict}. "
        f"All of its work is kept in {root}. A resume merges it again, once those files are "
        "the same there and in the workspace",
        partial=conflict.partial | {"result": result, "worktree": str(root), "diff": diff},
    )


def _hide_missing_files(source: Workspace, root: Path) -> None:
    """A snapshot lacks large and credential files, which git would take for deleted."""
    missing = names_in(git("ls-files", "-z", "--deleted", cwd=root))
    present = [path for path in missing if (source.root / path).exists()]
    for path in present:
        file = source.root / path
        if not source.refusal(path) and file.resolve() == file and file.is_file():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, root / path)
    if absent := [path for path in present if not (root / path).exists()]:
        git("update-index", "--skip-worktree", "-z", "--stdin", cwd=root, input=as_input(absent))


def remove_worktree(root: Path, repository: Repository) -> None:
    shutil.rmtree(root, ignore_errors=True)
    repository.release(root.name)
    repository.drop_index(root)


def erase_snapshots(project: Path, repository: Repository, runs: Collection[str]) -> None:
    """`runs` are digests of runs' ids. This blocks."""
    for root in [*worktrees_in(project).glob("*")]:
        if root.name.partition("-")[0] in runs:
            remove_worktree(root.resolve(), repository)
    repository.erase(runs)
