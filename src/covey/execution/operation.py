"""A request to the blackboard or to memory. Inside a run each is a step, and is done once."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from covey.execution.tool import Arguments
from covey.types.errors import ConfigError
from covey.types.values import Json, plain_input


@dataclass(frozen=True, slots=True)
class Operation:
    name: str
    """As policy and hooks know it, such as `blackboard_write`."""
    arguments: Arguments
    read_only: bool = False
    change: Callable[[Json], Any] | None = None
    """The function of an update, which is code and so is not among the recorded arguments."""
    user: str | None = None
    """Whose memory, outside a run. It is no argument, and in a run the run's own user counts."""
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
