"""The steps of `ctx.sleep` and `ctx.wait_for`, each with the arguments to record for it."""

import logging
import re
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from covey.execution.frame import Frame
from covey.execution.tool import Arguments, WaitStep
from covey.types.declared import DeclaredType
from covey.types.durations import MAX_LIFETIME, Age, parse_duration
from covey.types.errors import ConfigError, CoveyError
from covey.types.values import Json

if TYPE_CHECKING:
    from covey.execution.context import Context

logger = logging.getLogger("covey")

REFUSED = "refused-signal"
"""The prefix of the note about a signal that its wait could not use."""
_EXPIRED = "expired-"
_SIGNAL_NAME = re.compile(r"\w[\w.:@+=-]{0,199}")


def require_signal_name(name: object) -> None:
    if not isinstance(name, str) or not _SIGNAL_NAME.fullmatch(name):
        raise ConfigError(
            f"{name!r} cannot be a signal's name. Use up to 200 letters, digits and _ . : @ + = -"
        )


def timer_step(
    duration: Age | None, until: datetime | None, now: float
) -> tuple[WaitStep, Arguments]:
    step = WaitStep(name="sleep", invoke=_sleep)
    if (duration is None) == (until is None):
        raise ConfigError("sleep takes either a duration or until=")
    if duration is not None:
        return step, {"seconds": parse_duration(duration, "sleep")}
    if not isinstance(until, datetime) or until.utcoffset() is None:
        raise ConfigError(f"sleep: until should be a datetime with a time zone, not {until}")
    if until.timestamp() > now + MAX_LIFETIME:
        raise ConfigError(f"sleep: {until} is over 31 years away")
    return step, {"until": until.isoformat()}


async def _sleep(arguments: Arguments, ctx: "Context") -> None:
    frame = ctx._frame
    if "until" in arguments:
        until = datetime.fromisoformat(arguments["until"]).timestamp()
    else:
        until = frame.run.clock.now() + arguments["seconds"]
    # Noted, so that the timer does not start over after another step's failure has cancelled it.
    await frame.run.waits.wait(frame, "timer", "sleep", frame.note("until", until))


def signal_step(
    name: str, timeout: Age | None, schema: DeclaredType | None
) -> tuple[WaitStep, Arguments]:
    require_signal_name(name)
    seconds = None if timeout is None else parse_duration(timeout, "wait_for: timeout")
    return WaitStep(name=name, invoke=partial(_wait_for, schema)), {
        "signal": name,
        "timeout": seconds,
    }


async def _wait_for(schema: DeclaredType | None, arguments: Arguments, ctx: "Context") -> Json:
    frame, name, seconds = ctx._frame, arguments["signal"], arguments["timeout"]
    waits, json_schema = frame.run.waits, schema and schema.schema
    # The deadline outlasts a cancellation, as a timer's does, but not its own expiry.
    expiries = sum(each.startswith(_EXPIRED) for each in frame.state.notes or ())
    until = None
    if seconds is not None:
        until = frame.note(f"until-{expiries}", frame.run.clock.now() + seconds)
    while not (answer := await waits.wait(frame, "signal", name, until, json_schema)).expired:
        try:
            return schema.checked(answer.data) if schema else answer.data
        except ValueError as error:  # The signal came early, or only a validator objects to it.
            _refuse(frame, answer.note, f'the signal "{name}" does not match its schema: {error}')
        assert frame.state.wait is not None
        waits.start(frame, "signal", name, frame.state.wait.until, json_schema)
    frame.note(f"{_EXPIRED}{expiries}", True)
    raise CoveyError(f'the signal "{name}" did not come in time', kind="expired")


def _refuse(frame: Frame, id: str, problem: str) -> None:
    problem = frame.run.services.secrets.redact(problem)
    frame.note(f"{REFUSED}-{id}", problem)
    logger.warning("run %s: %s. The run waits for another.", frame.run.id, problem)
