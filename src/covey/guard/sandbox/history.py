"""Hiding a file does not hide its copy in git, and git cannot work on a file that it cannot see."""

import hashlib
import os
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from covey.guard.workspace import Workspace, is_template
from covey.system.programs import find_git
from covey.types.limits import MB

_MAX_NAMED = 3


@dataclass(frozen=True, slots=True)
class History:
    closed_by: tuple[str, ...] = ()
    """The hidden, tracked files that require `.git` to be hidden too."""
    note: str | None = None
    """Why git may fail."""
    visible: frozenset[Path] = frozenset()
    """Templates that are the same as git's copy. Hiding them would only break `git diff`."""


def history_of(workspace: Workspace, hidden: Collection[Path]) -> History:
    """Decide whether to hide `.git`. Tracked test keys and `.env.example` leave it visible.

    Any other hidden, tracked path hides it: `git show` could read the file, and git would take a
    hidden folder for an emptied one, and commit that.
    """
    root = workspace.root
    names = {path.relative_to(root).as_posix() for path in hidden if path != root / ".covey"}
    if not names or not (root / ".git").exists() or not {".", ".git"}.isdisjoint(names):
        return History()
    keys = {
        name
        for name in names
        if (refusal := workspace.refusal(name))
        and refusal.guard in ("credentials", "journal")
        and not (root / name).is_dir()
    }
    templates = {name for name in names if is_template(name) and (root / name).is_file()}
    ids = _tracked(root, names)
    if others := sorted((names if ids is None else set(ids)) - keys - templates):
        note = f"git does not work here: it tracks {_short_list(others)}, which is hidden."
        return History(tuple(others), note)
    ids = ids or {}
    unchanged = {name for name in templates & set(ids) - keys if _has_id(root / name, ids[name])}
    visible = frozenset(root / name for name in unchanged)
    if not (tracked := set(ids) - unchanged):
        return History(visible=visible)
    first = min(tracked)
    advice = f"Name the other paths, or leave it out: git add -A -- . ':!{first}'"
    note = f"git cannot read {_short_list(sorted(tracked))}, which is hidden. {advice}"
    return History(note=note, visible=visible)


def _has_id(file: Path, object_id: str) -> bool:
    """Whether the file hashes to `object_id`. Asking git would run the repository's filters."""
    try:
        with file.open("rb") as opened:
            data = opened.read(MB)
            if opened.read(1):
                return False
    except OSError:
        return False
    algorithm = "sha1" if len(object_id) == 40 else "sha256"
    return hashlib.new(algorithm, b"blob %d\0%b" % (len(data), data)).hexdigest() == object_id


def _tracked(root: Path, names: Collection[str]) -> dict[str, str] | None:
    """The object id of each tracked file, or None if git cannot tell.

    Of a repository's settings, only fsmonitor would run anything.
    """
    if (git := find_git()) is None:
        return None
    options = ["--literal-pathspecs", "--git-dir=.git", "-c", "core.fsmonitor="]
    command = [git, *options, "ls-files", "--stage", "-z", "--", *names]
    try:
        listed = subprocess.run(
            command, cwd=root, env={}, input=b"", capture_output=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    entries = (each.partition("\t") for each in os.fsdecode(listed.stdout).split("\0")[:-1])
    return {name: facts.split()[1] for facts, _, name in entries}


def _short_list(names: list[str]) -> str:
    listed, more = ", ".join(names[:_MAX_NAMED]), len(names) - _MAX_NAMED
    return f"{listed} and {more} more" if more > 0 else listed
