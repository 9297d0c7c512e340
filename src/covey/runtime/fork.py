"""Forks a run: a new run that starts with copies of another run's finished steps."""

import asyncio
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path

from covey.execution.context import PATCH
from covey.execution.run_state import REOPENINGS_NOTE, RunState
from covey.execution.step_state import StepState
from covey.execution.undo import BEFORE_FILES, FILES, FILES_TO_RESTORE, UNDO, UNDO_SUFFIX
from covey.reports.tree import find_step
from covey.runtime.commands import Start, require_deps
from covey.runtime.run_options import ResumeOptions, resume_command, run_id
from covey.runtime.services import RuntimeServices
from covey.runtime.undo.plan import UNDO_AGENT, effects_from, isolated_call_above
from covey.snapshots.changes import load_changes, reversed_changes
from covey.snapshots.merging import listed, merge
from covey.snapshots.restoring import require_not_reversed
from covey.types import events as ev
from covey.types.conversation import (
    HANDOFFS_NOTE,
    PATH_INSTRUCTIONS_NOTE,
    STEERING_NOTE,
    SUCCESSOR_NOTE,
)
from covey.types.errors import ConfigError, Conflict
from covey.types.passages import CITATIONS_NOTE
from covey.workflows.workflow import DEFAULTS_NOTE

# Spend and approvals are not copied: the fork does not pay for those steps, and must ask again.
_KEPT = (
    *(ev.StepStarted, ev.StepChanged, ev.StepKept, ev.StepRetried, ev.StepCompleted, ev.StepFailed),
    *(ev.EffectIntended, ev.EffectFailed, ev.EffectPostponed, ev.EffectReturned),
    *(ev.EffectSuperseded, ev.Noted, ev.Tainted),
)
_OF_UNDOS = (UNDO, FILES, BEFORE_FILES)
_KEPT_NOTES = (
    PATCH,
    STEERING_NOTE,
    HANDOFFS_NOTE,
    SUCCESSOR_NOTE,
    PATH_INSTRUCTIONS_NOTE,
    CITATIONS_NOTE,
    DEFAULTS_NOTE,
)


async def fork_command(
    services: RuntimeServices,
    run: str,
    step: str,
    id: str | None,
    options: ResumeOptions,
    by: str | None = None,
) -> Start:
    command = resume_command(services, run_id(id), options)
    events = await services.config.store.verified_events(run)
    terms = RunState(events).terms.amended(command.terms)
    first, *rest = forked(events, step, terms, command.id, services.clock.now())
    assert isinstance(first, ev.RunStarted)
    if first.agent == UNDO_AGENT:
        raise ConfigError(f"run {run} undoes another run, and a fork would undo that run twice")
    kept_undos = [e.step for e in rest if isinstance(e, ev.Noted) and e.name == UNDO]
    if kept_undos and await services.store.ends(run + UNDO_SUFFIX):
        raise ConfigError(
            f"run {run} was undone, so a fork cannot keep its step {kept_undos[0]}. "
            f"Fork from there with: covey fork {run} --from {kept_undos[0]}"
        )
    if not services.cluster:
        require_deps(first, command.deps)
    return Start(
        id=command.id,
        terms=command.terms,
        deps=command.deps,
        by=by,
        started=replace(first, by=by),
        # The original run undoes the kept steps, so the fork must not do so too.
        inherited=[
            e for e in rest if not (isinstance(e, ev.Noted) and e.name.startswith(_OF_UNDOS))
        ],
    )


async def with_files_restored(services: RuntimeServices, fork: Start, run: str, step: str) -> Start:
    """The fork will begin by taking back the changes. A conflict is refused before that."""
    effects = await effects_from(services.store, run, step)
    notes = [note for each in effects for note in each.file_notes]
    wanted = reversed_changes(await load_changes(services.store, notes))
    workspace = Path(fork.started.terms.workspace or services.config.workspace)
    root = {"root": str(workspace)}  # The fork may have been given a copy to work in.
    notes = [note | root for note in notes]
    try:
        await require_not_reversed(services.files, notes, fork.id)
    except Conflict as conflict:
        raise ConfigError(str(conflict)) from None
    if conflicts := (await asyncio.to_thread(merge, workspace, wanted))[1]:
        raise ConfigError(f"restoring would lose later changes to these files: {listed(conflicts)}")
    note = ev.Noted(name=FILES_TO_RESTORE, data=notes, at=fork.started.at)
    return replace(fork, inherited=[*fork.inherited, note])


def forked(
    events: Sequence[ev.Event], step: str, terms: ev.Terms, id: str, now: float
) -> list[ev.Event]:
    """The first events of run `id`: the steps that had finished before `step` began.

    The enclosing steps are left open and without a definition, so they run as defined today.
    """
    state = RunState(events)
    chosen = find_step(state, step)
    if isolated := isolated_call_above(chosen):
        raise ConfigError(
            f"step {chosen.key} ran in a worktree, which a fork would lack. "
            f"Fork from {isolated.key} instead."
        )
    # In a fork, inherited steps are older than the steps that enclose them.
    start = min(each.first_seq for each in (chosen, *chosen.walk()) if each.status != "new")
    kept = {key for key, each in state.steps.items() if _finished_before(each, start)}
    assert state.root is not None
    started = replace(
        state.started,
        task=state.root.input,
        terms=replace(terms, shared={}),
        session=None,
        parent=None,
        origin=None,
        traceparent=None,
        follows=None,
        forked_from=events[0].run,
    )
    copies: list[ev.Event] = [replace(started, run=id, seq=1, at=now)]
    for event in events:
        if isinstance(event, ev.Published):
            if event.seq < start:
                own = event.correlation_id == event.run
                copies.append(replace(event, correlation_id=id) if own else event)
        elif isinstance(event, ev.Tainted) and not event.step:
            copies.append(event)
        elif isinstance(event, _KEPT) and (past := state.steps.get(event.step)):
            if event.step in kept:
                copies += _of_kept_step(event, past, state)
            elif isinstance(event, ev.Noted) and event.name.startswith(_KEPT_NOTES):
                copies += [event] * (event.seq < start)  # The kept steps depend on it.
            elif event.seq == past.first_seq and _must_be_found_again(past, kept):
                assert isinstance(event, ev.StepStarted)
                copies.append(replace(event, digest="", definition=None))  # Matches any input.
    copies += _compensations(state, kept, now)
    if any(each.reopenings for each in state.steps.values()):
        copies += _reopenings(RunState([e for e in events if e.seq < start]), kept, now)
    prefix = f"{state.started.run}/"
    if unknown := [e for e in state.unknown_effects() if e.step.removeprefix(prefix) not in kept]:
        copies.append(ev.EffectsInherited(effects=tuple(unknown), at=now))
    return copies


def _of_kept_step(event: ev.Event, step: StepState, state: RunState) -> Iterator[ev.Event]:
    """The events to copy for a kept step, without reopened ends and redone work."""
    if event.seq == step.last_seq:
        yield event
        granted = state.given_approvals.get(step.key) or state.stale_approvals.get(step.key)
        if granted:
            approval, answer, _ = granted
            yield ev.ApprovalInherited(step=step.key, at=event.at, approval=approval, answer=answer)
    elif event.seq == step.first_seq and isinstance(event, ev.StepStarted):
        yield replace(event, input_taint=step.input_taint)
    elif event.seq >= step.first_seq and not isinstance(event, ev.StepCompleted | ev.StepFailed):
        yield event


def _must_be_found_again(step: StepState, kept: Set[str]) -> bool:
    """If today's code gives it another key, the kept steps below it would run a second time."""
    has_kept = any(each.key in kept for each in step.walk())
    return has_kept and step.parent is not None and step.parent.is_user_code


def _compensations(state: RunState, kept: Set[str], now: float) -> Iterator[ev.Event]:
    """Tell the fork what was done in response to a failure, since it keeps the work before that."""
    for step in state.top.walk():
        if step.key not in kept and any(each.key in kept for each in step.children.values()):
            failed = [c for c in step.children.values() if c.error and c.key not in kept]
            compensations = dict.fromkeys((*step.compensations, *step.compensations_for(failed)))
            if left_out := tuple(key for key in compensations if key not in kept):
                yield ev.CompensationsInherited(step=step.key, steps=left_out, at=now)


def _reopenings(earlier: RunState, kept: Set[str], now: float) -> Iterator[ev.Event]:
    """Each resume allows one more attempt, and the fork needs those to get past the kept steps."""
    for step in earlier.top.walk():
        if step.reopenings and step.key not in kept and any(e.key in kept for e in step.walk()):
            yield ev.Noted(step=step.key, name=REOPENINGS_NOTE, data=step.reopenings, at=now)


def _finished_before(step: StepState, seq: int) -> bool:
    return step.finished and step.last_seq < seq
