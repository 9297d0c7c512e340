"""Every change to a blackboard is a commit, which is checked and applied in one transaction."""

from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field, model_validator

from covey.journal.boards import BoardRows, Change, Entry
from covey.state.blackboard.settings import Priority, Resolution
from covey.types.errors import Conflict, CoveyError
from covey.types.limits import MB, Lifetime
from covey.types.schema import Options
from covey.types.taint import StoredTaint
from covey.types.values import Json, encode

MAX_VALUE_BYTES = MB
MAX_KEYS = 1000

Key = Annotated[str, Field(min_length=1, max_length=500, strict=True)]
Version = Annotated[int, Field(ge=0, strict=True)]


class CommitRequest(Options):
    """A `Proposal`, checked."""

    values: dict[Key, Json] = Field(default_factory=dict, max_length=MAX_KEYS)
    delete: list[Key] = Field(default_factory=list, max_length=MAX_KEYS)
    versions: dict[Key, Version] = Field(default_factory=dict, max_length=2 * MAX_KEYS)
    ttl: Lifetime | None = None
    priority: Priority | None = None

    @property
    def changed(self) -> list[str]:
        return [*self.values, *self.delete]

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        for key, value in self.values.items():
            if key in self.delete:
                raise ValueError(f'"{key}" is both written and deleted')
            if (size := len(encode(value))) > MAX_VALUE_BYTES:
                raise ValueError(
                    f'the value of "{key}" has {size:,} bytes, over the limit of 1 MB. '
                    "Put it in a file, and write the file's name."
                )
        return self


class WriteBlocked(CoveyError):
    """The board is paused, or else its throttle allows no write for another `seconds`."""

    def __init__(self, seconds: float | None) -> None:
        super().__init__("not yet")
        self.seconds = seconds


@dataclass(frozen=True, slots=True)
class Commit:
    request: CommitRequest
    by: str | None
    priority: int
    resolution: Resolution
    throttle: float
    """The throttle from the board's settings. A throttle set on the board itself overrides it."""
    clear: str | None = None
    """Also delete the keys that start with this."""
    keeps_expiry: bool = False
    """If True and no `ttl` is given, each key keeps its current expiry."""

    def check_versions(self, rows: BoardRows) -> None:
        """Raise `Conflict` if a key's version has changed and this commit does not prevail."""
        conflicts = []
        for key, version in self.request.versions.items():
            entry = rows.get(key)
            if version != (entry.version if entry else 0) and not self._prevails_over(entry):
                now = f"at version {entry.version}" if entry else "absent"
                writer = f", written by {entry.by}" if entry and entry.by else ""
                then = f"at version {version}" if version else "absent"
                conflicts.append(f'"{key}" is {now}{writer}, and not {then}')
        if conflicts:
            raise Conflict(
                f"{'; '.join(conflicts[:10])}. Nothing was changed. Read it, and try again."
            )

    def apply(self, rows: BoardRows, taint: StoredTaint | None) -> Change:
        head = rows.head()
        if head.paused:
            raise WriteBlocked(None)
        self.check_versions(rows)
        throttle = self.throttle if head.throttle is None else head.throttle
        # A clock that was set back must not hold writes up for longer than the throttle.
        if 0 < (early := head.written_at + throttle - rows.now) <= throttle:
            raise WriteBlocked(early)

        rows.sweep()
        floor, request = rows.head().floor, self.request
        removed = [key for key in dict.fromkeys(request.delete) if rows.has(key)]
        change = Change(removed=removed, taint=taint)
        change.removed.extend(() if self.clear is None else rows.keys(self.clear))
        for key, value in request.values.items():
            version = (old.version if (old := rows.get(key)) else floor) + 1
            kept = old.expires_at if old and self.keeps_expiry else None
            expires_at = kept if request.ttl is None else rows.now + request.ttl
            entry = Entry(key, value, version, self.by, rows.now, expires_at, self.priority)
            change.written.append(entry)
        rows.apply(change)
        return change

    def _prevails_over(self, entry: Entry | None) -> bool:
        if self.resolution == "priority":
            return self.priority > (entry.priority if entry else 0)
        return self.resolution == "last_write"
