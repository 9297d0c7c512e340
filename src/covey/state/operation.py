"""A request to the blackboard or to memory. Inside a run, each request is a step."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from covey.execution.tool import Arguments
from covey.types.errors import ConfigError
from covey.types.values import Json, plain_input


@dataclass(frozen=True, slots=True)
class Operation:
    name: str
    """The name that the policy and hooks see, such as `blackboard_write`."""
    arguments: Arguments
    read_only: bool = False
    change: Callable[[Json], Any] | None = None
    """The function of an update, which is code and so is not among the recorded arguments."""
    user: str | None = None
    """Whose memory to use, outside a run. Inside a run, it is always the run's user."""
    by: str | None = None
    """Who writes to a board, outside a run."""

    def plain_arguments(self) -> Arguments:
        try:
            return dict(plain_input(self.arguments))
        except TypeError as error:
            raise ConfigError(f"{self.name}: the value must be JSON: {error}") from None


Operator: TypeAlias = Callable[[Operation], Awaitable[Json]]


def given(**arguments: Any) -> Arguments:
    return {name: value for name, value in arguments.items() if value is not None}
