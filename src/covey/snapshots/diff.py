"""Changes as a patch, in git's format."""

import re
from collections.abc import Iterable, Iterator
from difflib import unified_diff

from covey.snapshots.versions import Change, Version
from covey.types.values import as_text

_LINE = re.compile(r"[^\n]*\n|[^\n]+")


def patch(changes: Iterable[Change]) -> str:
    """A file has several parts only if someone else changed it between two steps."""
    by_path: dict[str, list[Change]] = {}
    for change in changes:
        parts = by_path.setdefault(change.path, [])
        if parts and parts[-1].after == change.before:
            parts[-1] = parts[-1]._replace(after=change.after)
        elif change not in parts:  # A command also sees what steps beside it have written.
            parts.append(change)
    parts = [each for path in sorted(by_path) for each in by_path[path]]
    return "".join(line for each in parts if each.before != each.after for line in _lines(each))


def _lines(change: Change) -> Iterator[str]:
    path, before, after = change
    old, new = (_quoted(f"{side}/{path}") for side in "ab")
    yield f"diff --git {old} {new}\n"
    if before and after and _mode(before) != _mode(after):
        yield f"old mode {_mode(before)}\nnew mode {_mode(after)}\n"
    elif only := (before or after) if None in (before, after) else None:
        yield f"{'new' if after else 'deleted'} file mode {_mode(only)}\n"
    old, new = old if before else "/dev/null", new if after else "/dev/null"
    try:
        lines = unified_diff(_text_lines(before), _text_lines(after), old, new)
        yield from (
            e if e.endswith("\n") else f"{e}\n\\ No newline at end of file\n" for e in lines
        )
    except ValueError:
        yield f"Binary files {old} and {new} differ\n"


def _mode(version: Version) -> str:
    return "120000" if version.is_link else "100755" if version.mode & 0o100 else "100644"


def _text_lines(version: Version | None) -> list[str]:
    if version and b"\0" in version.content:
        raise ValueError("not text")
    return _LINE.findall(version.content.decode()) if version else []


def _quoted(name: str) -> str:
    return name if name.isprintable() and not {*'"\\'} & {*name} else as_text([name])[1:-1]
