"""CSV and TSV. Rows stay as they are written, and each passage starts with the header."""

import csv
import io
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from statistics import mode

from covey.documents.chunk import Chunk
from covey.documents.splitting import MAX_LENGTH, split

_MAX_HEADER_LENGTH = 1000
_SAMPLED_ROWS = 50


def read_table(text: str) -> Iterator[Chunk]:
    separator = max(",;\t|", key=lambda each: _filled_rows(text, each))
    sample = [row for row in islice(_rows(text, separator), _SAMPLED_ROWS) if row[1]]
    # The header is the first row of the usual width. Titles above the header are repeated with it.
    usual = mode(width for _, width in sample) if sample else 0
    start = next((end for end, width in sample if width >= usual), 0)
    if start > _MAX_HEADER_LENGTH or len(text.strip()) <= MAX_LENGTH:
        start = 0
    header, body = text[:start].lstrip("\n"), text[start:]
    rows = pairwise([0, *(end for end, _ in _rows(body, separator))])
    line = text.count("\n", 0, start) + 1
    for passage in split(body, line=line, blocks=rows, limit=MAX_LENGTH - len(header)):
        yield replace(passage, text=header + passage.text)


def _filled_rows(text: str, separator: str) -> tuple[int, int]:
    """How many of the first rows have several cells, and how many cells those rows have."""
    widths = [width for _, width in islice(_rows(text, separator), _SAMPLED_ROWS) if width > 1]
    return len(widths), sum(widths)


def _rows(text: str, separator: str) -> Iterator[tuple[int, int]]:
    """Where each row ends, and the number of its cells up to the last one that is filled."""
    file = io.StringIO(text)
    try:
        for cells in csv.reader(file, delimiter=separator, skipinitialspace=True):
            while cells and not cells[-1].strip():
                cells.pop()
            yield file.tell(), len(cells)
    except csv.Error:  # A huge cell or an unclosed quote. The remaining text is cut at line ends.
        return
