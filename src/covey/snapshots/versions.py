"""One state of one file: in the workspace, and in the journal."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self, cast

from covey.guard.safe_open import folder_of, open_in
from covey.journal.codec import name_of
from covey.tools.textfile import replace_file
from covey.types.limits import MB

MAX_FILE_BYTES = 20 * MB

Mode = Literal["file", "program", "link"]


class TooLarge(OSError):
    pass


@dataclass(frozen=True, slots=True)
class Version:
    """Like git, this keeps of a file's permissions only whether it can be executed."""

    mode: Mode
    content: bytes
    """For a link, its target."""

    @property
    def text(self) -> str:
        """As the journal stores it. In base64, the journal would not find secrets to encrypt."""
        try:
            return "u" + self.content.decode()
        except UnicodeDecodeError:
            return "b" + self.content.decode("latin-1")

    @property
    def name(self) -> str:
        return f"{self.mode}:{name_of(self.text)}"

    @classmethod
    def of(cls, name: str, text: str) -> Self:
        mode = cast("Mode", name.partition(":")[0])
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
                return Version("link", os.fsencode(os.readlink(name, dir_fd=folder)))
            if not stat.S_ISREG(mode):
                return None
            with os.fdopen(open_in(folder, name, os.O_RDONLY), "rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if len(content) > MAX_FILE_BYTES:
        raise TooLarge(f"{path} is over {MAX_FILE_BYTES // MB} MB")
    return Version("program" if mode & stat.S_IXUSR else "file", content)


def write_changes(root: Path, changes: Iterable[Change]) -> None:
    """Deletions go first, since a file may take a folder's place."""
    for path, before, after in sorted(changes, key=lambda each: each.after is not None):
        if before and not (after and "link" not in (before.mode, after.mode)):
            with folder_of(root / path) as (folder, name):
                os.unlink(name, dir_fd=folder)
        if after:
            _write(root / path, path, after)
            continue
        with contextlib.suppress(OSError):  # As in git, a folder goes with its last file.
            for parent in Path(path).parents[:-1]:
                (root / parent).rmdir()


def _write(path: Path, label: str, version: Version) -> None:
    if version.mode == "link":
        with folder_of(path, create=True) as (folder, name):
            os.symlink(os.fsdecode(version.content), name, dir_fd=folder)
        return
    replace_file(path, version.content, label)
    mode = stat.S_IMODE(path.lstat().st_mode)
    if bool(mode & stat.S_IXUSR) != (version.mode == "program"):
        with (
            folder_of(path) as (folder, name),
            os.fdopen(open_in(folder, name, os.O_RDONLY)) as file,
        ):
            os.chmod(  # noqa: PTH101 (it takes no descriptor)
                file.fileno(), mode & ~0o111 if mode & stat.S_IXUSR else mode | (mode & 0o444) >> 2
            )
