"""A workflow's steps that wait: `sleep`, `sleep_until` and `wait_for`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, Field, model_validator

from covey.execution.context import Context
from covey.execution.wait_steps import require_signal_name, timer_step
from covey.types.declared import DeclaredType
from covey.types.durations import parse_duration
from covey.types.errors import ConfigError
from covey.types.schema import Options
from covey.types.values import Json
from covey.workflows.expression import Template, placeholders

WAIT_KEYS = ("sleep", "sleep_until", "wait_for")
SLEEP = "sleep"


@dataclass(frozen=True, eq=False)
class WaitAction:
    """Takes the place of a step's agent. The step's input is its duration, moment or timeout."""

    key: str
    name: str
    schema: Json = None

    async def wait(self, ctx: Context, step: str, given: Json) -> Json:
        if self.key == "wait_for":
            return await ctx.wait_for(self.name, timeout=given[0], schema=self.schema, name=step)
        if self.key == "sleep":
            return await ctx.sleep(given[0], name=step)
        return await ctx.sleep(until=_moment(given[0]), name=step)


def _moment(given: Json) -> datetime:
    with suppress(ValueError, TypeError):
        return datetime.fromisoformat(given)
    raise ConfigError(f"sleep_until: {given!r} is not a time such as 2027-01-31T09:00:00+01:00")


def _signal_name(name: str) -> str:
    try:
        require_signal_name(name)
    except ConfigError as error:
        raise ValueError(str(error)) from None
    return name


SignalName = Annotated[str, AfterValidator(_signal_name)]


class WaitKeys(Options):
    """A step that waits. It has one of `sleep`, `sleep_until` and `wait_for`."""

    sleep: Template = None
    """How long to wait: seconds, or a duration such as 2d."""
    sleep_until: Template = None
    """The moment to wait for, with its time zone, such as 2027-01-31T09:00:00+01:00."""
    wait_for: SignalName | None = None
    """The name of the signal to wait for. Its data is the step's result."""
    timeout: Template = None
    """How long to wait for the signal: seconds, or a duration such as 3d."""
    data_schema: Json = Field(default=None, validation_alias=AliasChoices("schema"))
    """The JSON Schema that the signal's data must match."""
    name: str = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(getattr(self, key) is not None for key in WAIT_KEYS) != 1:
            raise ValueError(f"should have a value for exactly one of {', '.join(WAIT_KEYS)}")
        if self.wait_for is None and (self.timeout, self.data_schema) != (None, None):
            raise ValueError("only wait_for takes a timeout or a schema")
        try:
            self._check_values()
        except ConfigError as error:
            raise ValueError(str(error)) from None
        return self

    def _check_values(self) -> None:
        if self.data_schema is not None:
            DeclaredType(self.data_schema, "schema")
        for key in ("sleep", "sleep_until", "timeout"):
            if (value := getattr(self, key)) is None or any(placeholders(value)):
                continue
            if key == "sleep_until":
                timer_step(None, moment := _moment(value), moment.timestamp())
            else:
                parse_duration(value, key)

    def step_keys(self) -> Mapping[str, Any]:
        key = next(key for key in WAIT_KEYS if getattr(self, key) is not None)
        action = WaitAction(key, self.wait_for or SLEEP, self.data_schema)
        # In a list, since a step without an input gets the workflow's.
        given = [self.timeout if self.wait_for else getattr(self, key)]
        return {"agent": action, "name": self.name, "input": given}
