"""`RuntimeConfig`: what a runtime was set up with. It lasts as long as the `Runtime` does."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from covey.adapters.registry import AdapterRegistry
from covey.execution.calls import Middleware
from covey.execution.protocols import Model
from covey.execution.waits import Approver
from covey.guard.grants.aps import Delegation
from covey.journal.keyring import KEY_VARIABLE, EncryptionSettings
from covey.journal.opening import database_at
from covey.journal.store import Store
from covey.knowledge.library import Library
from covey.models import Models
from covey.models.embeddings import ProviderEmbedder
from covey.project.settings import Settings
from covey.project.triggers import targets_by_cause
from covey.runtime.options import PathLike, RuntimeOptions
from covey.runtime.registry import Registry
from covey.snapshots.recorder import repository_of
from covey.snapshots.repository import Repository
from covey.state.memory.embedders import Embedders
from covey.tools.builtin import builtin_tools
from covey.types.clock import Clock
from covey.types.errors import ConfigError, unknown
from covey.types.events import Event
from covey.types.secrets import Secrets

if TYPE_CHECKING:
    from covey.knowledge.files import Readable
    from covey.project.load import Project
    from covey.state.memory.search import MemorySearch

Subscriber = Callable[[Event], object]


@dataclass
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
    embedders: Embedders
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

    @cached_property
    def memory_search(self) -> "MemorySearch":
        from covey.state.memory.search import MemorySearch

        return MemorySearch(self.embedders)


def readable(config: RuntimeConfig) -> "Readable":
    """Which of the project's files the policy lets a collection of documents have."""
    from covey.knowledge.files import Readable

    rules = config.settings.policy.rules((), config.registry.guards.rules)
    return Readable(config.folder, config.store.path, config.workspace, rules)


def build_config(folder: Path, options: RuntimeOptions) -> RuntimeConfig:
    """Check the keywords of `Runtime`. Nothing is opened or written yet."""
    settings = _settings_in(options)
    env = dict(os.environ if (given := options.get("env")) is None else given)
    secrets, location = Secrets(), settings.journal_location(folder, env)
    passphrase = options.get("journal_key") or env.get(KEY_VARIABLE) or None
    if not isinstance(clock := options.get("clock") or Clock(), Clock):
        raise ConfigError(f"clock should be a covey.testing.SkippingClock, not {clock!r}")
    encryption = EncryptionSettings(passphrase, settings.encrypt, secrets=secrets)
    for secret in (
        *options.get("secrets", ()),
        passphrase,
        *settings.credentials(location, env),
    ):
        secrets.add(secret)
    database = database_at(location, encryption, settings.lease, clock)
    store = Store(database, has_cluster=bool(settings.engine))
    api_keys, embedder = dict(options.get("api_keys") or {}), options.get("embedder")
    if embedder is None and "/" in settings.memory.embedder:
        models = partial(Models, settings.providers, env, api_keys, secrets, folder)
        embedder = ProviderEmbedder(settings.memory.embedder, models)
    embedders = Embedders(settings.memory, embedder, folder, env)
    is_private = bool(passphrase or settings.encrypt) or location is None
    config = RuntimeConfig(
        snapshots=repository_of(folder, is_private=is_private),
        has_private_snapshots=is_private,
        settings=settings,
        store=store,
        folder=folder,
        workspace=directory(workspace) if (workspace := options.get("workspace")) else folder,
        env=env,
        api_keys=api_keys,
        approver=Approver(options.get("yes", False), options.get("on_approval")),
        registry=Registry(
            partial(builtin_tools, settings.guardian, settings.web, settings.blackboards, env),
            AdapterRegistry(folder, env, secrets),
        ),
        secrets=secrets,
        detach=options.get("detach", False),
        embedders=embedders,
        knowledge=Library(settings.knowledge, store, embedders, secrets, lambda: readable(config)),
    )
    if config.detach and not settings.engine:
        raise ConfigError("a detached run needs workers to execute it. Set `engine` first.")
    store.notifications.targets = targets_by_cause(settings.notify)
    config.registry.router.routes.update(settings.routes)
    config.registry.router.default = settings.default_adapter
    return config


def _settings_in(options: RuntimeOptions) -> Settings:
    """Validate the options that `covey.yaml` could have given."""
    if extra := options.keys() - RuntimeOptions.__optional_keys__:
        raise ConfigError(f"Runtime: {unknown('key', min(extra), RuntimeOptions.__annotations__)}")
    keys = Settings.model_fields.keys() - {"model"}  # In Python, a model may be an object.
    given = {key: value for key, value in options.items() if key in keys and value is not None}
    if isinstance(journal := given.get("journal"), os.PathLike):
        given["journal"] = os.fspath(journal)
    return Settings.of(given, "Runtime")


def directory(path: PathLike) -> Path:
    if not (resolved := Path(path).resolve()).is_dir():
        raise ConfigError(f"{path}: no such folder")
    return resolved
