"""Streams the rows of CSV, TSV and JSON Lines, however a spreadsheet or Windows saved them."""

import json
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, dropwhile, pairwise
from pathlib import Path
from typing import TextIO

from covey.project.source import MAX_NESTING, parse_json, parse_yaml, read_text
from covey.runtime.batch.cells import Cells, columns_of
from covey.runtime.batch.file_format import FileFormat
from covey.runtime.batch.table import Line, Table, read_table, too_long
from covey.types.errors import ConfigError
from covey.types.text import SAVE_OR_DECLARE, DecodeError, open_decoded, without_nul
from covey.types.values import Json, decode_exact, encode

# Zip archives (.xlsx, .ods, .numbers) and the old Office format (.xls).
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_YAML = (".yaml", ".yml")
_TOTALS = ("total", "totals", "grand total")
_DEFAULT_FORMAT = FileFormat()
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


@dataclass(frozen=True, slots=True)
class Row:
    """`line` is where the row starts. With a `problem`, the invalid cells are still text."""

    line: int
    value: Json
    problem: str | None = None


def read_rows(
    path: Path,
    name: str,
    *,
    schema: Json = None,
    expected: Sequence[str] = (),
    max_bytes: int,
    format: FileFormat = _DEFAULT_FORMAT,
) -> Iterator[Row]:
    """The rows of a file. Errors call the file `name`.

    A table's cells are text unless `schema` types their column. The schema's properties and
    `expected` help to find the header, and set its spelling. A malformed row raises `ConfigError`
    only when that row is read, so read to the end before acting on any row.
    """
    row = None
    with _open_text(path, name, format.encoding) as file:
        lines = dropwhile(lambda line: not line[1].strip(), _lines(file, name, max_bytes))
        if (first := next(lines, None)) is None:
            raise _no_rows(name)
        all_lines, suffix, opening = chain([first], lines), path.suffix.lower(), first[1].strip()
        if suffix in _YAML or opening == "[" or (suffix == ".json" and opening[0] == "["):
            rows = _list_rows(path, name, max_bytes, format.encoding or "utf-8")
        elif suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\{\s*"', opening):
            rows = (Row(at, _json_line(text, name, at)) for at, text in all_lines if text.strip())
        elif opening.startswith("```"):
            raise ConfigError(f"{name}:{first[0]}: not a table. Remove the ``` lines around it.")
        else:
            columns = columns_of(schema)
            table = read_table(all_lines, name, [*columns, *expected], max_bytes)
            cells = Cells(columns, table.sample, format, semicolons=table.separator == ";")
            rows = _table_rows(table, cells)
        for row in rows:
            yield row
    if row is None:
        raise _no_rows(name)


def _no_rows(name: str) -> ConfigError:
    return ConfigError(
        f"{name}: no rows. Write a header with rows below it, or one JSON value on each line."
    )


@contextmanager
def _open_text(path: Path, name: str, encoding: str | None) -> Iterator[TextIO]:
    """Any error in opening, reading or decoding the file becomes a `ConfigError`."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ConfigError(f"{name}: a folder, pipe or device. Name a saved file of rows.")
        with path.open("rb") as file:
            if file.read(4).startswith(_WORKBOOK_SIGNATURES):
                raise ConfigError(
                    f"{name}: a workbook or an archive, not text. Save the sheet as CSV UTF-8."
                )
            with open_decoded(file, encoding) as text:
                yield text
    except OSError as error:
        raise ConfigError(f"{name}: cannot read this file: {error.strerror}") from None
    except DecodeError as error:
        raise ConfigError(error.explain(name, SAVE_OR_DECLARE)) from None


def _table_rows(table: Table, cells: Cells) -> Iterator[Row]:
    for this, following in pairwise(chain(table.rows, [None])):
        assert this is not None
        line, row = this
        value, problem = cells.read(row)
        if following is None and _looks_like_totals(row):
            problem = "this last row looks like totals. Delete it, or move it up if it is data."
        yield Row(line, value, problem)


def _looks_like_totals(row: dict[str, str]) -> bool:
    label, *rest = [text for cell in row.values() if (text := cell.strip())]
    figures = bool(rest) and not any(map(str.isalpha, "".join(rest)))
    return figures and label.lower().removesuffix(":") in _TOTALS


def _lines(file: TextIO, name: str, max_bytes: int) -> Iterator[Line]:
    """Numbered lines with LF ends."""
    for number, text in enumerate(iter(lambda: file.readline(max_bytes + 1), ""), 1):
        if len(text.removesuffix("\n").encode()) > max_bytes:
            raise too_long(name, number, max_bytes)
        # Joined files each keep a byte order mark, and old Windows tools end a file with Ctrl-Z.
        yield number, without_nul(text, number).lstrip("\ufeff").removesuffix("\x1a")


def _json_line(text: str, name: str, line: int) -> Json:
    # `parse_json` is many times slower, so use it only for lines that may need an error message.
    if text.count("[") + text.count("{") <= MAX_NESTING:
        try:
            return decode_exact(text)
        except ValueError:
            pass
    try:
        return parse_json(text.rstrip(), "").value
    except ConfigError as error:
        problem = str(error).removeprefix(":1")
        raise ConfigError(f"{name}:{line}{problem} Each line holds one whole row.") from None


def _list_rows(path: Path, name: str, max_bytes: int, encoding: str) -> Iterator[Row]:
    remedy = "Save it as JSON Lines, which can be of any length."
    text = read_text(path, name, remedy=remedy, encoding=encoding)
    if path.suffix.lower() not in _YAML:
        items, starts = parse_json(text, name).value, _item_lines(text)
    else:
        source = parse_yaml(text, name, is_data=True)
        if (tree := source.tree()) is None:
            return
        if not isinstance(items := source.value, list):
            raise ConfigError(f'{source.at()}: should be a list. Start each row with "- ".')
        starts = (node.start_mark.line + 1 for node in tree.value)
    for item, line in zip(items, starts, strict=False):
        if len(encode(item)) > max_bytes:
            raise too_long(name, line, max_bytes)
        yield Row(line, item)


def _item_lines(text: str) -> Iterator[int]:
    """The line of each item of a valid JSON array; `Source.at` would take quadratic time."""
    decoder = json.JSONDecoder()
    line, counted, at = 1, 0, text.index("[") + 1
    while gap := _BETWEEN_ITEMS.match(text, at):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        yield line
        at = decoder.raw_decode(text, counted)[1]
