"""`Context`: what agents and tools know about their run, and how they make further steps."""

import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, TypedDict, Unpack, get_args, overload

from typing_extensions import TypeVar

from covey.execution.calls import AgentCall, Call, ModelCall, ToolCall
from covey.execution.changes import frame_for_call
from covey.execution.frame import Frame
from covey.execution.function_step import function_step
from covey.execution.handoffs import hand_off
from covey.execution.protocols import Agent, Isolation, TypedAgent, Validator, traits_of
from covey.execution.scheduler import ToolCallScheduler
from covey.execution.scope import scope_of_agent
from covey.execution.screening import shown_citations
from covey.execution.tool import (
    Arguments,
    OnChange,
    OnInterrupt,
    Target,
    Tool,
)
from covey.execution.typed_results import with_type
from covey.execution.undo import UndoFunction
from covey.execution.wait_steps import (
    approval_step,
    question_step,
    signal_step,
    text_of,
    timer_step,
)
from covey.types.declared import DeclaredType, TypeLike
from covey.types.durations import Age
from covey.types.errors import ConfigError, Failure, Rejected, StepError
from covey.types.grant import ANY_SCOPE
from covey.types.limits import Budget, BudgetLike, Limits, Retry, RetryLike
from covey.types.messages import Message, Reply, Request
from covey.types.outcome import Answer, Outcome, ResultT_co, status_of
from covey.types.task import FileLike, Task
from covey.types.values import Json, JsonValue, plain, plain_input

if TYPE_CHECKING:
    from covey.knowledge.api import KnowledgeInRun
    from covey.state.blackboard.api import Blackboard
    from covey.state.memory.api import Memory
    from covey.types import bus

PATCH = "patched:"
"""The prefix of the notes in which `ctx.patched` records its answers."""

T = TypeVar("T")
DepsT = TypeVar("DepsT", covariant=True, default=Any)
JsonT = TypeVar("JsonT", bound=JsonValue)


class CallOptions(TypedDict, total=False):
    input: object
    files: Iterable[FileLike]
    context: Mapping[str, object] | None
    history: Iterable[Message]
    name: str | None
    check: bool
    budget: BudgetLike | None
    timeout: float | None
    retry: RetryLike | None
    on_change: OnChange
    undo: str | None
    for_user: bool
    isolation: Isolation | None


class AskOptions(TypedDict, total=False):
    options: Sequence[str]
    timeout: Age | None
    name: str | None


class StepOptions(TypedDict, total=False):
    on_interrupt: OnInterrupt
    on_change: OnChange
    read_only: bool
    timeout: float | None
    undo: UndoFunction | None


class Context(Generic[DepsT]):
    """One step's context. Calls made through it are recorded, and a resume skips them."""

    __slots__ = ("_frame",)

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    @property
    def run(self) -> str:
        """The run's id."""
        return self._frame.run.id

    @property
    def key(self) -> str:
        """An idempotency key: the run's id and this step's key, the same on every attempt."""
        return f"{self.run}/{self._frame.state.unique_key}"

    @property
    def agent(self) -> str:
        """The name of the agent that is acting."""
        return self._frame.scope.agent

    @property
    def user(self) -> str | None:
        """The user whom the run belongs to."""
        state = self._frame.run.state
        return trial.user if (trial := state.terms.trial) else state.started.user

    @property
    def session(self) -> str | None:
        """The id of the run's conversation."""
        return self._frame.run.session

    @property
    def labels(self) -> Mapping[str, str]:
        """The labels that the run was given."""
        state = self._frame.run.state
        labels, trial = state.started.labels, state.terms.trial
        return MappingProxyType(labels | trial.labels if trial else labels)

    @property
    def deps(self) -> DepsT:
        """What the caller of `run` or `resume` passed. It is never stored."""
        deps: DepsT = self._frame.run.deps
        return deps

    @property
    def workspace(self) -> Path:
        """The run's workspace, or within an isolated call, that call's worktree."""
        return self._frame.scope.worktree or self._frame.run.workspace

    @property
    def correlation_id(self) -> str:
        """The correlation id that the run was given, or else the run's id."""
        return self._frame.run.state.started.correlation_id or self.run

    @property
    def blackboard(self) -> "Blackboard":
        """This run's own blackboard. Its `shared(name)` gives any other."""
        return self._frame.run.services.state.blackboard(self)

    @property
    def memory(self) -> "Memory":
        """The memory of the run's user. Runs without a user share one memory."""
        return self._frame.run.services.state.memory(self)

    def knowledge(self, name: str) -> "KnowledgeInRun":
        """A collection of documents, as far as the run's user may see it."""
        return self._frame.run.services.knowledge.in_run(name, self)

    def publish(self, message: "bus.Message") -> str:
        """Add a message to the run's journal, once, and return its id. Any thread may call this."""
        from covey.execution.bus_messages import publish

        return publish(self, message)

    async def messages(
        self, *, recipient: str | None = None, type: "bus.MessageType | None" = None
    ) -> "list[bus.Message]":
        """The run's messages so far, oldest first."""
        from covey.execution.bus_messages import messages_step
        from covey.types.bus import Interest

        interest = Interest(recipient, type)
        step = messages_step(interest)
        return [*map(interest.typed, await call_from_code(self, step, {"args": []}, step.name))]

    @overload
    async def call(
        self, agent: TypedAgent[ResultT_co], prompt: str = "", **options: Unpack[CallOptions]
    ) -> Outcome[ResultT_co]: ...
    @overload
    async def call(
        self, agent: Agent | str, prompt: str = "", **options: Unpack[CallOptions]
    ) -> Outcome: ...
    async def call(
        self,
        agent: Agent | str,
        prompt: str = "",
        *,
        input: object = None,
        files: Iterable[FileLike] = (),
        context: Mapping[str, object] | None = None,
        history: Iterable[Message] = (),
        name: str | None = None,
        check: bool = True,
        budget: BudgetLike | None = None,
        timeout: float | None = None,
        retry: RetryLike | None = None,
        on_change: OnChange = "stop",
        undo: str | None = None,
        for_user: bool = False,
        isolation: Isolation | None = None,
    ) -> Outcome:
        """Call an agent. With `check`, raise `StepError` unless it completes.

        `name` identifies the step on a resume. Without one, the agent and the task do. If the
        task differs on a resume, `on_change="keep"` goes on with what was recorded. `undo` names
        the agent that gets the result if the run is undone. `for_user` says that you will return
        the result as it is, so that its text is streamed as the answer. With
        `isolation="worktree"`, the agent works on a copy of the files, which is merged at its end.
        """
        frame = self._frame
        if isolation not in (None, *get_args(Isolation)):
            raise ConfigError(f'call: isolation should be "worktree", not {isolation!r}')
        if not isinstance(undo, str | None):
            raise ConfigError(f"call: undo should be the name of an agent, not {undo!r}")
        agent = agent if isinstance(agent, str) else frame.run.services.agent(agent)
        task = Task.build(frame.run.services.secrets, prompt, input, files, context)
        task = dataclasses.replace(task, history=tuple(history))
        hierarchy = frame.scope.hierarchy
        team = (hierarchy.team_of(frame.scope.agent) if hierarchy else None) or {}
        member = agent if isinstance(agent, str) else agent.name
        scope = frame.scope  # Read now, since a concurrent call may replace it.
        if scope.validator:  # In a hierarchy, the agent's own later calls use this frame too.
            frame.scope = dataclasses.replace(scope, validator=None)
        child = await frame_for_call(frame, "agent", member, task.as_input, name, on_change)
        child.inputs = scope.inputs
        if undo and not child.state.finished:  # A misspelt name must fail before the work.
            child.find_agent(undo)
        outcome = await call_agent(
            child,
            team.get(member, agent),
            task,
            check=check and member not in team,
            budget=Budget.of(budget, "budget") if budget is not None else None,
            timeout=Limits.of({"timeout": timeout}, "call").timeout
            if timeout is not None
            else None,
            retry=Retry.of(retry, "retry") if retry is not None else None,
            undo=undo,
            for_user=for_user,
            isolation=isolation,
            validator=hierarchy.validator if hierarchy and member in team else scope.validator,
        )
        if hierarchy and member in team:
            outcome = await hierarchy.review(self, member, task, outcome)
            if check:
                outcome.check()
        return outcome

    async def call_tool(
        self,
        tool: Tool | str,
        arguments: Mapping[str, object] | None = None,
        *,
        name: str | None = None,
        on_change: OnChange = "stop",
    ) -> Any:
        """Call a tool as a model would, under the same hooks, policy and approvals.

        Returns its result as JSON, or raises `StepError`.
        """
        if isinstance(tool, str):
            tool = await self._frame.run.services.tool_lookup.tool(tool, self)
        return await call_from_code(self, tool, arguments or {}, name, on_change)

    async def request_access(
        self, resource: str, justification: str, scope: str = ANY_SCOPE
    ) -> Json:
        """Ask the guardian for a grant, as a model would. Raises `Rejected` if it refuses."""
        arguments = {"resource": resource, "justification": justification, "scope": scope}
        return await self.call_tool("request_access", arguments)

    # A result that is not JSON already, such as a dataclass, comes back as its JSON form.
    @overload
    async def step(
        self,
        name: str,
        fn: Callable[..., Awaitable[JsonT] | JsonT],
        *args: Any,
        **options: Unpack[StepOptions],
    ) -> JsonT: ...
    @overload
    async def step(
        self, name: str, fn: Callable[..., object], *args: Any, **options: Unpack[StepOptions]
    ) -> Json: ...
    async def step(
        self,
        name: str,
        fn: Callable[..., Any],
        *args: Any,
        on_interrupt: OnInterrupt = "ask",
        on_change: OnChange = "stop",
        read_only: bool = False,
        timeout: float | None = None,
        undo: UndoFunction | None = None,
    ) -> Any:
        """Call `fn(*args)` once for the whole run, and return its result as JSON.

        If a crash, a timeout or a broken connection leaves its outcome unknown, `on_interrupt`
        decides what follows. A `read_only` step, such as a look at the clock, is simply repeated.
        If the run is undone, `undo` is called with the result.
        """
        step, given = function_step(
            name,
            fn,
            args,
            read_only=read_only,
            on_interrupt=on_interrupt,
            timeout=timeout,
            undo=undo,
        )
        child = await frame_for_call(
            self._frame, "step", name, lambda: given, name, on_change, step.function_name
        )
        return await call_target(child, step, given)

    async def approve(
        self,
        question: str,
        *,
        data: object = None,
        name: str | None = None,
        expires_in: float | None = None,
        needs_person: bool = False,
        check: bool = True,
        on_change: OnChange = "stop",
    ) -> Answer:
        """Wait for a person. With `check`, raise `Rejected` unless they approve in time.

        `--yes` answers for them, unless `needs_person`.
        """
        answer = await ask_person(
            self,
            question,
            data,
            name,
            expires_in=expires_in,
            needs_person=needs_person,
            on_change=on_change,
        )
        if check and not answer.approved:
            raise Rejected(f'"{question}" was {answer.verdict}')
        return answer

    async def sleep(
        self, duration: Age | None = None, *, until: datetime | None = None, name: str | None = None
    ) -> None:
        """Wait for a timedelta, seconds or text such as "2d", or else `until` a moment.

        From 30 seconds on, the run is suspended meanwhile. A resume keeps the first deadline.
        """
        step, arguments = timer_step(duration, until, self._frame.run.clock.now())
        await call_from_code(self, step, arguments, name or "sleep", "keep")

    @overload
    async def wait_for(
        self, signal: str, *, schema: type[T], timeout: Age | None = None, name: str | None = None
    ) -> T: ...
    @overload
    async def wait_for(
        self,
        signal: str,
        *,
        schema: Mapping[str, Any] | None = None,
        timeout: Age | None = None,
        name: str | None = None,
    ) -> Any: ...
    async def wait_for(
        self,
        signal: str,
        *,
        schema: TypeLike | None = None,
        timeout: Age | None = None,
        name: str | None = None,
    ) -> Any:
        """Wait for the run's next signal of this name, and return its data.

        After `timeout`, raise a `StepError` of the kind `expired`.
        """
        declared = None if schema is None else DeclaredType(schema, "wait_for: schema")
        step, arguments = signal_step(signal, timeout, declared)
        data = await call_from_code(self, step, arguments, name or f"wait-{signal}", "keep")
        return declared.typed(data) if declared else data

    @overload
    async def ask(self, question: str, *, schema: type[T], **options: Unpack[AskOptions]) -> T: ...
    @overload
    async def ask(
        self, question: str, *, schema: Mapping[str, Any], **options: Unpack[AskOptions]
    ) -> Any: ...
    @overload
    async def ask(self, question: str, **options: Unpack[AskOptions]) -> str: ...
    async def ask(
        self,
        question: str,
        *,
        schema: TypeLike | None = None,
        options: Sequence[str] = (),
        timeout: Age | None = None,
        name: str | None = None,
    ) -> Any:
        """Ask the run's user, whose next message in the session is the answer.

        An answer that does not fit `schema` gets the question again, with the reason.
        """
        declared = None if schema is None else DeclaredType(schema, "ask: schema")
        step, arguments = question_step(question, options, timeout, declared)
        answer = await call_from_code(self, step, arguments, name or "ask")
        return declared.typed(answer) if declared else text_of(answer)

    async def handoff(self, agent: Agent | str, reason: str = "") -> Any:
        """Let another agent answer this turn and the later ones. Return its result."""
        return await hand_off(self, agent, reason, [])

    async def patched(self, name: str) -> bool:
        """Tell new runs from old ones, after a change to the code.

        Returns False in a run that had passed this point before the call was added. So `if await
        ctx.patched("name")` gives new runs a new path, and old runs the old path.
        """
        return bool(self._frame.note(f"{PATCH}{name}", not self._frame.unreached))


frame_of: Callable[[Context], Frame] = attrgetter("_frame")
"""The frame behind a context. For covey's own code only."""


async def call_from_code(
    ctx: Context,
    target: Target,
    arguments: Mapping[str, object],
    name: str | None,
    on_change: OnChange = "stop",
) -> Json:
    """Call `target` as a child step of `ctx`. Without a `name`, the arguments identify the step."""
    try:
        given = plain_input(target.serialize(arguments) if isinstance(target, Tool) else arguments)
    except TypeError as error:
        raise ConfigError(f"a tool's arguments must be JSON: {error}") from None
    child = await frame_for_call(
        ctx._frame, target.action, target.name, lambda: given, name or None, on_change
    )
    return await call_target(child, target, given)


async def ask_person(
    ctx: Context,
    question: str,
    data: object,
    name: str | None,
    *,
    expires_in: float | None = None,
    needs_person: bool = False,
    tool: str | None = None,
    on_change: OnChange = "stop",
) -> Answer:
    """Make an approval step. With `tool`, it is about a call that another framework will make."""
    step, arguments = approval_step(
        question, data, expires_in, needs_person=needs_person, tool=tool
    )
    return Answer(**await call_from_code(ctx, step, arguments, name, on_change))


async def call_agent(
    frame: Frame,
    wanted: Agent | str,
    task: Task,
    *,
    check: bool = True,
    budget: Budget | None = None,
    timeout: float | None = None,
    retry: Retry | None = None,
    undo: str | None = None,
    for_user: bool = False,
    isolation: Isolation | None = None,
    validator: Validator | None = None,
) -> Outcome:
    run = frame.run
    agent = frame.find_agent(wanted, frame.state.definition)
    own = limits.timeout if (limits := traits_of(agent).limits) else None
    scope = frame.scope = scope_of_agent(frame, agent, budget, for_user=for_user)
    # The runtime's timeout is for the run as a whole, and not for each agent in it.
    seconds = (timeout, scope.limits.timeout if scope.depth == 0 else own)
    timeout = min((each for each in seconds if each is not None), default=None)

    try:
        result = await _dispatch(
            AgentCall(Context(frame), agent, task, timeout, retry, undo, isolation, validator)
        )
    except StepError as error:
        if check:
            raise
        failure = Failure.of(error)
        usage = frame.state.usage
        return Outcome(run.id, status_of(failure), error.partial, failure, usage, step=frame.key)
    citations = shown_citations(frame.state, result, run.state.passages)
    outcome = Outcome(run.id, "completed", result, None, frame.state.usage, citations=citations)
    return outcome if frame.parent is run.top else with_type(outcome, agent)


def call_model(frame: Frame, request: Request) -> Coroutine[None, None, Reply]:
    return _dispatch(ModelCall(Context(frame), request))


def call_target(
    frame: Frame,
    target: Target,
    arguments: Arguments,
    *,
    by_model: bool = False,
    scheduler: ToolCallScheduler | None = None,
) -> Coroutine[None, None, Json]:
    return _dispatch(ToolCall(Context(frame), target, plain(arguments), by_model, scheduler))


async def _dispatch(call: Call) -> Any:
    frame = call.ctx._frame
    with frame:
        return await frame.run.chain(call)
