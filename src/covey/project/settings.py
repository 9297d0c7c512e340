"""`covey.yaml`."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import quote

from pydantic import BeforeValidator, Field, field_validator, model_validator

from covey.adapters.declared import Declaration
from covey.agents.model import Behavior
from covey.guard.grants.guardian import GuardianSettings
from covey.guard.settings import PolicySettings
from covey.journal.opening import Location
from covey.journal.postgres.address import SCHEMES, Address
from covey.knowledge.settings import CollectionSettings
from covey.models import ProviderSettings
from covey.pools.agents import PoolSpec, StrategySpec
from covey.project.engine import EngineSetting
from covey.project.server import ServerSettings
from covey.project.triggers import NotifyTarget, Trigger, TriggerName, secrets_in
from covey.state.blackboard.settings import Boards
from covey.state.memory.embedders import MemorySettings
from covey.tools.mcp import McpServerSettings
from covey.tools.web.settings import WebSettings
from covey.types.caps import Cap
from covey.types.errors import ConfigError
from covey.types.limits import Budget, Limits, Retry
from covey.types.schema import BuiltOnUse, Options, invalid
from covey.types.variables import VARIABLE

MEMORY = ":memory:"
SHARED_JOURNAL = "needs a journal that all workers can reach. Set `journal` to postgresql://..."


def _model_list(given: Any) -> Any:
    if not isinstance(given, str | list | tuple):
        raise ValueError("should be provider/model, or a list of those")
    return [given] if isinstance(given, str) else given


Name = Annotated[str, Field(pattern=r"\S")]
ModelNames = Annotated[
    list[str], BeforeValidator(_model_list, json_schema_input_type=str | list[str])
]
"""A model, or a model and its fallbacks."""


# With `model_construct`, Pydantic builds no schema for an omitted section, so startup is faster.
class Settings(Options):
    model: ModelNames = Field(default_factory=list)
    """`provider/model`, or a list of that model and its fallbacks.

    The default is the first provider whose key is set. `COVEY_MODEL` overrides this key.
    """
    providers: dict[str, ProviderSettings] = Field(default_factory=dict)
    behaviors: Annotated[dict[str, Behavior], BuiltOnUse()] = Field(default_factory=dict)
    limits: Limits = Field(default_factory=Limits)
    """Limits on turns, depth, time and concurrency."""
    budget: Budget = Field(default_factory=Budget)
    """Caps on each run, including all its nested calls."""
    budgets: Annotated[list[Cap], BuiltOnUse()] = Field(default_factory=list)
    """Caps across runs, such as for each user in a day."""
    retry: Retry = Field(default_factory=Retry)
    mcp_servers: Annotated[dict[str, McpServerSettings], BuiltOnUse()] = Field(default_factory=dict)
    agents: Annotated[dict[Name, Declaration], BuiltOnUse()] = Field(default_factory=dict)
    """HTTP, A2A, MCP and command agents, by name."""
    routes: dict[str, str] = Field(default_factory=dict)
    """Maps a glob of agent names to an adapter, for names that no registered agent has."""
    default_adapter: str | None = None
    """The adapter to try for a name that no agent, route or prefix matches."""
    pools: Annotated[dict[Name, PoolSpec], BuiltOnUse()] = Field(default_factory=dict)
    """Pools, by name. A pool limits how many tasks an agent works on at once."""
    strategies: Annotated[dict[Name, StrategySpec], BuiltOnUse()] = Field(default_factory=dict)
    """Strategies, by name. A strategy shares tasks among pools."""
    policy: Annotated[PolicySettings, BuiltOnUse()] = Field(
        default_factory=PolicySettings.model_construct
    )
    guardian: Annotated[GuardianSettings, BuiltOnUse()] = Field(
        default_factory=GuardianSettings.model_construct
    )
    """Resources that an agent can use only with a grant."""
    web: Annotated[WebSettings, BuiltOnUse()] = Field(default_factory=WebSettings.model_construct)
    """How the web tools fetch pages and search."""
    blackboards: Annotated[Boards, BuiltOnUse()] = Field(default_factory=dict)
    """Access, conflicts and throttles, by blackboard. `run` stands for each run's own."""
    memory: Annotated[MemorySettings, BuiltOnUse()] = Field(
        default_factory=MemorySettings.model_construct
    )
    """How memory is searched."""
    knowledge: Annotated[dict[Name, CollectionSettings], BuiltOnUse()] = Field(default_factory=dict)
    """Collections of documents that agents can search and cite, by name."""
    server: Annotated[ServerSettings, BuiltOnUse()] = Field(
        default_factory=ServerSettings.model_construct
    )
    """Tokens, host names and limits of `covey serve`. By default, only the owner has a token."""
    triggers: Annotated[dict[TriggerName, Trigger], BuiltOnUse()] = Field(default_factory=dict)
    """Schedules and webhooks that start or signal runs, by name."""
    notify: Annotated[list[NotifyTarget], BuiltOnUse()] = Field(default_factory=list)
    """Where to report approvals and the endings of runs."""
    journal: str = Field(default=".covey/journal.db", min_length=1)
    """The path of a SQLite file, `:memory:`, or a PostgreSQL URL. It may hold `${VAR}`."""
    lease: Annotated[float, Field(ge=1, le=3600)] = 15
    """On PostgreSQL: seconds without a heartbeat before a process's runs may be taken over."""
    engine: EngineSetting = None
    """Where runs execute: `local`, the default, or on workers, with `temporal://HOST:PORT`."""
    encrypt: Annotated[bool, Field(strict=True)] = False
    """Refuse to use the journal without `COVEY_JOURNAL_KEY`."""

    @field_validator("journal")
    @classmethod
    def _is_a_location(cls, journal: str) -> str:
        if not VARIABLE.search(journal):
            _location(journal, Path())
        return journal

    @model_validator(mode="after")
    def _engine_has_shared_journal(self) -> Self:
        if self.engine and not self.journal.startswith((*SCHEMES, "${")):
            raise invalid([(("engine",), SHARED_JOURNAL)])
        return self

    def credentials(self, journal: Location, env: Mapping[str, str]) -> Iterator[str | None]:
        yield from self.web.credentials(env)
        yield from secrets_in(self.triggers.values(), self.notify, env)
        if isinstance(journal, Address):
            yield from (*journal.passwords, env.get("PGPASSWORD"))
        if self.engine and self.engine.api_key_env:
            yield env.get(self.engine.api_key_env)

    def journal_location(self, folder: Path, env: Mapping[str, str]) -> Location:
        location = location_of(self.journal, folder, env, "journal")
        if self.engine and not isinstance(location, Address):
            raise ConfigError(f"engine: {SHARED_JOURNAL}")
        return location


def location_of(journal: str, folder: Path, env: Mapping[str, str], what: str) -> Location:
    try:
        return _location(filled(journal, env, quoted=journal.startswith(SCHEMES)), folder)
    except ValueError as error:
        raise ConfigError(f"{what}: {error}") from None


def filled(text: str, env: Mapping[str, str], *, quoted: bool = False) -> str:
    """Replaces each `${VAR}`. With `quoted`, a variable before an `@` is URL-escaped."""

    def value(found: re.Match[str]) -> str:
        if not (given := env.get(found["name"]) or found["default"]):
            raise ValueError(f"needs {found['name']}, which is not set")
        return quote(given, safe="") if quoted and "@" in text[found.end() :] else given

    return VARIABLE.sub(value, text)


def _location(journal: str, folder: Path) -> Location:
    if journal.startswith(SCHEMES):
        return Address.parse(journal)
    if "://" in journal:
        raise ValueError(f'should be the path of a SQLite file, postgresql://..., or "{MEMORY}"')
    if "\0" in journal or os.path.expanduser(journal).startswith("~"):  # noqa: PTH111
        raise ValueError("is not a path on this machine. Write it out in full.")
    return None if journal == MEMORY else (folder / Path(journal).expanduser()).resolve()
