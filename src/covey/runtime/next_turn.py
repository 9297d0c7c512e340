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
    if outcome.status != "completed" or not state.unread_steering or state.terms.trial:
        return None
    if not _is_safe_to_run_again(state):
        then = "It has no session" if started.session is None else "The session's next turn gets it"
        logger.warning(
            "run %s ended before a model read a steering message. %s.", started.run, then
        )
        return None
    return ev.RunStarted(
        run=digest([started.run, started.at], 6),
        seq=1,
        at=now,
        agent=started.agent,
        task={"prompt": "\n\n".join(each.text for each in state.unread_steering.values())},
        terms=replace(state.terms, shared={}),
        user=started.user,
        session=started.session,
        labels=started.labels,
        correlation_id=started.correlation_id,
        has_deps=started.has_deps,
        follows=started.run,
    )


def _is_safe_to_run_again(state: RunState) -> bool:
    """A model sees in its history what it has done. A workflow or a function would do it again."""
    if (root := state.root) is None:
        return False
    had_effects = any(each.may_have_happened for each in root.all_effects)
    if root.kind == "model":  # Unless a function has taken over.
        return not (had_effects and state.handoffs and root.ran_user_code)
    return state.started.session is not None and not had_effects
