"""`handoff_validation`: a result that reports a failure or a low confidence is not accepted."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from covey.execution.frame import Frame
from covey.execution.protocols import Validator
from covey.execution.worktrees import FAILED_VALIDATION, latest_note
from covey.types.errors import Failure, StepError
from covey.types.values import Json, as_text, clip, plain
from covey.workflows.spec import Spec


@dataclass(frozen=True, slots=True)
class UnmergedChanges:
    """The changes of an isolated call whose result failed validation."""

    call_key: str
    diff: str


@dataclass(frozen=True, slots=True)
class ValidationOutcome:
    result: Json
    failure: Failure | None = None
    unmerged: UnmergedChanges | None = None

    @classmethod
    def of_failed_call(cls, caller: Frame, step: str | None) -> Self | None:
        """The invalid result that made this isolated call fail, or None for any other call."""
        state = caller.run.state.step(step or "")
        if not (note := latest_note(state, FAILED_VALIDATION)):
            return None
        failure = Failure(note["kind"], f"{note['message']}, so its changes were not merged")
        return cls(plain(state.value), failure, UnmergedChanges(state.key, note["diff"]))


def validator_of(spec: Spec) -> Validator:
    return partial(_failure_of, threshold=spec.confidence_threshold)


async def validate(
    caller: Frame, call: Callable[..., Awaitable[Json]], validator: Validator | None
) -> ValidationOutcome:
    """Validate the result of `call`, which also gets `validator` to check before a merge."""
    try:
        result = await call(validator=validator)
    except StepError as error:
        if not (invalid := ValidationOutcome.of_failed_call(caller, error.step)):
            raise
        caller.handled(error)
        return invalid
    return ValidationOutcome(result, validator(result) if validator else None)


def _failure_of(result: Json, threshold: float) -> Failure | None:
    """The failure that a result reports itself, by a FAILED status or a low confidence."""
    if not isinstance(result, dict):
        return None
    if isinstance(status := result.get("status"), str) and status.upper() == "FAILED":
        return Failure("validation", f"its status is {status}")
    confidence = result.get("confidence")
    if confidence is None:
        return None
    if type(confidence) not in (int, float) or not 0 <= confidence <= 1:
        problem = f"should be a number from 0 to 1, not {clip(as_text(confidence), 40)}"
        return Failure("low_confidence", f"its confidence {problem}")
    if confidence < threshold:
        return Failure("low_confidence", f"its confidence of {confidence:g} is below {threshold:g}")
    return None
