"""Reserves budget before each model attempt, and records the attempt's real usage."""

from collections.abc import Awaitable
from dataclasses import replace

from covey.execution.budgets import Reservation
from covey.execution.calls import Call, ModelCall, Proceed
from covey.execution.context import frame_of
from covey.execution.protocols import Model
from covey.types.errors import ConfigError
from covey.types.events import Reserved, Spent
from covey.types.messages import Reply
from covey.types.usage import NOTHING, Usage

# Under a budget every call needs an output cap, even if nobody has set one.
DEFAULT_OUTPUT = 8192


def require_price(model: Model) -> None:
    if model.price is None:
        provider, _, name = model.name.partition("/")
        raise ConfigError(
            f"a budget in dollars needs a price for {model.name}, and none is known. Set input_usd "
            f'and output_usd under providers.{provider}.models."{name}" (or on a ScriptedModel), '
            "or cap tokens instead."
        )


def budget(call: Call, proceed: Proceed) -> Awaitable[Reply]:
    assert isinstance(call, ModelCall)
    frame = frame_of(call.ctx)
    model = frame.run.services.model(call.request.model)
    return (_reserving if frame.run.budget_store.scopes_of(frame) else _attempt)(
        call, proceed, model
    )


async def _reserving(call: ModelCall, proceed: Proceed, model: Model) -> Reply:
    frame, request = frame_of(call.ctx), call.request
    if any(scope.budget.usd is not None for scope in frame.run.budget_store.scopes_of(frame)):
        require_price(model)
    thinking = request.thinking if isinstance(request.thinking, int) else 0
    wanted = request.max_output or (model.max_output or DEFAULT_OUTPUT) + thinking
    estimate, price = request.tokens, model.price
    for tool in request.provider_tools:
        estimate += tool.max_tokens
        price = price and replace(price, max_fees=price.max_fees + tool.max_usd)
    run, reservation = frame.run, Reservation(estimate, wanted, price)
    reply = None
    async with run.budget_store.reserved(frame, reservation) as (cap, tightest):
        if not run.suspending:
            cost = reservation.price.worst(reservation.estimate, cap) if reservation.price else None
            frame.emit(Reserved(usage=Usage(reservation.estimate, cap, cost_usd=cost)))
            call = call.replace(request=replace(request, max_output=cap))
            reply = await _attempt(call, proceed, model, lowered_to=cap if cap < wanted else None)
    if reply is None:
        await run.block_forever(frame)
    if cap < wanted and reply.stop == "length":
        # The budget cut the answer short. With a higher budget, a resume makes this call again.
        assert frame.parent is not None
        frame.parent.partial = frame.visible_partial(reply.message.text) or frame.parent.partial
        await run.budget_store.suspend(frame, tightest)
    return reply


async def _attempt(
    call: ModelCall, proceed: Proceed, model: Model, lowered_to: int | None = None
) -> Reply:
    frame, reported, response_model = frame_of(call.ctx), [NOTHING], ""
    try:
        reply: Reply = await proceed(ModelCall(call.ctx, call.request, on_usage=reported.append))
        if not reply.usage.tokens:  # The server reported no usage, so estimate it.
            guess = Usage(call.request.tokens, reply.message.tokens, cost_usd=reply.usage.cost_usd)
            reply = replace(reply, usage=guess)
        reported.append(reply.usage)
        response_model = reply.model
        return reply
    finally:
        usage = reported[-1]
        if usage.tokens and model.price:
            usage = model.price.charge(usage)
        spent = Spent(
            model=model.name, usage=usage, max_output=lowered_to, response_model=response_model
        )
        frame.run.budget_store.spend(frame, spent)
