"""The three kinds of call, and the interface of the middleware that they pass through."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

from covey.execution.decisions import Allow, Ask
from covey.execution.protocols import Agent, Isolation, Validator
from covey.execution.tool import Arguments, CallKind, Target, TargetAction, Tool
from covey.types.limits import Retry
from covey.types.messages import Request
from covey.types.task import Task
from covey.types.usage import Usage

if TYPE_CHECKING:
    from covey.execution.context import Context
    from covey.execution.scheduler import ToolCallScheduler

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
    """A call of an agent, as hooks and middleware see it."""

    action: ClassVar[Literal["agent"]] = "agent"
    kind: ClassVar[CallKind] = "agent"
    target: Agent
    task: Task
    timeout: float | None = None
    retry: Retry | None = None
    undo: str | None = None
    """The name of the agent that undoes this call."""
    isolation: Isolation | None = None
    validator: Validator | None = None
    """The calling workflow's check of the result, which must pass before a worktree is merged."""

    @property
    def name(self) -> str:
        return self.target.name


@dataclass(frozen=True, slots=True)
class ModelCall(_Call):
    """A call of a model, as hooks and middleware see it."""

    action: ClassVar[Literal["model"]] = "model"
    kind: ClassVar[CallKind] = "model"
    request: Request
    on_progress: Callable[[], None] | None = None
    """Called for each chunk of the reply."""
    on_usage: Callable[[Usage], None] | None = None
    """Called with the usage so far, which is charged if the reply never ends."""

    @property
    def name(self) -> str:
        return self.request.model


@dataclass(frozen=True, slots=True)
class ToolCall(_Call):
    """A call with JSON arguments. `action` says whether its target is a tool or another step."""

    target: Target
    arguments: Arguments
    by_model: bool = False
    """A model made this call, so its result is masked."""
    scheduler: "ToolCallScheduler | None" = None
    """Orders this call among the other calls of the same reply."""
    decision: Allow | Ask = _UNCHECKED
    """Set by the policy middleware, for the middleware after it. A denied call gets no further."""

    @property
    def action(self) -> TargetAction:
        return self.target.action

    @property
    def kind(self) -> CallKind:
        return self.target.kind

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def tool(self) -> Tool:
        """The target of a call whose `action` is "tool"."""
        return self.target  # type: ignore[return-value]  # A `cast` would cost a call.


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
    return not call.target.composite if isinstance(call, ToolCall) else call.kind == "model"


def has_effects(call: Call) -> bool:
    return isinstance(call, ToolCall) and call.target.has_effects
