"""The reasons for which a `Runner` takes a run."""

import math
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeAlias

from covey.execution.budgets import BudgetScope
from covey.execution.execution import Execution
from covey.runtime.amendments import Amendments
from covey.types import events as ev
from covey.types.errors import ConfigError, Taken
from covey.types.outcome import Answer


@dataclass(frozen=True, kw_only=True)
class _Command:
    lease_timeout: ClassVar[float] = 0
    """How many seconds to wait for another process to release the run's lease."""
    id: str
    terms: ev.Terms = field(default_factory=ev.Terms)
    """The settings to change, if the run exists."""
    deps: Any = None


@dataclass(frozen=True, kw_only=True)
class _CallersCommand(_Command):
    by: str | None = None
    here: bool = False
    """On a cluster, execute the run in this process and not on a worker."""
    attachments: Iterable[Mapping[str, str]] = ()
    """On a cluster, texts to store in the journal for the worker, in pages."""


@dataclass(frozen=True, kw_only=True)
class Start(_CallersCommand):
    """Create the run. If it exists with the same agent and task, resume it."""

    started: ev.RunStarted
    inherited: Sequence[ev.Event] = ()
    """A fork's copies of another run's events."""
    rows: Iterable[object] | AsyncIterable[object] | None = None
    """A batch's rows or an evaluation's cases, if they come from the caller and not a file."""
    scorers: Sequence[Callable[..., object]] = ()
    only_if_new: bool = False
    """If the run exists, raise `Exists`, and leave it as it is."""


@dataclass(frozen=True, kw_only=True)
class Resume(_CallersCommand):
    amendments: Amendments = field(default_factory=Amendments)
    last_event: int | None = None
    """Refuse if the run has events after this sequence number."""


@dataclass(frozen=True, kw_only=True)
class ActOnAnswer(_Command):
    """Resume the run, unless it has already acted on the answer to `wait`.

    With None, the run is resumed only if it was interrupted, or has something in its inbox.
    """

    lease_timeout = math.inf
    wait: str | None


@dataclass(frozen=True, kw_only=True)
class Wake(_Command):
    """Resume a run that was found to be due, unless it no longer is once its lease is held."""


@dataclass(frozen=True, kw_only=True)
class Cancel(_Command):
    """Resume the run here, so that it finds the cancellation in its inbox."""

    lease_timeout = 30


@dataclass(frozen=True, kw_only=True)
class RunChild(_Command):
    """Start or resume a run for its parent: a batch's row, or a part of a fan-out."""

    lease_timeout = math.inf
    parent: Execution
    budgets: tuple[BudgetScope, ...]
    """The parent's budgets that the child draws on, outermost first."""
    started: ev.RunStarted | None
    """None if the child is known to exist."""
    inherited: Sequence[ev.Event] = ()
    reopen: bool = False
    """Resume the child although it was cancelled."""
    answer: tuple[str, Answer] | None = None
    """For a wait, by its id. It is posted under the lease, so no other process wakes the child."""

    @property
    def amendments(self) -> Amendments:
        return Amendments(keep_all=self.parent.state.keeps_all)


@dataclass(frozen=True, kw_only=True)
class RunQueued(_Command):
    """On a worker: execute the run, if it is still queued for the cluster."""


@dataclass(frozen=True, kw_only=True)
class Follow(_Command):
    """On a cluster: wait for the run's outcome, and change nothing."""


Command: TypeAlias = Start | Resume | ActOnAnswer | Wake | Cancel | RunChild | RunQueued | Follow


def first_events(command: Command) -> list[ev.Event]:
    """The events to create the run with. Empty for a command that creates no run."""
    if not isinstance(command, Start | RunChild) or command.started is None:
        return []
    numbered = enumerate(command.inherited, 2)
    return [command.started, *(replace(each, run=command.id, seq=n) for n, each in numbered)]


def child_command(
    parent: Execution,
    id: str,
    started: ev.RunStarted | None,
    terms: ev.Terms,
    budgets: tuple[BudgetScope, ...],
) -> RunChild:
    """`started` has what is particular to the child. The rest comes from its parent."""
    shared = {scope.id: scope.to_json() for scope in budgets}
    if started:
        own = parent.state.started
        started = replace(
            started,
            run=id,
            seq=1,
            at=parent.clock.now(),
            terms=replace(started.terms, shared=shared),
            user=own.user,
            labels={**own.labels, **started.labels},
            parent=parent.id,
        )
    terms = replace(terms, shared=shared)
    return RunChild(
        id=id, terms=terms, deps=parent.deps, parent=parent, budgets=budgets, started=started
    )


def executes_here(command: Command, *, has_cluster: bool) -> bool:
    """False if a cluster's worker is to execute the run."""
    asked = command.here if isinstance(command, Start | Resume) else False
    return not has_cluster or asked or isinstance(command, Cancel | RunQueued)


def require_same(first: ev.RunStarted, wanted: ev.RunStarted) -> None:
    """An id belongs to one piece of work. The id with no task at all just resumes the run."""
    for key in ("agent", "task", "user", "session"):
        given = getattr(wanted, key)
        if given != getattr(first, key) and (given or (key == "user" and wanted.task)):
            raise Taken(
                f"run {first.run} exists with another {key}. Choose a new id, or go on with it: "
                f"covey resume {first.run}"
            )


def require_deps(started: ev.RunStarted, deps: Any) -> None:
    """Without `deps`, approved tools would run on `None`, and their approvals would be used up."""
    if started.has_deps and deps is None:
        raise ConfigError(
            f"run {started.run} was started with deps, which are never stored. Go on with it in a "
            "process that has them: runtime.resume(run, deps=...), or runtime.recover(deps=...)."
        )
