"""Applies changes to a workspace that may have moved on: all of them, or none."""

import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from covey.snapshots.git import merged
from covey.snapshots.versions import Change, Version, read_version
from covey.types.values import clip

_CONFLICT: Literal["conflict"] = "conflict"


def merge(root: Path, wanted: Iterable[Change]) -> tuple[list[Change], list[str]]:
    """What to write so that the workspace has each change, in order, and the files in conflict."""
    present: dict[str, Version | None] = {}
    result: dict[str, Version | None] = {}
    conflicts: set[str] = set()
    for path, before, after in wanted:
        try:
            if path not in present:
                result[path] = present[path] = read_version(root / path)
            version = _merged(result[path], before, after)
        except OSError:
            version = _CONFLICT
        if version == _CONFLICT:
            conflicts.add(path)
        else:
            result[path] = version
    changes = [Change(path, present[path], e) for path, e in result.items() if e != present[path]]
    deleted = {each.path for each in changes if each.after is None}
    conflicts.update(e.path for e in changes if e.after and _is_blocked(root, deleted, e.path))
    return changes, sorted(conflicts)


def _merged(
    present: Version | None, before: Version | None, after: Version | None
) -> Version | Literal["conflict"] | None:
    if present in (before, after):
        return after
    if not (present and before and after) or any(e.is_link for e in (present, before, after)):
        return _CONFLICT
    mode = present.mode if before.mode == after.mode else after.mode
    if before.content in (present.content, after.content):
        changed = after if before.content == present.content else present
        return Version(mode, changed.content)
    content = merged(present.content, before.content, after.content)
    return _CONFLICT if content is None else Version(mode, content)


def _is_blocked(root: Path, deleted: set[str], path: str) -> bool:
    """Whether something that stays is in the file's way, or in its folder's way."""
    for parent in reversed(Path(path).parents[:-1]):
        if os.path.lexists(root / parent) and not stat.S_ISDIR((root / parent).lstat().st_mode):
            return parent.as_posix() not in deleted
    if (full := root / path).is_symlink() or not full.exists():
        return False
    if full.is_dir():
        inside = (each for each in full.rglob("*") if each.is_symlink() or not each.is_dir())
        names = {each.relative_to(root).as_posix() for each in inside}
        return not names <= deleted
    return not (full.is_file() and os.access(full.parent, os.W_OK))


def listed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - 20} more" * (len(paths) > 20)
    return ", ".join(clip(each, 200) for each in paths[:20]) + more
