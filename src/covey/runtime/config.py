"""`RuntimeConfig`: what a runtime was set up with. It lasts as long as the `Runtime` does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from covey.execution.calls import Middleware
from covey.execution.protocols import Model
from covey.execution.waits import Approver
from covey.guard.grants.aps import Delegation
from covey.journal.store import Store
from covey.knowledge.library import Library
from covey.project.settings import Settings
from covey.runtime.registry import Registry
from covey.snapshots.repository import Repository
from covey.state.memory.search import MemorySearch
from covey.types.events import Event
from covey.types.secrets import Secrets

if TYPE_CHECKING:
    from covey.knowledge.files import Readable
    from covey.project.load import Project

Subscriber = Callable[[Event], object]


@dataclass(slots=True)
class RuntimeConfig:
    settings: Settings
    store: Store
    folder: Path
    """The base of relative paths in the settings: the project, or the current directory."""
    workspace: Path
    env: Mapping[str, str]
    api_keys: Mapping[str, str]
    approver: Approver
    registry: Registry
    secrets: Secrets
    memory_search: MemorySearch
    knowledge: Library
    snapshots: Repository
    has_private_snapshots: bool
    """The journal is encrypted or in memory, so snapshots are temporary and kept elsewhere."""
    project: "Project | None" = None
    """The project's files, if the runtime was loaded from a folder."""
    default_model: list[str] = field(default_factory=list)
    outdated_models: dict[int, Model] = field(default_factory=dict)
    """Model objects from before the project's Python was reloaded, by `id`."""
    own_models: dict[str, Model] = field(default_factory=dict)
    """Models that were given as objects, by name."""
    middleware: list[tuple[int, Middleware]] = field(default_factory=list)
    delegations: dict[str, Delegation] = field(default_factory=dict)
    """The verified APS delegations, by agent."""
    subscribers: list[Subscriber] = field(default_factory=list)
    detach: bool = False


def readable(config: RuntimeConfig) -> "Readable":
    """Which of the project's files the policy lets a collection of documents have."""
    from covey.knowledge.files import Readable

    rules = config.settings.policy.rules((), config.registry.guards.rules)
    return Readable(config.folder, config.store.path, config.workspace, rules)
