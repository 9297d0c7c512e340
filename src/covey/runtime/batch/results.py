"""Writes the results of a batch as JSON Lines, or as a table that is safe to open."""

import csv
import io
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from covey.types.errors import ConfigError
from covey.types.values import Json, as_text, decode, encode

MAX_RESULT_COLUMNS = 200

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
# East Asian spreadsheets also run the full-width forms.
_FORMULA = re.compile(r"\s*[=+\-@\t\r\uff1d\uff0b\uff0d\uff20]")


def check_writable(path: Path, name: str) -> None:
    """Raise early if `write_results` could not write `path`. Creates the parent folders."""
    with _temporary_file(path, name):
        pass


def write_results(path: Path, name: str, results: Iterable[Json]) -> None:
    """Replace `path` atomically. Each result is an outcome's JSON with a `key`."""
    with _temporary_file(path, name) as (temporary, target):
        with temporary.open("wb") as file:
            if separator := _SEPARATORS.get(path.suffix.lower()):
                _write_table(file, results, separator, target.parent)
            else:
                file.writelines(encode(result) + b"\n" for result in results)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)


@contextmanager
def _temporary_file(path: Path, name: str) -> Iterator[tuple[Path, Path]]:
    """Yield an empty temporary file with the target's permissions, and the resolved target."""
    if path.suffix.lower() in _WORKBOOKS:
        raise ConfigError(f"{name}: cannot write a workbook. Use .csv, which spreadsheets open.")
    try:
        mode = _mode(path, name)
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".covey-{secrets.token_hex(6)}.tmp")
        temporary.touch(0o666 if mode is None else 0o600, exist_ok=False)
        try:
            if mode is not None:
                temporary.chmod(mode)
            yield temporary, target
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(
            f"{name}: cannot write this file: {error.strerror or error}. Choose another place."
        ) from error


def _mode(path: Path, name: str) -> int | None:
    """The permissions of the existing file, if any. Raises if the file must not be replaced."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
        raise ConfigError(f"{name}: this is {kind}. Name a file, such as results.csv.")
    # A rename needs only the folder's permission, and would override the file's.
    if not mode & 0o222:
        raise ConfigError(f"{name}: this file is read-only. Name another file, or allow writing.")
    path.open("ab").close()  # Fails on Windows while a spreadsheet has the file open.
    return stat.S_IMODE(mode)


def _write_table(file: BinaryIO, results: Iterable[Json], separator: str, folder: Path) -> None:
    names: dict[str, None] = {}
    has_result, only_ascii = False, True
    # Spool, as columns are known only at the end. Not in the temp folder, which may be in memory.
    with tempfile.TemporaryFile(dir=folder) as spool:
        for result in results:
            row = _flatten(result, names)
            has_result = has_result or "result" in row
            only_ascii &= (data := encode(row)).isascii()
            spool.write(data + b"\n")
        middle = [*names, "result"] if has_result or not names else names
        header = ["key", "run", "status", *middle, "error", "tokens", "cost_usd"]
        # Without a BOM Excel garbles accents, and with a BOM some scripts misread the header.
        text = io.TextIOWrapper(file, "utf-8" if only_ascii else "utf-8-sig", "replace", "")
        writer = csv.writer(text, delimiter=separator)
        writer.writerow(map(_cell, header))
        spool.seek(0)
        writer.writerows([_cell(row.get(each)) for each in header] for row in map(decode, spool))
        text.detach()


def _flatten(outcome: Json, names: dict[str, None]) -> dict[str, Json]:
    """One outcome by column. Adds its `result.` columns to `names`, up to the maximum."""
    usage, error = outcome.get("usage") or {}, outcome.get("error")
    row = {key: outcome.get(key) for key in ("key", "run", "status")} | {
        "error": error.get("message") if isinstance(error, dict) else error,
        "tokens": usage.get("input_tokens", 0) + usage.get("output_tokens", 0) if usage else None,
        "cost_usd": usage.get("cost_usd"),
    }
    if isinstance(rest := outcome.get("result"), dict) and rest:
        left = {}
        for key, value in rest.items():
            if (column := f"result.{key}") in names or len(names) < MAX_RESULT_COLUMNS:
                names[column], row[column] = None, value
            else:
                left[key] = value
        rest = left or None
    return row if rest is None else row | {"result": rest}


def _cell(value: Json) -> str:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return "" if value is None else as_text(value)
