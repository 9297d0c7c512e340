"""Text files: decoding, atomic replacement and line ends. Models see only line feeds."""

import contextlib
import os
import re
import secrets
import stat
import sys
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO

from covey.guard.safe_open import folder_of, open_in
from covey.types.errors import ToolError
from covey.types.text import DecodeError, Encoding, codec_name, decode_text, open_decoded

# How much of a file's start is searched for signs that it is binary.
SAMPLE_BYTES = 256 * 1024
LINE_END = re.compile(r"\r\n|\r|\n")

_ENCODING_HINT = 'If you know its encoding, pass it, as in encoding="cp1252".'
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
def as_tool_errors(label: str) -> Iterator[None]:
    """Rephrase the operating system's errors for a model, without the workspace's own path."""
    try:
        yield
    except FileNotFoundError:
        raise ToolError(f"{label} does not exist. Find its name with list or glob.") from None
    except (NotADirectoryError, FileExistsError):
        raise ToolError(f"{label}: part of this path is a file, not a folder.") from None
    except OSError as error:
        raise ToolError(f"{label}: {error.strerror or type(error).__name__}.") from None


def open_regular(path: Path, label: str) -> BinaryIO:
    with folder_of(path) as (folder, name):
        # Checked first, since opening a device can have effects.
        _require_regular(os.stat(name, dir_fd=folder, follow_symlinks=False), label)
        file = open(name, "rb", opener=partial(open_in, folder))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise NotText(f"{label} changed while it was being opened.")
    return file


def checked_encoding(name: str | None) -> str | None:
    """The `encoding` argument of a tool. Models may send an empty string for none."""
    try:
        return codec_name(name) if name else None
    except ValueError as error:
        raise ToolError(f"encoding: {error}", kind="arguments") from None


@contextlib.contextmanager
def open_text(
    path: Path, label: str, encoding: str | None = None, advice: str = _ENCODING_HINT
) -> Iterator[TextIO]:
    """The file with every line end as a line feed."""
    with open_regular(path, label) as file, _decoding(label, advice):
        _require_text(file.read(SAMPLE_BYTES), label, encoding)
        with open_decoded(file, encoding) as text:
            yield text


def decode_file(data: bytes, label: str, encoding: str | None) -> tuple[str, Encoding]:
    """A whole file's text with its own line ends, and how to encode it again."""
    with _decoding(label, _ENCODING_HINT):
        _require_text(data[:SAMPLE_BYTES], label, encoding)
        return decode_text(data, encoding), Encoding.of(data, encoding)


def encode_file(text: str, label: str, encoding: Encoding) -> bytes:
    try:
        return encoding.encode(text)
    except UnicodeEncodeError as error:
        raise ToolError(
            f"{label} is saved as {encoding.name}, which has no {error.object[error.start]!r}. "
            'Leave that character out, or write the whole file with encoding="utf-8".'
        ) from None


@contextlib.contextmanager
def _decoding(label: str, advice: str) -> Iterator[None]:
    try:
        yield
    except DecodeError as error:
        raise WrongEncoding(error.explain(label, advice)) from None


def _require_text(head: bytes, label: str, declared: str | None) -> None:
    for magic, kind in _FORMATS.items():
        if head.startswith(magic):
            raise NotText(f"{label} is {kind}, not text.")
    if b"\0" in head and not Encoding.of(head, declared).is_wide:
        raise NotText(
            f"{label} holds NUL bytes, so it is binary, or UTF-16 without a byte order mark. "
            'For UTF-16, pass encoding="utf-16-le" or "utf-16-be".'
        )


def replace_file(path: Path, data: bytes, label: str, mode: int | None = None) -> None:
    """Replace a file atomically: a reader, even after a crash, sees the old content or the new."""
    with folder_of(path, create=True) as (folder, name):
        try:
            existing = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            existing = None
        if existing:
            _require_regular(existing, label)
            # A rename needs only the folder's permission, and would override the file's.
            if not (existing.st_mode & 0o222 and os.access(name, os.W_OK, dir_fd=folder)):
                raise ToolError(f"{label} is read-only.")
        temporary = name.with_name(f".covey-{secrets.token_hex(6)}.tmp")
        opener = partial(open_in, folder, mode=0o600 if existing or mode else 0o666)
        try:
            with open(temporary, "xb", opener=opener) as file:
                file.write(data)
                file.flush()
                if existing and sys.platform != "win32":
                    for owner in (-1, existing.st_uid):
                        with contextlib.suppress(OSError):  # Only root may give a file away.
                            os.fchown(file.fileno(), owner, existing.st_gid)
                    _copy_attributes(path, label, file.fileno())
                    os.fchmod(file.fileno(), stat.S_IMODE(existing.st_mode))
                if mode is not None and sys.platform != "win32":
                    os.fchmod(file.fileno(), mode)
                os.fsync(file.fileno())
            os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=folder)


def _copy_attributes(path: Path, label: str, target: int) -> None:
    """Extended attributes, which Python reaches on Linux only, and some file systems lack."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open_regular(path, label) as source:
            for name in os.listxattr(source.fileno()):
                if name.startswith(_KEPT_ATTRIBUTES):
                    with contextlib.suppress(OSError):
                        os.setxattr(target, name, os.getxattr(source.fileno(), name))


def _require_regular(status: os.stat_result, label: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise NotText(f"{label} is a folder, not a file. See what it holds with list.")
    if not stat.S_ISREG(status.st_mode):
        raise NotText(f"{label} is a pipe, socket or device, not a regular file.")


def with_line_ends(new: str, old: str, default: str = "\n") -> str:
    """`new`, with each bare line feed replaced by the end of the matching line of `old`.

    An added line ends like the line before it. `default` is for an `old` that has no line end.
    """
    old_ends, new_ends = LINE_END.findall(old) or [default], LINE_END.findall(new)
    new_lines = LINE_END.split(new)
    if len(set(old_ends)) == 1:
        kept = old_ends[:1] * len(new_ends)
    else:
        kept = _aligned(new_lines[:-1], LINE_END.split(old)[:-1], old_ends)
    ends = [end if own == "\n" else own for own, end in zip(new_ends, kept, strict=True)]
    return "".join(line + end for line, end in zip(new_lines, [*ends, ""], strict=True))


def _aligned(new_lines: list[str], old_lines: list[str], old_ends: list[str]) -> list[str]:
    """For each new line, the end of the old line that a diff pairs it with."""
    changes = SequenceMatcher(None, old_lines, new_lines).get_opcodes()
    return [
        old_ends[max(min(old_start + offset, old_stop - 1), 0)]
        for _, old_start, old_stop, new_start, new_stop in changes
        for offset in range(new_stop - new_start)
    ]
