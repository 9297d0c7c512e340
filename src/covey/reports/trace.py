"""`covey trace`: all that derives from one address, file or step, through any number of runs.

Each run is folded again with the taints of every other source left out. So the trace follows
exactly the paths by which the guard spreads a taint.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.execution.undo import UNDO
from covey.journal import taints
from covey.journal.connection import Db
from covey.journal.listing import RunInfo, Selection
from covey.journal.memories import MemoryRows, users_with_taints
from covey.journal.store import Store
from covey.reports.tree import find_step
from covey.types import events as ev
from covey.types.addresses import page_of
from covey.types.errors import ConfigError, NotFound
from covey.types.taint import CLEAN, Source, Taint
from covey.types.values import Json

_TRACED = Taint((Source("traced"),))


@dataclass(frozen=True, slots=True)
class TracedEffect:
    run: str
    step: str
    name: str
    arguments: Json
    has_undo: bool


@dataclass(frozen=True, slots=True)
class TracedMemory:
    user: str | None
    key: str
    writer: str
    """The step that stored it, as `RUN/STEP`."""


@dataclass(frozen=True, slots=True)
class Trace:
    """What derives from `source`. Runs and effects are oldest first."""

    source: str
    runs: list[RunInfo]
    effects: list[TracedEffect]
    memories: list[TracedMemory]

    def to_json(self) -> Json:
        return {
            "source": self.source,
            "runs": [each.to_json() for each in self.runs],
            "effects": [*map(asdict, self.effects)],
            "memories": [*map(asdict, self.memories)],
        }


async def trace(store: Store, source: str) -> Trace:
    if not isinstance(source, str) or not source.strip():
        raise ConfigError("give an address, a file or a step to trace")
    tracer = _Tracer(store, source.strip(), await _resolve_step(store, source.strip()))
    await tracer.follow()
    runs = (await store.runs(Selection([*tracer.steps])))[::-1]
    effects = [each for info in runs for each in tracer.effects[info.run]]
    return Trace(source, runs, effects, await store.read(tracer.memories))


async def _resolve_step(store: Store, source: str) -> str | None:
    """The step as `RUN/STEP` in full, if `source` starts with a run's id."""
    run, _, step = source.partition("/")
    if not await store.runs(Selection([run])):
        return None
    return f"{run}/{find_step(RunState(await store.events(run)), step).key if step else ''}"


class _Tracer:
    def __init__(self, store: Store, source: str, step: str | None) -> None:
        self._store, self._step = store, step
        self._names = {step} if step else {source, page_of(source), source.removeprefix("./")}
        self.steps: dict[str, set[str]] = {}
        """By run: the steps that have the traced taint."""
        self.effects: dict[str, list[TracedEffect]] = {}

    async def follow(self) -> None:
        first = [self._step.partition("/")[0]] if self._step else []
        todo = dict.fromkeys([*first, *await self._readers(self._names)])
        while todo:
            grown = []
            for run in todo:
                with suppress(NotFound):  # It has just been purged.
                    if self._fold(await self._store.events(run)):
                        grown.append(run)
            todo = dict.fromkeys(await self._readers({*map(taints.run_name, grown)}))

    async def _readers(self, names: set[str]) -> list[str]:
        return await self._store.read(partial(taints.readers, names=names))

    def _fold(self, events: Sequence[ev.Event]) -> bool:
        """Record the run's traced steps and effects. Returns whether its traced steps changed."""
        state, run = RunState(events[:1]), events[0].run
        if self._step == f"{run}/":
            state.top.taint = _TRACED
        for event in events[1:]:
            if isinstance(event, ev.StepStarted) and event.input_taint:
                is_traced = self._has_traced(ev.Tainted(taint=event.input_taint), state)
                state.apply(replace(event, input_taint=_TRACED if is_traced else CLEAN))
            elif not isinstance(event, ev.Tainted):
                state.apply(event)
            elif self._has_traced(event, state):
                state.apply(replace(event, taint=_TRACED))
            if isinstance(event, ev.StepStarted) and f"{run}/{event.step}" == self._step:
                state.step(event.step).taint |= _TRACED
        steps = [each for each in (state.top, *state.all_steps()) if each.taint.sources]
        keys, known = {each.key for each in steps}, self.steps.get(run, set())
        if keys:
            self.steps[run] = keys
            self.effects[run] = [
                _effect(run, e) for e in _steps_with_effects(steps, state.started.at)
            ]
        return keys != known

    def _has_traced(self, event: ev.Tainted, state: RunState) -> bool:
        def is_traced(writer: str) -> bool:
            run, _, key = writer.partition("/")
            if run == event.run:
                return key in state.steps and bool(state.steps[key].taint.sources)
            return key in self.steps.get(run, ())

        is_named = not self._names.isdisjoint(taints.names_of(event))
        return is_named or any(map(is_traced, event.writers))

    def memories(self, db: Db) -> list[TracedMemory]:
        mask, found = db.keyring.secrets.mask, []
        for user in users_with_taints(db):
            for key, stored in sorted(MemoryRows(db, user).tainted().items()):
                run, _, step = stored.writer.partition("/")
                names = taints.names_of(ev.Tainted(taint=stored.taint))
                if step in self.steps.get(run, ()) or not self._names.isdisjoint(names):
                    found.append(TracedMemory(user, mask(key), stored.writer))
        return found


def _steps_with_effects(steps: Sequence[StepState], since: float) -> list[StepState]:
    """A fork's copies of steps are older than the fork, and are its original's effects."""

    def has_acted(step: StepState) -> bool:
        if step.action == "agent":  # An agent's undo replaces the undos of its steps.
            did_work = step.input_taint.sources or step.may_have_acted
            return bool(did_work and UNDO in (step.notes or ()))
        return bool(step.input_taint.sources and step.effect and step.effect.may_have_happened)

    own = (each for each in steps if each.started_at >= since)
    return sorted(filter(has_acted, own), key=lambda step: step.first_seq)


def _effect(run: str, step: StepState) -> TracedEffect:
    return TracedEffect(run, step.key, step.name, step.exact_input, UNDO in (step.notes or ()))
