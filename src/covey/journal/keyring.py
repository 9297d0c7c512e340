"""A journal's keys: one that signs, and with a passphrase, two more that encrypt.

Without a passphrase, the signing key is a file beside the journal, or a row on PostgreSQL. With a
passphrase, all three keys are in the journal, encrypted under a key derived from the passphrase.

A cell (one column of one row) that holds a known secret is always encrypted, with a list of its
secrets. A process that decrypts the cell learns to mask them, even if it was never given them.
"""

import hmac
import os
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from covey.journal.errors import Tampered
from covey.types.errors import JournalError
from covey.types.secrets import Secrets
from covey.types.values import decode, encode

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEY_VARIABLE, OLD_KEY_VARIABLE = "COVEY_JOURNAL_KEY", "COVEY_JOURNAL_OLD_KEY"
KEY_BYTES = 32
Cell: TypeAlias = str | bytes

# A shorter text gains little, and compressing a longer text would delay every other write.
_COMPRESSED_LENGTHS = range(512, 1_000_000)
NONCE_BYTES = 12
# The prefix of an encrypted cell. Clear text is a `str`, and zlib output never starts this way.
_ENCRYPTED = b"\0"
# Starts the list of secrets inside an encrypted cell. No UTF-8 text has this byte.
_SECRETS = b"\xff"
_SIGNING, _CONTENT, _LOOKUP = slice(0, 32), slice(32, 64), slice(64, 128)


@dataclass(frozen=True, slots=True)
class EncryptionSettings:
    """What a runtime knows of its journal's encryption."""

    passphrase: str | None = field(default=None, repr=False)
    required: bool = False
    variable: str = KEY_VARIABLE
    """The environment variable that should hold the passphrase. Error messages name it."""
    encrypts: bool = True
    """If False, the passphrase only opens a journal that is encrypted already."""
    secrets: Secrets = field(default_factory=Secrets, repr=False)
    """Never stored in the clear. Secrets that are read from the journal are added."""


class Keyring:
    """Encrypts only the cells that hold a secret, with a key derived from the signing key."""

    def __init__(self, signing: Path | bytes, secrets: Secrets) -> None:
        self.secrets = secrets
        self.key_file = signing if isinstance(signing, Path) else None
        self._signing = signing if isinstance(signing, bytes) else None

    @property
    def protection(self) -> str:
        return f"signed with {self.key_file.name if self.key_file else 'a key that it holds'}"

    def seal(self, text: str, place: str) -> Cell:
        """Encrypt `text` if needed. `place` identifies the row: the cell decrypts only there."""
        found = self.secrets.found_in(text)
        return _ENCRYPTED + self._encrypt(text, place, found) if found else text

    def is_stored_as_given(self, text: str) -> bool:
        """Whether `seal` changes no part of `text`. One such check can stand for many cells."""
        return not self.secrets.found_in(text)

    def seal_long(self, text: str, place: str) -> Cell:
        """Like `seal`, but may compress the text. For cells that no query looks into."""
        cell = self.seal(text, place)
        # An encrypted text is not compressed, since its length would then hint at its content.
        if isinstance(cell, bytes) or len(text) not in _COMPRESSED_LENGTHS:
            return cell
        # Use the smallest window that fits the text, since setting it up is most of the work.
        bits = min(len(text).bit_length(), zlib.MAX_WBITS)
        packer = zlib.compressobj(1, zlib.DEFLATED, bits, bits - 7)
        return packer.compress(text.encode()) + packer.flush()

    def open(self, cell: Cell, place: str) -> str:
        """The cell's text. Raises `Tampered` if it cannot be decoded, or decrypted for `place`."""
        if isinstance(cell, bytes) and cell.startswith(_ENCRYPTED):
            return self._decrypt(cell.removeprefix(_ENCRYPTED), place)
        try:
            return cell if isinstance(cell, str) else zlib.decompress(cell).decode()
        except (zlib.error, TypeError, UnicodeError):
            raise Tampered("a part of it is not text") from None

    def seal_name(self, name: str | None) -> Cell | None:
        """Equal names give equal cells, so that a query can look one up."""
        if name is None or not self.secrets.found_in(name):
            return name
        nonce = self.sign(f"nonce for the name {name}".encode())[:NONCE_BYTES]
        return _ENCRYPTED + nonce + self._content.encrypt(nonce, name.encode(), b"")

    def open_name(self, cell: Cell | None) -> str | None:
        name = None if cell is None else self.open(cell, "")
        if name and isinstance(cell, bytes) and not self.secrets.found_in(name):
            self.secrets.add(name)  # It holds a secret that this process was not told of.
        return name

    def seal_key(self, key: str | None) -> Cell | None:
        """Like `seal_name`, but ignores known secrets. `KeyedCells` hides the secrets in keys."""
        return key

    @property
    def has_key(self) -> bool:
        """False if the key file has yet to be written, or is lost."""
        return self._signing is not None or (self.key_file is not None and self.key_file.exists())

    def sign(self, message: bytes) -> bytes:
        signature = self._keyed.copy()
        signature.update(message)
        return signature.digest()

    def _encrypt(self, text: str, place: str, secrets: set[str]) -> bytes:
        header = _SECRETS + encode(sorted(secrets)) + b"\n" if secrets else b""
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._content.encrypt(nonce, header + text.encode(), place.encode())

    def _decrypt(self, cell: bytes, place: str) -> str:
        from cryptography.exceptions import InvalidTag

        if not self.has_key:
            raise Tampered(f"a part of it needs the missing key {self.key_file}")
        try:
            data = self._content.decrypt(cell[:NONCE_BYTES], cell[NONCE_BYTES:], place.encode())
        except (InvalidTag, ValueError):
            raise Tampered("a part of it does not decrypt") from None
        if data.startswith(_SECRETS):
            header, _, data = data.removeprefix(_SECRETS).partition(b"\n")
            for secret in decode(header):
                if secret not in self.secrets.found_in(secret):  # Adding one is slow.
                    self.secrets.add(secret)
        return data.decode()

    @cached_property
    def _content(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(self.sign(b"key for cells with secrets"))

    @cached_property
    def _keyed(self) -> hmac.HMAC:
        # Not `hmac.digest`, which releases the GIL and must then wait to get it back.
        return hmac.new(self.signing_key(), digestmod="sha256")

    def signing_key(self) -> bytes:
        if self._signing is None:
            assert self.key_file is not None
            key = self.key_file.read_bytes() if self.key_file.exists() else b""
            if len(key) != KEY_BYTES:
                raise JournalError(
                    f"{self.key_file} is missing or damaged. It signs the journal's entries. "
                    "Restore it, or remove it: runs then go on, but earlier ones no longer verify, "
                    "and entries that hold a secret cannot be read."
                )
            self._signing = key
        return self._signing


class EncryptingKeyring(Keyring):
    def __init__(self, keys: bytes, secrets: Secrets) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV

        super().__init__(keys[_SIGNING], secrets)
        self._invalid = InvalidTag
        self._content, self._lookup = AESGCM(keys[_CONTENT]), AESSIV(keys[_LOOKUP])

    @property
    def protection(self) -> str:
        return "signed and encrypted"

    def seal(self, text: str, place: str) -> Cell:
        return self._encrypt(text, place, self.secrets.found_in(text))

    def is_stored_as_given(self, text: str) -> bool:
        return False

    def open(self, cell: Cell, place: str) -> str:
        return self._decrypt(cell if isinstance(cell, bytes) else b"", place)

    def seal_name(self, name: str | None) -> Cell | None:
        # Older versions of OpenSSL refuse an empty message.
        return None if name is None else self._lookup.encrypt(f".{name}".encode(), None)

    def seal_key(self, key: str | None) -> Cell | None:
        return self.seal_name(key)

    def open_name(self, cell: Cell | None) -> str | None:
        try:
            sealed = cell if isinstance(cell, bytes) else b""
            return None if cell is None else self._lookup.decrypt(sealed, None).decode()[1:]
        except (self._invalid, ValueError):
            raise Tampered("a part of it does not decrypt") from None
