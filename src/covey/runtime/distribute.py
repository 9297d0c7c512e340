"""Middleware that makes each part of a fan-out a child run, for a cluster's workers to execute."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from covey.execution.calls import AgentCall, Call, Proceed
from covey.execution.context import frame_of
from covey.execution.effects import is_in_fallback
from covey.execution.frame import Frame
from covey.execution.protocols import traits_of
from covey.execution.run_state import RunState
from covey.journal.inbox import BY_PARENT, is_wanted
from covey.journal.store import Store
from covey.runtime.commands import RunChild, child_command
from covey.types import events as ev
from covey.types.effects import Effect
from covey.types.errors import CoveyError, Failure
from covey.types.outcome import Outcome
from covey.types.passages import CITATIONS_NOTE
from covey.types.taint import StoredTaint
from covey.types.values import Json, digest, plain

if TYPE_CHECKING:
    from covey.runtime.remote.cluster import Cluster

ChildRunner = Callable[[RunChild], Awaitable[Outcome]]

# How long to wait for a cancelled child run to stop.
STOP_SECONDS = 10


class DistributeFanOut:
    def __init__(self, store: Store, cluster: "Cluster | None", run_child: ChildRunner) -> None:
        self._store, self._cluster, self._run_child = store, cluster, run_child

    def __call__(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        assert isinstance(call, AgentCall)
        is_child_run = frame_of(call.ctx).state.adopted or self._is_distributable(call)
        return self._as_a_run(call) if is_child_run else proceed(call)

    async def _as_a_run(self, call: AgentCall) -> Json:
        frame = frame_of(call.ctx)
        if not self._cluster:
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
        assert self._cluster is not None
        if not frame.run.ending:
            await self._store.post_cancel(adopted.child, BY_PARENT)
            idle = self._cluster.watch(adopted.child, None)
            await asyncio.wait([idle], timeout=STOP_SECONDS)
            idle.cancel()
        child = RunState(await self._store.verified_events(adopted.child))
        now = replace(adopted, usage=child.top.usage, effects=_effects(frame, child))
        if now != adopted:
            frame.emit(now)

    def _is_distributable(self, call: AgentCall) -> bool:
        """Whether another worker can find the agent by name, and the call needs nothing local."""
        frame = frame_of(call.ctx)
        return bool(
            self._cluster
            and frame.parent
            and frame.parent.scope.distributes
            and frame.run.services.agents.get(call.name) is call.target
            and not (frame.scope.pool_slots or frame.scope.hierarchy or frame.state.children)
            and not is_in_fallback(frame.state)
            and not (call.isolation or traits_of(call.target).isolation or frame.scope.worktree)
            and not frame.run.state.terms.trial  # Its recorded calls are used up in one order.
            and not _is_an_exposed_models_work(frame)
        )

    async def _await_child(self, call: AgentCall) -> Json:
        frame = frame_of(call.ctx)
        run, adopted, cluster = frame.run, frame.state.adopted, self._cluster
        assert adopted is not None
        assert cluster is not None
        assert frame.parent is not None
        await run.budget_store.balances(frame, frame.parent.scope.budgets)
        id, seen = adopted.child, adopted.child_seq
        while True:
            ends = await run.journal_call(self._store.ends(id, verified=True))
            last = ends[1] if ends and isinstance(ends[1], ev.RunEnded) else None
            if not last or _should_resume(last, last.seq == seen, run.waits.approver.yes):
                await self._start(call, id, reopen=bool(last and last.cancelled_by_parent))
            events = await run.journal_call(self._store.verified_events(id))
            if not isinstance(ended := events[-1], ev.RunEnded) or ended.cancelled_by_parent:
                continue
            child, outcome = RunState(events), ended.outcome
            _adopt(frame, child)
            if outcome.status == "cancelled":
                await self._wait_if_cancelled_too(frame, id)
            if outcome.status != "waiting":
                return await _result(frame, child, outcome)
            # If this run is suspended meanwhile, the child wakes it when the child resumes.
            run.waiting_children.append(outcome)
            with frame.waiting():
                await cluster.watch(id, child.seq, or_idle=False)
            run.waiting_children.remove(outcome)

    async def _wait_if_cancelled_too(self, frame: Frame, child: str) -> None:
        """A child may read its cancellation before this run does. That is no failure to handle."""
        if not await frame.run.journal_call(self._store.read(partial(is_wanted, child=child))):
            await asyncio.Event().wait()  # The next poll of the inbox cancels this task.

    async def _start(self, call: AgentCall, id: str, *, reopen: bool) -> None:
        frame = frame_of(call.ctx)
        run, parent = frame.run, frame.parent
        assert parent is not None
        terms = replace(run.state.terms, budget={}, reject_if=None)
        command = child_command(run, id, _started(call, terms), terms, parent.scope.budgets)
        messages = [replace(message, step="") for message in run.state.messages.values()]
        inherited: list[ev.Event] = [*messages]
        if taint := frame.state.input_taint:
            tainted = ev.Tainted(taint=taint, writers=(frame.full_key,), of_task=True)
            inherited.append(replace(tainted, at=run.clock.now()))
        await run.flush()  # Otherwise a crash could leave a child that its parent has no record of.
        outcome = await self._run_child(replace(command, inherited=inherited, reopen=reopen))
        if outcome.status in ("running", "interrupted"):
            run.stop("interrupted")
            await run.block_forever(frame)


def _is_an_exposed_models_work(frame: Frame) -> bool:
    """A child run could not tell that a model's call had led to its effects."""
    callers = (each for each in frame.state.lineage() if each.reply_taint is not None)
    return any(each.taint.sources for each in callers)


def _should_resume(ended: ev.RunEnded, is_retried: bool, yes: bool) -> bool:
    """`is_retried`: the child's step has seen this ending, and was reopened."""
    outcome = ended.outcome
    if outcome.status == "waiting":  # An answered child resumes by itself.
        return yes and not all(approval.needs_person for approval in outcome.approvals)
    if outcome.status == "failed":
        return is_retried
    return outcome.status == "interrupted" or ended.cancelled_by_parent


def _adopt(frame: Frame, child: RunState) -> None:
    id, effects = child.started.run, _effects(frame, child)
    frame.emit(ev.Adopted(child=id, child_seq=child.seq, usage=child.top.usage, effects=effects))
    if child.root and child.root.taint:
        frame.read_stored([StoredTaint(child.root.taint, f"{id}/{child.root.key}")])
    for message in child.messages.values():
        frame.run.publish(replace(message, step=frame.key))
    if child.outcome and child.outcome.citations:
        frame.note(f"{CITATIONS_NOTE}{child.seq}", child.outcome.citations)
    for detour in map(plain, child.detours):
        frame.note(f"detour-{digest(detour)}", detour, "detour")


def _effects(frame: Frame, child: RunState) -> tuple[Effect, ...]:
    """The child run's effects, with the keys that they would have had in the parent."""
    found = (each for each in child.top.all_effects if each.may_have_happened)
    return tuple(replace(e, step=f"{frame.key}/{e.step.partition('/')[2]}") for e in found)


def _started(call: AgentCall, terms: ev.Terms) -> ev.RunStarted:
    frame = frame_of(call.ctx)
    run, parent = frame.run, frame.parent
    assert parent is not None
    binding = (each for each in parent.scope.restrictions if each.inherited)
    rules = tuple((r.agent, r.verdict, r.text) for r in binding if r.verdict != "only")
    inherited = (run.session, parent.scope.depth, parent.scope.max_depth, rules)
    retry = call.retry.model_dump() if call.retry else None
    definitions = dict(frame.scope.definitions)
    return ev.RunStarted(
        agent=call.name,
        task=call.task.as_input(),
        terms=terms,
        origin=ev.Origin(run.root_run, frame.key, *inherited, call.timeout, retry, definitions),
        correlation_id=call.ctx.correlation_id,
    )


async def _result(frame: Frame, child: RunState, outcome: Outcome) -> Json:
    if (error := outcome.error) is None:
        return outcome.result
    if outcome.status == "failed" and not (child.root and child.root.finished):
        # As in a single process: with no retry and no fallback.
        await frame.run.suspend_with_error(frame, error)
    raise CoveyError(error.message, kind=error.kind, partial=outcome.result)
