"""The middleware that records what a step does to files, and the way to change files as a step."""

import asyncio
import contextlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from covey.execution.calls import Call, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.execution.threads import invoke
from covey.execution.undo import BEFORE_FILES, FILES, file_notes, pending_snapshot
from covey.execution.worktrees import IN_WORKTREE
from covey.guard.taint.files import stored_name
from covey.guard.workspace import Workspace
from covey.journal.store import Store
from covey.snapshots.changes import load_changes, load_version, store_versions, stored_changes
from covey.snapshots.git import GitError
from covey.snapshots.locks import lock_file
from covey.snapshots.merging import listed, merge
from covey.snapshots.repository import Repository
from covey.snapshots.versions import Change, read_version, remove_temporary_files, write_changes
from covey.types.errors import Conflict, CoveyError, JournalError
from covey.types.values import Json, digest

logger = logging.getLogger("covey")

SHORT_SECONDS = 5
"""During a longer command, a person may well have saved a file, so an undo asks first."""
WRITTEN = "written:"
"""Followed by a path, a note on an isolated call: that file is merged even if git ignores it."""


def snapshot_name(run: RunState, step: StepState, number: int) -> str:
    return f"{digest(run.started.run)}-{digest([run.started.at, step.unique_key, number])}"


def repository_of(project: Path, *, is_private: bool) -> Repository:
    """With `is_private`, no copy of the workspace's files may lie beside the journal."""
    if not is_private:
        return Repository(project / ".covey/snapshots")
    user = os.getuid() if hasattr(os, "getuid") else "user"
    return Repository(Path(tempfile.gettempdir(), f"covey-snapshots-{user}", digest(str(project))))


class FileRecorder:
    def __init__(
        self,
        repository: Repository,
        store: Store,
        project: Path,
        workspace_for: Callable[[Frame], Workspace],
        workspace_at: Callable[[Path], Workspace],
    ) -> None:
        self.repository, self.store, self.project = repository, store, project
        self.workspace_for, self.workspace_at = workspace_for, workspace_at
        self._applying = asyncio.Lock()
        self._file_locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()
        self._capturing: dict[Frame, contextlib.ExitStack] = {}
        """The steps whose earlier files are saved, each with the lock that it holds."""
        self._warnings: set[str] = set()

    def finish(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        """Middleware, outside the hooks, since those may format the file that was written."""
        assert isinstance(call, ToolCall)
        return self._record_after(call, proceed) if call.target.changes_files else proceed(call)

    async def _record_after(self, call: Call, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        if pending_snapshot(frame.state):  # Before any question, which may stay open for days.
            await self._record_changes(frame, was_interrupted=True)
        try:
            return await proceed(call)
        finally:
            if frame in self._capturing:
                await self._record_changes(frame)

    def begin(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        """Middleware, inside all waits and queues."""
        assert isinstance(call, ToolCall)
        return self._save_and_proceed(call, proceed) if call.target.changes_files else proceed(call)

    async def _save_and_proceed(self, call: ToolCall, proceed: Proceed) -> Any:
        frame, path = frame_of(call.ctx), None
        if call.action == "tool" and call.tool.subject == "path":
            path = self.workspace_for(frame).locate(call.arguments["path"]).relative
        if frame.scope.worktree:  # The merge records the changes of all these steps.
            frame.note(IN_WORKTREE, True)
            note_written(frame, filter(None, [path]))
            return await proceed(call)
        await self._save_before(frame, path)
        if frame.run.suspending:  # A step that blocks with the file's lock would hold up others.
            if frame in self._capturing:
                await self._record_changes(frame)
            await frame.run.block_forever(frame)
        try:
            return await proceed(call)
        except BaseException as error:
            if path and not isinstance(error, Exception):  # Its thread may still be writing.
                self._capturing.pop(frame, contextlib.ExitStack()).close()
            elif frame in self._capturing:
                await self._record_changes(frame)
            raise

    async def _save_before(self, frame: Frame, path: str | None) -> None:
        """Save the one file, or else the whole workspace. The effect's intent commits the note."""
        workspace, number = self.workspace_for(frame), len(file_notes(frame.state)) + 1
        with contextlib.ExitStack() as held:
            try:
                if path:  # One step at a time, so that each version is one step's work.
                    lock = self._file_locks.setdefault(workspace.root / path, asyncio.Lock())
                    await lock.acquire()
                    held.callback(lock.release)
                    version = await invoke(partial(read_version, workspace.root / path))
                    await store_versions(frame, [version])
                    before = {"path": path, "version": version and version.name}
                else:
                    name = snapshot_name(frame.run.state, frame.state, number)
                    before = {"snapshot": name}
                    await invoke(partial(self.repository.keep, name, workspace, with_log=True))
            except (OSError, GitError) as error:
                self._warn(f"changes to files cannot be undone: {error}")
                return
            facts = {"root": self._stored_name(workspace.root), "at": frame.run.clock.now()}
            frame.note(f"{BEFORE_FILES}{number}", before | facts)
            self._capturing[frame] = held.pop_all()

    async def _record_changes(self, frame: Frame, *, was_interrupted: bool = False) -> None:
        before = pending_snapshot(frame.state)
        with self._capturing.pop(frame, contextlib.ExitStack()):
            changes, unsaved = await self.changes_since(before)
            if unsaved:
                self._warn(f"these changes cannot be undone: {listed(unsaved)}")
            is_long = "snapshot" in before and frame.run.clock.now() - before["at"] > SHORT_SECONDS
            facts = {"unsaved": unsaved, "needs_review": was_interrupted or is_long}
            await self._note(frame, self.root_of(before), changes, **facts)
        if name := before.get("snapshot"):
            await frame.run.flush()
            self.repository.release(name)

    async def _note(
        self, frame: Frame, root: Path, changes: Sequence[Change], **facts: Json
    ) -> None:
        data = await stored_changes(frame, changes, root=self._stored_name(root), **facts)
        frame.note(f"{FILES}{len(file_notes(frame.state)) + 1}", data)
        self.repository.log_changes(root, data["changes"])

    def _stored_name(self, root: Path) -> str:
        return stored_name(root, self.project)

    def root_of(self, note: Json) -> Path:
        """The folder that a note's paths are relative to."""
        return Path(self.project, note["root"])

    async def changes_since(self, before: Json) -> tuple[list[Change], list[str]]:
        """The changes since a `BEFORE_FILES` note, and those that cannot be saved."""
        root, path = self.root_of(before), before.get("path")
        try:
            if path is None:
                return await self._changes_of_command(before["snapshot"], root)
            after = await invoke(partial(read_version, root / path))
        except (OSError, GitError):
            return [], [path or "."]
        change = Change(path, await load_version(self.store, before["version"]), after)
        return [change] if change.before != after else [], []

    async def _changes_of_command(self, name: str, root: Path) -> tuple[list[Change], list[str]]:
        """Without what other steps, of any run, have recorded as theirs meanwhile."""
        workspace = self.workspace_at(root)
        changes, unsaved = await invoke(partial(self.repository.changes_since, name, workspace))
        for lock in [*self._file_locks.values(), self._applying]:  # Wait until they have logged.
            async with lock:
                pass
        others, own = self.repository.logged_versions(name, root), []
        for each in changes:
            if each.path in others:
                with contextlib.suppress(JournalError, OSError):  # The other run is purged.
                    theirs = await load_version(self.store, others[each.path])
                    now = await invoke(partial(read_version, root / each.path))
                    each = Change(each.path, theirs, now)
            if each.before != each.after:
                own.append(each)
        return own, unsaved

    async def apply(
        self, frame: Frame, root: Path, wanted: Sequence[Change], note: str, **facts: Json
    ) -> None:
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
                await self._note(frame, root, changes, of=note, **facts)
                await frame.run.flush(sync=True)
            try:
                if begun:
                    await invoke(partial(remove_temporary_files, root, wanted))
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


def note_written(frame: Frame, paths: Iterable[str]) -> None:
    """Note the paths on the isolated call that `frame` is in."""
    while frame.parent and frame.parent.scope.worktree == frame.scope.worktree:
        frame = frame.parent
    for path in paths:
        frame.note(WRITTEN + path, path)
