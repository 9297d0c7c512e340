"""The steps of `ctx.approve`, `sleep`, `wait_for` and `ask`, each with its arguments to record."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from covey.execution.frame import Frame
from covey.execution.screening import REFUSED_MESSAGE
from covey.execution.tool import ApprovalStep, Arguments, WaitStep
from covey.types.conversation import RESERVED_PREFIX, SCREENED_NOTE, TRIGGER
from covey.types.declared import DeclaredType
from covey.types.durations import MAX_LIFETIME, Age, parse_duration
from covey.types.errors import ConfigError, CoveyError, Rejected
from covey.types.outcome import Answer, Question, Wait
from covey.types.taint import WEBHOOK
from covey.types.task import Task
from covey.types.values import Json, as_text, decode_exact, plain_input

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
    if name.startswith(RESERVED_PREFIX):
        raise ConfigError(f"signals whose names start with {RESERVED_PREFIX} are covey's own")


def approval_step(
    question: str, data: object, expires_in: float | None, *, needs_person: bool, tool: str | None
) -> tuple[ApprovalStep, Arguments]:
    async def ask(arguments: Arguments, ctx: "Context") -> Answer:
        frame = ctx._frame
        if frame.state.answers:
            return await frame.run.waits.recorded_answer(frame)
        return await frame.run.waits.ask(
            frame,
            "gate",
            arguments["question"],
            arguments["data"],
            # A question that was reworded before its answer gets a new id, so that nobody answers
            # the new words after reading the old ones.
            occasion=frame.state.digest if frame.state.revised else None,
            tool=tool,
            expires_in=expires_in,
            needs_person=needs_person,
        )

    try:
        given = plain_input({"question": question, "data": data})
    except TypeError as error:
        raise ConfigError(f"the data of an approval must be JSON: {error}") from None
    return ApprovalStep(name="approve", invoke=ask, expires_in=expires_in), given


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
    await frame.run.waits.wait(frame, Wait("", "timer", "", "sleep", frame.note("until", until)))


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
    frame, name = ctx._frame, arguments["signal"]
    waits, json_schema = frame.run.waits, schema and schema.schema
    wait = Wait("", "signal", "", name, _deadline(frame, arguments["timeout"]))
    while not (answer := await waits.wait(frame, wait, json_schema)).expired:
        if answer.by and answer.by.startswith(TRIGGER):
            frame.read_source(WEBHOOK, answer.by.removeprefix(TRIGGER))
        try:
            return schema.checked(answer.data) if schema else answer.data
        except ValueError as error:  # The signal came early, or only a validator objects to it.
            _refuse(frame, answer.note, f'the signal "{name}" does not match its schema: {error}')
        waits.start(frame, wait, json_schema)
    raise _expired(frame, f'the signal "{name}" did not come in time')


def question_step(
    question: str, options: Sequence[str], timeout: Age | None, schema: DeclaredType | None
) -> tuple[WaitStep, Arguments]:
    """Without a schema, the step's result is the user's message as a task, with its files."""
    texts = [question, *options] if isinstance(options, list | tuple) else [None]
    if not all(isinstance(each, str) and each.strip() for each in texts):
        raise ConfigError("ask takes a question, and a list of options, all of them text")
    seconds = None if timeout is None else parse_duration(timeout, "ask: timeout")
    step = WaitStep(name="ask", invoke=partial(_ask, schema, seconds))
    return step, {"question": question, "options": list(options)}


async def _ask(
    schema: DeclaredType | None, seconds: float | None, arguments: Arguments, ctx: "Context"
) -> Json:
    frame, secrets = ctx._frame, ctx._frame.run.services.secrets
    text, *options = map(secrets.redact, (arguments["question"], *arguments["options"]))
    question = Question(text, tuple(options), schema and schema.schema)
    wait = Wait("", "question", "", "ask", _deadline(frame, seconds), question)
    while not (answer := await frame.run.waits.wait(frame, wait)).expired:
        try:
            message = await _screened(frame, answer)
            return _read_as(schema, message) if schema else message
        except (ValueError, Rejected) as error:
            again = replace(question, problem=secrets.redact(str(error)))
        frame.run.waits.start(frame, replace(wait, question=again))
    raise _expired(frame, "the user did not answer in time")


async def _screened(frame: Frame, answer: Answer) -> Json:
    given, note = Task.from_json(answer.data), SCREENED_NOTE + answer.note
    try:
        message = await frame.screen_message(given.copy())
    except Rejected:
        frame.note(note, REFUSED_MESSAGE)
        raise
    if message == given:
        return answer.data
    frame.note(note, text_of(message.to_json()))
    return message.to_json()


def text_of(message: Json) -> str:
    """The words of a user's message, which is given as a task."""
    parts = (message.get("prompt"), as_text(message["input"]) if "input" in message else "")
    return "\n\n".join(filter(None, parts))


def _read_as(schema: DeclaredType, message: Json) -> Json:
    """A form sends data, and a person types words or JSON. An object of one field takes either."""
    values = [message["input"]] if "input" in message else [message.get("prompt", "").strip()]
    if "input" not in message:
        with suppress(ValueError):
            values.append(decode_exact(values[0]))
    if len(fields := schema.schema.get("properties", ())) == 1:
        values += [dict.fromkeys(fields, each) for each in values if not isinstance(each, dict)]
    for value in values[:-1]:
        with suppress(ValueError):
            return schema.checked(value)
    return schema.checked(values[-1])


def _deadline(frame: Frame, seconds: float | None) -> float | None:
    """The deadline outlasts a cancellation, as a timer's does, but not its own expiry."""
    if seconds is None:
        return None
    return float(frame.note(f"until-{_expiries(frame)}", frame.run.clock.now() + seconds))


def _expired(frame: Frame, message: str) -> CoveyError:
    frame.note(f"{_EXPIRED}{_expiries(frame)}", True)
    return CoveyError(message, kind="expired")


def _expiries(frame: Frame) -> int:
    return sum(each.startswith(_EXPIRED) for each in frame.state.notes or ())


def _refuse(frame: Frame, id: str, problem: str) -> None:
    problem = frame.run.services.secrets.redact(problem)
    frame.note(f"{REFUSED}-{id}", problem)
    logger.warning("run %s: %s. The run waits for another.", frame.run.id, problem)
