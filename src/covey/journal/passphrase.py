"""An encrypted journal's keys, which the table `keys` holds wrapped by the passphrase."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager

from covey.journal.connection import Db
from covey.journal.keyring import (
    KEY_VARIABLE,
    NONCE_BYTES,
    EncryptingKeyring,
    EncryptionSettings,
    Keyring,
)
from covey.journal.schema import SEALED, SEALED_NAMES
from covey.types.errors import ConfigError
from covey.types.secrets import Secrets

MIN_PASSPHRASE_LENGTH = 16


def unlock(
    db: Db,
    journal: str,
    encryption: EncryptionSettings,
    writing: Callable[[], AbstractContextManager[None]],
) -> Keyring | None:
    """None if the journal is not encrypted. A passphrase encrypts a journal that is still empty."""
    if encryption.passphrase is None:
        if encryption.required or _wrapped(db):
            why = "is encrypted" if _wrapped(db) else "is to be encrypted (encrypt: true)"
            raise ConfigError(f"the journal {journal} {why}. Set {encryption.variable} to its key.")
        return None
    if not _wrapped(db):
        if not encryption.encrypts:
            return None
        with writing():
            db.lock("keys")
            if not _wrapped(db):  # Another process may have been quicker.
                if holds_anything(db):
                    raise ConfigError(
                        f"{encryption.variable} is set, but the journal {journal} was written "
                        "without a key. Encrypt it with: covey rekey"
                    )
                return new_keys(db, encryption.passphrase, os.urandom(32), encryption.secrets)
    return _unwrap(db, journal, encryption.passphrase, encryption)


def holds_anything(db: Db) -> bool:
    tables = {table for table, *_ in (*SEALED, *SEALED_NAMES)}
    tables &= db.table_names()  # An older journal may not have been migrated yet.
    return any(db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchall() for table in tables)


def new_keys(db: Db, passphrase: str, signing: bytes, secrets: Secrets) -> EncryptingKeyring:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    if len(passphrase) < MIN_PASSPHRASE_LENGTH:
        raise ConfigError(
            f"{KEY_VARIABLE} should have at least {MIN_PASSPHRASE_LENGTH} characters. "
            "Make one with: openssl rand -base64 32"
        )
    keys, salt, nonce = signing + os.urandom(96), os.urandom(16), os.urandom(NONCE_BYTES)
    wrapped = nonce + AESGCM(_derived_key(passphrase, salt)).encrypt(nonce, keys, None)
    db.execute("DELETE FROM keys")
    db.execute("INSERT INTO keys VALUES (?, ?)", (salt, wrapped))
    return EncryptingKeyring(keys, secrets)


def _wrapped(db: Db) -> list[tuple[bytes, bytes]]:
    return db.execute("SELECT salt, wrapped FROM keys").fetchall()


def _unwrap(db: Db, journal: str, passphrase: str, encryption: EncryptionSettings) -> Keyring:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    salt, wrapped = _wrapped(db)[0]
    try:
        cipher = AESGCM(_derived_key(passphrase, salt))
        keys = cipher.decrypt(wrapped[:NONCE_BYTES], wrapped[NONCE_BYTES:], None)
        return EncryptingKeyring(keys, encryption.secrets)
    except (InvalidTag, TypeError, ValueError):
        raise ConfigError(
            f"the key is wrong for the journal {journal}, which was encrypted with another. "
            f"Nothing was changed. Set {encryption.variable} to that one. "
            "To replace it: covey rekey --help"
        ) from None


def _derived_key(passphrase: str, salt: bytes) -> bytes:
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

    return Scrypt(salt, 32, n=2**15, r=8, p=1).derive(passphrase.encode(errors="surrogatepass"))
