"""Splits lines into cells, and finds a table's separator and header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from covey.types.errors import ConfigError
from covey.types.limits import MB
from covey.types.values import clip

Line = tuple[int, str]

# The separator least likely to be part of a cell comes first, and wins a tie.
SEPARATORS = "\t;|,"
# Files with a NUL are rejected earlier, so this separator makes each line one cell.
ONE_COLUMN = "\0"
MAX_TITLE_ROWS = 20
SAMPLE_LINES = 500
SAMPLE_CHARACTERS = MB

_SEPARATOR_DECLARATION = re.compile(r'"?sep=([^"\n])"?[\t;|, ]*\n?', re.IGNORECASE)
# A cell that starts with a quote. `rest` is any text between the closing quote and the separator.
_QUOTED_CELL = (
    r'(?<![^{separator}]) *"(?P<text>(?:[^"]++|"")*+)(?P<close>"?) *(?P<rest>[^{separator}]*)'
)
_LETTER = re.compile(r"[^\W\d_]")


@dataclass(frozen=True, slots=True)
class TableRow:
    """A row that is not blank. `after_blank` is true if the previous row is blank."""

    line: int
    cells: list[str]
    after_blank: bool

    @property
    def non_empty(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]


@dataclass(frozen=True, slots=True)
class Table:
    """`rows` are all the rows, with their lines, and `sample` repeats the first rows."""

    separator: str
    sample: list[dict[str, str]]
    rows: Iterator[tuple[int, dict[str, str]]]


def too_long(name: str, line: int, max_bytes: int, remedy: str = "Make it shorter.") -> ConfigError:
    size = f"{max_bytes:,} bytes" if max_bytes % MB else f"{max_bytes // MB} MB"
    return ConfigError(f"{name}:{line}: this row is over the limit of {size}. {remedy}")


def read_table(lines: Iterator[Line], name: str, hints: Sequence[str], max_bytes: int) -> Table:
    """`hints` are the expected headers. A matching header takes the hint's spelling."""
    head = _sample_lines(lines)
    separators = SEPARATORS
    if head and (declared := _SEPARATOR_DECLARATION.fullmatch(head[0][1])):
        separators, head = declared[1], head[1:]
    normalized_hints = {_normalize(hint) for hint in hints}

    def layout(separator: str) -> _Layout:
        sample = []
        # The sample may end inside a quoted cell, and the full read reports any real error.
        with suppress(ConfigError):
            for row in _split_rows(iter(head), separator, name, max_bytes):
                sample.append(row)
        return _Layout(separator, sample, _find_header(sample, normalized_hints), normalized_hints)

    # Do not read a malformed header as a single column, which would hide the error.
    top = head[0][1] if head else ""
    tables = [
        each
        for each in map(layout, separators)
        if (each.is_table() if each.sample else each.separator in top)
    ]
    found = max(tables, key=_Layout.score) if tables else layout(ONE_COLUMN)
    found.reject_ambiguous_header(name)
    remaining = islice(
        _split_rows(chain(head, lines), found.separator, name, max_bytes), found.header_index, None
    )
    if (header := next(remaining, None)) is None:
        return Table(found.separator, [], iter(()))
    names = _column_names(header, name, hints)
    padded = len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1 : len(names)])

    def named(row: TableRow) -> dict[str, str]:
        cells = [cell.strip(" ") for cell in row.cells] if padded else row.cells
        return dict(zip(names, chain(cells, [""] * len(names)), strict=False))

    def rows() -> Iterator[tuple[int, dict[str, str]]]:
        for row in remaining:
            if extra := " ".join(row.cells[len(names) :]).strip():
                raise ConfigError(
                    f"{name}:{row.line}: more cells than the {len(names)} headers on line "
                    f'{header.line}; "{clip(extra, 40)}" is left over. Add a header, or put '
                    f"double quotes around a cell that holds {found.separator!r}."
                )
            yield row.line, named(row)

    return Table(found.separator, [named(each) for each in found.body], rows())


@dataclass(frozen=True, slots=True)
class _Layout:
    """The first rows of a file, split by one candidate separator, and the index of the header."""

    separator: str
    sample: list[TableRow]
    header_index: int
    hints: set[str]

    @property
    def body(self) -> list[TableRow]:
        return self.sample[self.header_index + 1 :]

    @property
    def matches(self) -> int:
        return _count_hint_matches(self.sample[self.header_index], self.hints) if self.sample else 0

    def is_table(self) -> bool:
        """False for one column, whose text may well hold separators."""
        if len((header := self.sample[self.header_index]).cells) < 2:
            return False
        if self.matches or len(self.sample[0].cells) > 1:
            return True
        sizes = [len(each.cells) for each in self.body]
        if self._looks_like_prose():
            return set(sizes) == {len(header.cells)}
        return sum(size > 1 for size in sizes) * 2 > len(sizes) or header.after_blank

    def score(self) -> tuple[int, int, int]:
        if not (rows := self.sample[self.header_index :]):
            return 0, 0, 0
        header = rows[0]
        fit = sum((len(row.cells) > 1) + (len(row.cells) == len(header.cells)) for row in rows)
        return self.matches, fit, len(header.non_empty)

    def reject_ambiguous_header(self, name: str) -> None:
        """A wrong guess at the header would lose a row, or run the header as a row."""
        if len(self.sample) < 3 or self.matches:
            return
        if self._looks_like_merged_cells():
            line = self.sample[self.header_index].line
            raise ConfigError(
                f"{name}:{line}: some columns have no header, so this row could be a title. "
                "Delete it if it is, or else give each column a header."
            )
        if len((first := self.sample[0]).cells) > 1:
            return
        text = first.cells[0].strip()
        if self.separator == ONE_COLUMN:
            ambiguous = (
                " " in text and self.sample[1].after_blank and not self.sample[2].after_blank
            )
        else:
            like_header = text.isidentifier() and text.islower()
            ambiguous = (
                self.header_index == 1
                and not self.sample[1].after_blank
                and (like_header or self._looks_like_prose())
            )
        if ambiguous:
            raise ConfigError(
                f'{name}:{first.line}: "{clip(text, 40)}" could be a title, or the header of the '
                "only column. Delete it if it is a title, or else name it in the input schema."
            )

    def _looks_like_merged_cells(self) -> bool:
        """Whether the header has gaps, as merged cells leave, with a word below each."""
        if not self.body or not all(map(_LETTER.search, self.body[0].non_empty)):
            return False
        pairs = zip(self.sample[self.header_index].cells[1:], self.body[0].cells[1:], strict=False)
        return any(below.strip() and not above.strip() for above, below in pairs)

    def _looks_like_prose(self) -> bool:
        return all(cell.startswith(" ") for cell in self.sample[self.header_index].cells[1:])


def _sample_lines(lines: Iterator[Line]) -> list[Line]:
    head: list[Line] = []
    size = 0
    for line in lines:
        if head or line[1].strip():
            head.append(line)
            size += len(line[1])
        if len(head) >= SAMPLE_LINES or (size >= SAMPLE_CHARACTERS and len(head) > 2):
            break
    return head


def _find_header(sample: list[TableRow], hints: set[str]) -> int:
    top = sample[: MAX_TITLE_ROWS + 1]
    at = next((index for index in range(len(top)) if not _is_title(sample, index)), 0)

    def rank(index: int) -> tuple[int, int]:
        row = top[index]
        matches = _count_hint_matches(row, hints)
        # Below the likely header, one cell that equals a hint is more likely to be data.
        if not matches or (
            index > at and matches < min(2, len(row.non_empty)) and not row.after_blank
        ):
            return 0, 0
        return matches, len(row.non_empty)

    best = max(range(len(top)), key=rank, default=0)
    return best if top and rank(best)[0] else at


def _is_title(sample: list[TableRow], index: int) -> bool:
    """Whether a row looks like a title, and is narrower than a likely header below."""
    row, texts = sample[index], sample[index].non_empty
    remark = texts[0][0] == "#" or texts[0][-1] == ":" or not all(map(_LETTER.search, texts))
    after_blank = False
    for at, header in enumerate(sample[index + 1 : MAX_TITLE_ROWS + 1], index + 1):
        after_blank = after_blank or header.after_blank
        names, body = header.non_empty, sample[at + 1 :]
        if len(names) <= len(texts):
            continue
        if not _LETTER.search(names[0]) or not (body or after_blank):
            return False
        if len(texts) == 1:
            # A header with one name is followed by data, in which not every cell has letters.
            return after_blank or bool(row.cells[0].strip()) or all(map(_LETTER.search, names))
        wider = sum(len(each.non_empty) > len(texts) for each in body) * 2 > len(body)
        return wider and (after_blank or remark) and all(map(_LETTER.search, names))
    return False


def _count_hint_matches(row: TableRow, hints: set[str]) -> int:
    return len(hints.intersection(map(_normalize, row.non_empty)))


def _normalize(header: str) -> str:
    return re.sub(r"[\s_]+", "", header).casefold()


def _column_names(header: TableRow, name: str, hints: Sequence[str]) -> list[str]:
    headers = [cell.strip().strip("\ufeff\u200b") for cell in header.cells]
    while headers and not headers[-1]:
        headers.pop()
    # A hint that matches one header exactly is not applied to other headers.
    spelling = {_normalize(hint): hint for hint in reversed(hints) if hint not in headers}
    names = [
        text if text in hints else spelling.get(_normalize(text), text) or f"column_{number}"
        for number, text in enumerate(headers, 1)
    ]
    for text, count in Counter(names).items():
        if count > 1:
            raise ConfigError(
                f'{name}:{header.line}: {count} columns have the header "{clip(text, 40)}". '
                "Give each column a different header."
            )
    return names


def _split_rows(
    lines: Iterable[Line], separator: str, name: str, max_bytes: int
) -> Iterator[TableRow]:
    """The rows that are not blank, each with the number of its first line."""
    # The csv module has one limit for the whole process, so the limit is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), max_bytes + 1))
    quoted_cell = re.compile(_QUOTED_CELL.format(separator=re.escape(separator)))
    row_line = quote_line = row_bytes = 0

    def standard_lines() -> Iterator[str]:
        nonlocal row_line, quote_line, row_bytes
        for number, line in lines:
            text = line.removesuffix("\n")
            starts_row = row_bytes == 0
            row_bytes += len(text.encode()) + 1
            if starts_row:
                row_line = quote_line = number
            elif row_bytes > max_bytes + 1:
                raise too_long(name, row_line, max_bytes, "Shorten it, or close its open quote.")
            elif (cell := quoted_cell.match(f'"{text}')) and cell["close"] and not cell["rest"]:
                # The cell from the line above ends here, so any later error is on this line.
                quote_line = number
                yield f'{cell["text"]}"{requote(text[cell.end() - 1 :])}\n'
                continue
            yield f"{requote(text) if starts_row else text}\n"

    def requote(text: str) -> str:
        return quoted_cell.sub(partial(_standard_cell, separator), text) if '"' in text else text

    after_blank = False
    try:
        for cells in csv.reader(standard_lines(), delimiter=separator, strict=True):
            blank = not any(map(str.strip, cells))
            if not blank:
                yield TableRow(row_line, cells, after_blank)
            after_blank, row_bytes = blank, 0
    except csv.Error:
        raise ConfigError(
            f"{name}:{quote_line}: a cell opens with a double quote that does not close at its "
            'end. Close it, and write each quote inside it twice ("").'
        ) from None


def _standard_cell(separator: str, cell: re.Match[str]) -> str:
    """Rewrite two forms that people type and `csv` rejects: ` "padded" ` and `"Hi" she said`."""
    text = cell["text"]
    if not cell["rest"]:
        return f'"{text}{cell["close"]}'
    if separator in text or text.endswith("\\"):
        return cell[0].lstrip(" ")  # The quotes are probably a mistake, which `csv` will reject.
    return '"' + cell[0].replace('"', '""') + '"'
