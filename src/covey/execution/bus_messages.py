"""`ctx.publish` and `ctx.messages`: the messages that a run's agents send each other."""

from typing import TYPE_CHECKING

from covey.execution.tool import Arguments, FunctionStep
from covey.types import bus
from covey.types.errors import ConfigError
from covey.types.events import Published
from covey.types.taint import StoredTaint
from covey.types.values import Json, digest

if TYPE_CHECKING:
    from covey.execution.context import Context


def publish(ctx: "Context", message: bus.Message) -> str:
    if not isinstance(message, bus.Message):
        raise ConfigError(f"{message!r} is not a message. Subclass covey.bus.Message.")
    frame, kind = ctx._frame, type(message).__name__
    try:
        content = bus.exact_content(message)
    except ValueError as error:
        raise ConfigError(f"the fields of {kind} must be JSON, and arrive equal: {error}") from None
    sender, recipient = message.sender or ctx.agent, message.recipient
    hash = frame.run.services.secrets.digest([frame.key, kind, sender, recipient, content])
    key = frame.numbered(f"#{hash}")
    frame.run.publish(
        Published(
            step=frame.key,
            key=key,
            type=kind,
            sender=sender,
            recipient=recipient,
            correlation_id=message.correlation_id or ctx.correlation_id,
            content=content,
            taint=frame.state.taint,
        )
    )
    return bus.message_id(ctx.run, key)


def messages_step(interest: bus.Interest) -> FunctionStep:
    """Reading is a step, so that a resume gets the same messages."""

    async def read(_: Arguments, ctx: "Context") -> Json:
        frame, run = ctx._frame, ctx._frame.run
        run.send_messages()
        tainted = (e for e in run.state.messages.values() if e.taint and interest.among([e]))
        frame.read_stored([StoredTaint(e.taint, f"{run.id}/{e.step}") for e in tainted])
        return interest.among(run.state.messages.values())

    wanted = [interest.recipient, getattr(interest.type, "__name__", interest.type)]
    return FunctionStep(name=f"messages-{digest(wanted, 4)}", invoke=read, read_only=True)
