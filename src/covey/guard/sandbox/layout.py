"""The file system as one command is to see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from covey.types.errors import ToolError

MAX_MOUNTS = 1000


class Mount(NamedTuple):
    path: str
    kind: Literal["pinned", "read_only", "empty", "closed"]
    """Folders above a protected path are pinned, so that a rename cannot move the path.

    A hidden folder looks `empty`. A hidden file is `closed`: it cannot be opened.
    """
    identity: tuple[int, int]


@dataclass(frozen=True, slots=True)
class Layout:
    workspace: Path
    scratch: Path
    readable: Sequence[Path]
    mounts: Sequence[Mount] = ()
    """Outermost first."""
    absent: Sequence[Path] = ()
    """Protected paths that do not exist, for backends that can deny those by name."""
    network: bool = False
    also_writable: Sequence[Path] = ()

    @property
    def writable(self) -> list[Path]:
        return [self.workspace, self.scratch, *self.also_writable]


def mounts_for(hidden: set[Path], read_only: set[Path], root: Path) -> list[Mount]:
    protected = hidden | read_only
    above = {parent for path in protected for parent in path.parents if root in parent.parents}
    mounts = []
    for path in sorted(protected | above):
        covers = hidden if path in hidden else protected
        if not covers.isdisjoint(path.parents):
            continue
        try:
            status = path.lstat()
        except FileNotFoundError:
            continue
        identity = (status.st_dev, status.st_ino)
        if path in hidden:
            mounts.append(Mount(str(path), "empty" if path.is_dir() else "closed", identity))
        elif path in protected:
            mounts.append(Mount(str(path), "read_only", identity))
        else:
            mounts.append(Mount(str(path), "pinned", identity))
    if len(mounts) > MAX_MOUNTS:
        raise ToolError(
            f"the sandbox would have to protect {len(mounts):,} paths, over its limit of "
            f"{MAX_MOUNTS:,}. Make the rules name folders, or use a smaller workspace."
        )
    return mounts
