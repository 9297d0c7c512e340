"""The base of the browser and computer agents, which run a model or a fixed list of actions."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypedDict, Unpack

from covey.adapters.computer.session import Session
from covey.adapters.task_parts import refuse_dropped, shared_parts
from covey.agents.model import ModelAgent
from covey.agents.output import OutputLike
from covey.execution.context import Context, frame_of
from covey.execution.protocols import ModelLike
from covey.execution.tool import Tool
from covey.guard.settings import AgentPolicyLike
from covey.types.errors import ConfigError, CoveyError, ToolError, unknown
from covey.types.limits import BudgetLike, LimitsLike
from covey.types.messages import Thinking
from covey.types.task import Task
from covey.types.values import Json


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
    def _new_session(self) -> Session: ...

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
