"""The blackboard's API. `operations.py` executes its requests."""

import builtins
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from covey.execution.tool import Arguments
from covey.journal.boards import Entry
from covey.state.operation import Operation, Operator, given
from covey.types.errors import ConfigError
from covey.types.values import Json

BAD_THROTTLE = "a throttle should be a number of seconds, or 0 for none"


@dataclass(frozen=True, slots=True)
class Proposal:
    """Changes that are not made yet, and the versions that they expect. Version 0 means absent."""

    values: Mapping[str, Json] = field(default_factory=dict)
    delete: tuple[str, ...] = ()
    versions: Mapping[str, int] = field(default_factory=dict)
    ttl: float | None = None
    priority: int | None = None


@dataclass(frozen=True, slots=True)
class Controls:
    paused: bool = False
    throttle: float = 0
    """The least time between two writes, in seconds."""


class Blackboard:
    """Versioned JSON values by key, which agents and processes share."""

    def __init__(self, operate: Operator, name: str | None = None) -> None:
        self._operate = operate
        self._name = name

    def shared(self, name: str) -> "Blackboard":
        """The board of this name, which every run on the journal shares."""
        if not isinstance(name, str):
            raise ConfigError(f"a blackboard's name should be text, not {name!r}")
        return Blackboard(self._operate, name)

    async def get(self, key: str, default: Any = None) -> Json:
        """Return the key's value, or `default`."""
        entry = await self.read(key)
        return default if entry is None else entry.value

    async def read(self, key: str) -> Entry | None:
        """Return the key's entry, with its value and version, or None."""
        found = await self._read("read", {"key": key})
        return found and Entry(**found)

    async def list(self, prefix: str = "") -> builtins.list[Entry]:
        """The entries in the order of their keys, without those that this agent may not read."""
        return [Entry(**each) for each in await self._read("list", {"prefix": prefix})]

    async def wait(self, key: str, *, after: int = 0, timeout: float | None = None) -> Entry:
        """Wait until the key has a version above `after`, and return its entry."""
        arguments = {"key": key, "after": after, **given(timeout=timeout)}
        return Entry(**await self._read("wait", arguments))

    async def write(
        self, key: str, value: object, *, ttl: float | None = None, if_version: int | None = None
    ) -> int:
        """Write a key, and return its new version.

        Raises `Conflict` if the key is not at `if_version`.
        """
        options = given(ttl=ttl, if_version=if_version)
        version: int = await self._request("write", {"key": key, "value": value, **options})
        return version

    async def delete(self, key: str, *, if_version: int | None = None) -> bool:
        """Delete a key, and return whether the key existed."""
        return bool(await self._request("delete", {"key": key, **given(if_version=if_version)}))

    async def clear(self, prefix: str = "") -> int:
        """Delete the keys that start with `prefix`, and return how many there were."""
        count: int = await self._request("clear", {"prefix": prefix})
        return count

    async def update(
        self,
        key: str,
        change: Callable[[Json], Any],
        *,
        default: object = None,
        ttl: float | None = None,
        name: str | None = None,
    ) -> Json:
        """Write and return `change(value)`, calling it again whenever another write came first.

        The journal cannot tell one function from another. So a step's concurrent updates of one key
        each need a `name`, or a resume could confuse their results.
        """
        if not callable(change):
            raise ConfigError(f"update takes a function of the old value, not {change!r}")
        arguments = given(board=self._name, default=default, ttl=ttl, name=name) | {"key": key}
        return await self._operate(Operation("blackboard_update", arguments, change=change))

    async def propose(
        self,
        values: Mapping[str, object] | None = None,
        *,
        delete: Iterable[str] = (),
        versions: Mapping[str, int] | None = None,
        ttl: float | None = None,
        priority: int | None = None,
    ) -> Proposal:
        """Prepare changes for `commit`. A key not in `versions` expects its current version."""
        delete = (delete,) if isinstance(delete, str) else tuple(delete)
        wanted = given(values=values, delete=delete, versions=versions, ttl=ttl, priority=priority)
        found = await self._read("propose", wanted)
        return Proposal(**found | {"delete": tuple(found["delete"])})

    async def validate(self, proposal: Proposal) -> bool:
        """Whether a commit would succeed right now."""
        return bool(await self._read("validate", _arguments(proposal)))

    async def commit(self, proposal: Proposal) -> dict[str, int]:
        """Make all the changes and return the new versions, or make none and raise `Conflict`."""
        return dict(await self._request("commit", _arguments(proposal)))

    async def pause(self) -> None:
        """Make writes wait, in every process, until `resume`. Reads go on."""
        await self._request("control", {"paused": True})

    async def resume(self) -> None:
        """Let writes continue after `pause`."""
        await self._request("control", {"paused": False})

    async def throttle(self, seconds: float) -> None:
        """Keep writes this far apart, in every process. 0 ends that."""
        # Such a number has no JSON form.
        if isinstance(seconds, float) and not math.isfinite(seconds):
            raise ConfigError(BAD_THROTTLE)
        await self._request("control", {"throttle": seconds})

    async def controls(self) -> Controls:
        """Return whether the board is `paused`, and its `throttle`."""
        return Controls(**await self._read("controls", {}))

    async def _read(self, verb: str, arguments: Arguments) -> Json:
        return await self._request(verb, arguments, read_only=True)

    async def _request(self, verb: str, arguments: Arguments, *, read_only: bool = False) -> Json:
        arguments = given(board=self._name) | arguments
        return await self._operate(Operation(f"blackboard_{verb}", arguments, read_only))


def _arguments(proposal: Proposal) -> Arguments:
    if not isinstance(proposal, Proposal):
        raise ConfigError(
            f"{proposal!r} is not a proposal. Make one with: await board.propose(...)"
        )
    return given(**asdict(proposal))
