"""Asks a person before a resume, a retry, a redo or a fork contradicts what has been done."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from covey.execution.calls import AgentCall, Call, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.frame import Frame
from covey.execution.protocols import traits_of
from covey.execution.step_state import USER_CODE
from covey.types.errors import Rejected
from covey.types.outcome import Answer, Approval

MAX_STEPS_NAMED = 20


def confirm_retry(call: Call, proceed: Proceed) -> Awaitable[Any]:
    """A step that refunded an order because shipping failed must not then ship it unasked."""
    return _reopening(call, proceed) if frame_of(call.ctx).state.compensations else proceed(call)


async def _reopening(call: Call, proceed: Proceed) -> Any:
    frame = frame_of(call.ctx)
    step = frame.state
    named = ", ".join(step.compensations[:MAX_STEPS_NAMED])
    more = len(step.compensations) - MAX_STEPS_NAMED
    if more > 0:
        named += f" and {more} more"
    answer = await frame.run.waits.ask(
        frame,
        "gate",
        f'After a failure, "{call.name}" ran {named}. Trying the failed work again does not undo '
        "that, and may contradict it. Try again?",
        {"effects": list(step.compensations)},
        occasion=["reopening", step.reopenings],
        needs_person=True,
        risk=call.decision.risk if isinstance(call, ToolCall) else None,
    )
    if not answer.approved:
        frame.refusal = Rejected(f'trying "{call.name}" again after {named} was {answer.verdict}')
        raise frame.refusal
    return await proceed(call)


def reconfirm_approvals(call: Call, proceed: Proceed) -> Awaitable[Any]:
    """In a fork or a redo, ask earlier approvals again before an effect: a yes is valid once.

    Nothing says which approval an effect depends on, so all of them are asked.
    """
    frame = frame_of(call.ctx)
    if frame.run.state.stale_approvals and _may_have_effects(call, frame):
        return _after_renewing(call, proceed)
    return proceed(call)


def _may_have_effects(call: Call, frame: Frame) -> bool:
    if isinstance(call, ToolCall):
        return call.target.has_effects
    assert isinstance(call, AgentCall)
    assert frame.parent is not None
    if frame.state.children:  # The agent began before the fork. Each effect asks for itself.
        return False
    if frame.parent.scope.distributes:  # On a cluster, the agent's effects happen in a child run.
        return True
    # A function agent can act outside any step, so its callers' approvals are asked again first.
    callers = {each.key for each in frame.state.lineage()}
    gates = (key.rpartition("/")[0] for key in frame.run.state.stale_approvals)
    return traits_of(call.target).kind in USER_CODE and not callers.isdisjoint(gates)


async def _after_renewing(call: Call, proceed: Proceed) -> Any:
    frame = frame_of(call.ctx)
    stale = list(frame.run.state.stale_approvals.values())
    answers = await asyncio.gather(*(_ask_again(frame, approval) for approval, *_ in stale))
    for (approval, before, _), answer in zip(stale, answers, strict=True):
        if not answer.approved:
            raise Rejected(f'"{approval.question}" was {answer.verdict}')
        if not answer.repeats(before):
            raise Rejected(
                f'"{approval.question}" got other data than before, and the kept steps have used '
                f"the earlier data. To change the answer, fork from {approval.step}."
            )
    return await proceed(call)


def _ask_again(frame: Frame, approval: Approval) -> Awaitable[Answer]:
    return frame.run.waits.ask(
        frame,
        "gate",
        approval.question,
        approval.data,
        occasion=["again", approval.id],
        tool=approval.tool,
        needs_person=approval.needs_person,
        step=frame.run.state.step(approval.step),
    )
