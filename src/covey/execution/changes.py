"""After a code change, matches a new call with the recorded step that it replaces."""

import asyncio
import contextlib
import json
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NoReturn, get_args

from covey.execution.frame import Frame
from covey.execution.step_state import WRITES_STATE, StepState
from covey.execution.tool import OnChange
from covey.types import events as ev
from covey.types.diff import diff
from covey.types.errors import ConfigError, Failure, unknown
from covey.types.secrets import MARK, MAX_WORD_LENGTH, MIN_LENGTH, Secrets
from covey.types.values import Json, as_text, digest

# Before it is matched, a new call lets other tasks claim their own recorded steps. It waits a few
# turns of the event loop. If steps ran together, it also waits for as many seconds as the recorded
# step took to begin, between these bounds.
LOOP_TURNS = 20
MIN_GRACE, MAX_GRACE = 0.25, 2.0
# A call is compared with the recorded steps that are within this many places of its own.
MAX_DISPLACEMENT = 50
_MASK_OR_WORD = rf"(?:{re.escape(MARK)}|[A-Za-z]{{{MIN_LENGTH},{MAX_WORD_LENGTH}}})"
_ON_CHANGE = get_args(OnChange)
_ANY_VALUE = {"value": None}
_NO_ARGUMENTS: Json = {"args": []}


@dataclass(eq=False)
class NewStep:
    """A call whose key is not in the journal."""

    action: ev.Action
    name: str
    """The name of the agent, the tool or the step."""
    input: Callable[[], Json]
    named: bool
    function: str
    keep_on_change: bool
    """The call was made with `on_change="keep"`."""
    awaited_children: tuple[StepState, ...]
    """See `Frame.awaited_children`."""
    stem: str
    """The last part of its key, without the number that tells equal calls apart."""
    match: StepState | None = None
    is_decided: bool = False


async def frame_for_call(
    parent: Frame,
    action: ev.Action,
    target: str,
    input: Callable[[], Json],
    name: str | None,
    on_change: OnChange,
    function: str = "",
) -> Frame:
    """The frame for a call from users' code. Without a `name`, its key is a hash of its input."""
    if on_change not in _ON_CHANGE:
        raise ConfigError(f"{target}: {unknown('on_change', str(on_change), _ON_CHANGE)}")
    if on_change == "keep" and action == "approval" and name is None:
        raise ConfigError(
            'ctx.approve(on_change="keep") needs a name=, or another question could get its answer'
        )
    keeps, secrets = on_change == "keep", parent.run.services.secrets
    frame = parent.child(f"{target}-{secrets.digest(input(), 4)}" if name is None else name)
    if parent.unreached:
        new = NewStep(
            action,
            target,
            input,
            name is not None,
            function,
            keeps,
            parent.awaited_children,
            frame.name.partition("#")[0],
        )
        frame = await _recorded_counterpart(frame, new)
    frame.keep_on_change = keeps
    return frame


async def _recorded_counterpart(frame: Frame, new: NewStep) -> Frame:
    """`frame`, or a frame for the recorded step that this call was before the code changed.

    A changed task changes an unnamed step's key, and so does renaming a step. Taking such a call
    for a new one would repeat what the recorded one did.
    """
    parent, step = frame.parent, frame.state
    assert parent is not None
    if step.name or step.children or frame.key in frame.run.state.redone:
        return frame
    if (old := next(_candidates(new, parent), None)) is None:
        return frame
    delay = old.started_at - parent.state.started_at
    seconds = 0 if old.kept or not parent.state.concurrent else min(MIN_GRACE + delay, MAX_GRACE)
    parent.unmatched.append(new)
    try:
        # An open step keeps the run from being suspended.
        with Frame(frame.run, parent.scope, parent, frame.name):
            await _let_other_tasks_arrive(parent, new, seconds)
        if not new.is_decided:
            _match_waiting_calls(parent, new)
    finally:
        parent.unmatched.remove(new)
    if new.match is None:
        return frame
    frame.run.state.discard(step)
    counterpart = parent.reach(new.match.key.rpartition("/")[2])
    counterpart.new_key = frame.key
    counterpart.renamed = new.named or not _has_generated_name(new.match)
    return counterpart


def _candidates(new: NewStep, parent: Frame) -> Iterator[StepState]:
    return (old for old in parent.unreached.values() if _resembles(old, new, parent))


def _resembles(old: StepState, new: NewStep, parent: Frame) -> bool:
    if old.action != new.action or not old.name or not (new.keep_on_change or old.has_consequences):
        return False
    # An equal call that is still to come will ask for this step by its own key.
    is_of_later_call = old.key.rpartition("/")[2].partition("#")[0] == new.stem
    if is_of_later_call or old.began_during(new.awaited_children):
        return False
    if old.kind == WRITES_STATE:  # A write of another value to the same place.
        return old.name == new.name and old.input | _ANY_VALUE == new.input() | _ANY_VALUE
    was_unnamed = parent.state.is_user_code and _has_generated_name(old)
    if old.name == new.name and (was_unnamed or not new.named):
        return True
    return _is_still_to_come(old, parent) and _is_renamed(old, new)


def _is_still_to_come(old: StepState, parent: Frame) -> bool:
    if old.may_be_skipped or old.status in ("failed", "cancelled"):
        return False
    if parent.state.concurrent:  # A workflow starts its parts in any order, as slots become free.
        return parent.state.is_user_code
    return old.first_seq > parent.last_reached_seq


def _is_renamed(old: StepState, new: NewStep) -> bool:
    """A step with another name counts as the same work only if its input is the same."""
    if digest(old.input) != digest(new.input()):
        return False
    if new.action == "step" and old.input == _NO_ARGUMENTS:
        is_lambda = new.function.endswith("<lambda>")
        return bool(old.effect and old.effect.function == new.function and not is_lambda)
    return old.name == new.name or (new.action != "tool" and bool(old.input))


async def _let_other_tasks_arrive(parent: Frame, new: NewStep, seconds: float) -> None:
    def is_over() -> bool:
        return new.is_decided or parent.match_wait_expired or not any(_candidates(new, parent))

    for _ in range(LOOP_TURNS):
        await asyncio.sleep(0)
    while seconds > 0 and not is_over():
        left = len(parent.unreached)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await parent.until(is_over)
        if not is_over() and len(parent.unreached) == left:
            parent.match_wait_expired = True
            parent.notify()


def _match_waiting_calls(parent: Frame, first: NewStep) -> None:
    """Pair the calls like `first` with recorded steps, by similarity and then in order."""
    alike = (e for e in parent.unmatched if (e.action, e.name) == (first.action, first.name))
    calls = [each for each in alike if not each.is_decided]
    words: dict[StepState, set[object]] = {}
    pairs: list[tuple[int, int, int, NewStep, StepState]] = []
    for place, call in enumerate(calls):
        own, start = _words(call.input()), max(0, place - MAX_DISPLACEMENT)
        nearby = islice(_candidates(call, parent), start, place + MAX_DISPLACEMENT)
        for old in nearby:
            theirs = words.get(old) or words.setdefault(old, _words(old.input))
            pairs.append((len(own ^ theirs), place, old.first_seq, call, old))
    for *_, call, old in sorted(pairs, key=lambda pair: pair[:3]):
        _take(parent, call, old)
    for call in calls:  # No call runs as a new step while a recorded step could still match it.
        call.is_decided = True
        if call.match is None and (left := next(_candidates(call, parent), None)):
            _take(parent, call, left)


def _take(parent: Frame, call: NewStep, old: StepState) -> None:
    if call.match is None:
        call.match = parent.unreached.pop(old.key.rpartition("/")[2], None)


def _words(input: Json) -> set[object]:
    """Each word counts once for being there, and once more for being in its place."""
    words = re.findall(r"\w+", as_text(input))
    return {*words, *enumerate(words)}


def is_same_input(recorded: Json, now: Json, secrets: Secrets) -> bool:
    """Journals of formats 1 and 2 hold masks in place of secrets, plain words among them."""
    then, text, masked = (json.dumps(e, sort_keys=True) for e in (recorded, now, secrets.mask(now)))
    if then == text or MARK not in then:
        return then == text
    return bool(re.fullmatch(_MASK_OR_WORD.join(map(re.escape, then.split(MARK))), masked))


def _has_generated_name(step: StepState) -> bool:
    return bool(re.search(rf"/{re.escape(step.name)}-[0-9a-f]{{8}}(#\d+)?$", step.key))


def is_kept(frame: Frame) -> bool:
    """Whether a step whose input has changed is to continue with its recorded input or result."""
    state = frame.run.state
    if not frame.state.kept and (
        frame.keep_on_change or state.keeps_all or frame.key in state.steps_to_keep
    ):
        frame.emit(ev.StepKept())
    return frame.state.kept


async def stop_at_change(frame: Frame, input: Json) -> NoReturn:
    run, step, secrets = frame.run, frame.state, frame.run.services.secrets
    recorded, now = step.input, input
    if frame.renamed:
        recorded, now = {"step": step.key, **recorded}, {"step": frame.new_key, **now}
    difference = diff(secrets.mask(recorded), secrets.mask(now))
    frame.emit(ev.ChangeFound(diff=difference, new_key=frame.new_key))

    def command(flag: str, key: str) -> str:
        return shlex.join(["covey", "resume", run.id, flag, key])

    if step.action == "approval":
        keep, redo = "Go on with the answer that was given", "Ask again"
    else:
        keep = f"Go on with the recorded {'result' if step.finished else 'input'}"
        redo = "Run it again, effects included"
    lines = [
        f"step {step.key} was recorded differently from how the code calls it now:",
        difference,
        f"{keep}: {command('--keep', step.key)}",
        f"{redo}: {command('--redo', step.key)}",
    ]
    if frame.new_key:
        lines.append(f"If it is another call, run it as new: {command('--redo', frame.new_key)}")
    message = "\n".join([*lines, "Or restore the code, and resume."])
    await run.suspend_with_error(frame, Failure("changed", secrets.redact(message)))
