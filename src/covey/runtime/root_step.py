"""A run's first step: calls its agent, with the history of its conversation."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from covey.agents.citations import with_earlier_citations
from covey.execution.context import call_agent
from covey.execution.frame import Frame
from covey.journal.store import Store
from covey.types import events as ev
from covey.types.conversation import HANDOFFS_NOTE
from covey.types.limits import Retry
from covey.types.messages import Message
from covey.types.outcome import Outcome
from covey.types.task import Task

POLL_SECONDS = 0.05


async def call_root(
    store: Store, is_next_in_session: Callable[[], Awaitable[bool]], top: Frame
) -> Outcome:
    run = top.run
    started, root = run.state.started, run.state.root
    begun = root is not None and root.input is not None
    task = Task.from_json(root.input if root and begun else started.task)
    if started.session is not None:
        while not await run.journal_call(is_next_in_session()):  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
    if not begun and (started.session is not None or started.follows):
        task = replace(task, history=await run.journal_call(_history(store, top)) or task.history)
    if (trial := started.terms.trial) and trial.handoffs:
        top.note(HANDOFFS_NOTE, trial.handoffs)
    origin = started.origin
    outcome = await call_agent(
        top.child(started.agent),
        started.agent,
        task,
        check=False,
        timeout=origin.timeout if origin else None,
        retry=Retry.of(origin.retry, "retry") if origin and origin.retry else None,
    )
    outcome, terms = await with_earlier_citations(outcome, top), run.state.terms
    if outcome.status == "completed" and terms.reject_if and not terms.is_batch_or_evaluation:
        from covey.workflows.reject_if import apply_reject_if

        return apply_reject_if(outcome, terms.reject_if, task, top)
    return outcome


async def _history(store: Store, top: Frame) -> tuple[Message, ...]:
    from covey.agents.history import NOTE, history_until

    started = top.run.state.started
    if started.session is None:
        latest = started.follows if await store.ends(started.follows or "") else None
    else:
        latest, fingerprint = await store.turns_before(top.run.id)
        top.note(NOTE, fingerprint)
    history = await history_until(store, latest)
    if history.unknown_effects:
        top.emit(ev.EffectsInherited(effects=history.unknown_effects))
    top.read_stored(history.taints)
    if history.handoffs:
        top.note(HANDOFFS_NOTE, history.handoffs)
    for message in history.unread_steering:
        if message.id not in top.run.state.steering_ids:
            top.emit(ev.Steered(id=message.id, text=message.text, by=message.by))
    return history.messages
