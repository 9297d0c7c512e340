"""What the kernel needs from the layers above it. `covey.runtime` supplies the implementations."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NamedTuple,
    Protocol,
    TypeAlias,
    runtime_checkable,
)

from covey.execution.tool import Tool
from covey.types.clock import Clock
from covey.types.errors import Failure
from covey.types.events import Event, Terms
from covey.types.limits import Budget, Limits
from covey.types.messages import Reply, Request
from covey.types.outcome import Answer, Approval, Outcome, ResultT_co
from covey.types.passages import Passage
from covey.types.secrets import Secrets
from covey.types.task import Task
from covey.types.usage import Price, Usage
from covey.types.values import Json

if TYPE_CHECKING:
    from covey.execution.context import Context
    from covey.knowledge.library import Library
    from covey.state.shared_state import SharedState


OnFailure: TypeAlias = Literal["undo"]
"""By default a failed run stays resumable."""
Isolation: TypeAlias = Literal["worktree"]


@runtime_checkable
class Agent(Protocol):
    """Anything that can be run, delegated to or named in a workflow."""

    @property
    def name(self) -> str:
        """The name by which the agent is run and delegated to."""
        ...

    @property
    def description(self) -> str:
        """What other agents read when they choose a delegate."""
        ...

    async def run(self, task: Task, ctx: "Context") -> Any:
        """Return a value that has a JSON form, or raise. On a resume this runs again."""


class Restriction(NamedTuple):
    """One of an agent's own policy rules."""

    agent: str
    verdict: Literal["ask", "deny", "only"]
    """A tool that has `only` rules is denied unless one of those rules matches."""
    text: str
    inherited: bool = True
    """Whether the rule also binds the agents that this agent calls."""


@dataclass(frozen=True, slots=True)
class Traits(Generic[ResultT_co]):
    """Optional facts about an agent, which covey's own agents give as their `traits` attribute."""

    kind: str = "custom"
    limits: Limits | None = None
    budget: Budget | None = None
    restrictions: tuple[Restriction, ...] = ()
    definition: str | None = None
    """JSON text from which the agent can be rebuilt, with its `kind`."""
    typed: Callable[[Json], ResultT_co] | None = None
    """Turns a recorded result into the declared type."""
    input_schema: Json = None
    output_schema: Json = None
    members: Sequence[Agent | str] = ()
    """The agents that this agent is known to call. They are checked before a run starts."""
    on_failure: OnFailure | None = None
    isolation: Isolation | None = None
    is_remote: bool = False
    """The agent runs on another party's server, so its result is untrusted."""


class TypedAgent(Agent, Protocol[ResultT_co]):
    """An agent whose result reaches its caller as a declared type."""

    @property
    def traits(self) -> Traits[ResultT_co]: ...


_CUSTOM = Traits()


def traits_of(agent: Agent) -> Traits:
    traits = getattr(agent, "traits", None)
    return traits if isinstance(traits, Traits) else _CUSTOM


Validator: TypeAlias = Callable[[Json], Failure | None]
"""A workflow's check of a result. Returns a `Failure` if the result is not valid."""


class Hierarchy(Protocol):
    """Says who may delegate to whom below a step, and what happens when a delegate fails."""

    def team_of(self, agent: str) -> Mapping[str, Agent | str] | None:
        """An agent's delegates by name. None if the agent has no role in this hierarchy."""

    @property
    def validator(self) -> Validator | None:
        """The check that `review` applies to a delegate's result."""

    async def review(self, ctx: "Context", agent: str, task: Task, outcome: Outcome) -> Outcome:
        """Check a delegate's outcome, and return that outcome or a replacement."""


class PoolSlot(Protocol):
    """One task's slot in a pool. It is released while the task waits for a person."""

    @property
    def pool(self) -> str: ...

    async def acquire(self) -> None: ...

    def release(self) -> None: ...

    def report_rate_limit(self) -> None:
        """A provider refused a call of this task, so the pool should shrink."""


class PoolLimiters(Protocol):
    def slot(self, pool: str, sizing: Any, priority: Any) -> PoolSlot:
        """A slot that is not yet acquired. `covey.pools` defines the other arguments."""


class Listener(Protocol):
    """Receives a model's reply as it streams."""

    def on_progress(self) -> None:
        """The reply has made progress. A keep-alive is no progress."""

    def text(self, delta: str) -> None: ...

    def thinking(self, delta: str) -> None: ...

    def used(self, usage: Usage) -> None:
        """The usage so far, which is charged if the reply never ends."""


@runtime_checkable
class Model(Protocol):
    @property
    def name(self) -> str:
        """`provider/model`. Calls to one provider share its rate limit."""

    @property
    def context(self) -> int | None:
        """The window in tokens, if known."""

    @property
    def max_output(self) -> int | None:
        """The output cap to use when the agent sets none, if known."""

    @property
    def cache_minimum(self) -> int | None:
        """The shortest prefix that the provider caches, in tokens; None if it is not known to."""

    @property
    def price(self) -> Price | None: ...

    async def reply(self, request: Request, listener: Listener) -> Reply:
        """Make one attempt, and raise `ModelError` if it fails. The `retry` middleware retries."""


ModelLike: TypeAlias = str | Model | Sequence[str | Model]
ApprovalCallback: TypeAlias = Callable[
    [Approval], Awaitable[bool | Answer | None] | bool | Answer | None
]


class JournalWriter(Protocol):
    """Writes one run's events. Only the process that holds the run's lease has one."""

    def append(self, event: Event) -> None:
        """Queue an event. It is committed soon, in order, and then passed to subscribers."""

    def announce(self, event: Event) -> None:
        """Pass an event to subscribers without recording it."""

    async def flush(self, *, sync: bool = False) -> None:
        """Wait until all that was appended survives a crash; with `sync`, a power cut too."""

    async def once(self, id: str, work: Callable[[Any], Json]) -> Json:
        """Run `work` in a transaction after all appended events, unless it already ran as `id`."""

    async def attach(self, texts: Mapping[str, str]) -> None:
        """Store texts, each under its hash, for as long as the run is kept."""

    async def post(self, wait: str, answer: Answer) -> Answer:
        """Put an answer in the inbox, and return the one that got there first."""

    async def answers(self) -> Mapping[str, Answer]:
        """The answers in the run's inbox, oldest first, by their waits' ids."""


class ToolLookup(Protocol):
    async def tool(self, name: str, ctx: "Context") -> Tool: ...

    async def tools(
        self, wanted: Sequence[Tool | str], ctx: "Context", *, optional: bool = False
    ) -> list[Tool]:
        """The tools with these names or globs. If `optional`, an unknown name is skipped."""


class ProjectInstructions(Protocol):
    """Texts by name, without those that this agent must not be given as trusted instructions."""

    async def at_start(self, ctx: "Context", audience: Any) -> dict[str, str]:
        """The files that depend on no path. `covey.guard` defines `audience`."""

    async def for_paths(
        self, ctx: "Context", audience: Any, touched: Sequence[str], given: Collection[str]
    ) -> dict[str, str]:
        """The files for these paths of the workspace. Those in `given` need not be read again."""

    async def skills(self, ctx: "Context", wanted: Sequence[str]) -> dict[str, str]: ...

    async def problem_with(self, ctx: "Context", name: str) -> str | None:
        """Why this file of the project must not be given, if there is a reason."""


class Services(Protocol):
    """What a run needs from the runtime: agents, tools, models, secrets and shared state."""

    @property
    def secrets(self) -> Secrets: ...

    @property
    def state(self) -> "SharedState": ...

    @property
    def knowledge(self) -> "Library": ...

    @property
    def tool_lookup(self) -> ToolLookup: ...

    @property
    def project_instructions(self) -> ProjectInstructions: ...

    @property
    def clock(self) -> Clock: ...

    @property
    def agents(self) -> Mapping[str, Agent]: ...

    @property
    def behaviors(self) -> Mapping[str, Mapping[str, float]]:
        """Sampling presets by name."""

    def agent(self, wanted: Agent | str, definition: str | None = None) -> Agent:
        """Look an agent up, or rebuild it as it was when `definition` was recorded."""

    def file_of(self, agent: str) -> str | None:
        """The project's file that defines an agent. None for an agent that a program added."""

    async def adapter(self, name: str, ctx: "Context | None" = None) -> Any:
        """The `covey.adapters.Adapter` of this name, set up."""

    async def last_turns_note(self, name: str, ctx: "Context") -> Json:
        """What a step noted under `name` in this user's previous turn of this session, if any."""

    async def earlier_passages(self, ids: Collection[str], ctx: "Context") -> list[Passage]:
        """Those of these passages that earlier turns of the run's conversation have retrieved."""

    async def merge_accepted_worktree(self, ctx: "Context", call_key: str) -> None:
        """Merge, as a step of `ctx`, the worktree of a call whose result had failed validation."""

    def price(self, model: str) -> Price | None:
        """The price of a model as another framework names it, with or without its provider."""

    def model(self, name: str) -> Model: ...

    def choose_models(self, own: ModelLike | None, terms: Terms) -> list[Model]:
        """The model for an agent, followed by its fallbacks."""
