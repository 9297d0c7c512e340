"""Keeps one call of a method written in C from writing to an open file or SQLite database.

No audit event reports such a call, and the method cannot be replaced. A profile function does see
the call begin and end, though it can neither refuse the call nor see its arguments.
"""

import gc
import io
import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

ReportWrite: TypeAlias = Callable[..., bool]
"""Takes a write's description and its file's path or descriptor. True if it must not happen."""

C_METHODS = {
    *("write", "writelines", "truncate", "writerow", "writerows", "dump"),
    *("execute", "executemany", "executescript"),
}
_ROWS = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)
# Two threads that protected one file at once would each restore what the other had left.
_lock = threading.RLock()


def protect(owner: object, report: ReportWrite) -> ExitStack:
    """Until the result is closed, the methods of `owner` write nothing."""
    with ExitStack() as cleanup:
        if isinstance(owner, sqlite3.Connection | sqlite3.Cursor):
            database = owner.connection if isinstance(owner, sqlite3.Cursor) else owner
            _authorize(database, report, cleanup)
        elif file := _file_of(owner):
            name = getattr(file, "name", file.fileno())
            shown = "an open file or pipe" if isinstance(name, int) else name
            with _lock:  # While another thread has redirected the file, it looks harmless.
                if report(f"writes to {shown}", name, file.fileno()):
                    _redirect(file, cleanup)
        return cleanup.pop_all()


def _file_of(owner: object) -> io.IOBase | None:
    """A CSV writer or a pickler holds its file's `write`, though in no attribute."""
    held = (getattr(each, "__self__", None) for each in gc.get_referents(owner))
    return next((each for each in (owner, *held) if isinstance(each, io.IOBase)), None)


def _redirect(file: io.IOBase, cleanup: ExitStack) -> None:
    cleanup.enter_context(_lock)
    file.flush()
    number = file.fileno()
    cleanup.callback(os.close, saved := os.dup(number))
    cleanup.callback(os.dup2, saved, number, os.get_inheritable(number))
    cleanup.callback(file.flush)
    with io.FileIO(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), number)


def _authorize(database: sqlite3.Connection, report: ReportWrite, cleanup: ExitStack) -> None:
    cleanup.enter_context(_lock)
    cursor = sqlite3.Cursor(database)  # Without the connection's row factory.
    paths = {name: path for _, name, path in cursor.execute("PRAGMA database_list")}
    database.set_authorizer(partial(_authorizer, report, paths))
    cleanup.callback(database.set_authorizer, None)
    # An ignored statement stays in the cache, and only a new authorizer has it compiled again.
    cleanup.callback(database.set_authorizer, lambda *_: sqlite3.SQLITE_OK)


def _authorizer(report: ReportWrite, paths: dict[str, str], action: int, *names: Any) -> int:
    is_alter = action == sqlite3.SQLITE_ALTER_TABLE
    schema, table = names[:2] if is_alter else (names[2], names[0])
    # Even a CREATE TABLE IF NOT EXISTS that finds its table asks to write the schema.
    is_write = is_alter or (action in _ROWS and not table.startswith("sqlite_"))
    path = paths.get(schema)  # A temporary database has none, nor has one in memory.
    if not (is_write and path and report(f"writes to the table {table} of {path}", path)):
        return sqlite3.SQLITE_OK
    # Ignoring a DELETE would not prevent it.
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_DELETE else sqlite3.SQLITE_IGNORE
