"""What the journal's queries need from a connection, on SQLite and on PostgreSQL."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from covey.journal.keyring import Keyring
from covey.types.clock import Clock


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...
    def __iter__(self) -> Iterator[Any]: ...
    def close(self) -> None: ...


class Db(Protocol):
    """A connection. SQLite has one writer at a time, so its locks need do nothing."""

    keyring: Keyring
    clock: Clock
    for_update: str
    """The suffix for a query whose rows must not change until this transaction ends."""
    among: str
    """SQL that follows a column, and tests whether its value is in a JSON array of strings."""
    among_numbers: str
    """The same for an array of integers."""
    like: str
    """The case-insensitive LIKE operator."""

    def execute(self, query: str, values: Sequence[Any] = (), /) -> Rows: ...
    def executemany(self, query: str, rows: Iterable[Sequence[Any]], /) -> object: ...

    def at_commit(self, query: str, rows: Iterable[Sequence[Any]]) -> None:
        """Like `executemany`, for a write that cannot fail and that the transaction never reads."""

    def lock(self, name: str) -> None:
        """In a write, lock this name until the transaction ends. Waits for any other holder."""

    def table_names(self) -> set[str]: ...

    def lock_table(self, table: str) -> None:
        """Keep other transactions from writing to the table."""

    def transaction(self) -> contextlib.AbstractContextManager[object]:
        """A transaction for work outside `Database.submit`. All its queries see one snapshot."""

    def data_version(self) -> object:
        """A value that changes whenever any process has written."""

    def damage(self) -> str | None:
        """Check the database's integrity, and describe the damage, if there is any."""

    def scrub(self) -> bool:
        """After an erasure is committed, drop leftover copies. False if a reader prevents that."""
