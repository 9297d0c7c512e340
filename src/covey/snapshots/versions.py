"""One state of one file: in the workspace, and in the journal."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from covey.guard.safe_open import folder_of, open_in
from covey.journal.references import name_of
from covey.tools.textfile import replace_file
from covey.types.limits import MB

MAX_FILE_BYTES = 20 * MB


@dataclass(frozen=True, slots=True)
class Version:
    mode: int
    """The file's type and permissions, as `stat` gives them. A link has no permissions."""
    content: bytes
    """For a link, its target."""

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def text(self) -> str:
        """As the journal stores it. In base64, the journal would not find secrets to encrypt."""
        try:
            return "u" + self.content.decode()
        except UnicodeDecodeError:
            return "b" + self.content.decode("latin-1")

    @property
    def name(self) -> str:
        return f"{self.mode:o}:{name_of(self.text)}"

    @classmethod
    def of(cls, name: str, text: str) -> Self:
        mode = int(name.partition(":")[0], 8)
        return cls(mode, text[1:].encode("utf-8" if text[0] == "u" else "latin-1"))


class Change(NamedTuple):
    """None stands for a file that does not exist."""

    path: str
    before: Version | None
    after: Version | None


def read_version(path: Path) -> Version | None:
    """None if no file is there. No link is followed."""
    try:
        with folder_of(path) as (folder, name):
            mode = os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode
            if stat.S_ISLNK(mode):
                return Version(stat.S_IFLNK, os.fsencode(os.readlink(name, dir_fd=folder)))
            if not stat.S_ISREG(mode):
                return None
            with os.fdopen(open_in(folder, name, os.O_RDONLY), "rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if len(content) > MAX_FILE_BYTES:
        raise OSError(f"{path} is over {MAX_FILE_BYTES // MB} MB")
    return Version(mode, content)


def write_changes(root: Path, changes: Iterable[Change]) -> None:
    """Deletions go first, since a file may take a folder's place."""
    for path, before, after in sorted(changes, key=lambda each: each.after is not None):
        if before and not (after and _can_replace(before, after)):
            with folder_of(root / path) as (folder, name):
                os.unlink(name, dir_fd=folder)
        if after:
            _write(root / path, path, after)
            continue
        with contextlib.suppress(OSError):  # As in git, a folder goes with its last file.
            for parent in Path(path).parents[:-1]:
                (root / parent).rmdir()


def _can_replace(before: Version, after: Version) -> bool:
    return not (before.is_link or after.is_link) and bool(before.mode & stat.S_IWUSR)


def remove_temporary_files(root: Path, changes: Iterable[Change]) -> None:
    """Remove what `write_changes` may have left when its process was killed."""
    for folder in {(root / each.path).parent for each in changes}:
        for path in folder.glob(".covey-*.tmp"):
            path.unlink(missing_ok=True)


def _write(path: Path, label: str, version: Version) -> None:
    if path.is_dir() and not path.is_symlink():  # Its files have been deleted.
        for folder, _, _ in os.walk(path, topdown=False):
            Path(folder).rmdir()
    if version.is_link:
        with folder_of(path, create=True) as (parent, name):
            os.symlink(os.fsdecode(version.content), name, dir_fd=parent)
    else:
        replace_file(path, version.content, label, stat.S_IMODE(version.mode))
