"""The base of the browser and computer agents, whose page or screen the journal cannot save."""

import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from itertools import takewhile
from typing import Any, ClassVar, TypedDict, Unpack

from covey.adapters.task_parts import refuse_dropped, shared_parts
from covey.agents.model import ModelAgent
from covey.agents.output import OutputLike
from covey.execution.context import Context, frame_of
from covey.execution.protocols import ModelLike
from covey.execution.step_state import StepState
from covey.execution.tool import Arguments, Tool
from covey.guard.rules import NAVIGATE
from covey.guard.settings import AgentPolicyLike
from covey.types.errors import ConfigError, CoveyError, ToolError, unknown
from covey.types.limits import BudgetLike, LimitsLike
from covey.types.messages import Thinking
from covey.types.task import Task
from covey.types.values import Json

# A note on each step that used the page or screen: the address to reopen on resume, if any.
_LAST_URL = "left-at"


class UiAgentOptions(TypedDict, total=False):
    """As for `ModelAgent`. `instructions` are added to the agent's own."""

    name: str
    description: str
    instructions: str
    model: ModelLike
    output: OutputLike
    thinking: Thinking | bool
    max_output: int
    limits: LimitsLike
    budget: BudgetLike
    policy: AgentPolicyLike


class UiAgent(ABC):
    """A model agent whose tools are made anew for each call."""

    kind: ClassVar[str]
    _default_description: ClassVar[str]
    _base_instructions: ClassVar[str]

    def __init__(self, **options: Unpack[UiAgentOptions]) -> None:
        if extra := options.keys() - UiAgentOptions.__optional_keys__:
            raise ConfigError(f"{type(self).__name__} takes no {min(extra)}=.")
        self.options = options
        self._copies: dict[str, UiAgent] = {}
        self._configure(options.get("name", self.kind))
        self._copies[self.name] = self

    def _configure(self, name: str) -> None:
        instructions = f"{self._base_instructions}\n\n{self.options.get('instructions', '')}"
        settings: dict[str, Any] = {"description": self._default_description, **self.options}
        settings.update(name=name, instructions=instructions.strip())
        self._model_agent = ModelAgent(**settings)
        self.name, self.description = name, self._model_agent.description
        # Its tools are code, so it cannot be rebuilt from a definition.
        self.traits = replace(self._model_agent.traits, kind=self.kind, definition=None)

    def called(self, name: str) -> "UiAgent":
        """A copy with this name. It is cached, so an agent that is added twice stays one agent."""
        if name not in self._copies:
            renamed = copy.copy(self)
            renamed._configure(name)
            self._copies[name] = renamed
        return self._copies[name]

    def __repr__(self) -> str:
        return f"<{self.kind} agent {self.name}>"

    @abstractmethod
    async def check(self) -> None:
        """Raise if something that the agent needs is not installed."""

    @abstractmethod
    def _new_session(self) -> "Session": ...

    @abstractmethod
    def _tools(self, session: Any) -> list[Tool]: ...

    async def run(self, task: Task, ctx: Context) -> Any:
        session = self._new_session()
        session.has_model = not _is_actions(task.input)
        if not session.has_model:
            advice = "A list of actions runs without a model. Pass either that or a task in words."
            refuse_dropped(ctx.agent, replace(task, input=None), shared_parts(task, ctx), advice)
        tools = [session.wrap(tool) for tool in self._tools(session)]
        try:
            if not frame_of(ctx).state.children:
                await session.start()  # Fail early, before paying for a model call.
            if session.has_model:
                return await replace(self._model_agent, tools=tools).run(task, ctx)
            return await self._perform(task.input, tools, ctx)
        finally:
            await session.close()

    async def _perform(self, actions: Json, tools: Sequence[Tool], ctx: Context) -> list[Json]:
        if "output" in self.options:
            raise ConfigError(f'"{self.name}" has an output, so it takes no list of actions.')
        known = {tool.name.partition(".")[2]: tool for tool in tools}
        calls = []
        for number, action in enumerate(actions, 1):
            arguments = {key: value for key, value in action.items() if key != "action"}
            try:
                if (tool := known.get(action["action"])) is None:
                    raise ToolError(unknown("action", action["action"], known))
                if tool.check:
                    tool.check(arguments)
            except ToolError as error:
                raise CoveyError(f'"{self.name}", action {number}: {error}', kind="input") from None
            calls.append((f"{tool.name}-{number}", tool, arguments))
        results: list[Json] = []
        frame_of(ctx).partial = results
        for name, tool, arguments in calls:
            results.append(await ctx.call_tool(tool, arguments, name=name))
        return results


def tools_of_ui_agent(agent: UiAgent) -> list[Tool]:
    """The agent's tools, to inspect and not to call. This starts no browser."""
    return agent._tools(agent._new_session())


def _is_actions(input: Json) -> bool:
    items = input if isinstance(input, list) else []
    return bool(items) and all(
        isinstance(each, dict) and isinstance(each.get("action"), str) for each in items
    )


class Session(ABC):
    """One call's use of a page or a screen. A resume or a replay may never need to open it."""

    def __init__(self, launch: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self._holder = _ContextHolder(launch)
        self.has_model = True
        self.notices: list[str] = []
        """Messages to include in the next action's result."""
        self._lock = asyncio.Lock()
        self._is_open = False
        self._loss_notice = ""
        self._loss_reported_after: StepState | None = None

    @abstractmethod
    async def start(self) -> None:
        """Launch the browser or open the screen. A second call does nothing."""

    async def open(self, ctx: Context, earlier: Sequence[StepState], last_url: str | None) -> bool:
        """Prepare the session, in the first action. Returns whether it reopened `last_url`."""
        return False

    async def close(self) -> None:
        await self._holder.leave()

    @abstractmethod
    def loss_notice(self, *, restored: bool) -> str:
        """The notice for an agent whose earlier steps used a session that has been lost."""

    def safe_address(self) -> str | None:
        """The current address, if loading it again would repeat no effect."""
        return None

    async def settle(self) -> None:  # noqa: B027
        """Wait for whatever the last action has triggered."""

    async def perform(self, action: Callable[[], Awaitable[object]]) -> object:
        return await action()

    def wrap(self, tool: Tool) -> Tool:
        """Wrap `tool` to open the session first, and to refuse to act on an unseen page."""

        async def invoke(arguments: Arguments, ctx: Context) -> object:
            frame = frame_of(ctx)
            earlier = _steps_before(frame.state)
            async with self._lock:
                self._frame = frame
                if not self._is_open:
                    await self._open_for(tool, ctx, earlier)
                if self.has_model:
                    self._refuse_blind_action(tool, earlier)
                try:
                    return await self.perform(lambda: tool.invoke(arguments, ctx))
                finally:
                    if not frame.run.ending:
                        frame.note(_LAST_URL, self.safe_address())

        return replace(tool, invoke=invoke)

    def take_notices(self) -> list[str]:
        notices, self.notices = self.notices, []
        return notices

    async def _open_for(self, tool: Tool, ctx: Context, earlier: list[StepState]) -> None:
        used = [step for step in earlier if step.effects or _LAST_URL in (step.notes or ())]
        addresses = [
            step.notes[_LAST_URL] for step in used if step.notes and _LAST_URL in step.notes
        ]
        await self.start()
        self._is_open, restored = True, False
        try:
            restored = await self.open(ctx, earlier, addresses[-1] if addresses else None)
        finally:
            if used:
                self._loss_notice = self.loss_notice(restored=restored)
                self.notices.insert(0, self._loss_notice)
        if self.has_model or not used:
            return
        # A fixed list of actions cannot adapt, so it continues only if just the address was lost.
        changed = any(step.effects and step.name != NAVIGATE for step in used)
        if changed or not (restored or tool.name == NAVIGATE):
            raise ToolError(
                f"{self._loss_notice} The remaining actions were not run. Start a new run.",
                kind="lost",
            )

    def _refuse_blind_action(self, tool: Tool, earlier: list[StepState]) -> None:
        """Refuse an action that the model planned before it learned of a loss or a failure."""
        turn = next((step for step in reversed(earlier) if step.action == "model"), None)
        if self._loss_notice in self.notices:  # No result has reported the loss yet.
            self._loss_reported_after = turn
        if not tool.has_effects:
            return
        if self._loss_notice and self._loss_reported_after is turn and tool.name != NAVIGATE:
            notices = " ".join(self.take_notices())
            raise ToolError(f"{notices} This was not done. Look first.".lstrip(), kind="lost")
        if any(step.error for step in takewhile(lambda step: step is not turn, reversed(earlier))):
            raise ToolError("this was not done, since an earlier action of your reply failed.")


def _steps_before(step: StepState) -> list[StepState]:
    assert step.parent is not None
    return list(takewhile(lambda each: each is not step, step.parent.children.values()))


class _ContextHolder:
    """Keeps a context manager open in a task of its own, since each step runs in another task."""

    def __init__(self, make: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self._make = make
        self._holder: asyncio.Task[None] | None = None
        self._entered: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._released = asyncio.Event()

    async def enter(self) -> Any:
        holder = self._holder = self._holder or asyncio.create_task(self._hold())
        either: list[asyncio.Future[Any]] = [self._entered, holder]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if holder.done():
            self._holder = None
            holder.result()
        return self._entered.result()

    async def _hold(self) -> None:
        async with self._make() as value:
            self._entered.set_result(value)
            await self._released.wait()

    async def leave(self) -> None:
        holder, self._holder = self._holder, None
        if holder is None:
            return
        self._released.set()
        if not self._entered.done():
            holder.cancel()
        await wait_despite_cancel(holder)
        if not holder.cancelled():
            holder.result()


async def wait_despite_cancel(task: asyncio.Future[Any]) -> None:
    """Wait for `task` to end. A cancellation that arrives meanwhile is raised afterwards."""
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
