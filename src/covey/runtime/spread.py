"""The link that makes a fan-out's parts runs of their own, for the workers of a cluster to take."""

import asyncio
import contextlib
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from covey.core import events as ev
from covey.core.calls import AgentCall, Call, Proceed
from covey.core.context import frame_of
from covey.core.errors import CoveyError, Failure
from covey.core.frame import Frame
from covey.core.outcome import Outcome
from covey.core.record import Record
from covey.core.values import Json, digest, plain
from covey.runtime.driver import Order

if TYPE_CHECKING:
    from covey.runtime.engine import Engine

_GIVEN_UP = "the step that it stood for was cancelled"
_AGAIN = "+"
# What a part's next run starts with, after one that was cancelled: all that it had done.
_WORK = (
    *(ev.StepStarted, ev.StepChanged, ev.StepRetried, ev.StepCompleted, ev.StepFailed),
    *(ev.EffectIntended, ev.EffectFailed, ev.EffectPostponed, ev.Noted, ev.Published),
)


class Spread:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._store = engine.parts.store

    async def __call__(self, call: Call, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        if not (isinstance(call, AgentCall) and (frame.record.adopted or self._travels(call))):
            return await proceed(call)
        if not self._engine.cluster:
            problem = f"step {frame.key} was begun on a cluster. Set `engine`, and resume."
            await frame.run.halt(frame, Failure("config", problem))
        if not frame.record.adopted:
            frame.emit(ev.Adopted(child=f"{frame.run.id}:{digest(frame.key)}"))
        try:
            return await self._see_through(call)
        except asyncio.CancelledError:
            if not frame.run.ending and (adopted := frame.record.adopted):
                with contextlib.suppress(CoveyError):  # Such as that it has not been created.
                    await self._store.post_cancel(adopted.child, _GIVEN_UP)
            raise

    def _travels(self, call: AgentCall) -> bool:
        """Another worker can find it by its name, and it is bound to nothing in this one."""
        frame = frame_of(call.ctx)
        return bool(
            self._engine.cluster
            and frame.parent
            and frame.parent.spreads
            and self._engine.host.agents.get(call.name) is call.target
            and not (frame.seats or frame.hierarchy or frame.record.children)
        )

    async def _see_through(self, call: AgentCall) -> Json:
        frame = frame_of(call.ctx)
        run, adopted = frame.run, frame.record.adopted
        assert adopted is not None
        ends = await run.guarded(self._store.ends(id := adopted.child))
        last = ends[1] if ends and isinstance(ends[1], ev.RunEnded) else None
        # An end that this step has met before, and has been opened again for.
        is_retried = last is not None and last.seq == adopted.child_seq
        if last and last.outcome.status == "cancelled":
            if is_retried or str(last.outcome.error) == _GIVEN_UP:
                frame.emit(ev.Adopted(child=id, child_seq=last.seq, usage=last.outcome.usage))
                frame.emit(ev.Adopted(child=(id := id + _AGAIN)))
                await self._play(call, id)
        elif not last or _goes_on(last.outcome, is_retried, run.questions.attendant.yes):
            await self._play(call, id)

        child = Record(await run.guarded(self._store.events(id)))
        if child.outcome is None:  # It was answered just now, and has gone on.
            return await self._see_through(call)
        frame.emit(ev.Adopted(child=id, child_seq=child.seq, usage=child.top.usage))
        for message in child.messages.values():
            run.publish(replace(message, step=frame.key))
        for detour in map(plain, child.detours):
            frame.note(f"detour-{digest(detour)}", detour, "detour")
        return await _result(frame, child, child.outcome)

    async def _play(self, call: AgentCall, id: str) -> None:
        frame = frame_of(call.ctx)
        run, parent = frame.run, frame.parent
        assert parent is not None
        shared = {account.id: account.lend() for account in parent.accounts}
        terms = replace(run.record.terms, budget={}, reject_if=None, shared=shared)
        before = id.removesuffix(_AGAIN)
        earlier = await run.guarded(self._store.events(before)) if before != id else []
        kept = [event for event in earlier if isinstance(event, _WORK)]
        kept = kept or [replace(each, step="") for each in run.record.messages.values()]
        first = [_started(call, terms), *kept]
        order = Order(
            id,
            [replace(event, run=id, seq=seq) for seq, event in enumerate(first, 1)],
            terms=terms,
            parent=run,
        )
        await run.bank.balances(frame, parent.accounts)
        await run.flush()  # Or a crash could leave a child that its parent knows nothing of.
        if (await self._engine.play_child(order)).status in ("running", "interrupted"):
            run.stop("interrupted")
            await run.hold(frame)


def _goes_on(outcome: Outcome, is_retried: bool, yes: bool) -> bool:
    if outcome.status == "waiting":  # One that has been answered goes on by itself.
        return yes and not all(approval.needs_person for approval in outcome.approvals)
    return outcome.status == "interrupted" or (outcome.status == "failed" and is_retried)


def _started(call: AgentCall, terms: ev.Terms) -> ev.RunStarted:
    frame = frame_of(call.ctx)
    run, parent, own = frame.run, frame.parent, frame.run.record.started
    assert parent is not None
    binding = (each for each in parent.restrictions if each.inherited)
    rules = tuple((r.agent, r.verdict, r.text) for r in binding if r.verdict != "only")
    inherited = (run.session, parent.depth, parent.deepest, rules)
    retry = call.retry.model_dump() if call.retry else None
    return ev.RunStarted(
        at=time.time(),
        agent=call.name,
        task=call.task.to_json(),
        terms=terms,
        user=own.user,
        labels=own.labels,
        parent=run.id,
        origin=ev.Origin(run.home, frame.key, *inherited, call.timeout, retry),
        correlation_id=call.ctx.correlation_id,
    )


async def _result(frame: Frame, child: Record, outcome: Outcome) -> Json:
    run = frame.run
    if outcome.status == "waiting":  # When it has gone on, it has this run taken up again.
        run.adopted_approvals += outcome.approvals
        await run.hold(frame)
    if (error := outcome.error) is None:
        return outcome.result
    if outcome.status == "failed" and not (child.root and child.root.finished):
        await run.halt(frame, error)  # As it would have here, with no retry and no fallback.
    raise CoveyError(error.message, kind=error.kind, partial=outcome.result)
