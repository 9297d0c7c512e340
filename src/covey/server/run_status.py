"""A run's current status, for callers who wait for its result and do not read its events."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass, replace
from typing import Literal

from covey.runtime.feed import Stuck
from covey.server.service import Service
from covey.types import events as ev
from covey.types.errors import NotFound
from covey.types.outcome import FINAL, Outcome, Status

State = Status | Literal["stuck"]
ENDED: tuple[State, ...] = (*FINAL, "failed")
SETTLED: tuple[State, ...] = (*ENDED, "waiting", "stuck")


@dataclass(frozen=True, slots=True)
class RunStatus:
    started: ev.RunStarted
    last: ev.Event
    outcome: Outcome
    """The status is `waiting` only while none of the run's waits has ended."""
    is_stuck: bool = False
    """If true, `outcome.error` says why the run cannot continue."""

    @property
    def state(self) -> State:
        return "stuck" if self.is_stuck else self.outcome.status


async def get_run_status(service: Service, run: str) -> RunStatus:
    if (ends := await service.store.ends(run)) is None:
        raise NotFound(f'unknown run "{run}"')
    if ends[0].has_deps:
        await service.check_deps(run)
    last = ends[1]
    outcome = last.outcome if isinstance(last, ev.RunEnded) else Outcome(run, "running")
    if outcome.status == "waiting" and await service.store.is_answered(outcome):
        outcome = replace(outcome, status="running", approvals=[], waits=[])
    if stuck := service.feed.stuck_at(run, last.seq):
        return RunStatus(*ends, replace(outcome, error=stuck.why), is_stuck=True)
    return RunStatus(*ends, outcome)


async def progress(
    service: Service, since: RunStatus, until: Collection[State], after: int | None = None
) -> AsyncGenerator[str | RunStatus | None, None]:
    """Yield text when a step starts, a `RunStatus` when the run stops, and None as a keep-alive.

    The stream ends at a state in `until`, or when the server stops. `after` is an event's `seq`.
    """
    if since.state in until:
        return
    run, after = since.outcome.run, since.last.seq if after is None else after
    events = service.feed.follow(run, after, until_final=True, include_stuck=True)
    async with contextlib.aclosing(events):
        async for event in events:
            match event:
                case None:
                    yield None
                case ev.StepStarted():
                    yield f"{event.action} {event.name}"
                case ev.RunEnded() | Stuck():
                    yield (run_status := await get_run_status(service, run))
                    if run_status.state in until:
                        return


async def wait_until_settled(service: Service, run: str, seconds: float) -> None:
    """Wait up to `seconds` for the run to end, be suspended, or get stuck."""
    await service.check_deps(run)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            after = max(await service.last_seq(run) - 1, 0)
            events = service.feed.follow(run, after, until_final=True, include_stuck=True)
            async with contextlib.aclosing(events):
                async for event in events:
                    if isinstance(event, Stuck) or await _is_settled(service, run, event):
                        return


async def _is_settled(service: Service, run: str, event: ev.Event | None) -> bool:
    """Whether `event` is the run's latest `RunEnded`, with none of its waits ended."""
    if not isinstance(event, ev.RunEnded):
        return False
    if not await service.feed.is_over(run, event.seq, until_final=False):
        return False
    return not await service.store.is_answered(event.outcome)
