"""`isolation: worktree`: a call works on its own copy of the files, which is then merged."""

import contextlib
import logging
import shutil
from collections.abc import Awaitable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from covey.execution.calls import AgentCall, Call, Proceed
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.protocols import traits_of
from covey.execution.threads import invoke
from covey.execution.undo import WORKTREE
from covey.guard.sandbox.linked_git import linked_git
from covey.guard.workspace import Workspace
from covey.snapshots.diff import patch
from covey.snapshots.git import GitError, as_input, git, names_in
from covey.snapshots.merging import listed
from covey.snapshots.recorder import WRITTEN, FileRecorder, snapshot_name
from covey.snapshots.repository import Repository, make_private
from covey.snapshots.versions import Change
from covey.types.errors import Conflict, CoveyError
from covey.types.values import Json, plain

logger = logging.getLogger("covey")

MAX_DIFF_SHOWN = 20_000
_RESULT, _MERGED = "worktree-result-", "worktree-merged-"


def worktrees_in(project: Path) -> Path:
    return project / ".covey/worktrees"


class Worktrees:
    """The middleware. A call that does not complete keeps its worktree, until a purge."""

    def __init__(self, recorder: FileRecorder, project: Path) -> None:
        self._recorder, self._repository = recorder, recorder.repository
        self._folder = worktrees_in(project)

    def __call__(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        assert isinstance(call, AgentCall)
        is_isolated = call.isolation or traits_of(call.target).isolation
        # A resume goes on in its worktree, even if the setting has been removed since.
        has_worktree = f"{WORKTREE}1" in (frame_of(call.ctx).state.notes or ())
        return self._isolated(call, proceed) if is_isolated or has_worktree else proceed(call)

    async def _isolated(self, call: AgentCall, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        outer, number = self._recorder.workspace_for(frame), _number(frame)
        name = snapshot_name(frame, number)
        root = self._folder.resolve() / name
        if f"{WORKTREE}{number}" not in (frame.state.notes or ()):
            try:
                await invoke(partial(self._create, name, outer, root))
            except (OSError, GitError) as error:
                raise CoveyError(f'"{call.name}" cannot get a worktree: {error}') from None
            frame.note(f"{WORKTREE}{number}", {"folder": name, "redone": _times_redone(frame)})
        notes = frame.state.notes or {}
        if f"{_MERGED}{number}" not in notes:
            if not (root.is_dir() and self._repository.has(name)):
                raise CoveyError(
                    f'the worktree of "{call.name}" is missing: {root}. Resume the run where it '
                    f"began, or do that work again with --redo {frame.key}"
                )
            frame.scope = replace(frame.scope, worktree=root)
            if f"{_RESULT}{number}" not in notes:
                frame.note(f"{_RESULT}{number}", await proceed(call))
            if not await self._merge(frame, name, outer, number):
                return plain(notes[f"{_RESULT}{number}"])
        await invoke(partial(remove_worktree, root, self._repository))
        return plain(notes[f"{_RESULT}{number}"])

    def _create(self, name: str, source: Workspace, root: Path) -> None:
        """The copy has the source's files as they are, and the history of its repository."""
        make_private(self._folder.parent)
        remove_worktree(root, self._repository)  # A crash may have left a part of it.
        root.mkdir(parents=True)
        self._repository.keep(name, source)
        try:
            (source.root / ".git").lstat()
            head = git("rev-parse", "--verify", "HEAD", cwd=source.root).decode().strip()
        except (OSError, GitError):
            head = None
        if head:
            with self._repository.locked():
                git(
                    "worktree",
                    "add",
                    "-f",
                    "--detach",
                    "--no-checkout",
                    root,
                    head,
                    cwd=source.root,
                )
            git("read-tree", "HEAD", cwd=root)
        self._repository.check_out(name, root)
        if head:
            _add_other_tracked_files(source, root)
        else:
            git("init", "--quiet", cwd=root)
            git("add", "--all", cwd=root)
            git("commit", "--quiet", "--allow-empty", "-m", "The files at the start", cwd=root)

    async def _merge(self, frame: Frame, name: str, outer: Workspace, number: int) -> bool:
        """Whether the workspace now has all of the worktree's changes."""
        inner, notes = self._recorder.workspace_for(frame), frame.state.notes or {}
        written = [path for key, path in notes.items() if key.startswith(WRITTEN)]
        find = partial(self._repository.changes_since, name, inner, written)
        changes, unsaved = await invoke(find)
        unsaved = [path for path in unsaved if _differs(inner.root / path, outer.root / path)]
        try:
            if unguarded := [e.path for e in changes if _was_unguarded(e.path, inner, outer)]:
                raise Conflict(listed(unguarded), partial={"files": unguarded})
            await self._recorder.apply(frame, outer.root, changes, f"{_MERGED}{number}")
        except Conflict as conflict:
            raise _explained(conflict, changes, notes[f"{_RESULT}{number}"], inner.root) from None
        if unsaved:
            logger.warning("too large to merge, and kept in %s: %s", inner.root, listed(unsaved))
        return not unsaved


def _number(frame: Frame) -> int:
    """After a merge, only a redo of one of its steps runs the call again, in a new worktree."""
    notes = frame.state.notes or {}
    number = max(1, sum(name.startswith(WORKTREE) for name in notes))
    has_result = f"{_RESULT}{number}" in notes
    return number + (has_result and notes[f"{WORKTREE}{number}"]["redone"] != _times_redone(frame))


def _times_redone(frame: Frame) -> int:
    return sum(n for key, n in frame.run.state.redone.items() if key.startswith(f"{frame.key}/"))


def _was_unguarded(path: str, inner: Workspace, outer: Workspace) -> bool:
    """Whether a file is the project's own, although changing its copy needed no approval."""
    return outer.own_depth(path) is not None and inner.own_depth(path) is None


def _differs(copy: Path, original: Path) -> bool:
    if not (copy.exists() and original.exists()):
        return copy.exists()
    return len({(each.stat().st_size, each.stat().st_mtime_ns) for each in (copy, original)}) > 1


def _explained(conflict: Conflict, changes: list[Change], result: Json, root: Path) -> Conflict:
    diff = patch(changes)[:MAX_DIFF_SHOWN]
    return Conflict(
        f"its changes were not merged, since these files are in conflict: {conflict}. "
        f"All of its work is kept in {root}",
        partial=conflict.partial | {"result": result, "worktree": str(root), "diff": diff},
    )


def _add_other_tracked_files(source: Workspace, root: Path) -> None:
    """A snapshot lacks ignored, large and credential files, which git would take for deleted."""
    missing = names_in(git("ls-files", "-z", "--deleted", cwd=root))
    present = [path for path in missing if (source.root / path).exists()]
    copied = [
        p
        for p in present
        if not source.refusal(p) and (source.root / p).resolve() == source.root / p
    ]
    for path in (each for each in copied if (source.root / each).is_file()):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source.root / path, root / path)
    if absent := [path for path in present if not (root / path).exists()]:
        git("update-index", "--skip-worktree", "-z", "--stdin", cwd=root, input=as_input(absent))


def remove_worktree(root: Path, repository: Repository) -> None:
    if linked := linked_git(root):
        shutil.rmtree(linked.own, ignore_errors=True)
        with contextlib.suppress(OSError):
            linked.own.parent.rmdir()
    shutil.rmtree(root, ignore_errors=True)
    repository.release(root.name)
    repository.forget_folder(root)


def erase_snapshots(project: Path, repository: Repository, runs: Collection[str]) -> None:
    """`runs` are digests of runs' ids. This blocks."""
    for root in [*worktrees_in(project).glob("*")]:
        if root.name.partition("-")[0] in runs:
            remove_worktree(root.resolve(), repository)
    repository.erase(runs)
