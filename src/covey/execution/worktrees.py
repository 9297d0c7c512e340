"""What an isolated call records about its worktrees. `covey.snapshots` makes and merges those."""

from typing import TYPE_CHECKING

from covey.types.values import Json

if TYPE_CHECKING:
    from covey.execution.step_state import StepState

IN_WORKTREE = "in-worktree"
# A call's notes, each followed by the worktree's number. A redo gives a call another worktree.
WORKTREE = "worktree-made-"
RESULT = "worktree-result-"
INVALID_RESULT = "worktree-invalid-"
"""The `kind` and the `message` of the failed validation, and the `worktree`'s folder."""


def has_worktree(step: "StepState") -> bool:
    """Whether the step is an isolated call for which a worktree has been made."""
    return f"{WORKTREE}1" in (step.notes or ())


def latest_worktree(step: "StepState") -> int:
    return max(1, sum(name.startswith(WORKTREE) for name in step.notes or ()))


def latest_note(step: "StepState", name: str) -> Json:
    """The note of this name about the step's latest worktree."""
    return (step.notes or {}).get(f"{name}{latest_worktree(step)}")
