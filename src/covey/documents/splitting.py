"""Cuts the text of one section into passages, in time linear in its length."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

from covey.documents.chunk import Chunk

MAX_LENGTH = 2000
Span = tuple[int, int]

_SENTENCE_END = r"""[.!?…।؟۔။។。！？｡]["')\]”’»」』）]{0,3}"""  # noqa: RUF001
# From the best place for a cut to the worst. A cut falls at the end of a match.
_BREAKS = tuple(
    re.compile(pattern)
    for pattern in (
        r"\n[ \t]*\n(?=\S)",  # Indented text, such as a function's body, belongs to the text above.
        r"\n\s*\n",
        rf"{_SENTENCE_END} ?\n",
        r"\n",
        rf"{_SENTENCE_END}\s+|[。！？｡][」』）”]*",  # noqa: RUF001
        r"[\s、，；]+",  # noqa: RUF001
        r".{100}",
    )
)


def split(
    text: str,
    heading: str = "",
    *,
    page: int | None = None,
    line: int | None = None,
    blocks: Iterable[Span] = (),
    limit: int = MAX_LENGTH,
) -> Iterator[Chunk]:
    """Passages that are slices of `text`, with only white space between them.

    `line` is the number of the text's first line. `blocks`, in order, stay whole if they fit.
    """
    edges = pairwise(chain([0], chain.from_iterable(blocks), [len(text)]))
    units = (unit for start, end in edges for unit in _units(text, start, end, limit))
    counted = 0
    for start, end in _merged(_packed(units, len(text.rstrip()), limit), limit):
        lines = None
        if line is not None:
            line += text.count("\n", counted, start)
            lines, counted = (line, line + text.count("\n", start, end)), start
        yield Chunk(text[start:end], heading, page, lines)


def _units(text: str, start: int, end: int, limit: int, depth: int = 0) -> Iterator[Span]:
    """The largest pieces that fit, without the white space around them, except indentation."""
    piece = text[start:end].rstrip()
    if not piece:
        return
    end, first = start + len(piece), len(piece) - len(piece.lstrip())
    indented = start + piece.rfind("\n", 0, first) + 1
    start = indented if end - indented <= limit else start + first
    if end - start <= limit:
        yield start, end
        return
    cuts = (found.end() for found in _BREAKS[depth].finditer(text, start, end))
    for left, right in pairwise(chain([start], cuts, [end])):
        yield from _units(text, left, right, limit, depth + 1)


def _packed(units: Iterator[Span], length: int, limit: int) -> Iterator[Span]:
    """Join units into spans of about three quarters of `limit`."""
    unit = next(units, None)
    while unit:
        start, end = unit
        # Equal shares of the remaining text, so that the last span is not a short one.
        rest = length - start
        target = rest if rest <= limit else rest / max(2, round(rest / (limit * 0.75)))
        while (unit := next(units, None)) and unit[1] - start <= limit:
            if (end + unit[1]) / 2 - start > target:
                break
            end = unit[1]
        yield start, end


def _merged(spans: Iterable[Span], limit: int) -> list[Span]:
    """Join each short span to a neighbour that has room."""
    merged: list[Span] = []
    for start, end in spans:
        if merged and end - merged[-1][0] <= limit:
            shortest = min(end - start, merged[-1][1] - merged[-1][0])
            if shortest < limit / 4:
                start = merged.pop()[0]
        merged.append((start, end))
    return merged
