"""Who may keep and redo steps, and whether a resume repeats one that has taken effect."""

from collections.abc import Sequence
from itertools import takewhile

from covey.execution.run_state import RunState
from covey.runtime.amendments import Amendments
from covey.runtime.commands import Resume
from covey.server.access import Caller
from covey.types import events as ev
from covey.types.errors import Taken


def require_roles(caller: Caller, state: RunState, wanted: Amendments) -> None:
    if wanted.redo:
        caller.require("approve", "to run a step again")
    if keeps_an_approval(state, wanted):
        caller.require("approve", "to keep a yes for a question that has changed")


def keeps_an_approval(state: RunState, wanted: Amendments) -> bool:
    """Whether an approval would be kept. `keep_all` also covers changes not yet reached."""
    gates = state.given_approvals | state.stale_approvals
    return any(wanted.keep_all or _is_named(key, wanted.keep) for key in gates)


def require_first_redo(state: RunState, wanted: Amendments) -> None:
    """Refuse to redo a step twice. Without `last_event`, the request may be a duplicate."""
    for key in state.redone:
        if _is_named(key, wanted.redo):
            raise Taken(
                f"step {key} has been redone already. To redo it once more, send the run's "
                "last_event with the request."
            )


def was_applied(command: Resume, later: Sequence[ev.Event]) -> bool:
    """Whether `later` starts with the events that this command would write."""
    resumed, *rest = later
    if not isinstance(resumed, ev.RunResumed):
        return False
    amending = takewhile(
        lambda each: isinstance(each, ev.ApprovalWithdrawn | ev.WaitWithdrawn | ev.StepReset), rest
    )
    redone = tuple(each.step for each in amending if isinstance(each, ev.StepReset))
    return (
        resumed.by == command.by
        and resumed.terms.amended(command.terms) == resumed.terms
        and Amendments(resumed.keep, resumed.keep_all, redone) == command.amendments
    )


def _is_named(key: str, names: Sequence[str]) -> bool:
    return any(f"/{key}".endswith(f"/{name}") for name in names)
