"""Finds the recorded step that a call stands for after the code has changed, and stops the run."""

import asyncio
import contextlib
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from covey.core import events as ev
from covey.core.diff import diff
from covey.core.errors import Failure
from covey.core.frame import Frame
from covey.core.record import WRITES_STATE, StepRecord
from covey.core.values import Json, as_text, digest

# A new call waits for other tasks to reach the recorded steps that resemble it: a few turns of
# the event loop, and among steps that ran together, as long as they took before, within these.
LOOP_TURNS = 20
MIN_GRACE, MAX_GRACE = 0.25, 2.0
_GENERATED_NAME = re.compile(r"-[0-9a-f]{8}(#\d+)?$")
_ANY_VALUE = {"value": None}


@dataclass(frozen=True, eq=False)
class NewStep:
    """A call whose key the journal does not hold."""

    action: ev.Action
    name: str
    """The agent, the tool or the step."""
    input: Callable[[], Json]
    named: bool
    function: str = ""
    keeps: bool = False
    """It was made with `on_change="keep"`."""

    @cached_property
    def words(self) -> set[str]:
        return _words(self.input())


async def recorded_counterpart(frame: Frame, new: NewStep) -> Frame:
    """`frame`, or a frame for the recorded step that this call was before the code changed.

    A changed task changes an unnamed step's key, and so does renaming a step. Taking such a call
    for a new one would repeat what the recorded one did.
    """
    parent, step = frame.parent, frame.record
    assert parent is not None
    if step.name or step.children or frame.key in frame.run.record.redone:
        return frame

    if (old := next(_candidates(new, parent), None)) is None:
        return frame
    delay = old.started_at - parent.record.started_at
    seconds = 0 if old.kept or not parent.record.concurrent else min(MIN_GRACE + delay, MAX_GRACE)
    parent.unmatched.append(new)
    try:
        with Frame(frame.run, parent, frame.name):  # An open step, so that the run is not parked.
            await _let_other_tasks_arrive(
                parent, seconds, lambda: not any(_candidates(new, parent))
            )
    finally:
        parent.unmatched.remove(new)
    if (old := _best_candidate(new, parent)) is None:
        return frame
    frame.run.record.discard(step)
    counterpart = parent.reach(old.key.rpartition("/")[2])
    counterpart.new_key = frame.key
    return counterpart


def _candidates(new: NewStep, parent: Frame) -> Iterator[StepRecord]:
    return (old for old in parent.unreached.values() if _resembles(old, new, parent))


def _best_candidate(new: NewStep, parent: Frame) -> StepRecord | None:
    """Changed calls take the recorded steps in order.

    If there are more calls than steps, some calls are new. A step then goes to the call that
    shares the most words with it.
    """
    if not parent.unmatched:
        return next(_candidates(new, parent), None)
    candidates = list(_candidates(new, parent))
    rivals = [e for e in parent.unmatched if candidates and _resembles(candidates[0], e, parent)]
    for old in candidates:
        words = _words(old.input)
        differences = (len(words ^ rival.words) for rival in rivals)
        if len(rivals) < len(candidates) or len(words ^ new.words) <= min(differences):
            return old
    return None


def _words(input: Json) -> set[str]:
    return set(re.findall(r"\w+", as_text(input)))


def _resembles(old: StepRecord, new: NewStep, parent: Frame) -> bool:
    if old.action != new.action or not old.name or not (new.keeps or old.has_consequences):
        return False
    if old.kind == WRITES_STATE:  # A write of another value to the same place.
        return old.name == new.name and old.input | _ANY_VALUE == new.input() | _ANY_VALUE
    was_unnamed = parent.record.is_user_code and _GENERATED_NAME.search(old.key)
    if old.name == new.name and (was_unnamed or not new.named):
        return True
    # Otherwise the step was renamed, if it is still to come and has the same work to do.
    if old.optional or old.state in ("failed", "cancelled"):
        return False
    if parent.record.concurrent:
        if not parent.record.is_user_code:  # A workflow starts its parts as there is room.
            return False
    elif old.first_seq < parent.last_reached_seq:
        return False
    if new.action == "step":
        return bool(old.effect and new.function and old.effect.function == new.function)
    if new.action != "approval" and old.name == new.name:
        return True
    return new.action != "tool" and digest(old.input) == digest(new.input())


async def _let_other_tasks_arrive(
    parent: Frame, seconds: float, arrived: Callable[[], bool]
) -> None:
    for _ in range(LOOP_TURNS):
        await asyncio.sleep(0)
    while seconds > 0 and not (arrived() or parent.grace_is_over):
        left = len(parent.unreached)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await parent.until(lambda: arrived() or parent.grace_is_over)
        if not arrived() and len(parent.unreached) == left:
            parent.grace_is_over = True
            parent.notify()


def is_kept(frame: Frame) -> bool:
    """Whether a step whose input has changed is to go on with what was recorded."""
    record = frame.run.record
    if not frame.record.kept and (frame.keeps or record.keeps_all or frame.key in record.to_keep):
        frame.emit(ev.StepKept())
    return frame.record.kept


async def stop_at_change(frame: Frame, input: Json) -> NoReturn:
    run, step = frame.run, frame.record
    difference = diff(*map(run.host.secrets.mask, (step.input, input)))
    frame.emit(ev.ChangeFound(diff=difference, new_key=frame.new_key))

    def command(flag: str, key: str) -> str:
        return shlex.join(["covey", "resume", run.id, flag, run.host.secrets.redact(key)])

    is_gate = step.action == "approval"
    kept = "the answer that was given" if is_gate else "result" if step.finished else "input"
    choices = [
        f"Go on with {kept if is_gate else f'the recorded {kept}'}: {command('--keep', step.key)}",
        f"{'Ask again' if is_gate else 'Run it again, effects included'}: "
        + command("--redo", step.key),
    ]
    if frame.new_key:
        choices.append(f"If this is another call, run it too: {command('--redo', frame.new_key)}")
    problem = f"step {step.key} was recorded with other input than the code gives it now:"
    lines = [run.host.secrets.redact(problem), difference, *choices, "Or restore the code."]
    await run.halt(frame, Failure("changed", "\n".join(lines)))
