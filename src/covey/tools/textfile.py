"""Text files on disk: reading one, and replacing one in a single step."""

import contextlib
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO

from covey.guard.safe_open import folder_of, open_in
from covey.types.errors import ToolError
from covey.types.text import DecodeError, Encoding, codec_name, decode_text, open_decoded

# How much of a file's start is searched for signs that it is binary.
SAMPLE = 256 * 1024

_NAME_ITS_ENCODING = 'If you know its encoding, pass it, as in encoding="cp1252".'
# Extended attributes that describe the file and not its content, such as access control lists.
_KEPT_ATTRIBUTES = ("user.", "system.", "security.selinux")
_FORMATS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a ZIP archive (as .xlsx and .docx files are)",
    b"\xd0\xcf\x11\xe0": "an old Office document (.xls or .doc)",
    b"\x1f\x8b": "compressed with gzip",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"SQLite format 3\0": "an SQLite database",
}


class NotText(ToolError):
    """The file is of a kind that the tools cannot read."""


class WrongEncoding(NotText):
    """The file may well be text, in an encoding that was not named."""


@contextlib.contextmanager
def explained(shown: str) -> Iterator[None]:
    """Word the operating system's errors for a model, without the workspace's own path."""
    try:
        yield
    except FileNotFoundError:
        raise ToolError(f"{shown} does not exist. Find its name with list or glob.") from None
    except (NotADirectoryError, FileExistsError):
        raise ToolError(f"{shown}: part of this path is a file, not a folder.") from None
    except OSError as error:
        raise ToolError(f"{shown}: {error.strerror or type(error).__name__}.") from None


def open_regular(path: Path, shown: str) -> BinaryIO:
    with folder_of(path) as (folder, name):
        # Checked first, since opening a device can have effects.
        _require_regular(os.stat(name, dir_fd=folder, follow_symlinks=False), shown)
        file = open(name, "rb", opener=partial(open_in, folder))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise NotText(f"{shown} changed while it was being opened.")
    return file


def checked_encoding(label: str | None) -> str | None:
    """The `encoding` argument of a tool. Models also send an empty one for none."""
    try:
        return codec_name(label) if label else None
    except ValueError as error:
        raise ToolError(f"encoding: {error}", kind="arguments") from None


@contextlib.contextmanager
def open_text(
    path: Path, shown: str, encoding: str | None = None, advice: str = _NAME_ITS_ENCODING
) -> Iterator[TextIO]:
    """The file with every line end as a line feed."""
    with open_regular(path, shown) as file, _decoding(shown, advice):
        _require_text(file.read(SAMPLE), shown, encoding)
        with open_decoded(file, encoding) as text:
            yield text


def decoded(data: bytes, shown: str, encoding: str | None) -> tuple[str, Encoding]:
    """A whole file's text with its own line ends, and how to encode it again."""
    with _decoding(shown, _NAME_ITS_ENCODING):
        _require_text(data[:SAMPLE], shown, encoding)
        return decode_text(data, encoding), Encoding.of(data, encoding)


def encoded(text: str, shown: str, encoding: Encoding) -> bytes:
    try:
        return encoding.encode(text)
    except UnicodeEncodeError as error:
        raise ToolError(
            f"{shown} is saved as {encoding.name}, which has no {error.object[error.start]!r}. "
            'Leave that character out, or write the whole file with encoding="utf-8".'
        ) from None


@contextlib.contextmanager
def _decoding(shown: str, advice: str) -> Iterator[None]:
    try:
        yield
    except DecodeError as error:
        raise WrongEncoding(error.explain(shown, advice)) from None


def _require_text(head: bytes, shown: str, declared: str | None) -> None:
    for magic, kind in _FORMATS.items():
        if head.startswith(magic):
            raise NotText(f"{shown} is {kind}, not text.")
    if b"\0" in head and not Encoding.of(head, declared).is_wide:
        raise NotText(
            f"{shown} holds NUL bytes, so it is binary, or UTF-16 without a byte order mark. "
            'For UTF-16, pass encoding="utf-16-le" or "utf-16-be".'
        )


def replace_file(path: Path, data: bytes, shown: str) -> None:
    """Replace a file atomically: a reader, even after a crash, sees the old content or the new."""
    with folder_of(path, create=True) as (folder, name):
        try:
            before = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            before = None
        if before:
            _require_regular(before, shown)
            # A rename needs only the folder's permission, and would override the file's.
            if not (before.st_mode & 0o222 and os.access(name, os.W_OK, dir_fd=folder)):
                raise ToolError(f"{shown} is read-only.")
        draft = name.with_name(f".covey-{secrets.token_hex(6)}.tmp")
        opener = partial(open_in, folder, mode=0o600 if before else 0o666)
        try:
            with open(draft, "xb", opener=opener) as file:
                file.write(data)
                file.flush()
                if before and sys.platform != "win32":
                    for owner in (-1, before.st_uid):
                        with contextlib.suppress(OSError):  # Only root may give a file away.
                            os.fchown(file.fileno(), owner, before.st_gid)
                    _copy_attributes(path, shown, file.fileno())
                    os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
                os.fsync(file.fileno())
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=folder)


def _copy_attributes(path: Path, shown: str, target: int) -> None:
    """Extended attributes, which Python reaches on Linux only, and some file systems lack."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open_regular(path, shown) as source:
            for name in os.listxattr(source.fileno()):
                if name.startswith(_KEPT_ATTRIBUTES):
                    with contextlib.suppress(OSError):
                        os.setxattr(target, name, os.getxattr(source.fileno(), name))


def _require_regular(status: os.stat_result, shown: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise NotText(f"{shown} is a folder, not a file. See what it holds with list.")
    if not stat.S_ISREG(status.st_mode):
        raise NotText(f"{shown} is a pipe, socket or device, not a regular file.")
