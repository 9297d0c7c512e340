"""Who the customer is comes from `ctx.user`, which the token sets, so no prompt can change it."""

import asyncio

from pydantic import PositiveInt

import covey


@covey.tool(read_only=True)
def orders(ctx: covey.Context) -> list[dict]:
    """List the customer's orders."""
    return ctx.deps.orders(ctx.user)


async def _needs_review(order: int, ctx: covey.Context) -> bool:
    # This raises for someone else's order, so staff are never asked about one.
    await asyncio.to_thread(ctx.deps.order, ctx.user, order)
    return True


@covey.tool(approval=_needs_review, idempotent=True)
def refund(order: int, cents: PositiveInt, ctx: covey.Context) -> str:
    """Refund all or part of an order, once a member of staff agrees."""
    # The key is the same on every attempt, so a crash just after paying cannot pay twice.
    number = ctx.deps.refund(ctx.user, order, cents, key=ctx.key)
    return f"Paid as refund {number}."
