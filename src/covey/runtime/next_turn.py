"""The turn that answers steering messages which came too late for their run's model."""

import logging
from dataclasses import replace

from covey.execution.run_state import RunState
from covey.types import events as ev
from covey.types.outcome import Outcome
from covey.types.values import digest

logger = logging.getLogger("covey")


def next_turn(state: RunState, outcome: Outcome, now: float) -> ev.RunStarted | None:
    """Its first event. A run that can still be resumed keeps the messages for its own model."""
    started = state.started
    if outcome.status != "completed" or not state.unread_steering:
        return None
    # Outside a conversation, a second run of a workflow or a function would repeat its effects.
    if started.session is None and not (state.root and state.root.kind == "model"):
        logger.warning("run %s has ended, and no model was given its steering message", started.run)
        return None
    return ev.RunStarted(
        run=digest([started.run, started.at], 6),
        seq=1,
        at=now,
        agent=started.agent,
        task={"prompt": "\n\n".join(state.unread_steering.values())},
        terms=replace(state.terms, shared={}),
        user=started.user,
        session=started.session,
        labels=started.labels,
        correlation_id=started.correlation_id,
        has_deps=started.has_deps,
        follows=started.run,
    )
