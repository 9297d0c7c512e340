"""The keywords of `Runtime` and `Runtime.load`, in a form that type checkers can check."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from pydantic import BaseModel

from covey.adapters.base import Adapter
from covey.adapters.catalogue import Factory
from covey.execution.calls import Middleware
from covey.execution.protocols import ApprovalCallback, ModelLike
from covey.execution.tool import Tool
from covey.runtime.registry import AgentLike
from covey.state.memory.api import Embedder
from covey.types.clock import Clock
from covey.types.limits import BudgetLike, LimitsLike, RetryLike

PathLike: TypeAlias = str | os.PathLike[str]
Section: TypeAlias = Mapping[str, Any] | BaseModel
"""A section of `covey.yaml`. `Settings` validates its keys when the runtime is made."""


class RuntimeOptions(TypedDict, total=False):
    adapters: Mapping[str, Adapter | Factory] | None
    """Your own adapters, by name."""
    tools: Iterable[Tool | Callable[..., Any]]
    """Tools that agents can name."""
    middleware: Iterable[Middleware]
    """Hooks and middleware for every call."""
    on_approval: ApprovalCallback | None
    """A callback that answers approvals in this process."""
    yes: bool
    """Approve without asking, as `--yes` does."""
    api_keys: Mapping[str, str] | None
    """API keys, by provider or by variable name. They override the environment."""
    secrets: Iterable[str]
    """Further values to mask."""
    env: Mapping[str, str] | None
    """Variables to use instead of `os.environ`."""
    workspace: PathLike | None
    """Where file tools work. The default is `folder`."""
    journal_key: str | None
    """The key that encrypts the journal."""
    embedder: Embedder | None
    """Your own embedder, for searching memory."""
    clock: Clock | None
    """The clock for recorded times and for expiry. Tests can pass a `SkippingClock`."""
    detach: bool
    """On a cluster, submit each run and return at once, with the status `running`.

    `batch` still waits, because this process hands out the rows.
    """

    # The keys of `covey.yaml`.
    model: ModelLike | None
    providers: Mapping[str, Section] | None
    behaviors: Mapping[str, Section] | None
    limits: LimitsLike | None
    budget: BudgetLike | None
    budgets: Sequence[Section] | None
    retry: RetryLike | None
    mcp_servers: Mapping[str, Section] | None
    routes: Mapping[str, str] | None
    default_adapter: str | None
    pools: Mapping[str, Section] | None
    strategies: Mapping[str, Section] | None
    policy: Section | None
    guardian: Section | None
    web: Section | None
    blackboards: Mapping[str, Section] | None
    memory: Section | None
    knowledge: Mapping[str, Section] | None
    server: Section | None
    triggers: Mapping[str, Section] | None
    notify: Sequence[Section] | None
    journal: PathLike | None
    lease: float | None
    engine: Section | str | None
    encrypt: bool | None


class LoadOptions(RuntimeOptions, total=False):
    agents: Iterable[AgentLike] | Mapping[str, AgentLike]
