"""The `blackboards` section of `covey.yaml`, and each agent's access to a board."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Literal, TypeAlias, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from covey.guard.decisions import Refusal
from covey.types.schema import Options

T = TypeVar("T")

OWN = "run"
"""Stands for each run's own board in the settings."""
Resolution: TypeAlias = Literal["first_commit", "priority", "last_write"]
Priority = Annotated[int, Field(strict=True)]
Throttle = Annotated[float, Field(ge=0, strict=True)]


def board_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise ValueError("a blackboard's name should be up to 100 letters, digits and _ . -")
    return name


def _prefix(written: str) -> str:
    if "*" in (prefix := written.removesuffix("*")):
        raise ValueError('should be the start of a key, such as "notes:", or "*" for all')
    return prefix


Prefixes = Annotated[
    list[Annotated[str, AfterValidator(_prefix)]],
    BeforeValidator(
        lambda given: [given] if isinstance(given, str) else given,
        json_schema_input_type=str | list[str],
    ),
]


class Namespaces(Options):
    """The key prefixes that an agent may use."""

    read: Prefixes = Field(default_factory=list)
    """Prefixes of the keys that the agent may read."""
    write: Prefixes = Field(default_factory=list)
    """Prefixes of the keys that the agent may write and read."""


class BoardSettings(Options):
    """In `priorities` and `access`, an exact agent name wins, and then the first matching glob."""

    conflicts: Resolution = "first_commit"
    """Which commit wins when two proposals change the same key."""
    priorities: dict[str, Priority] = Field(default_factory=dict)
    """Each agent's priority, for `conflicts: priority`. The default priority is 0."""
    access: dict[str, Namespaces] | None = None
    """The keys that each agent may use. An agent that is not listed may use none.

    Without this setting, every agent may use every key.
    """
    throttle: Throttle = 0
    """The minimum number of seconds between writes."""

    def priority_of(self, agent: str | None) -> int:
        return 0 if agent is None else _for_agent(self.priorities, agent, 0)

    def access_of(self, agent: str, delegated: Sequence[str] | None) -> "Access":
        """`delegated` are the namespaces of the agent's APS chain, if it has one."""
        everything = Namespaces(write=[""])
        own = everything if self.access is None else _for_agent(self.access, agent, Namespaces())
        return Access(agent, [*own.read, *own.write], own.write, delegated)


Boards = dict[Annotated[str, AfterValidator(board_name)], BoardSettings]


@dataclass(frozen=True, slots=True)
class Access:
    agent: str | None = None
    readable: Sequence[str] = ("",)
    writable: Sequence[str] = ("",)
    delegated: Sequence[str] | None = None

    def may_read(self, key: str) -> bool:
        return _under(key, self.readable) and _under(key, self.delegated)

    def require(self, verb: Literal["read", "write"], *keys: str) -> None:
        """A prefix stands for all the keys that start with it."""
        own = self.readable if verb == "read" else self.writable
        for key in keys:
            for prefixes, rule in ((own, "blackboard access"), (self.delegated, "aps")):
                if not _under(key, prefixes):
                    what = f'"{key}"' if key else "the whole blackboard"
                    starts = ", ".join(f'"{each}"' for each in prefixes or ())
                    allowed = f"keys that start with {starts}" if starts else "no key"
                    message = f"{self.agent} may not {verb} {what}. It may {verb} {allowed}."
                    raise Refusal(message, rule)


def _under(key: str, prefixes: Sequence[str] | None) -> bool:
    return prefixes is None or key.startswith(tuple(prefixes))


def _for_agent(table: Mapping[str, T], agent: str, default: T) -> T:
    matching = (value for pattern, value in table.items() if fnmatchcase(agent, pattern))
    return table.get(agent, next(matching, default))
