"""Opens exactly the path that was checked.

A sandboxed command can swap a folder for a link between a tool's check of a path and its use. So a
checked path, which is free of links, is opened one name at a time, and any link is an error.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def folder_of(path: Path, *, create: bool = False) -> Iterator[tuple[int | None, Path]]:
    """A `dir_fd` and the name to use with it. With `create`, missing folders are made."""
    if sys.platform == "win32":  # Sandboxed commands do not run on Windows.
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield None, path
        return
    # Where it exists, O_PATH passes through a folder that may be entered but not listed.
    flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open(path.anchor, flags)
    try:
        for name in path.parent.parts[1:]:
            try:
                below = os.open(name, flags, dir_fd=folder)
            except FileNotFoundError:
                if not create:
                    raise
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                below = os.open(name, flags, dir_fd=folder)
            os.close(folder)
            folder = below
        yield folder, Path(path.name)
    finally:
        os.close(folder)


def open_in(folder: int | None, name: str | Path, flags: int, mode: int = 0o666) -> int:
    """An `opener` that follows no link, and does not wait for the other end of a pipe."""
    safely = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
    return os.open(name, flags | safely, mode, dir_fd=folder)


def entries_of(path: Path) -> list[tuple[str, bool, bool]]:
    """The names in order, each with whether it leads to a folder and whether it is a link."""
    with folder_of(path) as (above, name), contextlib.ExitStack() as stack:
        where: int | Path = name
        if above is not None:
            where = open_in(above, name, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, where)
        found = []
        for entry in stack.enter_context(os.scandir(where)):
            with contextlib.suppress(OSError):
                found.append((entry.name, entry.is_dir(), entry.is_symlink()))
        return sorted(found)
