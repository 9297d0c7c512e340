"""Runs that another run starts, as a batch does for its rows. They share its budget."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from covey.execution.budgets import BudgetScope
from covey.execution.frame import Frame
from covey.journal.reading import Ends
from covey.journal.store import Store
from covey.pools.slots import Priority, WeightedQueue
from covey.runtime.batch.file_format import FileFormat
from covey.runtime.commands import Resume, RunChild, Start, child_command
from covey.runtime.manager import RunManager
from covey.runtime.parent_budgets import count_child_usage
from covey.runtime.run_options import RunOptions, start_command
from covey.runtime.services import RuntimeServices
from covey.types import events as ev
from covey.types.errors import ConfigError, CoveyError, Taken
from covey.types.outcome import Answer, Outcome
from covey.types.values import Json

T = TypeVar("T")
DEFAULT_CONCURRENCY = 8


def parent_command(
    services: RuntimeServices,
    agent: str,
    prompt: str,
    parent_options: Mapping[str, Any],
    options: RunOptions,
) -> Start:
    """The command that starts a batch or an evaluation. A resume may change `parent_options`."""
    command = start_command(services, agent, prompt, options)
    # The project's default budget applies to each child. The parent has only an explicit budget.
    command.started.terms = terms = replace(command.terms, options=dict(parent_options))
    return replace(command, terms=terms)


def checked_concurrency(given: int | None) -> int | None:
    if given is not None and not (isinstance(given, int) and given > 0):
        raise ConfigError(f"concurrency should be a whole number from 1, not {given!r}")
    return given


async def with_format(store: Store, command: Resume, format: FileFormat) -> Resume:
    """Add `format` to a resume command, to change how a file of rows or cases is read."""
    if not (given := format.given()):
        return command
    ends = await store.ends(command.id)
    if ends and "file" not in ends[0].terms.options:
        raise ConfigError(
            f"run {command.id} reads no file of rows or cases, so resume it without an encoding, "
            "a decimal mark or a date order."
        )
    return replace(command, terms=command.terms.amended(ev.Terms(options=given)))


@dataclass(frozen=True, slots=True)
class Child:
    id: str
    agent: str
    task: Json
    labels: Mapping[str, str] = field(default_factory=dict)
    model: list[str] = field(default_factory=list)
    session: str | None = None
    trial: ev.Trial | None = None


class ChildRuns:
    """Starts and resumes child runs. Keeps no state per child, since the journal has each by id."""

    def __init__(
        self, manager: RunManager, frame: Frame, shares: Iterable[BudgetScope] = ()
    ) -> None:
        self._manager = manager
        self._store = manager.services.store
        self._frame = frame
        self._run = frame.run
        self._shares = {str(share.holder): share for share in shares}
        self._scopes = [*frame.scope.budgets, *self._shares.values()]
        self._due: set[str] = set()

    async def __aenter__(self) -> "ChildRuns":
        await self._count_usage()
        await self._run.budget_store.balances(self._frame, self._scopes)
        self._due = set(await self._run.journal_call(self._store.due(parent=self._run.id)))
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._manager.services.cluster and not self._run.ending:
            await self._count_usage()
        if self._run.suspending and not self._run.ending:
            # The unfinished children are interrupted, and have not failed.
            await self._run.block_forever(self._frame)

    def raise_if_out_of_budget(self, partial: Json) -> None:
        for scope in self._scopes:
            if scope.exhausted:
                raise CoveyError(scope.exhausted_error().message, kind="budget", partial=partial)

    async def each(
        self,
        items: Iterable[T] | AsyncIterable[T],
        work: Callable[[T], Awaitable[None]],
        *,
        window: int | None = None,
        widths: Mapping[str, int] | None = None,
        partition_of: Callable[[T], tuple[str, Priority]] = lambda _: ("", "normal"),
    ) -> None:
        """Work through `items`, a few at a time, until they or the budget run out.

        At most `window` items have been read and are not yet done. A partition is named after the
        agent that works on its items, and `widths` limits how many of those run at once.
        """
        window = window or self._run.state.terms.options.get("concurrency") or DEFAULT_CONCURRENCY
        widths = widths or {}
        capacity = asyncio.Semaphore(window - 1)  # Minus the item that is being read.
        queues: defaultdict[str, WeightedQueue[T]] = defaultdict(WeightedQueue)
        workers: Counter[str] = Counter()
        source_error: Exception | None = None

        async def worker(partition: str) -> None:
            while queues[partition]:
                item = queues[partition].pop()
                if self._may_continue(partition):
                    await work(item)
                capacity.release()
            workers[partition] -= 1

        async with asyncio.TaskGroup() as group:
            try:
                async for item in asynchronous(items):
                    partition, priority = partition_of(item)
                    queues[partition].add(item, priority)
                    if workers[partition] < widths.get(partition, window):
                        workers[partition] += 1
                        group.create_task(worker(partition))
                    await capacity.acquire()
                    if not self._may_continue():
                        break
            except Exception as error:  # From `items`. Finish the items already read first.
                source_error = error
        if source_error:
            raise source_error

    async def outcome(self, child: Child, ends: Ends | None) -> Outcome:
        """Start or resume a child, unless it cannot make progress. `ends` is from the store."""
        if ends and isinstance(last := ends[1], ev.RunEnded):
            answerable = child.id in self._due or self._run.waits.approver.yes
            status, error = last.outcome.status, last.outcome.error
            # A batch that goes on after a crash, or on another worker, was not asked to retry.
            has_failed = status == "failed" and not (error and error.kind == "budget")
            if has_failed and last.batch_resumes >= self._run.state.terms.batch_resumes:
                return last.outcome
            if last.outcome.is_final or (status == "waiting" and not answerable):
                return last.outcome
        return await self.run(child, ends)

    async def run(
        self, child: Child, ends: Ends | None, answer: tuple[str, Answer] | None = None
    ) -> Outcome:
        """Start or resume a child, whatever its status. `answer` ends the wait with that id."""
        if answer and self._manager.services.cluster:  # Any worker may go on with the child.
            with suppress(Taken):
                await self._run.journal_call(self._store.post(*answer))
        outcome = await self._manager.run_child(replace(self._command(child, ends), answer=answer))
        if outcome.status == "running":  # This process has stopped waiting for the child.
            if not self._run.suspending:
                self._run.interrupt()
            return replace(outcome, status="interrupted")
        if outcome.error and outcome.error.kind == "budget":
            balances = await self._run.budget_store.balances(self._frame, self._scopes)
            for scope, balance in zip(self._scopes, balances, strict=True):
                scope.exhausted = balance.exhausted
        return outcome

    async def _count_usage(self) -> None:
        by_agent = await self._run.journal_call(self._store.child_usage(self._run.id))
        count_child_usage(by_agent, self._run.state.top, self._shares.values())

    def _scopes_of(self, agent: str) -> tuple[BudgetScope, ...]:
        share = self._shares.get(agent)
        return (*self._frame.scope.budgets, share) if share else self._frame.scope.budgets

    def _may_continue(self, partition: str = "") -> bool:
        return not (
            self._run.suspending or any(each.exhausted for each in self._scopes_of(partition))
        )

    def _command(self, child: Child, ends: Ends | None) -> RunChild:
        run, defaults = self._run, self._manager.services.default_terms
        own = run.state.terms
        model = child.model or own.model
        terms = replace(own, budget=defaults.budget, options={}, model=model, trial=child.trial)
        started = ev.RunStarted(
            agent=child.agent,
            task=child.task,
            terms=defaults.amended(terms),
            labels=dict(child.labels),
            session=child.session,
            correlation_id=run.state.started.correlation_id,
            has_deps=run.deps is not None,
        )
        scopes = self._scopes_of(ends[0].agent if ends else child.agent)
        return child_command(run, child.id, None if ends else started, terms, scopes)


async def asynchronous(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
