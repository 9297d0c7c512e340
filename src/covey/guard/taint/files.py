"""The taints of the workspace's files: an exposed agent's writes, and whoever reads them later."""

import os
import re
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from covey.execution.calls import Call, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.threads import invoke
from covey.execution.undo import TAINTS_REMOVED
from covey.guard.bounds import Bounds, bounds_of
from covey.guard.rules import Rule
from covey.guard.workspace import Place, Workspace
from covey.journal import taints
from covey.journal.codec import adapter
from covey.journal.connection import Db
from covey.journal.store import Store
from covey.types.errors import CoveyError
from covey.types.events import Tainted
from covey.types.passages import SEARCH_KNOWLEDGE
from covey.types.taint import CLEAN, PRIVATE, Source, StoredTaint, Taint
from covey.types.values import Json

# File systems round the time of a change down, by up to this much.
TIME_RESOLUTION_SECONDS = 2

# The taint of a branch's file covers its commits, and even `git status` rewrites the index.
_NEVER_TAINTED = ("/.covey", "/.git/objects", "/.git/index")

_Listing = dict[str, tuple[int, int, int]]
"""By relative path: the inode, and for a file also its size and the time of its last change."""


class FileTaints:
    def __init__(self, store: Store, project: Path) -> None:
        self._store, self._project = store, project.resolve()

    def taint_writes(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        """Middleware. A file gets its taint before its text, so no reader or crash gets between."""
        assert isinstance(call, ToolCall)
        if call.tool.sandboxed:
            return self._command(call, proceed)
        is_write = call.tool.subject == "path" and call.tool.has_effects
        return self._write(call, proceed) if is_write else proceed(call)

    async def _write(self, call: ToolCall, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        workspace = bounds_of(call.ctx).workspace
        name = self._name(workspace.locate(call.arguments["path"]).path, workspace)
        # Looked up first, so that the taint of a write that comes meanwhile stays.
        old = {*await self._read(frame, partial(taints.of_files, names=[name]))}
        if frame.state.taint.sources:
            await self._add(frame, [name], frame.state.taint)
            old.discard(StoredTaint(frame.state.taint, frame.full_key))
        result = await proceed(call)
        # A worktree may have a copy of the old text, and its own text may never be merged.
        if call.name == "write" and old and not any(self._project.glob(".covey/worktrees/*")):
            frame.note(TAINTS_REMOVED, {"name": name, "stored": [*old]})
            await self._change(frame, partial(taints.remove_from_file, name=name, old=old))
        return result

    async def _command(self, call: ToolCall, proceed: Proceed) -> Any:
        frame, bounds = frame_of(call.ctx), bounds_of(call.ctx)
        root, taint = bounds.workspace.root, frame.state.taint
        for each in await self._readable_by_commands(frame, bounds):
            taint |= each.taint
        if bounds.sandbox.settings.network:
            taint |= Taint((Source(call.name, "", frame.full_key),))
        if not taint.sources:
            return await proceed(call)
        # Until the changed files are known, the whole workspace has the taint.
        top, stored = self._name(root, bounds.workspace), StoredTaint(taint, frame.full_key)
        await self._change(
            frame, partial(taints.add_files, names=[top], stored=stored, is_pending=True)
        )
        before = None if frame.state.effects else await invoke(partial(_listing, root))
        try:
            return await proceed(call)
        finally:
            since = frame.state.started_at - TIME_RESOLUTION_SECONDS
            changed = await invoke(partial(_changed, root, before, since))
            await self._add(
                frame, [self._name(root / each, bounds.workspace) for each in changed], taint
            )
            await self._change(frame, partial(taints.remove_pending, stored=stored))

    async def taint_read(self, call: ToolCall, result: Json, bounds: Bounds) -> None:
        """For `read`, and for searches, whose results name each file that they show."""
        places = await invoke(partial(_places_shown, call, result, bounds.workspace))
        await self.taint_places(frame_of(call.ctx), call.name, dict.fromkeys(places, False), bounds)

    async def taint_places(
        self, frame: Frame, tool: str, places: Mapping[Place, bool], bounds: Bounds
    ) -> None:
        """The step shows these files. `places` says of each whether it is untrusted by default."""
        rules = [each for each in bounds.source_rules if each.covers("read") or each.covers(tool)]
        unruled: list[Path] = []
        for place, is_untrusted in places.items():
            rule = next(filter(place.is_under, rules), None)
            if rule.restricts if rule else is_untrusted:
                frame.read_source(tool, place.relative)
            elif tool in ("read", SEARCH_KNOWLEDGE):  # For `covey trace`.
                frame.emit(Tainted(taint=CLEAN, subject=place.relative))
            if rule is None:
                unruled.append(bounds.workspace.original_of(place.path))
        names = stored_names(unruled, self._project)
        stored = await self._read(frame, partial(taints.of_files, names=[*names])) if names else []
        frame.read_stored(stored)

    async def taint_command_output(self, call: ToolCall, bounds: Bounds) -> None:
        """A command can print any file, and can compute any text from its own."""
        frame = frame_of(call.ctx)
        own = StoredTaint(frame.state.taint | PRIVATE, frame.full_key)
        frame.read_stored([own, *await self._readable_by_commands(frame, bounds)])

    async def _readable_by_commands(self, frame: Frame, bounds: Bounds) -> list[StoredTaint]:
        workspace = bounds.workspace
        rules = [each for each in bounds.source_rules if each.covers("read")]
        stored = await self._read(frame, taints.of_all_files)
        found = (
            await invoke(partial(self._in_workspace, stored, workspace, rules)) if stored else []
        )
        for rule in rules:
            if rule.restricts:
                source = Source("read", rule.pattern or "", frame.full_key)
                found.append(StoredTaint(Taint((source,)), frame.full_key))
        return found

    def _in_workspace(
        self, stored: list[tuple[str, StoredTaint]], workspace: Workspace, rules: list[Rule]
    ) -> list[StoredTaint]:
        found: dict[StoredTaint, None] = {}
        for name, each in stored:
            path = workspace.copy_of(self._project / name)
            if each in found or not os.path.lexists(path):
                continue
            if path.is_relative_to(workspace.root):
                relative = path.relative_to(workspace.root).as_posix()
                if not any(rule.matches_path(relative) for rule in rules if not rule.restricts):
                    found[each] = None
            elif workspace.root.is_relative_to(path):
                found[each] = None
        return [*found]

    def _name(self, path: Path, workspace: Workspace) -> str:
        """A file in a worktree shares its taint with the original, into which it will be merged."""
        return stored_name(workspace.original_of(path), self._project)

    async def _add(self, frame: Frame, names: list[str], taint: Taint) -> None:
        stored = StoredTaint(taint, frame.full_key)
        await self._change(frame, partial(taints.add_files, names=names, stored=stored))

    def _read(self, frame: Frame, work: Any) -> Awaitable[Any]:
        return frame.run.journal_call(self._store.read(work))

    def _change(self, frame: Frame, work: Any) -> Awaitable[Any]:
        return frame.run.journal_call(self._store.change(work))


def add_again(db: Db, removed: Json) -> None:
    """Restore the taints that a write removed. `removed` is its `TAINTS_REMOVED` note."""
    for each in removed["stored"]:
        taints.add_files(db, [removed["name"]], adapter(StoredTaint).validate_python(each))


def stored_name(path: Path, project: Path) -> str:
    """Relative if the file is in the project, so that the project can be moved."""
    return (path.relative_to(project) if path.is_relative_to(project) else path).as_posix()


def stored_names(paths: Iterable[Path], project: Path) -> set[str]:
    """The names of the paths and of the folders above them, whose taints the paths share."""
    return {stored_name(each, project) for path in paths for each in (path, *path.parents)}


def _places_shown(call: ToolCall, result: Json, workspace: Workspace) -> list[Place]:
    start = str(call.arguments.get("path", "."))
    lines = result.splitlines() if isinstance(result, str) and call.name != "read" else []
    if call.name == "list":
        lines = [f"{start}/{line}" for line in lines]
    places = []
    for path in dict.fromkeys(name for line in lines for name in _paths_in(line, call.name)):
        with suppress(CoveyError):
            if os.path.lexists((place := workspace.locate(path)).path):
                places.append(place)
    with suppress(CoveyError):
        place = workspace.locate(start)
        if call.name == "read" or place.relative != ".":
            places.append(place)
    return places


def _paths_in(line: str, tool: str) -> Iterator[str]:
    """A line of `grep` starts with `path:number:`, and a path may have colons of its own."""
    yield line
    if tool == "grep":
        yield from (line[: found.start()] for found in re.finditer(r":\d+:", line))


def _listing(root: Path) -> _Listing:
    found: _Listing = {}
    folders = [""]
    for folder in folders:
        with suppress(OSError), os.scandir(root / folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    facts, name = entry.stat(follow_symlinks=False), f"{folder}{entry.name}"
                    if f"/{name}".endswith(_NEVER_TAINTED):
                        continue
                    if not entry.is_dir(follow_symlinks=False):
                        found[name] = facts.st_ino, facts.st_size, facts.st_ctime_ns
                    else:
                        found[name] = facts.st_ino, 0, 0
                        folders.append(f"{name}/")
    return found


def _changed(root: Path, before: _Listing | None, since: float) -> list[str]:
    """A new folder stands for all that is in it. Without `before`, go by the time `since`."""
    after = _listing(root)
    if before is None:  # An earlier attempt was cut off.
        return [name for name, (_, _, changed_at) in after.items() if changed_at >= since * 1e9]
    changed = {name for name, facts in after.items() if before.get(name) != facts}
    return [name for name in changed if str(PurePosixPath(name).parent) not in changed]
