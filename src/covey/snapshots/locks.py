"""Keeps other processes and other users out of the folders that hold snapshots."""

import contextlib
import os
import stat
import sys
import tempfile
from pathlib import Path

from covey.journal.sqlite.files import make_private_folder


def lock_file(stack: contextlib.ExitStack, path: Path, *, wait: bool) -> bool:
    """Keep out other threads and processes until `stack` closes. Windows has no such lock."""
    make_private(path.parent)
    if sys.platform != "win32":
        import fcntl

        with contextlib.ExitStack() as own:
            file = own.enter_context(path.open("w"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                return False
            stack.push(own.pop_all())
    return True


def make_private(folder: Path) -> None:
    """Create a folder that git ignores. In the system's temporary folder, it must be our own."""
    if not folder.exists():
        make_private_folder(folder)
    if folder.parent == Path(tempfile.gettempdir()) and sys.platform != "win32":
        status = folder.lstat()
        if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o077:
            raise PermissionError(f"others can use {folder}. Remove it")
