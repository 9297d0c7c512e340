"""Writes the signing key of a journal that is new, or has lost its key file."""

import logging
import os
from pathlib import Path

from covey.journal import key_changes, signed
from covey.journal.keyring import KEY_BYTES, Keyring
from covey.journal.passphrase import holds_anything
from covey.journal.sqlite.connection import Connection

logger = logging.getLogger("covey")


def ensure_key(db: Connection) -> None:
    """Call this before any write, outside a transaction."""
    keyring, key_file = db.keyring, db.keyring.key_file
    if keyring.has_key or key_file is None:
        return
    # The draft is renamed to the key file only after its signatures are committed. Until then, any
    # process that wants to write finds the draft and repeats the same work with the same key.
    draft = key_file.with_name(f"{key_file.name}.new")
    with db.syncing(), db.writing():
        if key_file.exists():
            return
        if not draft.exists() or draft.stat().st_size != KEY_BYTES:
            write_privately(draft, os.urandom(KEY_BYTES))
        db.keyring = Keyring(draft.read_bytes(), keyring.secrets)
        try:
            key_changes.record(db)
            signed.sign_all(db)
        finally:
            db.keyring = keyring
    with db.writing():
        if not key_file.exists():
            draft.replace(key_file)
            if holds_anything(db):
                logger.warning(
                    "%s was missing, and has been replaced. Earlier entries no longer verify.",
                    key_file,
                )


def write_privately(path: Path, data: bytes) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
