"""A git worktree keeps its repository outside its own folder, where commands need to reach it."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from covey.guard.sandbox.layout import Mount


@dataclass(frozen=True, slots=True)
class LinkedGit:
    own: Path
    """The worktree's index and HEAD."""
    common: Path

    @property
    def readable(self) -> list[Path]:
        """Not the whole folder: a bare repository may have other worktrees in it."""
        names = ("HEAD", "config", "hooks", "info", "packed-refs", "shallow", "worktrees")
        return [path for name in names if (path := self.common / name).exists()]

    @property
    def writable(self) -> list[Path]:
        """What a commit changes. The settings, the hooks and other worktrees stay read-only."""
        shared = (self.common / name for name in ("objects", "refs", "logs", "reftable"))
        return [self.own, *(each for each in shared if each.is_dir())]

    def protected(self) -> list[Mount]:
        """What in `own` could make git run a command, or look elsewhere for its settings."""
        (self.own / "config.worktree").touch()  # Only what exists can be protected by a mount.
        paths = (self.own / each for each in ("commondir", "gitdir", "config.worktree", "modules"))
        found = ((path, path.lstat()) for path in paths if path.exists())
        return [Mount(str(path), "read_only", (e.st_dev, e.st_ino)) for path, e in found]


def linked_git(root: Path) -> LinkedGit | None:
    """None unless the repository names `root` as its worktree: a `.git` file can point anywhere."""
    pointer = root / ".git"
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if pointer.is_file() and not pointer.is_symlink():
            own = _named_in(pointer)
            common = _named_in(own / "commondir")
            is_mutual = _named_in(own / "gitdir") == pointer
            if is_mutual and own.parent == common / "worktrees" and not own.is_relative_to(root):
                return LinkedGit(own, common)
    return None


def _named_in(file: Path) -> Path:
    target = file.read_text(encoding="utf-8").removeprefix("gitdir:").strip()
    return (file.parent / target).resolve()
