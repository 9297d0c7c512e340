"""The middleware that answers a trial's calls from its case, so that no real effect runs."""

from collections import defaultdict
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from covey.execution.calls import Call, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.execution import Execution
from covey.execution.frame import Frame
from covey.execution.run_state import RunState
from covey.guard.grants.guardian import REQUEST_ACCESS
from covey.types.errors import CoveyError
from covey.types.events import Trial
from covey.types.values import Json, decode, digest, map_text, with_integers

STUB = "ok"
STUBBED = "stubbed"
"""The note on a step whose effect had no recorded call."""
_WROTE = "wrote:"
_SERVED = "served:"
"""Followed by a step's key, the run's note of which recorded call that step got."""


class _Recording:
    """Calls are `{tool, arguments, result, error}`. One without `arguments` matches any."""

    def __init__(self, calls: Sequence[Json]) -> None:
        self.calls = calls
        self.tools = {each["tool"] for each in calls}
        self.by_input: dict[str, list[int]] = defaultdict(list)
        for index, each in enumerate(calls):
            self.by_input[_key(each["tool"], each.get("arguments"))].append(index)

    def take(self, frame: Frame, tool: str, arguments: Json) -> Json:
        """Equal calls get their results by step or else in order, and then the last one again."""
        matches = self.by_input.get(_key(tool, arguments)) or self.by_input.get(_key(tool, None))
        if not matches:
            return None
        index = matches[-1]
        if len(matches) > 1:
            used, step = _used(frame.run.state), step_below_root(frame.key)
            left = [each for each in matches if each not in used] or [index]
            index = next((each for each in left if self.calls[each].get("step") == step), left[0])
            index = frame.run.top.note(_SERVED + frame.key, index)
        return self.calls[index]


def step_below_root(key: str) -> str:
    """Variants have different names, with which their steps' keys begin."""
    return key.partition("/")[2]


def state_address(tool: str, arguments: Json) -> tuple[str, Json]:
    """The memory or the board that a call uses, and its key there, or None for all keys."""
    return f"{tool.partition('_')[0]}:{arguments.get('board')}", arguments.get("key")


def overlaps(read: Sequence[Json], writes: Iterable[Sequence[Json]]) -> bool:
    """For values of `state_address`."""
    return any(
        read[0] == place and (None in (key, read[1]) or key == read[1]) for place, key in writes
    )


_recordings: WeakKeyDictionary[Execution, _Recording] = WeakKeyDictionary()


def _recording_of(run: Execution) -> _Recording:
    if run not in _recordings:
        assert run.state.terms.trial is not None
        _recordings[run] = _Recording(decode(run.state.terms.trial.tools))
    return _recordings[run]


def recorded_call(frame: Frame, tool: str, arguments: Json) -> Json:
    return _recording_of(frame.run).take(frame, tool, arguments)


def agent_entry(agent: str) -> str:
    """The name under which a case has the result of a function agent that makes no steps."""
    return f"agent:{agent}"


def serve_recorded(call: Call, proceed: Proceed) -> Awaitable[Any]:
    trial = frame_of(call.ctx).run.state.terms.trial
    if trial and isinstance(call, ToolCall):
        return _serve(call, proceed, trial)
    return proceed(call)


async def _serve(call: ToolCall, proceed: Proceed, trial: Trial) -> Any:
    frame = frame_of(call.ctx)
    recording = _recording_of(frame.run)
    arguments = frame.run.services.secrets.mask(call.arguments)
    if original := trial.original:  # For an idempotency key, which has the run's id in it.
        arguments = map_text(arguments, lambda text: text.replace(frame.run.id, original))
    if call.kind == "state" and _depends_on_own_writes(call):
        return await proceed(call)
    if recorded := recording.take(frame, call.name, arguments):
        frame.has_passed_hooks = trial.original is not None
        if error := recorded.get("error"):
            raise CoveyError(error["message"], kind=error["kind"])
        return recorded.get("result")
    # The trial has its own copy of shared state, and a grant lasts only for its run.
    is_real_effect = (
        call.target.has_effects and call.kind != "state" and call.name != REQUEST_ACCESS
    )
    if is_real_effect and (trial.is_protected or call.name in recording.tools):
        frame.note(STUBBED, True)
        return STUB
    return await proceed(call)


def _depends_on_own_writes(call: ToolCall) -> bool:
    """Whether a call reads what the trial has written. A write is noted for that purpose."""
    top, place = frame_of(call.ctx).run.top, state_address(call.name, call.arguments)
    if call.target.has_effects:
        top.note(_WROTE + digest(place), place)
        return False
    notes = (top.state.notes or {}).items()
    return overlaps(place, (data for name, data in notes if name.startswith(_WROTE)))


def calls_left(calls: Sequence[Json], turn: RunState) -> list[Json]:
    """The recorded calls for the next turn of a case."""
    last = {indexes[-1] for indexes in _Recording(calls).by_input.values()}
    gone = _used(turn) - last
    return [each for index, each in enumerate(calls) if index not in gone]


def _used(state: RunState) -> set[int]:
    notes: Iterable[tuple[str, Json]] = (state.top.notes or {}).items()
    return {index for name, index in notes if name.startswith(_SERVED)}


def _key(tool: str, arguments: Json) -> str:
    return digest([tool, with_integers(arguments)])
