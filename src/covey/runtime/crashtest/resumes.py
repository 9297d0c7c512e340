"""Stops a recorded run at each point, resumes it with today's code, and collects the findings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from math import ceil
from typing import Any

from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.runtime.crashtest.findings import CrashTest, Finding, Line
from covey.runtime.crashtest.playback import Playback
from covey.runtime.crashtest.writes import WriteWatch
from covey.runtime.manager import RunManager
from covey.runtime.offline import (
    MAX_SECONDS,
    NullWriter,
    execute_with_timeout,
    offline_execution,
    offline_services,
)
from covey.runtime.replay_hooks import without_watchers
from covey.runtime.services import RuntimeServices
from covey.runtime.undo.plan import UNDO_AGENT
from covey.types import events as ev
from covey.types.diff import diff
from covey.types.errors import ConfigError
from covey.types.values import Json

MIN_RESUMES = 16
"""A path that is chosen at random should not be missed because a run has few points."""
MAX_POINTS, MAX_POINTS_IN_COVEY = 200, 50
"""Within the user's agents, and outside them. Each resume goes through the whole run."""
_HOUR = 3600
# How much later each resume is: a crash, a night, a weekend, a month, a year.
DELAYS = (61, 13 * _HOUR + 7, 55 * _HOUR + 13, 799 * _HOUR + 29, 9000 * _HOUR + 47)
_STEP_EVENTS = (ev.StepStarted, ev.StepCompleted, ev.StepFailed, ev.StepCancelled)


async def crashtest(manager: RunManager, events: Sequence[ev.Event], deps: Any) -> CrashTest:
    """This moves the whole process's clock, so nothing else may be running."""
    recorded = RunState(events)
    started = recorded.started
    if recorded.terms.is_batch_or_evaluation or started.agent == UNDO_AGENT:
        raise ConfigError(f"{started.run} only started or undid other runs. Test one of those.")
    if started.has_deps and deps is None:
        raise ConfigError(
            f"run {started.run} was started with deps. Test it from Python, with "
            "covey.testing.assert_durable(runtime, run, deps=...)."
        )
    if manager.load or manager.watching:
        raise ConfigError("a crash test moves the clock, so its runtime must run nothing else")
    services = offline_services(manager)
    services.agent(started.agent)
    try:
        with WriteWatch() as watch:
            return await _CrashTester(services, watch, recorded, deps).run(events)
    finally:
        await services.aclose()


class _Collector(NullWriter):
    def __init__(self) -> None:
        self.events: list[ev.Event] = []

    def append(self, event: ev.Event) -> None:
        self.events.append(event)


class _CrashTester:
    def __init__(
        self, services: RuntimeServices, watch: WriteWatch, recorded: RunState, deps: Any
    ) -> None:
        self._services, self._watch, self._recorded, self._deps = services, watch, recorded, deps
        self._lines: dict[str, Line | None] = {}
        self._findings: dict[tuple[str, bool], Finding] = {}
        self._notes: list[str] = []
        self._results: dict[StepState, list[Json]] = defaultdict(list)

    async def run(self, events: Sequence[ev.Event]) -> CrashTest:
        started = replace(self._recorded.started, terms=replace(self._recorded.terms, budget={}))
        first, new_events = await self._execute([started], started.at)
        self._add_findings(each for each in first.findings if each.kind == "write")
        has_only_gained_steps = first.new_steps and not (first.findings or any(first.skipped()))
        if has_only_gained_steps:
            self._notes.append(
                f"Today's code makes steps that the run did not, such as {first.new_steps[0]}. "
                "Those that only read were run, and the others got a stub."
            )
        if has_only_gained_steps or not _is_one_attempt(events):
            events = [started, *new_events]
            self._recorded = RunState(events)
        else:
            self._remember_results(first)
        points = _points(events, self._recorded)
        resumes = islice(cycle(reversed(points)), max(len(points), MIN_RESUMES))
        for number, (point, delay) in enumerate(zip(resumes, cycle(DELAYS))):
            if number >= len(points) and (self._findings or not self._lines):
                break
            await self._resume(events[:point], events[point - 1].at + delay)
        if not self._findings:
            self._add_findings(self._changed_results())
        notes = [*dict.fromkeys(self._notes)]
        return CrashTest(started.run, len(points), [*self._findings.values()], notes)

    async def _resume(self, events: Sequence[ev.Event], at: float) -> None:
        playback, new_events = await self._execute(events, at)
        # The code may have failed, or taken another path, only because its write was prevented.
        if writes := [each for each in playback.findings if each.kind == "write"]:
            self._add_findings(writes)
            return
        for event in new_events:
            if isinstance(event, ev.ChangeFound):
                problem = f"a resume gives {event.step} other input, and stops\n{event.diff}"
                playback.add_finding("changed", event.step, problem)
        if not playback.findings and (step := next(playback.skipped(), None)):
            agent = self._lines.get(f"{step.key.rpartition('/')[0]}/")
            line = self._lines.get(step.key) or (agent.quoting(step.name) if agent else None)
            problem = f'a resume leaves out the {step.action} "{step.name}"'
            playback.add_finding("skipped", step.key, problem, line)
        self._add_findings(playback.findings[:1])  # The others may only follow from the first.
        self._remember_results(playback)
        if key := playback.diverged_at:
            self._notes.append(
                f"A model agent or a workflow has changed, so the test ends at {key}."
            )

    async def _execute(
        self, events: Sequence[ev.Event], at: float
    ) -> tuple[Playback, list[ev.Event]]:
        import time_machine

        services, state, writer = self._services, RunState(events), _Collector()
        middleware = without_watchers(services.config.middleware)
        playback = Playback(self._recorded, state.seq, self._watch, middleware, self._lines)
        if state.seq > 1:
            state.apply(state.stamped(ev.RunResumed(terms=state.terms), at))
        run = offline_execution(services, state, writer, playback.chain, self._deps)
        name, root = state.started.agent, self._recorded.root
        for note, data in (self._recorded.top.notes or {}).items():
            run.top.note(note, data)
        with time_machine.travel(at):
            outcome = await execute_with_timeout(run, root.input if root else state.started.task)
            await self._watch.end_background_work()
        if outcome.status == "interrupted":
            raise ConfigError(
                f'"{name}" ran for over {MAX_SECONDS} s outside its steps, and each resume would '
                "do so again. Move slow work into ctx.step, and wait with ctx.sleep."
            )
        return playback, writer.events

    def _add_findings(self, findings: Iterable[Finding]) -> None:
        redact = self._services.secrets.redact
        for each in findings:
            masked = replace(each, problem=redact(each.problem), code=redact(each.code))
            self._findings.setdefault((each.where or each.step, each.kind == "write"), masked)

    def _remember_results(self, playback: Playback) -> None:
        for step, result in playback.results.items():
            self._results[step].append(self._services.secrets.mask(result))

    def _changed_results(self) -> Iterator[Finding]:
        """A result that differs each time only holds the time, or the like, which does no harm."""
        for step, (result, *others) in self._results.items():
            changes = diff(self._services.secrets.mask(step.value), result)
            if changes and all(each == result for each in others):
                problem = f'after a resume, "{step.name}" has another result\n{changes}'
                yield Finding.at(self._lines.get(f"{step.key}/"), "result", step.key, problem)


def _is_one_attempt(events: Sequence[ev.Event]) -> bool:
    """False if steps were tried again, redone or copied, which changes earlier results."""
    ended: set[str] = set()
    for event in events:
        if isinstance(event, ev.StepFailed | ev.StepCancelled):
            ended.add(event.step)
        elif (
            isinstance(event, ev.StepReset | ev.StepKept | ev.ChangeFound)
            or (isinstance(event, ev.StepStarted) and event.step in ended)
            or (isinstance(event, ev.RunStarted) and event.forked_from)
        ):
            return False
    return True


def _points(events: Sequence[ev.Event], state: RunState) -> list[int]:
    """Each number of events after which a step has just begun or ended."""
    in_user_code: list[int] = []
    in_covey: list[int] = []
    open_agents: set[str] = set()
    for count, event in enumerate(events, 1):
        if isinstance(event, _STEP_EVENTS):
            step, has_begun = state.step(event.step), isinstance(event, ev.StepStarted)
            if step.action == "agent" and step.is_user_code:
                (open_agents.add if has_begun else open_agents.discard)(step.key)
            if has_begun or step is not state.root:
                (in_user_code if open_agents else in_covey).append(count)
    return sorted([*_sample(in_user_code, MAX_POINTS), *_sample(in_covey, MAX_POINTS_IN_COVEY)])


def _sample(points: list[int], limit: int) -> list[int]:
    """Evenly spread, and with the last, whose resume checks the input of every earlier step."""
    return points[:: -(ceil(len(points) / limit) or 1)]
