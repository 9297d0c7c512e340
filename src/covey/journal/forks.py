"""Keeps journals usable in the workers of a server that forks, such as Gunicorn or Celery."""

import os
from weakref import WeakSet

from covey.journal.database import Database

_journals: WeakSet[Database] = WeakSet()
_suspended: list[Database] = []


def survive_forks(database: Database) -> None:
    _journals.add(database)


def _before() -> None:
    for database in list(_journals):
        database.suspend()
        _suspended.append(database)


def _after(*, in_child: bool) -> None:
    while _suspended:
        database = _suspended.pop()
        if in_child:
            database.owners.reset_after_fork()
        database.resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before,
        after_in_parent=lambda: _after(in_child=False),
        after_in_child=lambda: _after(in_child=True),
    )
