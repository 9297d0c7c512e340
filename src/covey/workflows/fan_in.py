"""Runs parts of a workflow concurrently, and combines their results."""

import asyncio
import pkgutil
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pydantic import PlainValidator

from covey.execution.frame import Frame
from covey.types.errors import CoveyError, Failure, Rejected, StepError, unknown
from covey.types.values import Json, as_text, clip, digest
from covey.workflows.expression import Expression
from covey.workflows.flow import SKIPPED, Body, Flow
from covey.workflows.running import run_step
from covey.workflows.spec import paths_read
from covey.workflows.step import Step

WITH_ONE_WINNER = ("first_success", "vote", "consensus")
STRATEGIES = ("all_complete", "merge", *WITH_ONE_WINNER)
WINNER = "winner"
MAX_FAILURES_NAMED = 10

Parts = Mapping[str, Body]
"""The parts to run, by tag, in the order in which they were listed."""


@dataclass(frozen=True, slots=True)
class Tagged:
    """The outcome of one part, as passed to a reducer. `error` is None for a success."""

    tag: str
    result: Json = None
    error: Failure | None = None


def _validate_strategy(value: Any) -> Any:
    if callable(value) or value in STRATEGIES or re.fullmatch(r"[\w.]+:[\w.]+", str(value)):
        return value
    problem = unknown("strategy", str(value), STRATEGIES)
    raise ValueError(f"{problem} A reducer of your own is written as module:function.")


Strategy = Annotated[Any, PlainValidator(_validate_strategy, json_schema_input_type=str)]


def part(step: Step, tag: str | None = None, **extras: Json) -> Body:
    async def execute(flow: Flow) -> Json:
        flow.extras = {**flow.extras, **extras}
        return await run_step(flow, step, tag)

    return execute


def without_item_source(flow: Flow, step: Step, source: Expression) -> Step:
    """`step` without the results that hold the items: a copy per item would be quadratic."""
    if flow.spec.receives(step) is not None:
        return step
    paths = paths_read(source, flow.spec.conditions)
    read = {name for path in paths for name in (path[1:2] if path[0] == "steps" else path[:1])}
    others = [name for name in flow.results if name not in read]
    return step.model_copy(update={"receives": ["input", *others]})


async def run_parts(
    flow: Flow,
    parts: Parts,
    strategy: Strategy = "merge",
    *,
    concurrency: int | None = None,
    continue_on_error: bool = False,
) -> Json:
    """Run `parts` in isolation from one another. `flow` adopts the results that are used."""
    race = strategy == "first_success"
    runner = _PartRunner(
        flow, parts, concurrency or len(parts), race=race, tolerant=continue_on_error or race
    )
    try:
        results, errors = await runner.run()
    except BaseException:
        runner.adopt_results(list(parts))  # Keep what has finished as the partial result.
        raise
    runner.adopt_results([tag for tag in parts if tag in results or not (race or tag in errors)])
    for tag, error in errors.items():
        flow.detour(tag, "failed", str(error))
        if isinstance(error, StepError):
            flow.frame.handled(error)

    if strategy in ("merge", "all_complete"):
        return results
    if strategy in STRATEGIES:
        return _choose(flow, strategy, results) if results else SKIPPED
    reducer = pkgutil.resolve_name(strategy) if isinstance(strategy, str) else strategy
    outcomes = [
        Tagged(tag, results.get(tag), Failure.of(errors[tag]) if tag in errors else None)
        for tag in parts
        if tag in results or tag in errors
    ]
    return await flow.ctx.step("reduce", partial(reducer, outcomes), read_only=True)


def _last_step_so_far(frame: Frame) -> str:
    """Ignores the steps that only an earlier execution has reached, since they may be parts."""
    steps = frame.state.children.items()
    ended = {name: step.last_seq for name, step in steps if name not in frame.unreached}
    return max(ended, key=ended.__getitem__, default="")


class _PartRunner:
    """After a failure that is not tolerated, running parts finish and no new part starts."""

    def __init__(
        self, flow: Flow, parts: Parts, concurrency: int, *, race: bool, tolerant: bool
    ) -> None:
        self._flow, self._parts = flow, parts
        self._concurrency, self._race, self._tolerant = concurrency, race, tolerant
        self._split_after = _last_step_so_far(flow.frame)
        self._started: dict[str, Flow] = {}
        self._results: dict[str, Json] = {}
        self._errors: dict[str, CoveyError] = {}

    async def run(self) -> tuple[dict[str, Json], dict[str, CoveyError]]:
        """The results and the tolerated failures, both in the order of the parts."""
        frame, tags = self._flow.frame, list(self._parts)
        notes = frame.state.notes or {}
        if self._race and WINNER in notes:
            tags = [notes[WINNER]]  # On a resume, the losers do not run again.
        # Timing decides how many parts start before a failure, so that number is recorded.
        stop = f"stopped-{digest([tags, frame.state.reopenings], 4)}"
        started = notes.get(stop, 0)
        await self._run_all(tags[:started], stop_on_error=False)
        if not self._errors:
            await self._run_all(tags[started:], stop_on_error=not self._tolerant)

        results = {tag: self._results[tag] for tag in tags if tag in self._results}
        errors = {tag: self._errors[tag] for tag in tags if tag in self._errors}
        if errors and not (self._tolerant and results):
            if not self._tolerant:
                frame.note(stop, len(self._started))
            raise _combined_error(errors, len(tags))
        return results, errors

    def adopt_results(self, tags: Sequence[str]) -> None:
        for tag in filter(self._started.__contains__, tags):
            self._flow.own |= self._started[tag].own

    async def _run_all(self, tags: Sequence[str], *, stop_on_error: bool) -> None:
        queue = iter(tags[self._concurrency :])

        async def worker(tag: str | None) -> None:
            while tag is not None:
                await self._run_part(tag)
                if self._race and tag in self._results:
                    for loser in workers:
                        if loser is not asyncio.current_task():
                            loser.cancel()
                stopped = self._is_won() or (stop_on_error and self._errors)
                tag = None if stopped else next(queue, None)

        async with asyncio.TaskGroup() as group:
            workers = [group.create_task(worker(tag)) for tag in tags[: self._concurrency]]

    async def _run_part(self, tag: str) -> None:
        flow = self._started[tag] = self._flow.branch()
        flow.split_after = self._split_after
        try:
            result = await self._parts[tag](flow)
        except CoveyError as error:
            self._errors[tag] = error
            return
        if result is SKIPPED or self._is_won():  # A loser may have ignored its cancellation.
            return
        if self._race:
            self._flow.frame.note(WINNER, tag)  # Recorded before the result is used.
        self._results[tag] = result

    def _is_won(self) -> bool:
        return self._race and bool(self._results)


def _combined_error(errors: Mapping[str, CoveyError], total: int) -> CoveyError:
    listed = [f"{tag}: {clip(str(error), 300)}" for tag, error in errors.items()]
    more = [f"and {len(listed) - MAX_FAILURES_NAMED} more"] * (len(listed) > MAX_FAILURES_NAMED)
    message = f"{len(errors)} of {total} failed. {'; '.join(listed[:MAX_FAILURES_NAMED] + more)}"
    # A rejection is final, so it takes precedence over failures that a resume could retry.
    first = next(
        (e for e in errors.values() if isinstance(e, Rejected)), next(iter(errors.values()))
    )
    error = (Rejected if isinstance(first, Rejected) else StepError)(message, kind=first.kind)
    error.__cause__ = ExceptionGroup("the failures", list(errors.values()))  # Resume retries all.
    return error


def _choose(flow: Flow, strategy: str, results: Mapping[str, Json]) -> Json:
    ballots = {tag: digest(_canonical(result)) for tag, result in results.items()}
    # Equal counts keep the order in which they were first seen, so a tie goes to the earliest.
    counts = Counter(ballots.values())
    best, votes = counts.most_common(1)[0]
    tag = next(tag for tag, ballot in ballots.items() if ballot == best)
    agreed = strategy != "consensus" or len(counts) == 1
    values = {"votes": votes, "of": len(results)}
    flow.record_decision("fan-in", strategy, tag if agreed else None, values)
    if not agreed:
        other = next(tag for tag, ballot in ballots.items() if ballot != best)
        details = [f"{each} gave {clip(as_text(results[each]), 100)}" for each in (tag, other)]
        raise CoveyError(f"no consensus: {', but '.join(details)}", kind="consensus")
    return results[tag]


def _canonical(value: Json) -> Json:
    """1 and 1.0 are the same JSON number, and true is neither."""
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
