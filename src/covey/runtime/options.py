"""The keywords of `Runtime` and `Runtime.load`, in a form that type checkers can check."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from pydantic import BaseModel

from covey.adapters.base import Adapter
from covey.adapters.catalogue import Factory
from covey.execution.calls import Middleware
from covey.execution.protocols import ApprovalCallback, ModelLike
from covey.execution.tool import Tool
from covey.runtime.registry import AgentLike
from covey.runtime.run_options import PathLike
from covey.state.memory.api import Embedder
from covey.types.clock import Clock
from covey.types.limits import BudgetLike, LimitsLike, RetryLike

Section: TypeAlias = Mapping[str, Any] | BaseModel
"""A section of `covey.yaml`. `Settings` validates its keys when the runtime is made."""


class RuntimeOptions(TypedDict, total=False):
    adapters: Mapping[str, Adapter | Factory] | None
    tools: Iterable[Tool | Callable[..., Any]]
    middleware: Iterable[Middleware]
    on_approval: ApprovalCallback | None
    yes: bool
    api_keys: Mapping[str, str] | None
    secrets: Iterable[str]
    env: Mapping[str, str] | None
    workspace: PathLike | None
    journal_key: str | None
    embedder: Embedder | None
    clock: Clock | None
    detach: bool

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
