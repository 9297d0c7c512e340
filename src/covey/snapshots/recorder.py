"""The middleware that records what a step does to files, and the way to change files as a step."""

import asyncio
import contextlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from covey.execution.calls import Call, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.threads import invoke
from covey.execution.undo import BEFORE_FILES, IN_WORKTREE, file_notes, unfinished_capture
from covey.guard.workspace import Workspace
from covey.journal.store import Store
from covey.snapshots.changes import load_changes, load_version, note_changes, store_versions
from covey.snapshots.git import GitError
from covey.snapshots.merging import listed, merge
from covey.snapshots.repository import Repository, lock_file
from covey.snapshots.versions import Change, read_version, write_changes
from covey.types.errors import Conflict, CoveyError
from covey.types.values import Json, digest

logger = logging.getLogger("covey")

WRITTEN = "written:"
"""Followed by a path, a note on an isolated call: that file is merged even if git ignores it."""


def snapshot_name(frame: Frame, number: int) -> str:
    step = [frame.run.state.started.at, frame.state.unique_key, number]
    return f"{digest(frame.run.id)}-{digest(step)}"


def repository_of(project: Path, *, is_private: bool) -> Repository:
    """With `is_private`, no copy of the workspace's files may lie beside the journal."""
    if not is_private:
        return Repository(project / ".covey/snapshots")
    user = os.getuid() if hasattr(os, "getuid") else "user"
    return Repository(Path(tempfile.gettempdir(), f"covey-snapshots-{user}", digest(str(project))))


class FileRecorder:
    def __init__(
        self, repository: Repository, store: Store, workspace_for: Callable[[Frame], Workspace]
    ) -> None:
        self.repository, self.store, self.workspace_for = repository, store, workspace_for
        self._applying = asyncio.Lock()
        self._warnings: set[str] = set()

    def finish_cut_off(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        """Middleware. It comes before any question, since files may change while that is open."""
        if unfinished_capture(frame_of(call.ctx).state):
            return self._after_cut_off(call, proceed)
        return proceed(call)

    async def _after_cut_off(self, call: Call, proceed: Proceed) -> Any:
        await self._finish(frame_of(call.ctx), was_cut_off=True)
        return await proceed(call)

    def record(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        """Middleware."""
        assert isinstance(call, ToolCall)
        return self._record(call, proceed) if call.target.changes_files else proceed(call)

    async def _record(self, call: ToolCall, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        path = None
        if call.action == "tool" and call.tool.subject == "path":
            path = self.workspace_for(frame).locate(call.arguments["path"]).relative
        if frame.scope.worktree:  # The merge records the changes of all these steps.
            frame.note(IN_WORKTREE, True)
            if path:
                _isolated_call(frame).note(WRITTEN + path, path)
            return await proceed(call)
        if not await self._begin(frame, path):
            return await proceed(call)
        try:
            result = await proceed(call)
        except BaseException as error:
            # After a cancellation, the thread that writes a single file may still be running.
            if isinstance(error, Exception) or not path:
                await self._finish(frame)
            raise
        await self._finish(frame)
        return result

    async def _begin(self, frame: Frame, path: str | None) -> bool:
        """Save the one file, or else the whole workspace. The effect's intent commits the note."""
        workspace, number = self.workspace_for(frame), len(file_notes(frame.state)) + 1
        try:
            if path:
                version = await invoke(partial(read_version, workspace.root / path))
                await store_versions(frame, [version])
                before = {"path": path, "version": version and version.name}
            else:
                before = {"snapshot": (name := snapshot_name(frame, number))}
                await invoke(partial(self.repository.keep, name, workspace))
        except (OSError, GitError) as error:
            self._warn(f"changes to files cannot be undone: {error}")
            return False
        frame.note(f"{BEFORE_FILES}{number}", before)
        return True

    async def _finish(self, frame: Frame, *, was_cut_off: bool = False) -> None:
        before = unfinished_capture(frame.state)
        changes, unsaved = await self.changes_since(frame, before)
        if unsaved:
            self._warn(f"these changes cannot be undone: {listed(unsaved)}")
        await note_changes(frame, changes, unsaved=unsaved, was_cut_off=was_cut_off)
        if name := before.get("snapshot"):
            await frame.run.flush()
            self.repository.release(name)

    async def changes_since(self, frame: Frame, before: Json) -> tuple[list[Change], list[str]]:
        """The changes since a note of the name `BEFORE_FILES`, and those that cannot be saved."""
        workspace, path = self.workspace_for(frame), before.get("path")
        try:
            if path is None:
                find = partial(self.repository.changes_since, before["snapshot"], workspace)
                found: tuple[list[Change], list[str]] = await invoke(find)
                return found
            after = await invoke(partial(read_version, workspace.root / path))
        except (OSError, GitError):
            return [], [path or "."]
        change = Change(path, await load_version(self.store, before["version"]), after)
        return [change] * (change.before != after), []

    async def apply(self, frame: Frame, root: Path, wanted: Sequence[Change], note: str) -> None:
        """Merge changes into `root`, as the work of this step, once. Raises `Conflict` instead.

        `note` names this application among the step's. What is to be written is recorded first,
        so after a crash the rest is written, and an undo knows of all of it.
        """
        async with self._applying, self._locked():
            if note in (frame.state.notes or ()):
                return
            begun = [each for each in file_notes(frame.state) if each.get("of") == note]
            wanted = await load_changes(self.store, begun) if begun else wanted
            changes, conflicts = await invoke(partial(merge, root, wanted))
            if conflicts:
                raise Conflict(listed(conflicts), partial={"files": conflicts})
            if not begun:
                await note_changes(frame, changes, of=note)
                await frame.run.flush(sync=True)
            try:
                await asyncio.shield(invoke(partial(write_changes, root, changes)))
            except OSError as error:
                raise CoveyError(f"cannot write {error.filename}: {error.strerror}") from None
            frame.note(note, True)
            await frame.run.flush()

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Keeps other event loops and processes from merging at the same time."""
        with contextlib.ExitStack() as stack:
            path = self.repository.folder.with_suffix(".merge-lock")
            while not lock_file(stack, path, wait=False):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            yield

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            logger.warning("%s", text)


def _isolated_call(frame: Frame) -> Frame:
    while frame.parent and frame.parent.scope.worktree == frame.scope.worktree:
        frame = frame.parent
    return frame
