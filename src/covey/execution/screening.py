"""What hooks have refused, changed or not yet seen, and so must not be shown or used again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Final, TypeVar

from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.types import events as ev
from covey.types.conversation import HOOK_RESULT_NOTE
from covey.types.passages import Passage, cited_in
from covey.types.values import Json

E = TypeVar("E", bound=ev.Event)

HOOKS_CHANGED_INPUT: Final = "hooks-changed-input"
HOOKS_SET_RESULT: Final = "hooks-set-result"
"""The hooks gave a model's or a tool's step its result or error. The journal lacks the original,
so the note has a digest of the hooks' `code`, and whether the call was `made` at all."""
SHOWN_TASK: Final = "task"
"""A run's note of its prompt and input as the hooks let them through, if that differs."""
REFUSED_MESSAGE: Final = "[A message that was refused.]"
REFUSED_TASK: Final = {"prompt": REFUSED_MESSAGE}


def shown_task(state: RunState) -> Json:
    """The run's task, for titles, pages and the list of a conversation's turns."""
    task = state.started.task
    if (passed := (state.top.notes or {}).get(SHOWN_TASK)) is None:
        # Formats 1 and 2 have no such note, but do have the changes to the first agent's task.
        return (state.root and state.root.changed_input) or task
    return {key: value for key, value in task.items() if key not in ("prompt", "input")} | passed


def result_was_withheld(step: StepState) -> bool:
    """Whether the hooks refused or changed what the step returned."""
    return (step.notes or {}).get(HOOK_RESULT_NOTE) == "withheld"


def shown_value(step: StepState, *, include_unchecked: bool) -> Json:
    """A step's result, unless hooks on a step above refused or changed the answer that it led to.

    Without `include_unchecked`, it is also left out while those hooks have not seen that answer.
    """
    above = [*step.lineage()][1:-1] if step.withheld else []
    if any(
        result_was_withheld(e) or not (include_unchecked or e.status == "completed") for e in above
    ):
        return _without_text(step.value, step.withheld)
    return step.value


def shown_citations(
    step: StepState, result: Json, retrieved: Mapping[str, Passage]
) -> list[Passage]:
    """The passages that a step's result cites. Their words could show what a hook has masked."""
    cited = cited_in(result, retrieved)
    return [replace(e, text="", heading="") for e in cited] if step.hooks_changed_result else cited


def for_streams(event: E) -> E:
    """`event` without a reply that hooks on a step above could still change or refuse."""
    if isinstance(event, ev.StepCompleted) and event.withheld:
        return replace(event, value=_without_text(event.value, event.withheld))
    return event


def _without_text(value: Json, withheld: ev.Withheld) -> Json:
    if withheld == "result":
        return None
    message = {key: value["message"][key] for key in ("role", "calls") if key in value["message"]}
    return value | {"message": message}
