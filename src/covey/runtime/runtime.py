"""`Runtime`: the public API for starting, resuming and inspecting runs."""

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Self,
    TypeVar,
    Unpack,
    cast,
    get_args,
    overload,
)

from covey.adapters.base import Adapter
from covey.adapters.catalogue import Factory
from covey.agents.general import ONE_TOOL
from covey.execution.calls import Middleware
from covey.execution.middleware.hooks import watching
from covey.execution.protocols import ModelLike, TypedAgent
from covey.execution.threads import require_sync
from covey.guard.grants.aps import Delegation
from covey.journal.boards import key_counts
from covey.journal.entries import Verification
from covey.journal.listing import RunInfo, Selection
from covey.journal.spend import by_day
from covey.pools.agents import Pool, Strategy
from covey.pools.shares import PoolShares
from covey.runtime import messages, turns
from covey.runtime.bridge import Bridge
from covey.runtime.config import RuntimeConfig, Subscriber, build_config, directory
from covey.runtime.manager import RunManager
from covey.runtime.options import LoadOptions, PathLike, RuntimeOptions
from covey.runtime.own_agents import own_agents
from covey.runtime.registry import AgentLike
from covey.runtime.run_options import (
    ChangeOptions,
    ResumeOptions,
    RunOptions,
    amended_command,
    start_command,
)
from covey.runtime.runner import Runner
from covey.runtime.services import model_names
from covey.types import events as ev
from covey.types.durations import Age, parse_age
from covey.types.errors import ConfigError, Taken, unknown
from covey.types.grant import Grant
from covey.types.outcome import Answer, Approval, Outcome, ResultT_co, Status
from covey.types.values import Json

if TYPE_CHECKING:
    from covey.knowledge.api import Knowledge
    from covey.pools.use import PoolUse
    from covey.reports import conversation
    from covey.reports.trace import Trace
    from covey.runtime.checks.runs import RunCheck
    from covey.runtime.evaluation.api import Report
    from covey.runtime.evaluation.plan import Cases, Tools
    from covey.runtime.evaluation.scoring import Scorer
    from covey.runtime.replay import Replay
    from covey.state.blackboard.api import Blackboard
    from covey.state.memory.api import Memory
    from covey.state.messages import Bus
    from covey.state.operation import Operation
    from covey.types.feedback import Feedback

logger = logging.getLogger("covey")

M = TypeVar("M", bound=Middleware)


class RunHandle(Generic[ResultT_co]):
    """A run that is executing. `id` is the run's id. Await the handle for the outcome."""

    def __init__(self, runner: Runner) -> None:
        self.id = runner.id
        self._runner = runner

    def __await__(self) -> Generator[Any, None, Outcome[ResultT_co]]:
        return asyncio.shield(self._runner.task).__await__()


class Runtime:
    """Runs agents. Every key of `covey.yaml` is a keyword here; no configuration file is read.

    Use a runtime with `async with`, or with `with` around `run_sync`. Leaving the block interrupts
    the runs under way, which stay resumable, and stops the MCP servers.

    Relative paths start at `folder`, which defaults to the current directory.
    """

    def __init__(
        self,
        agents: Iterable[AgentLike] | Mapping[str, AgentLike] = (),
        *,
        folder: PathLike | None = None,
        **options: Unpack[RuntimeOptions],
    ) -> None:
        self._config = config = build_config(Path(folder or ".").resolve(), options)
        model = options.get("model") or config.env.get("COVEY_MODEL") or None
        config.default_model = model_names(model, config)
        self._store, settings = config.store, config.settings
        self._managers: dict[asyncio.AbstractEventLoop, RunManager] = {}
        self._batches = 0
        """Calls of `batch` in progress, which read the journal before their runs start."""
        self._bridge: Bridge | None = None
        self._bridging = threading.Lock()
        config.registry.built_in |= own_agents(self._manager)
        for name, adapter in (options.get("adapters") or {}).items():
            self.add_adapter(name, adapter)
        config.registry.add_all(agents)
        config.registry.add_all(Pool(name, **p.given()) for name, p in settings.pools.items())
        config.registry.add_all(Strategy(n, **s.given()) for n, s in settings.strategies.items())
        for tool in options.get("tools", ()):
            config.registry.add_tool(tool)
        for middleware in options.get("middleware", ()):
            self.use(middleware)

    @classmethod
    def load(cls, folder: PathLike = ".", **overrides: Unpack[LoadOptions]) -> Self:
        """Read a project, running its Python files. `overrides` are the constructor's keywords.

        A broken agent, tool or workflow file is logged, and is an error for whatever needs it.
        """
        from covey.project.load import load_project

        project = load_project(directory(folder), overrides)
        runtime = cls(**project.keywords)
        runtime._config.project = project
        runtime._config.registry.learn(project)
        for problem in project.problems:
            logger.warning("%s", problem)
        return runtime

    # Setting up.

    @overload
    def add(self, agent: AgentLike, /) -> None: ...
    @overload
    def add(self, name: str, agent: AgentLike, /) -> None: ...
    def add(self, first: AgentLike | str, second: AgentLike | None = None, /) -> None:
        """Register an agent, a function or a framework's object, optionally under another name.

        A mapping declares an agent, as an entry of `agents` in `covey.yaml` does.
        """
        registry = self._config.registry
        if not isinstance(first, str):
            registry.add(first)
        elif second is None:
            raise ConfigError(f'add("{first}") needs the agent too')
        else:
            registry.add(second, first)

    def add_adapter(self, name: str, adapter: Adapter | Factory) -> None:
        """Register an adapter. A class or a factory function is called on first use."""
        self._config.registry.add_adapter(name, adapter)

    def add_route(self, pattern: str, adapter: str) -> None:
        """Look for agents whose names match this glob in that adapter, after earlier routes."""
        router = self._config.registry.router
        router.routes[pattern] = adapter
        router.forget()

    async def agents(self) -> list[Json]:
        """Each agent's `name`, `description`, `kind` and `tools`, as `covey agents` lists them."""
        from covey.runtime.inventory import list_agents

        return await list_agents(self._manager().services)

    async def health(self, *names: str) -> dict[str, str | None]:
        """Map each name to its problem, or to None. Without names, check all adapters' agents."""
        from covey.runtime.checks.health import health

        return await health(self._manager().services, names)

    def use(self, middleware: M, *, priority: int | None = None, watch: bool = False) -> M:
        """Add a middleware or a hook to every call. Lower priority runs first; the default is 0.

        Text is not streamed while it could still be changed or refused. `watch` declares that this
        one only observes.
        """
        if not callable(middleware):
            raise ConfigError(f"{middleware!r} is not a middleware: `async def f(call, proceed)`")
        priority = getattr(middleware, "priority", 0) if priority is None else priority
        self._config.middleware.append((priority, watching(middleware) if watch else middleware))
        return middleware

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        """Call `subscriber(event)`, which must not block, until the returned function is called."""
        require_sync(subscriber)
        self._config.subscribers.append(subscriber)
        return lambda: self._config.subscribers.remove(subscriber)

    # Running.

    @overload
    async def run(
        self, agent: TypedAgent[ResultT_co], prompt: str = "", **options: Unpack[RunOptions]
    ) -> Outcome[ResultT_co]: ...
    @overload
    async def run(
        self, agent: object, prompt: str = "", **options: Unpack[RunOptions]
    ) -> Outcome: ...
    async def run(
        self, agent: AgentLike | str, prompt: str = "", **options: Unpack[RunOptions]
    ) -> Outcome:
        """Run an agent until it ends or waits. Whatever happens in the run is in the outcome.

        Raises `ConfigError` for a mistake that keeps the run from starting, and `JournalError` if
        the journal cannot be opened. Cancelling this call interrupts the run.
        """
        return await (await self._start(agent, prompt, options)).outcome()

    @overload
    def run_sync(
        self, agent: TypedAgent[ResultT_co], prompt: str = "", **options: Unpack[RunOptions]
    ) -> Outcome[ResultT_co]: ...
    @overload
    def run_sync(
        self, agent: object, prompt: str = "", **options: Unpack[RunOptions]
    ) -> Outcome: ...
    def run_sync(
        self, agent: AgentLike | str, prompt: str = "", **options: Unpack[RunOptions]
    ) -> Outcome:
        """`run`, for code without an event loop. It may be called from many threads."""
        with self._bridging:
            if self._bridge is None or not self._bridge.alive:
                self._bridge = Bridge()
                atexit.register(self.close)
        return self._bridge.run(self.run(agent, prompt, **options))

    async def call_tool(
        self,
        tool: str,
        arguments: Mapping[str, object] | None = None,
        **options: Unpack[RunOptions],
    ) -> Outcome:
        """Call one tool as an agent would: under the policy, in the sandbox, and as a run."""
        if not self._manager().services.tool_lookup.may_have_tool(tool):
            raise self._config.registry.missing("tool", tool)
        own = self._config.registry.tools.get(tool)
        options["input"] = (own.serialize if own else dict)(arguments or {})
        return await self.run(ONE_TOOL.name, tool, **options)

    @overload
    async def start(
        self, agent: TypedAgent[ResultT_co], prompt: str = "", **options: Unpack[RunOptions]
    ) -> RunHandle[ResultT_co]: ...
    @overload
    async def start(
        self, agent: object, prompt: str = "", **options: Unpack[RunOptions]
    ) -> RunHandle: ...
    async def start(
        self, agent: AgentLike | str, prompt: str = "", **options: Unpack[RunOptions]
    ) -> RunHandle:
        """Start a run in the background, and return as soon as it is in the journal."""
        await (runner := await self._start(agent, prompt, options)).in_background()
        return RunHandle(runner)

    async def stream(
        self, agent: AgentLike | str, prompt: str = "", **options: Unpack[RunOptions]
    ) -> AsyncIterator[ev.Event]:
        """Run an agent and yield its events. The last is a `RunEnded`, with the outcome."""
        events: asyncio.Queue[ev.Event | None] = asyncio.Queue()
        runner = await self._start(agent, prompt, options)
        runner.subscribers.append(events.put_nowait)
        runner.task.add_done_callback(lambda _: events.put_nowait(None))
        async with runner.waited_for():
            try:
                while event := await events.get():
                    yield event
                runner.task.result()
            finally:
                runner.subscribers.remove(events.put_nowait)

    async def batch(
        self,
        agent: AgentLike | str,
        tasks: Iterable[object] | AsyncIterable[object],
        *,
        prompt: str = "",
        key: str | None = None,
        concurrency: int | None = None,
        **options: Unpack[RunOptions],
    ) -> Outcome:
        """Run an agent on each of `tasks`: prompts, inputs or `Task`s, which are read lazily.

        The result counts the tasks by status, and `results` gives each task's outcome. `budget`
        covers the whole batch. With the same `id` and tasks, finished tasks are not run again: a
        task is identified by its position, or by its input's value under `key`.
        """
        from covey.runtime.batch.commands import run_stream, stream_command

        manager, name = self._manager(), self._name(agent)
        command = stream_command(manager.services, name, prompt, tasks, key, concurrency, options)
        self._batches += 1
        try:
            return await run_stream(manager, command)
        finally:
            self._batches -= 1

    async def evaluate(
        self,
        agents: AgentLike | str | Sequence[AgentLike | str],
        cases: "Cases",
        *,
        models: Sequence[ModelLike] = (),
        expect: str | None = None,
        judge: AgentLike | str | None = None,
        scorers: "Sequence[Scorer]" = (),
        repeat: int = 1,
        tools: "Tools | None" = None,
        concurrency: int | None = None,
        **options: Unpack[RunOptions],
    ) -> "Report":
        """Run each agent, on each model, on the same cases: a file, or mappings with a case's keys.

        Raises `StepError` unless every trial got a verdict. With the same `id`, finished trials
        are not run again.
        """
        from covey.runtime.batch.child_runs import checked_concurrency
        from covey.runtime.evaluation.api import Report
        from covey.runtime.evaluation.plan import EvaluationPlan, evaluation_command

        manager, given = self._manager(), agents if isinstance(agents, list | tuple) else [agents]
        plan = EvaluationPlan(
            [*dict.fromkeys(map(self._name, given))],
            [*dict.fromkeys(model_names(cast("ModelLike", models), self._config))],
            expect,
            None if judge is None else self._name(judge),
            repeat=repeat,
            tools=tools,
        )
        own = {"concurrency": checked_concurrency(concurrency)}
        command = evaluation_command(manager.services, plan, cases, own, options, scorers)
        outcome = await (await manager.start(command)).outcome()
        outcome.check()
        return Report(outcome.run, outcome.usage, outcome.result)

    def results(self, batch: str) -> AsyncIterator[tuple[str, Outcome]]:
        """The key and the outcome of each of a batch's tasks, in the order that they began."""
        from covey.runtime.batch.row_runs import outcomes

        return outcomes(self._store, batch)

    async def pools(self) -> "list[PoolUse]":
        """How much of each pool is in use, in all the processes that share the journal.

        Each pool has the fields of `covey pools --json`.
        """
        from covey.pools.use import pool_use

        return await pool_use(
            self._config.registry.agents.values(), PoolShares(self._store.database)
        )

    async def resume(
        self,
        run: str,
        *,
        encoding: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        **options: Unpack[ChangeOptions],
    ) -> Outcome:
        """Continue a run. It keeps its budget, limits and model unless given new ones.

        After a code change, `keep` names the steps that keep their recorded results, and `redo`
        those that run again. `encoding`, `decimal` and `date_order` say how to read the file of a
        batch or an evaluation.
        """
        from covey.runtime.batch.child_runs import with_format
        from covey.runtime.batch.file_format import FileFormat

        manager = self._manager()
        format = FileFormat.of({"encoding": encoding, "decimal": decimal, "date_order": date_order})
        command = await with_format(
            self._store, amended_command(manager.services, run, options), format
        )
        return await manager.runner_for(command).outcome()

    async def recover(self, *, deps: Any = None) -> list[Outcome]:
        """Resume the runs whose process has died or stopped, and those with an answer waiting."""
        from covey.runtime.waker import Waker

        return await Waker(self._manager(), deps).recover()

    async def tick(self, *, deps: Any = None) -> list[Outcome]:
        """Fire the due schedules, wake the due runs and send the due notifications, once."""
        from covey.runtime.waker import Waker

        return await Waker(self._manager(), deps).tick()

    def watch(self, *, deps: Any = None) -> "asyncio.Task[None]":
        """Call `tick` every second, until the task is cancelled or the runtime closes."""
        from covey.runtime.waker import Waker

        return Waker(self._manager(), deps).watch()

    async def triggers(self) -> list[Json]:
        """Each trigger with its `last` and `next` firing, as `covey triggers` lists them."""
        from covey.runtime.triggers import list_triggers

        return await list_triggers(self._config.settings, self._store)

    async def cancel(self, run: str, *, by: str | None = None, deps: Any = None) -> Outcome:
        """End a run for good, in whichever process it runs, and undo the steps that have an undo.

        A run that already has a final status keeps that status.
        """
        from covey.runtime.inbox import cancellation_by
        from covey.runtime.undo.requests import cancel_and_undo

        return await cancel_and_undo(self._manager(), run, cancellation_by(by), deps)

    @overload
    async def undo(
        self, run: str, *, to: str | None = None, dry_run: Literal[True]
    ) -> list[Json]: ...
    @overload
    async def undo(
        self,
        run: str,
        *,
        to: str | None = None,
        dry_run: Literal[False] = False,
        by: str | None = None,
        deps: Any = None,
    ) -> Outcome: ...
    async def undo(
        self,
        run: str,
        *,
        to: str | None = None,
        dry_run: bool = False,
        by: str | None = None,
        deps: Any = None,
    ) -> Outcome | list[Json]:
        """End a run for good, and run the undo of each of its effects, newest first.

        Its changes to files are taken back last. With `to`, only that step and later ones are
        undone. Returns the outcome of the undo run, whose result lists every effect with its
        `status`. With `dry_run`, returns that list as it stands, and changes nothing.
        """
        from covey.runtime.undo.requests import planned_undo, undo_run

        if dry_run:
            return await planned_undo(self._store, run, to)
        return await undo_run(self._manager(), run, by, deps, to)

    async def diff(self, run: str) -> str:
        """What a run has changed in the workspace, as a patch. Secrets are masked."""
        from covey.runtime.undo.plan import file_notes_of
        from covey.snapshots.changes import load_changes
        from covey.snapshots.diff import patch

        changes = await load_changes(self._store, await file_notes_of(self._store, run))
        return self._config.secrets.redact(await asyncio.to_thread(patch, changes))

    async def trace(self, source: str) -> "Trace":
        """The runs, effects and memories that derive from an address, a file or a `RUN/STEP`."""
        from covey.reports.trace import trace

        return await trace(self._store, source)

    @overload
    async def undo_trace(self, found: "Trace", *, dry_run: Literal[True]) -> list[Json]: ...
    @overload
    async def undo_trace(
        self,
        found: "Trace",
        *,
        dry_run: Literal[False] = False,
        by: str | None = None,
        deps: Any = None,
    ) -> list[Outcome]: ...
    async def undo_trace(
        self, found: "Trace", *, dry_run: bool = False, by: str | None = None, deps: Any = None
    ) -> list[Outcome] | list[Json]:
        """Undo a trace's effects and remove its memories. Returns the outcomes of the undo runs.

        With `dry_run`, returns the effects as `undo` does, and changes nothing.
        """
        from covey.runtime.undo import traced

        if dry_run:
            return await traced.planned(self._store, found)
        return await traced.undo_traced(self._manager(), found, by, deps)

    async def check_runs(self, *, deps: Any = None) -> "list[RunCheck]":
        """Try to resume each unfinished run with today's code, with no model call and no effect.

        Returns each run's `run`, `agent`, `verdict` and `detail`.
        """
        from covey.runtime.checks.runs import check_runs

        return await check_runs(self._manager(), deps)

    def interrupt(self) -> None:
        """Stop the runs on this event loop, resumably, once no effect is under way.

        Effects get five seconds to finish. A second call stops the runs without waiting.
        """
        self._manager().interrupt()

    # Approvals, signals and conversations.

    async def approvals(self, run: str | None = None) -> list[Approval]:
        """The questions that wait for an answer, oldest run first."""
        return await self._store.approvals(run)

    async def approve(
        self,
        id: str,
        *,
        by: str | None = None,
        note: str = "",
        data: object = None,
        arguments: Mapping[str, object] | None = None,
        resume: bool = True,
        **options: Unpack[ResumeOptions],
    ) -> Outcome:
        """Approve a request and continue the run. `arguments` corrects a tool's arguments."""
        from covey.runtime.inbox import give_answer

        corrected = None if arguments is None else dict(arguments)
        answer = Answer(True, by, note, data, corrected)
        return await give_answer(self._manager(), id, answer, options, resume=resume)

    async def reject(
        self,
        id: str,
        *,
        by: str | None = None,
        note: str = "",
        data: object = None,
        resume: bool = True,
        **options: Unpack[ResumeOptions],
    ) -> Outcome:
        """Reject a request and continue the run.

        For a call whose outcome is unknown, `data` gives the result that the call did have.
        """
        from covey.runtime.inbox import give_answer

        answer = Answer(False, by, note, data)
        return await give_answer(self._manager(), id, answer, options, resume=resume)

    async def signal(
        self,
        run: str,
        name: str,
        data: object = None,
        *,
        id: str | None = None,
        by: str | None = None,
        resume: bool = True,
        **options: Unpack[ResumeOptions],
    ) -> Outcome:
        """Send a run a signal for `ctx.wait_for`, and go on with the run.

        A signal that the run does not wait for yet is kept. One with a known `id` is ignored.
        """
        from covey.runtime.inbox import send_signal

        return await send_signal(self._manager(), run, name, data, id, by, options, resume=resume)

    async def answer(
        self,
        run: str,
        text: str = "",
        *,
        input: object = None,
        by: str | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Outcome:
        """Answer a run's question, and go on with the run. A session's next message does too."""
        manager = self._manager()
        given = cast("RunOptions", {**options, "input": input, "by": by})
        message = start_command(manager.services, "", text, given)
        if (answered := await messages.answer(manager, run, message)) is None:
            raise Taken(f"run {run} has no open question")
        return await (await messages.runner_after(manager, answered)).outcome()

    async def steer(
        self, run: str, text: str, *, id: str | None = None, by: str | None = None
    ) -> None:
        """Give a run's model a message before its next call. One with a known `id` is ignored.

        If the run completes first, the message begins the turn that `Outcome.next_turn` names.
        """
        await messages.steer(self._manager(), run, text, id, by)

    async def follow(self, run: str, *, after: int = 0) -> AsyncIterator[ev.Event]:
        """Yield a run's events after the one whose `seq` is `after`, and then each as it happens.

        This goes on through waits and resumes, in any process, until the run has ended for good.
        Streamed text comes only from runs in this runtime. Leaving does nothing to the run.
        """
        from covey.runtime.feed import Feed

        await self._store.require(run)
        feed = Feed(self._store)
        unsubscribe, polling = (
            self.subscribe(feed.on_event),
            asyncio.create_task(feed.poll_journal()),
        )
        try:
            async with aclosing(feed.follow(run, after, until_final=True)) as events:
                async for event in events:
                    if event is not None:
                        yield event
        finally:
            polling.cancel()
            unsubscribe()

    async def history(self, session: str, *, user: str | None = None) -> "list[conversation.Turn]":
        """The turns of a user's conversation, oldest first."""
        from covey.reports import conversation

        return await conversation.turns(self._store, session, user)

    # Shared state.

    def blackboard(self, name: str, *, by: str | None = None) -> "Blackboard":
        """A board that all runs share, or with `run:ID`, that run's own.

        With `by`, each change is recorded under that name in the board's audit trail.
        """
        from covey.state.blackboard.api import Blackboard

        return Blackboard(lambda each: self._operate(replace(each, by=by))).shared(name)

    async def blackboards(self) -> dict[str, int]:
        """How many keys each board has, by its name."""
        return await self._store.read(key_counts)

    def memory(self, user: str | None = None) -> "Memory":
        """The long-term memory of this user's runs. None selects the runs without a user."""
        from covey.state.memory.api import Memory

        return Memory(self._operate, user)

    @cached_property
    def bus(self) -> "Bus":
        """The messages that the runs publish."""
        from covey.state.messages import Bus

        return Bus(self._store, self.subscribe)

    def knowledge(self, name: str) -> "Knowledge":
        """A collection of documents, from the `knowledge` setting."""
        from covey.knowledge.api import Knowledge

        return Knowledge(self._config.knowledge.collection(name))

    async def _operate(self, operation: "Operation") -> Json:
        return await self._manager().services.state.operate(operation)

    # Access.

    async def grants(self, run: str | None = None) -> list[Grant]:
        """What the guardian has granted, in one run or in all, oldest first."""
        return await self._store.grants.of_run(run)

    async def revoke(self, grant: str) -> Grant:
        """End a grant at once. Its agent gets no new grant for that resource in that run."""
        return await self._store.grants.revoke(grant)

    async def trust(self, chain: object) -> Delegation:
        """Verify an APS delegation chain, which from now on sets its last agent's trust."""
        return await self._manager().services.trust.accept(chain)

    # The journal.

    async def runs(
        self,
        *ids: str,
        status: Status | Sequence[Status] = (),
        agent: str | None = None,
        user: str | None = None,
        session: str | None = None,
        labels: Mapping[str, str] | None = None,
        older_than: Age | None = None,
        newer_than: Age | None = None,
        feedback: Literal["good", "bad", "any"] | None = None,
        limit: int | None = None,
    ) -> list[RunInfo]:
        """List runs, newest first, with the fields of `covey runs --json`.

        An age is a timedelta, seconds or "30d", counted from the run's latest event.
        """
        from covey.reports.feedback import runs_with_feedback

        statuses = [status] if isinstance(status, str) else status
        for each in statuses:
            if each not in get_args(Status):
                raise ConfigError(unknown("status", each, get_args(Status)))
        before, after = self._ago(older_than, "older_than"), self._ago(newer_than, "newer_than")
        chosen = Selection(
            ids or None, statuses, agent, user, session, labels or {}, before, after, limit
        )
        if feedback is None:
            return await self._store.runs(chosen)
        return await runs_with_feedback(self._store, chosen, feedback)

    async def feedback(
        self,
        run: str,
        *,
        good: bool,
        note: str = "",
        expected: object = None,
        by: str | None = None,
    ) -> "Feedback":
        """Say whether a run was good, in place of any earlier feedback `by` the same person."""
        from covey.runtime.feedback import give_feedback

        return await give_feedback(self._manager().services, run, good, note, expected, by)

    async def feedback_on(self, run: str) -> "list[Feedback]":
        """What people said of a run, and what its approvers corrected or rejected, oldest first.

        Each has `verdict`, `note`, `expected`, `by` and `at`. An approver's also has `step`.
        """
        from covey.reports.feedback import feedback_on

        return await feedback_on(self._store, run, await self._store.events(run))

    async def case(self, run: str) -> Json:
        """A run as a case for `evaluate`. None for a batch, an evaluation, a trial or an undo."""
        from covey.runtime.evaluation.from_runs import case_from

        return await case_from(self._store, run)

    async def events(self, run: str) -> list[ev.Event]:
        """A run's journal, as a list of events."""
        return await self._store.events(run)

    async def verify(self, run: str) -> Verification:
        """Check a run's signatures, to find an entry that was changed, moved or removed."""
        return await self._store.verify(run)

    async def export(self, run: str, path: PathLike) -> None:
        """Write a run to one file, which `replay` can read anywhere."""
        from covey.journal.export import write_run

        write_run(await self._store.events(run), path)

    async def backup(self, path: PathLike) -> list[Path]:
        """Copy a SQLite journal to `path`, and its key to `path-key`. Runs may go on meanwhile.

        Returns the files that were written. An encrypted journal has no key file.
        """
        return await self._store.backup(Path(path))

    async def replay(self, run: str | os.PathLike[str], *, deps: Any = None) -> "Replay":
        """Run today's agents against a recorded run, or against an exported file.

        Model and tool calls are answered from the recording, and nothing is written. Returns the
        `outcome` and a list of `differences`.
        """
        from covey.runtime.replay import recorded_events, replay

        return await replay(self._manager(), await recorded_events(self._store, run), deps)

    async def fork(
        self,
        run: str,
        step: str,
        *,
        id: str | None = None,
        restore_files: bool = False,
        **options: Unpack[ResumeOptions],
    ) -> Outcome:
        """Start a new run that keeps the steps finished before `step`, and goes on from there.

        With `restore_files`, it first takes back what the run did to files from `step` on.
        """
        from covey.runtime.fork import fork_command, with_files_restored

        command = await fork_command(self._manager().services, run, step, id, options)
        if restore_files:
            command = await with_files_restored(self._manager().services, command, run, step)
        return await self._manager().runner_for(command).outcome()

    async def purge(
        self,
        *runs: str,
        labels: Mapping[str, str] | None = None,
        user: str | None = None,
        older_than: Age | None = None,
        unfinished: bool = False,
        dry_run: bool = False,
    ) -> list[str]:
        """Erase the runs that match every given filter, with their files, and return their ids.

        Waiting and interrupted runs are kept unless `unfinished`. Running ones are always kept.
        A user's memory is kept too: see `forget`.
        """
        from covey.runtime.purging import erase, purgeable

        chosen = Selection(
            runs or None,
            user=user,
            labels=labels or {},
            updated_before=self._ago(older_than, "older_than"),
        )
        ids = await purgeable(self._store, chosen, unfinished=unfinished)
        return ids if dry_run else await erase(self._config, ids)

    async def forget(self, user: str) -> list[str]:
        """Erase all of a user: runs in any state, their files, and memory. Returns the runs."""
        from covey.runtime.forgetting import forget

        return await forget(self._manager(), user)

    async def spend(self, *, newer_than: Age | None = None) -> list[Json]:
        """What was used, by `day`, `user` and `agent`, newest first. Purged runs count too."""
        return await self._store.read(
            partial(by_day, since=self._ago(newer_than, "newer_than") or 0)
        )

    # Closing.

    async def aclose(self) -> None:
        """Interrupt the runs under way, stop the MCP servers and close the journal."""
        if manager := self._managers.get(loop := asyncio.get_running_loop()):
            await manager.aclose()
            del self._managers[loop]
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """`aclose`, for code without an event loop."""
        with self._bridging:
            bridge, self._bridge = self._bridge, None
        if bridge and bridge.alive:
            atexit.unregister(self.close)
            if manager := self._managers.pop(bridge.loop, None):
                bridge.run(manager.aclose())
            bridge.close()
        self._store.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _manager(self) -> RunManager:
        if (manager := self._managers.get(loop := asyncio.get_running_loop())) is None:
            self._managers = {k: v for k, v in self._managers.items() if not k.is_closed()}
            manager = self._managers[loop] = RunManager(self._config)
        return manager

    async def _start(self, agent: AgentLike | str, prompt: str, options: RunOptions) -> Runner:
        manager = self._manager()
        command = start_command(manager.services, self._name(agent), prompt, options)
        if answered := await messages.answer_in_session(manager, command):
            return await messages.runner_after(manager, answered)
        return await manager.start(await turns.as_turn(manager.services, command, options))

    def _name(self, agent: AgentLike | str) -> str:
        registry = self._config.registry
        if isinstance(agent, str):
            return registry.entry(agent)
        # Runs find their agents by name, so a name must not change its meaning while one runs.
        idle = not (self._batches or any(manager.load for manager in self._managers.values()))
        return registry.name_for(agent, may_replace=idle)

    def _ago(self, age: Age | None, argument: str) -> float | None:
        try:
            now = self._store.clock.now()
            return None if age is None else now - parse_age(age).total_seconds()
        except ValueError as error:
            raise ConfigError(f"{argument}: {error}") from None


def config_of(runtime: Runtime) -> RuntimeConfig:
    return runtime._config


async def manager_of(runtime: Runtime) -> RunManager:
    """The runtime's manager on this event loop. For covey's own code only."""
    return runtime._manager()
