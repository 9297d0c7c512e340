"""A trial's copies of memory and of shared blackboards, so that an evaluation changes neither.

A trial reads the original until its first write, which makes the copy. The names of a trial's
copies are the keys of a board of its own.
"""

from covey.journal.boards import OF_A_TRIAL, BoardRows, Change, Entry
from covey.journal.connection import Db
from covey.journal.memories import MemoryRows

_MEMORY = ""
"""The key that stands for the copy of memory. No board has this name."""


class Copies:
    def __init__(self, db: Db, trial: str) -> None:
        self._db, self._prefix = db, OF_A_TRIAL + trial
        self._made = BoardRows(db, self._prefix)

    def memory(self, user: str | None, for_writing: bool) -> str | None:
        """The user under whom the trial's memory is stored."""
        if for_writing and self._is_new(_MEMORY):
            original, copy = MemoryRows(self._db, user), MemoryRows(self._db, self._prefix)
            taints = original.tainted()
            for key in original.keys(""):
                copy.put(key, original.get(key)["value"], taints.get(key))
        return self._prefix if self._made.has(_MEMORY) else user

    def board(self, name: str, for_writing: bool) -> str:
        """The name under which the trial's board is stored."""
        if for_writing and self._is_new(name):
            original = BoardRows(self._db, name)
            self._board(name).restore(original.changes())
        return f"{self._prefix}/{name}" if self._made.has(name) else name

    def names(self) -> list[str]:
        return self._made.keys("")

    def erase(self) -> None:
        for name in (names := self.names()):
            (MemoryRows(self._db, self._prefix) if name == _MEMORY else self._board(name)).erase()
        if names:
            self._made.erase()

    def _board(self, name: str) -> BoardRows:
        return BoardRows(self._db, f"{self._prefix}/{name}")

    def _is_new(self, name: str) -> bool:
        """Registers the copy, which the caller must then make."""
        if self._made.has(name):
            return False
        self._made.restore([Change([Entry(name, None, 1, None, self._made.now)])])
        return True
