"""covey runs teams of AI agents. A run survives a crash, waits for people and keeps to a budget."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey import adapters, aps, bus, events
    from covey.adapters.foreign import adapt
    from covey.agents.function import agent
    from covey.agents.model import ModelAgent
    from covey.execution.calls import AgentCall, Call, Middleware, ModelCall, Proceed, ToolCall
    from covey.execution.context import Context
    from covey.execution.middleware.hooks import after, before, on_error
    from covey.execution.protocols import Agent
    from covey.runtime.runtime import RunHandle, Runtime
    from covey.state.blackboard.api import Blackboard
    from covey.state.memory.api import Memory
    from covey.tools.function import tool
    from covey.types.errors import (
        ConfigError,
        Conflict,
        CoveyError,
        Failure,
        JournalError,
        ModelError,
        NothingDone,
        PartlyDone,
        Rejected,
        StepError,
        ToolError,
    )
    from covey.types.messages import File, Message, Reply, Request
    from covey.types.outcome import Answer, Approval, Outcome
    from covey.types.task import Task
    from covey.types.usage import Usage
    from covey.workflows.patterns.conditional import Conditional
    from covey.workflows.patterns.confidence import ConfidenceFilter
    from covey.workflows.patterns.fan_out import FanOut
    from covey.workflows.patterns.hierarchical import Hierarchical
    from covey.workflows.patterns.loop import Loop
    from covey.workflows.patterns.parallel import Parallel
    from covey.workflows.patterns.phases import Phases
    from covey.workflows.patterns.sequential import Sequential
    from covey.workflows.patterns.split import Split
    from covey.workflows.patterns.supervisor.pattern import Supervisor
    from covey.workflows.pools import Pool, Strategy

__version__ = "0.1.0"

__all__ = [
    "Agent",
    "AgentCall",
    "Answer",
    "Approval",
    "Blackboard",
    "Call",
    "Conditional",
    "ConfidenceFilter",
    "ConfigError",
    "Conflict",
    "Context",
    "CoveyError",
    "Failure",
    "FanOut",
    "File",
    "Hierarchical",
    "JournalError",
    "Loop",
    "Memory",
    "Message",
    "Middleware",
    "ModelAgent",
    "ModelCall",
    "ModelError",
    "NothingDone",
    "Outcome",
    "Parallel",
    "PartlyDone",
    "Phases",
    "Pool",
    "Proceed",
    "Rejected",
    "Reply",
    "Request",
    "RunHandle",
    "Runtime",
    "Sequential",
    "Split",
    "StepError",
    "Strategy",
    "Supervisor",
    "Task",
    "ToolCall",
    "ToolError",
    "Usage",
    "adapt",
    "adapters",
    "after",
    "agent",
    "aps",
    "before",
    "bus",
    "events",
    "on_error",
    "tool",
]

# Each name is imported on first use, so that `covey --help` loads next to nothing.
_HOMES = {
    "adapters.foreign": "adapt",
    "agents.function": "agent",
    "agents.model": "ModelAgent",
    "state.blackboard.api": "Blackboard",
    "state.memory.api": "Memory",
    "execution.calls": "AgentCall Call Middleware ModelCall Proceed ToolCall",
    "execution.context": "Context",
    "types.errors": "ConfigError CoveyError Failure JournalError ModelError Rejected StepError"
    " NothingDone PartlyDone"
    " Conflict ToolError",
    "types.messages": "File Message Reply Request",
    "execution.middleware.hooks": "after before on_error",
    "types.outcome": "Answer Approval Outcome",
    "execution.protocols": "Agent",
    "types.task": "Task",
    "types.usage": "Usage",
    "workflows.patterns.conditional": "Conditional",
    "workflows.patterns.confidence": "ConfidenceFilter",
    "workflows.patterns.fan_out": "FanOut",
    "workflows.patterns.hierarchical": "Hierarchical",
    "workflows.patterns.loop": "Loop",
    "workflows.patterns.parallel": "Parallel",
    "workflows.patterns.phases": "Phases",
    "workflows.pools": "Pool Strategy",
    "workflows.patterns.sequential": "Sequential",
    "workflows.patterns.split": "Split",
    "workflows.patterns.supervisor.pattern": "Supervisor",
    "runtime.runtime": "RunHandle Runtime",
    "tools.function": "tool",
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in ("adapters", "aps", "bus", "events"):
            return import_module(f"covey.{name}")
        for home, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(import_module(f"covey.{home}"), name)
                return value
        raise AttributeError(f"module 'covey' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
