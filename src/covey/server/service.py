"""The run operations that the web UI, the API, MCP and A2A share. Each names its caller."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Coroutine, Mapping
from dataclasses import dataclass, replace
from functools import partial
from secrets import token_hex
from typing import Any

from covey.agents.general import GENERAL
from covey.execution.protocols import Agent
from covey.journal.entries import PAGE
from covey.journal.errors import Damaged
from covey.journal.listing import Selection
from covey.project.built_in import ROLES, SUPERVISOR
from covey.reports.trace import Trace
from covey.runtime import messages, turns
from covey.runtime.amendments import Amendments
from covey.runtime.commands import Start, require_deps, require_same
from covey.runtime.evaluation.from_runs import can_be_a_case
from covey.runtime.feed import Feed, Stuck
from covey.runtime.fork import fork_command
from covey.runtime.inbox import give_answer, send_signal
from covey.runtime.manager import RunManager
from covey.runtime.reloading import Reloader
from covey.runtime.run_options import ResumeOptions, RunOptions, resume_command, start_command
from covey.runtime.runtime import Runtime
from covey.runtime.triggers import DELIVERY, rendered, trigger_command
from covey.runtime.waker import Waker
from covey.server import resuming
from covey.server.access import Caller
from covey.server.problems import Refused
from covey.server.run_cache import RunCache
from covey.server.sessions import Sessions
from covey.state.blackboard.api import Blackboard
from covey.types import events as ev
from covey.types.conversation import TRIGGER
from covey.types.errors import ConfigError, CoveyError, Failure, NotFound, Taken
from covey.types.evaluation import EVALUATION
from covey.types.feedback import Feedback
from covey.types.outcome import Answer, Outcome
from covey.types.values import Json, as_text

logger = logging.getLogger("covey")

RELOAD_SECONDS = 1
BUILT_IN = (SUPERVISOR, GENERAL.name)
_USERS_OPTIONS = ("input", "files", "id", "session", "user")


@dataclass(frozen=True, slots=True)
class Sent:
    """Where a message has gone: to a run of its own, or to the run whose question it answers."""

    run: str
    is_new: bool = False
    after: int = 0
    """The run's events with a `seq` above this respond to the message."""


class Service:
    """Use this only on the server's event loop. Runs outlive the requests that started them."""

    def __init__(self, runtime: Runtime, manager: RunManager, deps: Any) -> None:
        self.runtime, self.manager, self.services = runtime, manager, manager.services
        self.store = self.services.store
        self.settings = self.services.config.settings.server
        self.feed, self.run_cache = Feed(self.store), RunCache(self.store)
        self.sessions = Sessions(self.store)
        project = self.services.config.project
        self.reloader = Reloader(self.services, project) if project else None
        self._deps = deps
        self._waker = Waker(manager, deps, self._may_wake, self._failed_to_wake)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        unsubscribe = self.runtime.subscribe(self.feed.on_event)
        self._spawn(self.feed.poll_journal())
        self._spawn(self._watch_files())
        if not self.services.cluster:  # In a cluster, the workers recover runs.
            self._tasks.add(self._waker.watch())
        try:
            yield
        finally:
            self.begin_closing()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            unsubscribe()

    def begin_closing(self) -> None:
        """End the streams, which a graceful shutdown would wait for, and take no more runs."""
        self._closing = True
        self.feed.close()

    def _spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """Run `work` in the background. It is cancelled when the server stops."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)

    def agent(self, name: str) -> tuple[str, Agent]:
        """The full name and the agent. Built-ins that call any tool or read any file are hidden."""
        registry = self.services.registry
        name = registry.entry(name)
        if name in registry.built_in and name not in (*BUILT_IN, *ROLES):
            raise NotFound(f'unknown agent "{name}"')
        if (agent := registry.find(name)) is None:
            raise NotFound(str(registry.missing("agent", name)))
        return name, agent

    async def require_own(self, caller: Caller, run: str) -> None:
        """To an end user, any run but their own looks like an unknown run."""
        if caller.user is not None:
            with caller.generic_errors():
                found = await self.store.runs(Selection([run], user=caller.user))
                if not any(map(caller.may_see, found)):
                    raise NotFound(f'unknown run "{run}"')

    async def send(self, caller: Caller, agent: str, prompt: str, options: RunOptions) -> Sent:
        """Begin a run, or answer the open question of the message's session. Idempotent by `id`."""
        caller.require("run")
        with caller.generic_errors():
            options = self._message_options(caller, options)
            if not caller.may_use(self.services.registry.entry(agent)):
                raise NotFound(f'"{agent}" is not in server.jwt.agents')
            await self._require_only_allowed_agents(caller, options.get("session"))
            return await self._send(agent, prompt, options)

    def _message_options(self, caller: Caller, options: RunOptions) -> RunOptions:
        for key, value in options.items():
            if key not in _USERS_OPTIONS and value not in (None, {}):
                caller.refuse_user(f'choose "{key}"')
        user, id = caller.acting_for(options.get("user")), caller.stored_id(options.get("id"))
        return {**options, "user": user, "id": id, "by": caller.name, "deps": self._deps}

    async def _require_only_allowed_agents(self, caller: Caller, session: str | None) -> None:
        """Otherwise a user could answer an unlisted agent's question, or see its history."""
        if caller.user is not None and session is not None:
            earlier = await self.store.runs(Selection(session=session, user=caller.user))
            if not all(caller.may_use(turn.agent) for turn in earlier):
                raise Taken(f'session "{session}" has a turn that is not in server.jwt.agents')

    async def _send(self, agent: str, prompt: str, options: RunOptions) -> Sent:
        _refuse_local_model(options)
        command = start_command(self.services, self.services.registry.entry(agent), prompt, options)
        if await self._is_repeated(command):
            return Sent(command.id)
        self.agent(agent)  # Checked this late, since an existing run's agent may have been removed.
        if answered := await messages.answer_in_session(self.manager, command):
            return self._resume_answered(answered)
        command = await turns.as_turn(self.services, command, options)
        self._require_capacity()
        if await self.manager.start_if_new(command):
            return Sent(command.id, is_new=True)
        await self._is_repeated(command)  # Another request, on any server, was quicker.
        return Sent(command.id)

    async def _is_repeated(self, command: Start) -> bool:
        """Whether the run exists. Raises if its id belongs to other work."""
        if ends := await self.store.ends(command.id, verified=True):
            require_same(ends[0], command.started)
        return ends is not None

    async def answer_question(
        self, caller: Caller, run: str, text: str, options: RunOptions, question: str | None = None
    ) -> Sent:
        caller.require("run")
        await self.require_own(caller, run)
        with caller.generic_errors():
            message = start_command(self.services, "", text, self._message_options(caller, options))
            if (answered := await messages.answer(self.manager, run, message, question)) is None:
                which = f' "{question}" that is next' if question else ""
                raise Taken(f"run {run} has no open question{which}")
        return self._resume_answered(answered)

    def _resume_answered(self, answered: messages.Answered) -> Sent:
        async def resume() -> None:
            await (await messages.runner_after(self.manager, answered)).in_background()

        self._spawn(self._waker.attempt(answered.run, resume()))
        return Sent(answered.run, after=answered.after)

    async def steer(self, caller: Caller, run: str, text: str, id: str | None) -> None:
        caller.require("run")
        await self.require_own(caller, run)
        with caller.generic_errors():
            await self.runtime.steer(run, text, id=caller.stored_id(id), by=caller.name)

    async def resume(
        self,
        caller: Caller,
        run: str,
        options: ResumeOptions,
        amendments: Amendments,
        last_event: int | None,
    ) -> bool:
        """Resume a run. Returns False for a repeated request, which `last_event` identifies."""
        caller.require("run")
        caller.refuse_user("resume a run")
        command = resume_command(self.services, run, self._resume_options(options))
        command = replace(command, amendments=amendments, by=caller.name)
        if amendments:
            state = (await self.run_cache.get(run)).state
            resuming.require_roles(caller, state, amendments)
            if last_event is None:
                resuming.require_first_redo(state, amendments)
                last_event = state.seq
        if last_event is not None and (later := await self.store.events(run, last_event, PAGE)):
            if resuming.was_applied(command, later):
                return False
            raise Taken(f"run {run} has gone on since you saw it. Look at it again first.")
        self._require_capacity()
        # The runner checks `last_event` again once it holds the lease and is the only writer.
        runner = self.manager.runner_for(command := replace(command, last_event=last_event))
        await runner.in_background()
        return runner.command is command

    async def fork(
        self, caller: Caller, run: str, step: str, id: str | None, options: ResumeOptions
    ) -> tuple[str, bool]:
        """The fork's id, and whether it is new. A known id changes nothing, even if it failed."""
        caller.require("run")
        caller.refuse_user("fork a run")
        command = await fork_command(
            self.services, run, step, id, self._resume_options(options), caller.name
        )
        if await self._start_if_new(command):
            return command.id, True
        if (ends := await self.store.ends(command.id)) and ends[0].forked_from != run:
            raise Taken(f"run {command.id} exists, and is no fork of {run}. Choose a new id.")
        return command.id, False

    async def cancel(self, caller: Caller, run: str) -> Outcome:
        caller.require("run")
        await self.require_own(caller, run)
        with caller.generic_errors():
            return await asyncio.shield(self.runtime.cancel(run, by=caller.name, deps=self._deps))

    async def answer(self, caller: Caller, id: str, answer: Answer) -> str:
        """Record the answer and return the run's id. The run resumes even above `max_runs`."""
        caller.require("approve")
        answer, options = replace(answer, by=caller.name), self._resume_options({})
        run = (await give_answer(self.manager, id, answer, options, resume=False)).run
        self._spawn(
            self._waker.attempt(run, give_answer(self.manager, id, answer, options, resume=True))
        )
        await self.check_deps(run)
        return run

    async def give_feedback(
        self, caller: Caller, run: str, good: bool, note: str, expected: Json
    ) -> Feedback:
        caller.require_feedback_role()
        await self.require_own(caller, run)
        with caller.generic_errors():
            if not await self.takes_feedback(run):
                raise ConfigError(
                    f"run {run} takes no feedback: it is a batch, an evaluation, a trial, an undo "
                    "or a part of a fan-out. Give it on a run that did a user's task."
                )
            return await self.runtime.feedback(
                run, good=good, note=note, expected=expected, by=caller.name
            )

    async def takes_feedback(self, run: str) -> bool:
        cached = await self.run_cache.get(run)
        if not can_be_a_case(cached.state.started):
            return False
        # The trials of an earlier release are known only by their parent.
        parent = cached.info.parent
        return not (parent and await self.store.runs(Selection([parent], agent=EVALUATION)))

    async def signal(self, caller: Caller, run: str, name: str, data: Json, id: str | None) -> bool:
        caller.require("run")
        caller.refuse_user("send a signal")
        return await self._signal(run, name, data, id, caller.name)

    async def _signal(self, run: str, name: str, data: Json, id: str | None, by: str) -> bool:
        """Record the signal, and return whether it is new. The run resumes in the background."""
        is_new = id is None or not await self.store.has_signal(run, name, id)
        id, options = id or token_hex(8), self._resume_options({})
        send = partial(send_signal, self.manager, run, name, data, id, by, options)
        await send(resume=False)
        self._spawn(self._waker.attempt(run, send(resume=True)))
        await self.check_deps(run)
        return is_new

    async def deliver(self, name: str, delivery: str, body: Json) -> tuple[str, bool]:
        """Act on a verified webhook. Returns the run's id, and whether the delivery is new."""
        id = f"{name}@{delivery}"
        if target := self.services.config.settings.triggers[name].signal:
            run = as_text(rendered(target.run, {"body": body}, name))
            return run, await self._signal(run, target.name, body, id, TRIGGER + name)
        command = trigger_command(self.services, name, id, {"body": body}, self._deps)
        if await self._start_if_new(command):
            return command.id, True
        started, _ = await self.store.ends(command.id) or (None, None)
        if started and command.id != id and started.labels.get(DELIVERY) != id:
            raise Taken(f"run {command.id} exists, and this delivery did not start it")
        return command.id, False

    async def undo(self, caller: Caller, run: str) -> Outcome:
        caller.require("run")
        caller.refuse_user("undo a run")
        return await asyncio.shield(self.runtime.undo(run, by=caller.name, deps=self._deps))

    async def undo_trace(self, caller: Caller, found: Trace) -> list[Outcome]:
        caller.require("run")
        caller.refuse_user("undo a trace")
        return await asyncio.shield(self.runtime.undo_trace(found, by=caller.name, deps=self._deps))

    def blackboard(self, caller: Caller, name: str) -> Blackboard:
        caller.refuse_user("use a blackboard")
        return self.runtime.blackboard(name, by=caller.name)

    async def check_deps(self, run: str) -> None:
        """Mark an answered run as stuck if it needs `deps` and this server has none.

        Any process may have recorded the answer, so call this before reporting a run's status.
        """
        if self._deps is not None or self.services.cluster:
            return
        started, last = await self.store.ends(run) or (None, None)
        if not (started and started.has_deps and isinstance(last, ev.RunEnded)):
            return
        if self.feed.stuck_at(run, last.seq) or last.outcome.status != "waiting":
            return
        if await self.store.is_answered(last.outcome):
            try:
                require_deps(started, None)
            except ConfigError as error:
                self._mark_stuck(run, last.seq, error)

    def require_stream_capacity(self) -> None:
        if self.feed.streams >= self.settings.max_streams:
            raise Refused(429, "overloaded", "too many streams are open (server.max_streams)")

    async def last_seq(self, run: str) -> int:
        queue_states = await self.store.outbox.queue_states([run])  # The events may be unreadable.
        return queue_states[run].seq if queue_states else 0

    def _resume_options(self, options: ResumeOptions) -> ResumeOptions:
        _refuse_local_model(options)
        return {**options, "deps": self._deps}

    async def _start_if_new(self, command: Start) -> bool:
        """A repeated request needs no capacity, so it is not refused by a busy server."""
        if await self.store.ends(command.id):
            return False
        self._require_capacity()
        return await self.manager.start_if_new(command) is not None

    def _require_capacity(self) -> None:
        if self._closing:
            raise Refused(503, "closing", "the server is stopping")
        if self.manager.load >= self.settings.max_runs:
            busy = f"{self.settings.max_runs} runs are under way (server.max_runs)"
            raise Refused(429, "overloaded", f"{busy}. Try again shortly.")

    async def _watch_files(self) -> None:
        while True:
            self.run_cache.drop_idle()
            try:
                if self.reloader and await self.reloader.refresh():
                    for problem in self.services.registry.problems:
                        logger.warning("%s", problem)
                    self.feed.stuck.clear()  # The change may have fixed the stuck runs.
                    self.feed.changed()
            except CoveyError as error:
                logger.warning("%s", error)
            await asyncio.sleep(RELOAD_SECONDS)

    async def _may_wake(self, run: str) -> bool:
        return not (run in self.feed.stuck and self.feed.stuck_at(run, await self.last_seq(run)))

    async def _failed_to_wake(self, run: str, error: CoveyError) -> None:
        if isinstance(error, ConfigError | Damaged):
            self._mark_stuck(run, await self.last_seq(run), error)

    def _mark_stuck(self, run: str, after: int, error: CoveyError) -> None:
        kind = "journal" if isinstance(error, Damaged) else "config"
        why = Failure(kind, self.services.secrets.redact(f"it cannot go on: {error}"))
        self.feed.stuck[run] = Stuck(run=run, after=after, why=why)
        self.feed.changed()


def _refuse_local_model(options: Mapping[str, Any]) -> None:
    if str(options.get("model")).startswith("local/"):
        raise ConfigError(
            "a local model starts a program, so only the project's files can name one"
        )
