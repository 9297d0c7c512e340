"""`read`, `write` and `edit`. Models read their docstrings."""

import re
import threading
from pathlib import Path
from typing import Annotated, Literal, TextIO

from pydantic import Field

from covey.execution.context import Context
from covey.execution.tool import Tool
from covey.guard.bounds import workspace_of
from covey.tools.function import function_tool
from covey.tools.textfile import (
    LINE_END,
    NotText,
    as_tool_errors,
    checked_encoding,
    decode_file,
    encode_file,
    open_regular,
    open_text,
    replace_file,
    with_line_ends,
)
from covey.types.errors import ToolError
from covey.types.limits import MB
from covey.types.text import Encoding, decode_lossy

Position = Annotated[int, Field(ge=1)]

# With its note, a page stays within the 100 KB of a result that a model is shown.
PAGE_BYTES = 90_000
MAX_EDIT_BYTES = 64 * MB

_ANY_LINE_END = r"(?:\r\n|\r(?!\n)|(?<!\r)\n)"
_LINE_END_NAMES = {"\r\n": "CRLF", "\r": "CR", "\n": "LF"}
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")

# An edit reads and then writes. Without this, one of two agents' edits of a file could be lost.
_write_lock = threading.Lock()


def read(
    path: str,
    ctx: Context,
    offset: Position = 1,
    limit: Position = 2000,
    column: Position = 1,
    encoding: str | None = None,
) -> str:
    """Read a text file. A long one comes in pages, each ending in a note on how to go on.

    Args:
        path: Relative to the workspace.
        offset: The first line to read, counted from 1.
        limit: The most lines to read.
        column: Where to start in the first line. Only for a line that is longer than a page.
        encoding: Only for a file that is not UTF-8, such as cp1252.
    """
    place = workspace_of(ctx).locate(path)
    with as_tool_errors(path), open_text(place.path, path, checked_encoding(encoding)) as file:
        skipped = _skip_lines(file, offset - 1)
        if not _skip_characters(file, column - 1):
            raise ToolError(f"line {offset} of {path} ends before column {column}.")
        page = _page(file, offset, limit, column)
    if page:
        return page
    if offset == column == 1:
        return "[the file is empty]"
    lines = skipped + (column > 1)
    raise ToolError(f"{path} ends before that: it has {lines} line{'s' * (lines != 1)}.")


def _skip_lines(file: TextIO, count: int) -> int:
    """Return how many lines there were to skip."""
    skipped, unfinished = 0, False
    while skipped < count and (piece := file.readline(MB)):
        unfinished = not piece.endswith("\n")
        skipped += not unfinished
    return skipped + unfinished


def _skip_characters(file: TextIO, count: int) -> bool:
    while count:
        piece = file.readline(min(count, MB))
        if not piece or piece.endswith("\n"):
            return False
        count -= len(piece)
    return True


def _page(file: TextIO, offset: int, limit: int, column: int) -> str:
    lines: list[str] = []
    bytes_left = PAGE_BYTES
    while line := file.readline(PAGE_BYTES + 1):
        data = line.encode()
        if not lines and len(data) > bytes_left:
            part = data[:bytes_left].decode(errors="ignore")
            next_position = f"offset={offset}, column={column + len(part)}"
            return f"{part}\n[cut inside line {offset}; read on with {next_position}]"
        if len(lines) == limit or len(data) > bytes_left:
            after = offset + len(lines)
            return f"{''.join(lines)}[cut after line {after - 1}; read on with offset={after}]"
        lines.append(line)
        bytes_left -= len(data)
    return "".join(lines)


def write(
    path: str,
    content: str,
    ctx: Context,
    encoding: str | None = None,
    line_ends: Literal["lf", "crlf"] | None = None,
) -> str:
    """Create a file, with its folders, or replace all of one. To change a part, use edit.

    A file that exists keeps its encoding and its line ends.

    Args:
        path: Relative to the workspace.
        content: The whole text of the file.
        encoding: Only to save in another encoding, or if the file could not be read without it.
        line_ends: Only to convert the file's line ends.
    """
    place = workspace_of(ctx).locate(path)
    if path.endswith(("/", "/.")):
        raise ToolError(f"{path} names a folder. Write a file in it, and the folder is made too.")
    declared = checked_encoding(encoding)
    with _write_lock, as_tool_errors(path):
        old, saved_as = _existing_text_and_encoding(place.path, path, declared, content)
        if saved_as.mark and not old.startswith("\ufeff"):
            content = content.removeprefix("\ufeff")
        if line_ends:
            text = LINE_END.sub("\n" if line_ends == "lf" else "\r\n", content)
        else:
            text = with_line_ends(content, old)
        data = encode_file(text, path, saved_as)
        replace_file(place.path, data, path)
    how = "" if saved_as.name == "utf-8" else f", as {saved_as.name}"
    message = f"Wrote {len(data)} bytes to {place.relative}{how}."
    if text != content and not line_ends:
        kept = " and ".join(sorted({_LINE_END_NAMES[end] for end in LINE_END.findall(text)}))
        message += f' Kept the file\'s {kept} line ends. To convert them, pass line_ends="lf".'
    return message


def _existing_text_and_encoding(
    path: Path, label: str, declared: str | None, content: str
) -> tuple[str, Encoding]:
    """The text whose line ends are to be kept, and the encoding in which to save the file."""
    wanted = Encoding.named(declared or "utf-8")
    if not path.exists():
        return "", wanted
    with open_regular(path, label) as file:
        data = file.read(MAX_EDIT_BYTES + 1)
    try:
        _require_editable_size(data, label)
        old, found = decode_file(data, label, declared)
    except NotText as error:
        if declared:  # The caller converts the file, and need not be able to read it.
            return decode_lossy(data), wanted
        advice = 'Nothing was written. To replace the file with UTF-8 text, pass encoding="utf-8".'
        raise ToolError(f"{error} {advice}") from None
    # Converting a file is fine. Writing back what was read in the wrong encoding is not.
    if not _garbled_text(data, old, found).isdisjoint(_NON_ASCII.findall(content)):
        raise _mixed_encoding_error(label, found)
    # utf-8 keeps an existing BOM, and utf-16 keeps the byte order. Only utf-8-sig adds a BOM.
    is_same = not declared or (found.mark and found.name.startswith(declared))
    return old, found if is_same else wanted


def edit(
    path: str,
    old: str,
    new: str,
    ctx: Context,
    replace_all: bool = False,
    encoding: str | None = None,
) -> str:
    """Replace a piece of text in a file. Read the file first.

    Args:
        path: Relative to the workspace.
        old: The exact text to replace, with its indentation, and enough of it to be unique.
        new: The text to put in its place.
        replace_all: Replace every occurrence of old.
        encoding: Only for a file that is not UTF-8, such as cp1252.
    """
    place = workspace_of(ctx).locate(path)
    if not old:
        raise ToolError("old is empty. Give the text to replace, or use write for a whole file.")
    if old == new:
        raise ToolError("old and new are the same, so there is nothing to change.")
    with _write_lock, as_tool_errors(path):
        with open_regular(place.path, path) as file:
            data = file.read(MAX_EDIT_BYTES + 1)
        _require_editable_size(data, path)
        text, saved_as = decode_file(data, path, checked_encoding(encoding))
        if _garbled_text(data, text, saved_as):
            raise _mixed_encoding_error(path, saved_as)
        # Some encodings have two codes for a character.
        if encode_file(text, path, saved_as) != data:
            raise ToolError(
                f"saving {path} as {saved_as.name} would change bytes outside the edit. "
                "Use write if that is acceptable."
            )
        text, count = _replace(text, old, new, path, replace_all=replace_all)
        replace_file(place.path, encode_file(text, path, saved_as), path)
    return f"Replaced {count} occurrence{'s' * (count > 1)} in {place.relative}."


def _garbled_text(data: bytes, text: str, encoding: Encoding) -> set[str]:
    """If `data` is UTF-8, the pieces of `text` that another encoding has garbled."""
    if encoding.name == "utf-8" or encoding.is_wide or data.isascii():
        return set()
    try:
        return set(_NON_ASCII.findall(text)) - set(_NON_ASCII.findall(data.decode()))
    except UnicodeDecodeError:
        return set()


def _mixed_encoding_error(label: str, declared: Encoding) -> ToolError:
    return ToolError(
        f"{label} is UTF-8, so this change in {declared.name} would mix two encodings. Nothing "
        "was written. Read and change the file without encoding."
    )


def _require_editable_size(data: bytes, label: str) -> None:
    if len(data) > MAX_EDIT_BYTES:
        raise NotText(f"{label} is over the limit of {MAX_EDIT_BYTES // MB} MB for an edit.")


def _replace(text: str, old: str, new: str, label: str, *, replace_all: bool) -> tuple[str, int]:
    # Models see only line feeds, so a line feed in `old` matches any line end.
    wanted = re.compile(_ANY_LINE_END.join(map(re.escape, LINE_END.split(old))))
    first = wanted.search(text)
    if first is None:
        respaced = " ".join(old.split()) in " ".join(text.split())
        advice = "It is there with other spaces or indentation. " if respaced else ""
        raise ToolError(f"old is not in {label}. {advice}Read the file and copy the text exactly.")
    if not replace_all and (second := wanted.search(text, first.start() + 1)):
        lines = [len(LINE_END.findall(text, 0, each.start())) + 1 for each in (first, second)]
        raise ToolError(
            f"old is in {label} more than once, first on lines {lines[0]} and {lines[1]}. "
            "Include more of the text around it, or pass replace_all=true."
        )
    new = LINE_END.sub("\n", new)
    if "\n" not in new:
        return wanted.subn(lambda _: new, text)
    first_end = found[0] if (found := LINE_END.search(text)) else "\n"

    def replacement(match: re.Match[str]) -> str:
        near = LINE_END.search(text, match.start(), match.end() + PAGE_BYTES)
        return with_line_ends(new, match[0], near[0] if near else first_end)

    return wanted.subn(replacement, text)


FILE_TOOLS: tuple[Tool, ...] = (
    function_tool(read, subject="path", read_only=True),
    function_tool(
        write, subject="path", changes_files=True, approval=True, idempotent=True, risk="medium"
    ),
    function_tool(edit, subject="path", changes_files=True, approval=True, risk="medium"),
)
