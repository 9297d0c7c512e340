"""covey runs teams of AI agents. A run survives a crash, waits for people and keeps to a budget."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey import adapters, aps, bus, events
    from covey.adapters.foreign import adapt
    from covey.agents.function import agent
    from covey.agents.model import ModelAgent
    from covey.core.blackboard import Blackboard
    from covey.core.calls import AgentCall, Call, Middleware, ModelCall, Proceed, ToolCall
    from covey.core.context import Context
    from covey.core.errors import (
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
    from covey.core.memory import Memory
    from covey.core.messages import File, Message, Reply, Request
    from covey.core.middleware.hooks import after, before, on_error
    from covey.core.outcome import Answer, Approval, Outcome
    from covey.core.protocols import Agent
    from covey.core.task import Task
    from covey.core.usage import Usage
    from covey.patterns.conditional import Conditional
    from covey.patterns.confidence import ConfidenceFilter
    from covey.patterns.fan_out import FanOut
    from covey.patterns.hierarchical import Hierarchical
    from covey.patterns.loop import Loop
    from covey.patterns.parallel import Parallel
    from covey.patterns.phases import Phases
    from covey.patterns.pools import Pool, Strategy
    from covey.patterns.sequential import Sequential
    from covey.patterns.split import Split
    from covey.patterns.supervisor.pattern import Supervisor
    from covey.runtime.runtime import RunHandle, Runtime
    from covey.tools.function import tool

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
    "core.blackboard": "Blackboard",
    "core.memory": "Memory",
    "core.calls": "AgentCall Call Middleware ModelCall Proceed ToolCall",
    "core.context": "Context",
    "core.errors": "ConfigError CoveyError Failure JournalError ModelError Rejected StepError"
    " NothingDone PartlyDone"
    " Conflict ToolError",
    "core.messages": "File Message Reply Request",
    "core.middleware.hooks": "after before on_error",
    "core.outcome": "Answer Approval Outcome",
    "core.protocols": "Agent",
    "core.task": "Task",
    "core.usage": "Usage",
    "patterns.conditional": "Conditional",
    "patterns.confidence": "ConfidenceFilter",
    "patterns.fan_out": "FanOut",
    "patterns.hierarchical": "Hierarchical",
    "patterns.loop": "Loop",
    "patterns.parallel": "Parallel",
    "patterns.phases": "Phases",
    "patterns.pools": "Pool Strategy",
    "patterns.sequential": "Sequential",
    "patterns.split": "Split",
    "patterns.supervisor.pattern": "Supervisor",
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
