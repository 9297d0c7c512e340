"""Changes as a patch, in git's format."""

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from math import inf

from covey.snapshots.versions import Change, Version
from covey.types.values import common_prefix_length, encode

# `str.splitlines` would also split at control characters, and hide them.
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_CONTEXT_LINES = 3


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
    elif after and not before:
        yield f"new file mode {_mode(after)}\n"
    elif before and not after:
        yield f"deleted file mode {_mode(before)}\n"
    old, new = old if before else "/dev/null", new if after else "/dev/null"
    try:
        if lines := [*hunks(_text(before), _text(after))]:
            yield from (f"{each}\n" for each in (f"--- {old}", f"+++ {new}", *lines))
    except ValueError:
        yield f"Binary files {old} and {new} differ\n"


def _mode(version: Version) -> str:
    return "120000" if version.is_link else "100755" if version.mode & 0o100 else "100644"


def _text(version: Version | None) -> str:
    if version and b"\0" in version.content:
        raise ValueError("not text")
    return version.content.decode() if version else ""


def _quoted(name: str) -> str:
    return name if name.isprintable() and not {*'"\\'} & {*name} else encode(name).decode()


def hunks(before: str, after: str, max_matched: float = inf) -> Iterator[str]:
    """A unified diff's lines, without file names. Over `max_matched` lines are replaced whole."""
    old, new = _LINE.findall(before), _LINE.findall(after)
    # Matching lines takes quadratic time at worst, so the unchanged ends are left out of it.
    start = max(common_prefix_length(old, new) - _CONTEXT_LINES, 0)
    old, new = old[start:], new[start:]
    tail = max(common_prefix_length(old[::-1], new[::-1]) - _CONTEXT_LINES, 0)
    old, new = old[: len(old) - tail], new[: len(new) - tail]
    if len(old) + len(new) > max_matched:
        groups = [[("replace", 0, len(old), 0, len(new))]]
    else:
        groups = [[*e] for e in SequenceMatcher(None, old, new).get_grouped_opcodes()]
    for group in groups:
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        old_range = _range(start + old_start, start + old_end)
        new_range = _range(start + new_start, start + new_end)
        yield f"@@ -{old_range} +{new_range} @@"
        for kind, old_from, old_to, new_from, new_to in group:
            yield from _marked(" " if kind == "equal" else "-", old[old_from:old_to])
            if kind != "equal":
                yield from _marked("+", new[new_from:new_to])


def _range(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield mark + line.removesuffix("\n")
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"
