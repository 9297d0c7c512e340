"""Middleware that makes each part of a fan-out a child run, for a cluster's workers to execute."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from covey.execution.calls import AgentCall, Call, Proceed
from covey.execution.context import frame_of
from covey.execution.effects import is_in_fallback
from covey.execution.frame import Frame
from covey.execution.run_state import RunState
from covey.journal.inbox import GIVEN_UP
from covey.runtime.amendments import Amendments
from covey.runtime.runner import RunCommand
from covey.types import events as ev
from covey.types.effects import Effect
from covey.types.errors import CoveyError, Failure
from covey.types.outcome import Outcome
from covey.types.values import Json, digest, plain

if TYPE_CHECKING:
    from covey.runtime.engine import Engine

# How long to wait for a cancelled child run to stop.
STOP_SECONDS = 10


class DistributeFanOut:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._store = engine.config.store

    def __call__(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        assert isinstance(call, AgentCall)
        goes = frame_of(call.ctx).state.adopted or self._is_distributable(call)
        return self._as_a_run(call) if goes else proceed(call)

    async def _as_a_run(self, call: AgentCall) -> Json:
        frame = frame_of(call.ctx)
        if not self._engine.cluster:
            problem = f"step {frame.key} was begun on a cluster. Set `engine`, and resume."
            await frame.run.suspend_with_error(frame, Failure("config", problem))
        if not frame.state.adopted:
            frame.emit(ev.Adopted(child=f"{frame.run.id}:{digest(frame.state.unique_key)}"))
        try:
            return await self._await_child(call)
        except asyncio.CancelledError:  # The event that records this also cancels the child.
            if adopted := frame.state.adopted:
                with contextlib.suppress(CoveyError):
                    await self._cancel_child(frame, adopted)
            raise

    async def _cancel_child(self, frame: Frame, adopted: ev.Adopted) -> None:
        """Cancel a child run, and record its usage and effects so that no fallback repeats them."""
        assert self._engine.cluster is not None
        if not frame.run.ending:
            await self._store.post_cancel(adopted.child, GIVEN_UP)
            at_rest = self._engine.cluster.watch(adopted.child, None)
            await asyncio.wait([at_rest], timeout=STOP_SECONDS)
            at_rest.cancel()
        child = RunState(await self._store.verified_events(adopted.child))
        now = replace(adopted, usage=child.top.usage, effects=_effects(frame, child))
        if now != adopted:
            frame.emit(now)

    def _is_distributable(self, call: AgentCall) -> bool:
        """Whether another worker can find the agent by name, and the call needs nothing local."""
        frame = frame_of(call.ctx)
        return bool(
            self._engine.cluster
            and frame.parent
            and frame.parent.distributes
            and self._engine.services.agents.get(call.name) is call.target
            and not (frame.pool_slots or frame.hierarchy or frame.state.children)
            and not is_in_fallback(frame.state)
        )

    async def _await_child(self, call: AgentCall) -> Json:
        frame = frame_of(call.ctx)
        run, adopted, cluster = frame.run, frame.state.adopted, self._engine.cluster
        assert adopted is not None
        assert cluster is not None
        assert frame.parent is not None
        await run.budget_store.balances(frame, frame.parent.budgets)
        id, met = adopted.child, adopted.child_seq
        while True:
            ends = await run.journal_call(self._store.ends(id, verified=True))
            last = ends[1] if ends and isinstance(ends[1], ev.RunEnded) else None
            if not last or _goes_on(last.outcome, last.seq == met, run.waits.approver.yes):
                await self._run_child(
                    call, id, reopen=last is not None and _is_given_up(last.outcome)
                )
            child = RunState(await run.journal_call(self._store.verified_events(id)))
            if (outcome := child.outcome) is None or _is_given_up(outcome):
                continue
            _adopt(frame, child)
            if outcome.status != "waiting":
                return await _result(frame, child, outcome)
            # If this run is suspended meanwhile, the child wakes it when the child resumes.
            run.adopted_approvals += outcome.approvals
            with frame.waiting():
                await cluster.watch(id, child.seq, rest=False)
            run.adopted_approvals = [a for a in run.adopted_approvals if a not in outcome.approvals]

    async def _run_child(self, call: AgentCall, id: str, *, reopen: bool) -> None:
        frame = frame_of(call.ctx)
        run, parent = frame.run, frame.parent
        assert parent is not None
        shared = {scope.id: scope.to_json() for scope in parent.budgets}
        terms = replace(run.state.terms, budget={}, reject_if=None, shared=shared)
        first = [_started(call, terms), *run.state.messages.values()]
        events = [replace(event, run=id, step="", seq=seq) for seq, event in enumerate(first, 1)]
        await run.flush()  # Otherwise a crash could leave a child that its parent has no record of.
        amendments = Amendments(keep_all=run.state.keeps_all)
        command = RunCommand(id, events, terms, amendments, parent=run, reopen=reopen)
        if (await self._engine.run_child(command)).status in ("running", "interrupted"):
            run.stop("interrupted")
            await run.block_forever(frame)


def _goes_on(outcome: Outcome, is_retried: bool, yes: bool) -> bool:
    """Whether to resume a child. `is_retried`: its step has seen this outcome and was reopened."""
    if outcome.status == "waiting":  # An answered child resumes by itself.
        return yes and not all(approval.needs_person for approval in outcome.approvals)
    if outcome.status == "failed":
        return is_retried
    return outcome.status == "interrupted" or _is_given_up(outcome)


def _is_given_up(outcome: Outcome) -> bool:
    return outcome.status == "cancelled" and str(outcome.error) == GIVEN_UP


def _adopt(frame: Frame, child: RunState) -> None:
    id, effects = child.started.run, _effects(frame, child)
    frame.emit(ev.Adopted(child=id, child_seq=child.seq, usage=child.top.usage, effects=effects))
    for message in child.messages.values():
        frame.run.publish(replace(message, step=frame.key))
    for detour in map(plain, child.detours):
        frame.note(f"detour-{digest(detour)}", detour, "detour")


def _effects(frame: Frame, child: RunState) -> tuple[Effect, ...]:
    """The child run's effects, with the keys that they would have had in the parent."""
    found = (each for each in child.top.all_effects if each.may_have_happened)
    return tuple(replace(e, step=f"{frame.key}/{e.step.partition('/')[2]}") for e in found)


def _started(call: AgentCall, terms: ev.Terms) -> ev.RunStarted:
    frame = frame_of(call.ctx)
    run, parent, own = frame.run, frame.parent, frame.run.state.started
    assert parent is not None
    binding = (each for each in parent.restrictions if each.inherited)
    rules = tuple((r.agent, r.verdict, r.text) for r in binding if r.verdict != "only")
    inherited = (run.session, parent.depth, parent.max_depth, rules)
    retry = call.retry.model_dump() if call.retry else None
    definitions = dict(frame.definitions)
    return ev.RunStarted(
        at=time.time(),
        agent=call.name,
        task=call.task.to_json(),
        terms=terms,
        user=own.user,
        labels=own.labels,
        parent=run.id,
        origin=ev.Origin(run.root_run, frame.key, *inherited, call.timeout, retry, definitions),
        correlation_id=call.ctx.correlation_id,
    )


async def _result(frame: Frame, child: RunState, outcome: Outcome) -> Json:
    if (error := outcome.error) is None:
        return outcome.result
    if outcome.status == "failed" and not (child.root and child.root.finished):
        await frame.run.suspend_with_error(
            frame, error
        )  # As in a single process: with no retry and no fallback.
    raise CoveyError(error.message, kind=error.kind, partial=outcome.result)
