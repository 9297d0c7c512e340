"""What a run knows about its effects, and which earlier ones a new call could repeat."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from covey.execution.worktrees import has_worktree
from covey.types.effects import Effect
from covey.types.values import Json, digest

if TYPE_CHECKING:
    from covey.execution.run_state import RunState
    from covey.execution.step_state import StepState

_NO_ARGUMENTS = (digest({}), digest({"args": []}))


@dataclass(frozen=True, slots=True)
class NewEffect:
    """A call with effects that is about to start."""

    step: "StepState"
    name: str
    digests: tuple[str, ...]
    """Two hashes of the arguments: masked, like a step's input, and unmasked, like a hook's change.
    """
    arguments_equal: Callable[[Json], bool]
    """Whether these arguments mean the same to the tool as the call's own."""
    safe_to_repeat: bool
    """The call is harmless after an equal call that is known to have finished."""

    def equals(self, earlier: Effect) -> bool:
        if earlier.name != self.name:
            return False
        if earlier.digest in self.digests:
            return True
        return earlier.arguments is not None and self.arguments_equal(earlier.arguments)

    def serves_same_task(self, earlier: Effect) -> bool:
        """Equal calls are different work if they are made for different inputs.

        A call without arguments takes what it needs from its agent, so the prompt counts too.
        """
        ours, theirs = self.step.task_digest(), earlier.task
        if ours is None or theirs is None:
            return True
        if ours.input and theirs.input and ours.input != theirs.input:
            return False
        return self.digests[0] not in _NO_ARGUMENTS or ours.prompt == theirs.prompt


def repeated_by(new: NewEffect, state: "RunState", skipped: Iterable["StepState"]) -> list[Effect]:
    """The earlier effects that `new` could repeat.

    `skipped` are the steps that the code made in an earlier execution, but not in this one.
    """
    found = [*_among_unsettled(new, state.unsettled.values()), *_in_abandoned_steps(new)]
    found += filter(new.equals, state.inherited_effects)
    if not new.safe_to_repeat:
        found += [
            effect
            for step in skipped
            for effect in step.all_effects
            if new.equals(effect) and new.serves_same_task(effect)
        ]
    return [
        effect
        for effect in {each.step: each for each in found if not each.superseded}.values()
        if effect.may_have_happened and effect.on_interrupt != "retry"
    ]


def _among_unsettled(new: NewEffect, unsettled: Iterable["StepState"]) -> Iterator[Effect]:
    for step in unsettled:
        effect = step.effect
        assert effect is not None
        equal = new.equals(effect) and (step.action == "tool" or new.serves_same_task(effect))
        # Nobody has been asked about an effect that its own caller cancelled. The caller's next
        # effect may be another way of doing the same thing.
        asked = step.asking or effect.acknowledged
        unreviewed = step.status == "cancelled" and effect.on_interrupt == "ask" and not asked
        if equal or (unreviewed and _follows(new.step, step)):
            yield effect


def _follows(step: "StepState", earlier: "StepState") -> bool:
    """Whether their nearest common caller began the branch with `step` after `earlier` ended."""
    for branch in step.lineage():
        if branch.parent and earlier.key.startswith(f"{branch.parent.key}/"):
            return branch.first_seq > earlier.last_seq
    return False


def _in_abandoned_steps(new: NewEffect) -> Iterator[Effect]:
    for branch, old in _abandoned_before(new.step):
        is_fallback = _replaces(branch, old)
        is_unmerged = has_worktree(old) and old.status != "completed"
        for effect in old.all_effects:
            if is_unmerged and effect.name in ("write", "edit"):  # It reached only a copy.
                continue
            unseen = effect.state == "unknown" or effect.late
            equal = new.equals(effect) and not new.safe_to_repeat
            if (unseen or equal) if is_fallback else (equal and new.serves_same_task(effect)):
                yield effect


def is_in_fallback(step: "StepState") -> bool:
    """Whether a workflow runs `step`, or an ancestor, as the fallback of a step with effects."""
    return any(_replaces(branch, old) for branch, old in _abandoned_before(step))


def _abandoned_before(step: "StepState") -> Iterator[tuple["StepState", "StepState"]]:
    """Pairs `step` and each ancestor with each sibling that was abandoned before it began."""
    for branch in step.lineage():
        for old in branch.parent.abandoned if branch.parent else ():
            abandoned = old.status in ("failed", "cancelled") or old.replacement_prefix
            if abandoned and old.last_seq < branch.first_seq:
                yield branch, old


def _replaces(step: "StepState", old: "StepState") -> bool:
    return bool(old.replacement_prefix) and step.key.startswith(old.replacement_prefix)
