"""What steps record about worktrees, which `covey.snapshots` makes and merges."""

from typing import TYPE_CHECKING

from covey.types.values import Json

if TYPE_CHECKING:
    from covey.execution.step_state import StepState

IN_WORKTREE = "in-worktree"
"""The note on a step that changed files only in a worktree."""
MERGE_OF = "merge-of"
"""The note on a step that merges an accepted result's worktree: the isolated call's key."""

# The prefixes of an isolated call's notes. The worktree's number follows, since a redo gives the
# call another worktree.
CREATED = "worktree-made-"
RESULT = "worktree-result-"
FAILED_VALIDATION = "worktree-invalid-"
"""The failure's `kind` and `message`, and the `diff` of the changes that were not merged."""


def has_worktree(step: "StepState") -> bool:
    """Whether the step is an isolated call for which a worktree has been made."""
    return f"{CREATED}1" in (step.notes or ())


def latest_number(step: "StepState") -> int:
    """The number of the call's latest worktree, or of its first if none has been made yet."""
    return max(1, sum(name.startswith(CREATED) for name in step.notes or ()))


def latest_note(step: "StepState", prefix: str) -> Json:
    """The note with this prefix about the call's latest worktree, or None."""
    return (step.notes or {}).get(f"{prefix}{latest_number(step)}")
