"""Opens the database that the `journal` setting names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from covey.journal.database import Database
from covey.journal.keyring import EncryptionSettings
from covey.journal.postgres.address import Address
from covey.journal.sqlite.database import Sqlite
from covey.types.clock import Clock
from covey.types.errors import ConfigError

Location = Path | Address | None
"""None means that the journal is in memory."""


def database_at(
    location: Location, encryption: EncryptionSettings, lease: float, clock: Clock
) -> Database:
    if not isinstance(location, Address):
        return Sqlite(location, encryption, clock)
    with needing_psycopg():
        from covey.journal.postgres.database import Postgres
    return Postgres(location, encryption, lease, clock)


@contextmanager
def needing_psycopg() -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise ConfigError(
            "a PostgreSQL journal needs psycopg. Install covey with its postgres extra."
        ) from None
