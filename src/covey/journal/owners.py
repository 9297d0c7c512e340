"""Who owns a run, and whether they are still alive."""

import itertools
import secrets
from abc import ABC, abstractmethod

from covey.journal.connection import Db


class Owners(ABC):
    """A token stands for one claim of one run, and `name` for this process as a whole."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.name = secrets.token_hex(8)
        self.held: set[str] = set()

    def new_token(self) -> str:
        self.held.add(token := f"{self.name}-{next(self._numbers)}")
        return token

    def alive(self, db: Db, token: str | None) -> bool:
        if token is None:
            return False
        process = token.partition("-")[0]
        if process == self.name:
            return token == process or token in self.held
        return self.is_present(db, process)

    def abandon(self, token: str) -> None:  # noqa: B027
        """Note that a lease was released, but that the journal could not be updated."""

    def reset_after_fork(self) -> None:
        """Take a new name in a forked child, which must not share its parent's claims."""
        self.name, self.held = secrets.token_hex(8), set()

    @abstractmethod
    def enrol(self) -> None:
        """Show this process to be alive, before its name is written anywhere. This blocks."""

    @abstractmethod
    def is_present(self, db: Db, process: str) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...
