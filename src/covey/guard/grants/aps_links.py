"""The links of an APS chain: their form, what is signed, and what each may pass on."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Annotated, Any

from pydantic import AliasChoices, Field, PlainValidator, field_validator

from covey.types.errors import ConfigError
from covey.types.grant import ANY_SCOPE
from covey.types.schema import Options

FORMAT = "covey-aps-1"
# In the year 5138. A later time is in milliseconds, and the link would never expire.
MAX_EXPIRY = 10**11

Party = Annotated[str, Field(min_length=1, strict=True)]


def _expiry_time(given: Any) -> int | str | None:
    """Validate an expiry time without normalizing it, since the signature covers it as written."""
    if given is None or (type(given) is int and 0 <= given < MAX_EXPIRY):
        return given
    try:
        if isinstance(given, str) and datetime.fromisoformat(given).tzinfo:
            return given
    except ValueError:
        pass
    raise ValueError("should be whole seconds since 1970, or a time such as 2030-01-31T12:00:00Z")


class Link(Options):
    delegator: Party
    delegatee: Party
    scope: list[str]
    current_depth: int = Field(
        ge=0, strict=True, validation_alias=AliasChoices("current_depth", "currentDepth")
    )
    max_depth: int = Field(
        ge=1, strict=True, validation_alias=AliasChoices("max_depth", "maxDepth")
    )
    expires_at: Annotated[int | str | None, PlainValidator(_expiry_time)] = Field(
        default=None, validation_alias=AliasChoices("expires_at", "expiresAt")
    )
    signature: str = Field(min_length=1, strict=True)

    @field_validator("scope")
    @classmethod
    def _well_formed(cls, scopes: list[str]) -> list[str]:
        for scope in scopes:
            area, _, action = scope.partition(":")
            globbed = "*" in area or ("*" in action and action != ANY_SCOPE)
            if not (area and action) or globbed or scope.split() != [scope]:
                raise ValueError(f'"{scope}" should be written as file:read or file:*')
        return scopes

    @property
    def expiry(self) -> float | None:
        """Seconds since the epoch."""
        if isinstance(self.expires_at, str):
            return datetime.fromisoformat(self.expires_at).timestamp()
        return self.expires_at

    def holds(self, scope: str) -> bool:
        return scope in self.scope or f"{scope.partition(':')[0]}:{ANY_SCOPE}" in self.scope


def links_of(chain: object) -> list[Link]:
    given = [chain] if isinstance(chain, Mapping) else chain
    if not (isinstance(given, list | tuple) and given):
        raise ConfigError("an APS chain should be one link, or a list of links from the root on")
    return [Link.of(link, f"APS link {number}") for number, link in enumerate(given, 1)]


def messages_of(links: Sequence[Link]) -> Iterator[bytes]:
    """The bytes that each delegator signs. Never change the format: signatures depend on it."""
    previous = None
    for link in links:
        terms = [link.delegator, link.delegatee, link.scope, link.current_depth, link.max_depth]
        fields = [FORMAT, *terms, link.expires_at, previous]
        message = json.dumps(fields, separators=(",", ":")).encode()
        previous = hashlib.sha256(message).hexdigest()
        yield message


def broken(links: Sequence[Link], index: int, problem: str) -> ConfigError:
    link = links[index]
    return ConfigError(f"APS link {index + 1}, {link.delegator} to {link.delegatee}: {problem}")


def require_narrowing(links: Sequence[Link]) -> None:
    for index, link in enumerate(links):
        if link.current_depth > link.max_depth:
            problem = f"its depth of {link.current_depth} is past max_depth {link.max_depth}"
            raise broken(links, index, f"{problem}. Delegate from nearer the root.")
    for index, (before, link) in enumerate(pairwise(links), 1):
        if widening := _widening(before, link):
            raise broken(links, index, f"{widening}. Correct the link and sign it again.")


def _widening(before: Link, link: Link) -> str | None:
    if link.delegator != before.delegatee:
        return f"its delegator should be {before.delegatee}, to whom the link before it leads"
    if link.current_depth != before.current_depth + 1:
        return f"its depth should be {before.current_depth + 1}"
    if link.max_depth > before.max_depth:
        return f"max_depth cannot grow past {before.max_depth}"
    if before.expiry is not None and (link.expiry is None or link.expiry > before.expiry):
        return f"it must expire by {before.expires_at}, as the link before it does"
    if more := [scope for scope in link.scope if not before.holds(scope)]:
        return f"{link.delegator} does not hold {', '.join(more)}"
    return None
