"""The cells of a value that is stored under a key: a board's entry, or a memory.

Queries look keys up, so a key is stored in the clear unless the whole journal is encrypted. A key
that holds a secret is therefore stored under an alias, and the key itself goes into the value's
cell, which the keyring then encrypts. A look-up tries both names, since not every process knows the
same secrets.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from covey.journal import signed
from covey.journal.errors import DAMAGE, Damaged
from covey.journal.keyring import Cell, Keyring
from covey.types.values import decode, encode

_ALIAS = re.compile(r"\[secret:[0-9a-f]{32}\]")


class KeyedCells:
    """`scope` is the name of the board or the user. `owner` describes it in error messages."""

    def __init__(self, keyring: Keyring, table: str, scope: str, owner: str) -> None:
        self._keyring, self._table, self._scope, self._owner = keyring, table, scope, owner

    def names(self, key: str) -> tuple[Cell | None, Cell | None]:
        """The two names that `key` may be stored under."""
        alias = self._alias(key) if self._keyring.has_key else None
        return self._keyring.seal_key(key), self._keyring.seal_key(alias)

    def seal(self, key: str, text: str) -> tuple[Cell | None, Cell, bytes]:
        """The cells of the name, the value and the signature."""
        keyring, name = self._keyring, key
        if keyring.secrets.found_in(key) or _ALIAS.fullmatch(key):
            name, text = self._alias(key), f"{encode(key).decode()}\n{text}"
        return keyring.seal_key(name), *signed.seal(
            keyring, self._table, f"{self._scope}/{name}", text
        )

    def open(self, name_cell: Cell, cell: Cell, signature: bytes | None) -> tuple[str, str]:
        """The key and the value's text."""
        name = str(self._keyring.open_name(name_cell))
        try:
            place = f"{self._scope}/{name}"
            text = signed.verified(self._keyring, self._table, place, cell, signature)
        except DAMAGE as error:
            raise Damaged(
                f'the journal is damaged: "{name}" in {self._owner} was changed. '
                "Restore a backup, or delete that key and write it again."
            ) from error
        if not _ALIAS.fullmatch(name):
            return name, text
        key, _, text = text.partition("\n")
        return decode(key), text

    def keys(self, names: list[Any], prefix: str, row_of: Callable[[Cell], list[Any]]) -> list[str]:
        """The keys that start with `prefix`. `row_of` fetches the cells that `open` takes.

        A damaged row is listed by its alias, by which it can be deleted.
        """
        keys = []
        for (name_cell,) in names:
            key = str(self._keyring.open_name(name_cell))
            for row in row_of(name_cell) if _ALIAS.fullmatch(key) else ():
                with suppress(Damaged):
                    key, _ = self.open(*row)
            keys.append(key)
        return sorted(key for key in keys if key.startswith(prefix))

    def _alias(self, key: str) -> str:
        return f"[secret:{self._keyring.sign(f'alias {key}'.encode())[:16].hex()}]"
