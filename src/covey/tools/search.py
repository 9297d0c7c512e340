"""`list`, `glob` and `grep`. Models read their docstrings."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

from pydantic import Field

from covey.execution.context import Context
from covey.execution.tool import Tool
from covey.guard.bounds import bounds_of, workspace_of
from covey.guard.globs import literal_prefix
from covey.guard.workspace import Place
from covey.tools.files import PAGE_BYTES
from covey.tools.function import function_tool
from covey.tools.matching import Matcher, expression, wildcard
from covey.tools.textfile import NotText, WrongEncoding, as_tool_errors, checked_encoding, open_text
from covey.tools.walk import IGNORED, SEARCH_SECONDS, UNREADABLE, Walk
from covey.types.errors import ToolError
from covey.types.limits import MB

Pattern = Annotated[str, Field(min_length=1, max_length=2000)]

MAX_PATHS = 1000
MAX_MATCHES = 200
EXCERPT_LENGTH = 300
OVERLAP = 10_000
"""How much of one piece of a long line is searched again with the next piece."""

_NOT_TEXT = "that are not text"
_USE_SLASHES = "separate folders with /, since \\ escapes a character"


def list_folder(ctx: Context, path: str = ".") -> str:
    """List what one folder holds. The names of folders end in a slash.

    Args:
        path: Relative to the workspace.
    """
    workspace = workspace_of(ctx)
    folder = workspace.locate(path)
    walk = Walk(workspace, "list", folder)
    with as_tool_errors(path):
        if folder.path.is_file():
            raise ToolError(f"{path} is a file, not a folder. See what it holds with read.")
        names = (
            place.written.rpartition("/")[2] + "/" * is_folder
            for place, is_folder in walk.entries(folder)
        )
        return _report(names, walk, MAX_PATHS, "the folder is empty", "use glob for the rest")


def glob(pattern: Pattern, ctx: Context, path: str = ".", include_ignored: bool = False) -> str:
    """Find files by name. Returns their paths, one to a line.

    Args:
        pattern: Such as src/**/*.py or *.{md,txt}. * stays in one folder, and ** goes to any depth.
        path: The folder that the pattern starts from, relative to the workspace.
        include_ignored: Also look at what .gitignore names.
    """
    if pattern.startswith("/") or ".." in pattern.split("/"):
        raise ToolError("the pattern should be relative, without '..'. Give the folder as path.")
    workspace = workspace_of(ctx)
    start = workspace.locate(path)
    pattern = pattern.removeprefix("./")
    matches = wildcard(pattern)
    walk = Walk(workspace, "glob", start, bounds_of(ctx).scope)
    with as_tool_errors(path):
        start.path.stat()
        # Going straight to the folders that the pattern spells out saves a walk of all others.
        named = workspace.locate("/".join([".", start.written, *literal_prefix(pattern)]))
        files = walk.files(named, include_ignored=include_ignored) if named.path.exists() else ()
        paths = (each.written for each in files if matches(_relative_to(start, each)))
        if_empty = "no files match" + ("" if "**" in pattern else "; only ** looks in subfolders")
        if "\\" in pattern:
            if_empty = f"no files match; {_USE_SLASHES}"
        return _report(paths, walk, MAX_PATHS, if_empty, "narrow the pattern or the path")


def grep(
    pattern: Pattern,
    ctx: Context,
    path: str = ".",
    glob: Annotated[str, Field(max_length=2000)] = "",
    ignore_case: bool = False,
    files_only: bool = False,
    include_ignored: bool = False,
    encoding: str | None = None,
) -> str:
    """Search text files line by line. Returns each match as path:line:text.

    Args:
        pattern: A regular expression, in Python's syntax.
        path: The file or folder to search, relative to the workspace.
        glob: Search only files with such a name, as in *.py.
        ignore_case: Match capital and small letters alike.
        files_only: Return only the paths of the files that match.
        include_ignored: Also search what .gitignore names.
        encoding: Only for files that are not UTF-8, such as cp1252.
    """
    encoding = checked_encoding(encoding)
    workspace = workspace_of(ctx)
    start = workspace.locate(path)
    find = expression(pattern, ignore_case=ignore_case)
    matches_glob = wildcard(f"**/{glob.removeprefix('./')}" if glob else "**")
    walk = Walk(workspace, "grep", start, bounds_of(ctx).scope)

    def results() -> Iterator[str]:
        undecoded = ""
        for file in walk.files(start, include_ignored=include_ignored):
            if not matches_glob(file.written):
                continue
            try:
                for line in _matching_lines(file, find, walk.has_time, encoding):
                    yield file.written if files_only else f"{file.written}:{line}"
                    if files_only:
                        break
            except (NotText, OSError) as error:
                if file is start:
                    raise
                if isinstance(error, WrongEncoding):
                    undecoded = undecoded or file.written
                    reason = f"in another encoding, such as {undecoded} (pass encoding)"
                else:
                    reason = _NOT_TEXT if isinstance(error, NotText) else UNREADABLE
                walk.skipped[reason] += 1

    with as_tool_errors(path):
        max_results = MAX_PATHS if files_only else MAX_MATCHES
        if_empty = f"no matches; in glob, {_USE_SLASHES}" if "\\" in glob else "no matches"
        return _report(results(), walk, max_results, if_empty, "narrow the pattern, path or glob")


def _matching_lines(
    file: Place, find: Matcher, has_time: Callable[[], bool], encoding: str | None
) -> Iterator[str]:
    number, column, reported, carried = 1, 0, 0, ""
    with open_text(file.path, file.written, encoding) as text:
        while has_time() and (piece := text.readline(MB)):
            line = carried + piece.removesuffix("\n")
            if reported != number and (match := find(line)):
                reported = number
                if len(line) <= EXCERPT_LENGTH and not column:
                    yield f"{number}:{line}"
                else:
                    begin = max(match.start() - EXCERPT_LENGTH // 3, 0)
                    note = f"[part of a long line, from column {column + begin + 1}]"
                    yield f"{number}:{line[begin : begin + EXCERPT_LENGTH]} {note}"
            if piece.endswith("\n"):
                number, column, carried = number + 1, 0, ""
            else:
                carried = line[-OVERLAP:]
                column += len(line) - len(carried)


def _relative_to(start: Place, file: Place) -> str:
    return file.written if start.written == "." else file.written[len(start.written) + 1 :]


def _report(results: Iterable[str], walk: Walk, limit: int, if_empty: str, advice: str) -> str:
    lines: list[str] = []
    notes = []
    bytes_left = PAGE_BYTES
    for line in results:
        bytes_left -= len(line.encode(errors="replace")) + 1
        if len(lines) == limit or bytes_left < 0:
            notes.append(f"cut after {len(lines)} results; {advice}")
            break
        lines.append(line)
    if walk.timed_out:
        notes.append(f"cut after {SEARCH_SECONDS} s of searching; {advice}")
    elif not lines:
        notes.append(if_empty)
    for reason, count in walk.skipped.items():
        # Ignored and binary files are everywhere, and only of interest when nothing was found.
        if count and not (lines and reason in (IGNORED, _NOT_TEXT)):
            notes.append(f"left out paths {reason}: {count}")
    return "\n".join([*lines, *(f"[{note}]" for note in notes)])


SEARCH_TOOLS: tuple[Tool, ...] = (
    function_tool(list_folder, name="list", subject="path", read_only=True),
    function_tool(grep, subject="path", read_only=True),
    function_tool(glob, subject="path", read_only=True),
)
