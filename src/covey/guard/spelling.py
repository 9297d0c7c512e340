"""Refuses a path that is spelled for another system, a shell or a browser, with a correction.

Such a path is never corrected silently: rules, hooks, the approver and the tool all read the same
argument, and must take it for the same file.
"""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from covey.types.errors import ToolError

_BLANKS = " \t\r\n\xa0\u200b\ufeff"
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_QUOTED = re.compile(rf"[{_QUOTES}](.*)[{_QUOTES}]|<(.*)>", re.DOTALL)
# In JSON, the path src\new.txt with one backslash holds a line feed.
_SEPARATORS = str.maketrans({"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})
_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(?:/(?=[a-z]:))?(.*)", re.IGNORECASE)
_LINE_NUMBER = re.compile(r"(\.\w+)(?::\d+(?:[:-]\d+)?|#L\d+(?:-L?\d+)?)$")
_DRIVE = re.compile(r"[A-Za-z]:(?:/|$)")
# A home folder, a variable or a URL.
_ELSEWHERE = re.compile(r"~[\w.-]*/|~$|(?:\$[A-Z_]+|\$\{\w+\}|%\w+%)/|[A-Za-z][A-Za-z0-9+.-]+://")


def require_plain_spelling(given: str, root: Path) -> None:
    """Raises `ToolError`. A file or folder that really has such a name can still be used."""
    plain = _respelled(given)
    is_elsewhere = bool(_ELSEWHERE.match(plain) or (os.name != "nt" and _DRIVE.match(plain)))
    if not is_elsewhere and plain == given.replace(os.sep, "/"):
        return
    folder, _, name = given.rpartition("/")
    if os.path.lexists(root / given) or (
        folder and os.path.isdir(root / folder) and _respelled(name) == name  # noqa: PTH112
    ):
        return
    target = Path(os.path.normpath(root / plain))
    if target.is_relative_to(root) and not is_elsewhere:
        advice = f"Write it as {target.relative_to(root).as_posix()}"
    else:
        advice = "Give a path inside the workspace, relative to its top, such as src/main.py"
    raise ToolError(f"{given!r} is not a plain path. {advice}", kind="arguments")


def _respelled(given: str) -> str:
    path = given.strip(_BLANKS)
    if quoted := _QUOTED.fullmatch(path):
        path = quoted[1] or quoted[2] or ""
    path = path.replace("\\ ", " ").translate(_SEPARATORS)
    if url := _FILE_URL.fullmatch(path):
        path = unquote(url[1])
    path = _LINE_NUMBER.sub(r"\1", path)
    return "/".join(name.strip(_BLANKS) for name in path.split("/"))
