"""What a resume does about changed code: which steps it keeps, and which it redoes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.types import events as ev
from covey.types.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Amendments:
    """A step is named by its key, or by the end of its key if that is unique."""

    keep: tuple[str, ...] = ()
    keep_all: bool = False
    redo: tuple[str, ...] = ()

    @classmethod
    def of(cls, keep: Iterable[str], keep_all: bool, redo: Iterable[str]) -> "Amendments":
        keep, redo = _keys(keep, "keep"), _keys(redo, "redo")
        return cls(keep, bool(keep_all), redo)

    def __bool__(self) -> bool:
        return bool(self.keep or self.keep_all or self.redo)

    def resolved(self, events: Sequence[ev.Event]) -> "Amendments":
        """A copy with full keys. Raises `ConfigError` for a step that cannot be kept or redone."""
        from covey.reports.tree import find_step

        if not (self.keep or self.redo):
            return self
        state = RunState(events)
        new_keys = {change.new_key for change in state.changes.values()}
        state.apply(state.stamped(ev.RunResumed(terms=state.terms), 0))  # Reopens what failed.
        keep = [find_step(state, key).key for key in self.keep]
        redo = [k if k in new_keys else _redoable(state, find_step(state, k)) for k in self.redo]
        if both := set(keep) & set(redo):
            raise ConfigError(f"step {min(both)} cannot be both kept and redone. Choose one.")
        outermost = (key for key in redo if not any(key.startswith(f"{e}/") for e in redo))
        return Amendments(tuple(keep), self.keep_all, tuple(dict.fromkeys(outermost)))

    def events(self, state: RunState, terms: ev.Terms, by: str | None) -> list[ev.Event]:
        """The events with which the resume begins."""
        below = tuple(f"{key}/" for key in self.redo)
        # A later wait must not take the signal that a redone wait needs. It begins again anyway.
        waiting = (
            each.step
            for each in state.waits.values()
            if f"{each.step}/".startswith(below) or (self.redo and each.kind == "signal")
        )
        return [
            ev.RunResumed(terms=terms, by=by, keep=self.keep, keep_all=self.keep_all),
            *(event for key in waiting for event in state.step(key).withdrawals()),
            *(ev.StepReset(step=key) for key in self.redo),
        ]


def _keys(given: Iterable[str], what: str) -> tuple[str, ...]:
    keys = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not all(isinstance(key, str) for key in keys):
        raise ConfigError(f"{what}= takes the keys of steps, as `covey show` lists them")
    return tuple(map(str, keys))


def _redoable(state: RunState, step: StepState) -> str:
    run = state.started.run
    for above in [*step.lineage()][1:-1]:
        if above.status not in ("new", "open"):
            raise ConfigError(
                f"step {step.key} is a part of {above.key}, which has ended and whose outcome the "
                f"run has used. Redo all of it with: covey resume {run} --redo {above.key}"
            )
    if step.parent and step.parent.kind == "model" and step.parent.latest_child is not step:
        raise ConfigError(
            f"the model has gone on from step {step.key}, so its later turns would no longer fit. "
            f"Start a new run from there with: covey fork {run} --from {step.key}"
        )
    return step.key
