"""Gives changed text the line ends of the text that it replaces. Models see line feeds only."""

import re
from difflib import SequenceMatcher

LINE_END = re.compile(r"\r\n|\r|\n")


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
