"""Permission for one agent of one run to use a resource for a limited time."""

from dataclasses import asdict, dataclass
from typing import Literal

from covey.types.outcome import iso
from covey.types.values import Json

ANY_SCOPE = "*"


@dataclass(frozen=True, slots=True)
class Grant:
    id: str
    run: str
    agent: str
    resource: str
    scope: str
    expires_at: float
    """Seconds since the epoch."""
    status: Literal["active", "expired", "revoked", "forged"] = "active"

    def to_json(self) -> Json:
        return asdict(self) | {"expires_at": iso(self.expires_at)}
