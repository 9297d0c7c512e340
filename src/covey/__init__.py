"""covey runs teams of AI agents. A run survives a crash, waits for people and keeps to a budget."""

from typing import TYPE_CHECKING

from covey.system.lazy import export_lazily

__version__ = "0.1.0"

if TYPE_CHECKING:
    from covey import adapters as adapters, aps as aps, bus as bus, events as events
    from covey.adapters.foreign import adapt as adapt
    from covey.agents.function import agent as agent
    from covey.agents.model import ModelAgent as ModelAgent
    from covey.execution.calls import (
        AgentCall as AgentCall,
        Call as Call,
        Middleware as Middleware,
        ModelCall as ModelCall,
        Proceed as Proceed,
        ToolCall as ToolCall,
    )
    from covey.execution.context import Context as Context
    from covey.execution.middleware.hooks import (
        after as after,
        before as before,
        on_error as on_error,
    )
    from covey.execution.protocols import Agent as Agent
    from covey.pools.agents import Pool as Pool, Strategy as Strategy
    from covey.runtime.runtime import RunHandle as RunHandle, Runtime as Runtime
    from covey.state.blackboard.api import Blackboard as Blackboard
    from covey.state.memory.api import Memory as Memory
    from covey.tools.function import tool as tool
    from covey.types.errors import (
        ConfigError as ConfigError,
        Conflict as Conflict,
        CoveyError as CoveyError,
        Failure as Failure,
        JournalError as JournalError,
        ModelError as ModelError,
        NothingDone as NothingDone,
        PartlyDone as PartlyDone,
        Rejected as Rejected,
        StepError as StepError,
        ToolError as ToolError,
    )
    from covey.types.messages import (
        File as File,
        Message as Message,
        Reply as Reply,
        Request as Request,
    )
    from covey.types.outcome import (
        Answer as Answer,
        Approval as Approval,
        Outcome as Outcome,
        Question as Question,
        Wait as Wait,
    )
    from covey.types.passages import Passage as Passage
    from covey.types.task import Task as Task
    from covey.types.usage import Usage as Usage
    from covey.workflows.patterns.conditional import Conditional as Conditional
    from covey.workflows.patterns.confidence import ConfidenceFilter as ConfidenceFilter
    from covey.workflows.patterns.fan_out import FanOut as FanOut
    from covey.workflows.patterns.hierarchical import Hierarchical as Hierarchical
    from covey.workflows.patterns.loop import Loop as Loop
    from covey.workflows.patterns.parallel import Parallel as Parallel
    from covey.workflows.patterns.phases import Phases as Phases
    from covey.workflows.patterns.sequential import Sequential as Sequential
    from covey.workflows.patterns.split import Split as Split
    from covey.workflows.patterns.supervisor.pattern import Supervisor as Supervisor
else:  # Hidden from type checkers, which would accept any name beside a `__getattr__`.
    export_lazily(
        globals(),
        {
            "": "adapters aps bus events",
            "adapters.foreign": "adapt",
            "agents.function": "agent",
            "agents.model": "ModelAgent",
            "execution.calls": "AgentCall Call Middleware ModelCall Proceed ToolCall",
            "execution.context": "Context",
            "execution.middleware.hooks": "after before on_error",
            "execution.protocols": "Agent",
            "runtime.runtime": "RunHandle Runtime",
            "state.blackboard.api": "Blackboard",
            "state.memory.api": "Memory",
            "tools.function": "tool",
            "types.errors": "ConfigError Conflict CoveyError Failure JournalError ModelError"
            " NothingDone PartlyDone Rejected StepError ToolError",
            "types.messages": "File Message Reply Request",
            "types.outcome": "Answer Approval Outcome Question Wait",
            "types.passages": "Passage",
            "types.task": "Task",
            "types.usage": "Usage",
            "workflows.patterns.conditional": "Conditional",
            "workflows.patterns.confidence": "ConfidenceFilter",
            "workflows.patterns.fan_out": "FanOut",
            "workflows.patterns.hierarchical": "Hierarchical",
            "workflows.patterns.loop": "Loop",
            "workflows.patterns.parallel": "Parallel",
            "workflows.patterns.phases": "Phases",
            "workflows.patterns.sequential": "Sequential",
            "workflows.patterns.split": "Split",
            "workflows.patterns.supervisor.pattern": "Supervisor",
            "pools.agents": "Pool Strategy",
        },
    )
