"""APS delegation chains: who has passed which scopes on to an agent, and how far it is trusted."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from covey.types.grant import ANY_SCOPE
from covey.types.schema import Options, invalid
from covey.types.values import Json

if TYPE_CHECKING:
    from covey.guard.grants.aps_links import Link

LOCAL = "local"

Share = Annotated[float, Field(ge=0, le=1, strict=True)]
Verify: TypeAlias = Callable[[dict[str, Json], bytes], object]
"""Receives a link and the bytes that its delegator signed. Only `True` accepts the link."""


def _public_key(key: str) -> str:
    from covey.guard.grants.aps_keys import key_bytes

    key_bytes(key)
    return key


def _verifier(given: Any) -> Any:
    named = isinstance(given, str) and re.fullmatch(r"[\w.]+:[\w.]+|[^\s:]+\.[^\s:]+", given)
    if given == LOCAL or named or callable(given):
        return given
    raise ValueError("should be local, an MCP tool as server.tool, or module:function")


def _chain(given: Any) -> Any:
    # The contents are checked later, so that an invalid chain affects only its own agent.
    if given and isinstance(given, str | dict | list):
        return given
    raise ValueError("should be the path of a JSON or YAML file, a link, or a list of links")


ScopeName = Annotated[str, Field(pattern=r"^[^\s:*]+(:[^\s*]+)?$")]
Chain = Annotated[
    Json, PlainValidator(_chain, json_schema_input_type=str | dict[str, Any] | list[Any])
]


class ScopeMapping(Options):
    resources: list[Annotated[str, Field(pattern=r"^[^\s:*]+(:[^\s:]+)?$")]] = []  # noqa: RUF012
    """Each as NAME, which takes the action of the APS scope as its scope, or as NAME:scope."""
    namespaces: list[str] | None = None
    """Prefixes of blackboard keys. By default the scope's area, such as `file:`."""


_DEFAULT_RESOURCES = {"file": ["FILE_SYSTEM"], "net": ["NETWORK"]}


@dataclass(frozen=True, slots=True)
class Delegation:
    """What a verified chain gives its last agent."""

    agent: str
    trust: float
    scopes: tuple[str, ...]
    resources: tuple[str, ...]
    namespaces: tuple[str, ...]
    expires_at: float | None = None
    access: tuple[tuple[str, str], ...] = ()
    """The (resource, scope) pairs that may be granted."""
    problem: str | None = None
    """Why a chain in the settings was not accepted. Such a delegation gives nothing."""

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()

    def covers(self, resource: str, scope: str) -> bool:
        return (resource, scope) in self.access or (resource, ANY_SCOPE) in self.access


class ApsSettings(Options):
    base_trust: Share = 0.8
    """The trust at depth 0."""
    depth_decay: Share = 0.4
    """The share of `base_trust` that is lost at a chain's greatest depth."""
    verify: Annotated[str | Verify, PlainValidator(_verifier, json_schema_input_type=str)] = LOCAL
    """What checks signatures: `local`, an MCP tool as `server.tool`, or `module:function`."""
    keys: dict[str, Annotated[str, AfterValidator(_public_key)]] = Field(default_factory=dict)
    """Ed25519 public keys in base64, by delegator."""
    roots: list[str] = []  # noqa: RUF012
    """The delegators that may start a chain."""
    scopes: dict[ScopeName, ScopeMapping] = Field(default_factory=dict)
    """What a scope such as `file:read`, or a whole area such as `file`, gives."""
    chains: dict[str, Chain] = Field(default_factory=dict)
    """By agent: the file that holds its chain, or the chain itself."""

    @model_validator(mode="after")
    def _roots_have_keys(self) -> Self:
        if self.verify == LOCAL and (keyless := [r for r in self.roots if r not in self.keys]):
            raise invalid([(("roots",), f"{keyless[0]} has no public key. Add it under keys.")])
        return self

    def delegation(self, link: "Link") -> Delegation:
        """What the last link of a verified chain gives."""
        access: list[tuple[str, str]] = []
        namespaces: list[str] = []
        for scope in link.scope:
            area, _, wanted = scope.partition(":")
            for action, mapping in self._mappings(area, wanted):
                named = (each.partition(":") for each in mapping.resources)
                access += [(resource, own or action) for resource, _, own in named]
                namespaces += [f"{area}:"] if mapping.namespaces is None else mapping.namespaces
        trust = self.base_trust * (1 - link.current_depth / link.max_depth * self.depth_decay)
        return Delegation(
            agent=link.delegatee,
            trust=round(trust, 3),
            scopes=tuple(link.scope),
            resources=tuple(dict.fromkeys(resource for resource, _ in access)),
            namespaces=tuple(dict.fromkeys(namespaces)),
            expires_at=link.expiry,
            access=tuple(dict.fromkeys(access)),
        )

    def _mappings(self, area: str, action: str) -> Iterator[tuple[str, ScopeMapping]]:
        whole = self.scopes.get(area) or ScopeMapping(resources=_DEFAULT_RESOURCES.get(area, []))
        yield action, self.scopes.get(f"{area}:{action}", whole)
        # `file:*` can delegate any `file:` scope, so it must give all that those scopes give.
        for scope, mapping in self.scopes.items() if action == ANY_SCOPE else ():
            if scope.startswith(f"{area}:"):
                yield scope.partition(":")[2], mapping
