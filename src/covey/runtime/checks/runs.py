"""Tries to resume each unfinished run with today's code, up to its first model call or effect."""

import asyncio
from dataclasses import dataclass
from typing import Any, Literal

from covey.execution.calls import AgentCall, Call, Proceed, compose
from covey.execution.context import frame_of
from covey.execution.middleware.hooks import hooks
from covey.execution.middleware.perform import perform
from covey.execution.middleware.record import record
from covey.execution.protocols import traits_of
from covey.execution.run_state import RunState
from covey.journal.listing import RunInfo, Selection
from covey.runtime.manager import RunManager
from covey.runtime.offline import (
    MAX_SECONDS,
    NullWriter,
    execute_with_timeout,
    offline_execution,
    offline_services,
)
from covey.runtime.services import RuntimeServices
from covey.runtime.undo.plan import UNDO_AGENT
from covey.types import events as ev
from covey.types.errors import ConfigError, CoveyError, Failure, NotFound, StepError
from covey.types.outcome import UNFINISHED, Outcome
from covey.workflows.definitions import DEFINITIONS

CONCURRENCY = 20

Verdict = Literal["ok", "changed", "broken", "unchecked"]


@dataclass(frozen=True, slots=True)
class RunCheck:
    """A `changed` run would stop as changed, and a `broken` one would fail or not resume."""

    run: str
    agent: str
    verdict: Verdict
    detail: str = ""


class _BlockNewWork:
    """A middleware that lets a call run only if it has recorded steps to compare."""

    def __init__(self, recorded: set[str]) -> None:
        self._recorded = recorded
        self.new_steps: list[str] = []
        self.failures: list[str] = []

    async def __call__(self, call: Call, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        step = frame.state
        if not step.children or step.in_doubt or call.action == "step":
            if frame.key not in self._recorded and frame.parent and frame.parent.unreached:
                self.new_steps.append(frame.key)
            await frame.run.block_forever(frame)
        try:
            if isinstance(call, AgentCall) and step.kind == "workflow":
                _require_members(call)
            return await proceed(call)
        except Exception as error:
            is_early = frame.unreached or isinstance(error, ConfigError)
            if is_early and not isinstance(error, StepError):
                self.failures.append(f"step {frame.key} would fail: {Failure.of(error)}")
            raise


def _require_members(call: AgentCall) -> None:
    """A workflow goes on as it was recorded, and may name an agent that has since gone."""
    frame = frame_of(call.ctx)
    recorded = {**(frame.state.notes or {}).get(DEFINITIONS, {}), **frame.scope.definitions}
    for member in traits_of(call.target).members:
        if isinstance(member, str):
            frame.run.services.agent(member, recorded.get(member))


async def check_runs(manager: RunManager, deps: Any) -> list[RunCheck]:
    """Oldest first. A batch's rows and a fan-out's parts are runs, and are checked as such."""
    services = offline_services(manager)
    runs = (await services.store.runs(Selection(statuses=UNFINISHED)))[::-1]
    left, found = iter(runs), {}

    async def work() -> None:
        for info in left:
            found[info.run] = await _check(services, info, deps)

    await asyncio.gather(*(work() for _ in range(CONCURRENCY)))
    return [check for info in runs if (check := found[info.run])]


async def _check(services: RuntimeServices, info: RunInfo, deps: Any) -> RunCheck | None:
    verdict: Verdict
    try:
        state = RunState(await services.store.verified_events(info.run), forget=True)
        if state.terms.is_batch_or_evaluation or info.agent == UNDO_AGENT:
            return None
        verdict, detail = await _try_to_resume(services, state, deps)
        if verdict != "ok" and state.started.has_deps and deps is None:
            verdict, detail = "unchecked", "it needs deps. Use: runtime.check_runs(deps=...)"
    except NotFound:  # It has just been purged.
        return None
    except CoveyError as error:
        verdict, detail = "broken", str(error)
    return RunCheck(info.run, info.agent, verdict, services.secrets.redact(detail))


async def _try_to_resume(
    services: RuntimeServices, state: RunState, deps: Any
) -> tuple[Verdict, str]:
    started, root = state.started, state.root
    services.agent(started.agent, root.definition if root else None)
    state.apply(state.stamped(ev.RunResumed(terms=state.terms), services.clock.now()))
    had_ended, guard = bool(root and root.finished), _BlockNewWork(set(state.steps))
    chain = compose([record, guard, hooks(services.config.middleware)], perform)
    run = offline_execution(services, state, NullWriter(), chain, deps)
    task = root.input if root and root.input is not None else started.task
    outcome = await execute_with_timeout(run, task)
    return ("ok", "") if had_ended else _verdict(state, outcome, guard)


def _verdict(state: RunState, outcome: Outcome, guard: _BlockNewWork) -> tuple[Verdict, str]:
    if state.changes:
        return "changed", "\n".join(f"step {k}:\n{c.diff}" for k, c in state.changes.items())
    if outcome.status == "interrupted":
        return "unchecked", f"its own code ran for over {MAX_SECONDS} s outside any step"
    if guard.failures:
        return "broken", guard.failures[0]
    if guard.new_steps:
        return "unchecked", f"it would first run the new step {guard.new_steps[0]}"
    return "ok", ""
