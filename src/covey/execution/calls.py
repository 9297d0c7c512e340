"""The three kinds of call, and the interface of the middleware that they pass through."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from covey.execution.decisions import Allow, Ask
from covey.execution.protocols import Agent
from covey.execution.tool import Arguments, Tool
from covey.types.limits import Retry
from covey.types.messages import Request
from covey.types.task import Task

if TYPE_CHECKING:
    from covey.execution.context import Context

_UNCHECKED = Allow("no policy")


@dataclass(frozen=True, slots=True)
class _Call:
    ctx: "Context"

    @property
    def agent(self) -> str:
        """The agent that is called, or that calls this model or tool."""
        return self.ctx.agent

    def replace(self, **changes: Any) -> Self:
        """A copy with other values, for a hook to return or a middleware to pass on."""
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True, slots=True)
class AgentCall(_Call):
    target: Agent
    task: Task
    timeout: float | None = None
    retry: Retry | None = None

    @property
    def action(self) -> Literal["agent"]:
        return "agent"

    @property
    def name(self) -> str:
        return self.target.name


@dataclass(frozen=True, slots=True)
class ModelCall(_Call):
    request: Request

    @property
    def action(self) -> Literal["model"]:
        return "model"

    @property
    def name(self) -> str:
        return self.request.model


@dataclass(frozen=True, slots=True)
class ToolCall(_Call):
    """A call of a tool. `ctx.step` and `ctx.approve` make them too, with their own `action`."""

    tool: Tool
    arguments: Arguments
    by_model: bool = False
    """A model made this call, so its result is masked."""
    decision: Allow | Ask = _UNCHECKED
    """Set by the policy middleware, for the middleware after it. A denied call gets no further."""

    @property
    def action(self) -> Literal["tool", "step", "approval", "group"]:
        return self.tool.action

    @property
    def name(self) -> str:
        return self.tool.name


Call: TypeAlias = AgentCall | ModelCall | ToolCall
Proceed: TypeAlias = Callable[[Call], Awaitable[Any]]
Middleware: TypeAlias = Callable[[Call, Proceed], Awaitable[Any]]
"""Returns the call's result: a `Reply` for a model, and a JSON value otherwise."""


def compose(middleware: Sequence[Middleware], last: Proceed) -> Proceed:
    """One callable that passes a call through `middleware`, outermost first, and then to `last`."""
    for each in reversed(middleware):
        last = _before(each, last)
    return last


def _before(middleware: Middleware, proceed: Proceed) -> Proceed:
    return lambda call: middleware(call, proceed)


def is_leaf(call: Call) -> bool:
    """Whether the call does work itself, and does not just make other steps."""
    return isinstance(call, ModelCall) or (isinstance(call, ToolCall) and not call.tool.composite)
