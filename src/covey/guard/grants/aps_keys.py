"""Ed25519 for APS links. Keys and signatures are their raw bytes, in base64."""

from base64 import b64decode, b64encode
from dataclasses import dataclass, field

KEY_BYTES = 32


@dataclass(frozen=True, slots=True)
class KeyPair:
    """A delegator's Ed25519 keys."""

    public: str
    """For `guardian.aps.keys`."""
    private: str = field(repr=False)
    """For `sign`."""


def key_pair() -> KeyPair:
    """A new Ed25519 key pair for a delegator."""
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.generate()
    return KeyPair(_text(key.public_key().public_bytes_raw()), _text(key.private_bytes_raw()))


def key_bytes(key: str) -> bytes:
    """Raises `ValueError`, which does not quote the key."""
    try:
        if len(raw := b64decode(key.strip(), validate=True)) == KEY_BYTES:
            return raw
    except ValueError:
        pass
    raise ValueError("should be an Ed25519 key: 32 bytes in base64, as covey.aps.key_pair() makes")


def signature_of(message: bytes, private_key: str) -> str:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    return _text(Ed25519PrivateKey.from_private_bytes(key_bytes(private_key)).sign(message))


def is_signed(message: bytes, signature: str, public_key: str) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    key = Ed25519PublicKey.from_public_bytes(key_bytes(public_key))
    try:
        key.verify(b64decode(signature, validate=True), message)
    except (InvalidSignature, ValueError):
        return False
    return True


def _text(raw: bytes) -> str:
    return b64encode(raw).decode()
