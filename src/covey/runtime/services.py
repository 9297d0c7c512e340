"""`RuntimeServices`: what the runs on one event loop share, from connections to middleware."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

from covey.adapters.registry import LiveAdapters
from covey.agents.model import INHERIT, PRESETS
from covey.execution.budget_store import BudgetStore
from covey.execution.context import Context, frame_of
from covey.execution.protocols import Model, ModelLike
from covey.execution.run_state import RunState
from covey.journal.sessions import earlier_turns
from covey.models import NO_MODEL, Models
from covey.models.settings import TIERS, Tier
from covey.pools.limiters import PoolLimiters
from covey.pools.shares import PoolShares
from covey.runtime.caps import CappedBudgetStore
from covey.runtime.chain import chain
from covey.runtime.checks.rules import RuleChecker
from covey.runtime.config import RuntimeConfig
from covey.runtime.distribute import ChildRunner, DistributeFanOut
from covey.runtime.execution_cache import ExecutionCache
from covey.runtime.journal_budgets import JournalBudgetStore
from covey.runtime.notifier import Notifier
from covey.runtime.tool_lookup import ToolLookup
from covey.runtime.trust import Trust
from covey.snapshots.worktrees import Worktrees
from covey.tools.mcp import McpServers
from covey.types.errors import ConfigError, NotFound
from covey.types.events import RunStarted, Terms
from covey.types.passages import Passage
from covey.types.values import Json

if TYPE_CHECKING:
    from covey.runtime.instructions import ProjectInstructions
    from covey.runtime.remote.cluster import Cluster
    from covey.state.shared_state import SharedState


class RuntimeServices:
    def __init__(self, config: RuntimeConfig, run_child: ChildRunner) -> None:
        settings, store = config.settings, config.store
        self.config, self.store, self.clock = config, store, store.clock
        self.registry = config.registry
        self.secrets = config.secrets
        self.agents = config.registry.agents
        self.agent = config.registry.agent
        self.behaviors: Mapping[str, Mapping[str, float]] = PRESETS | {
            name: behavior.given() for name, behavior in settings.behaviors.items()
        }
        self.models = Models(
            settings.providers, config.env, config.api_keys, self.secrets, config.folder
        )
        self.price = self.models.price
        self._adapters = LiveAdapters(config.registry.adapters)
        self.adapter = self._adapters.get
        self.mcp = McpServers(settings.mcp_servers, config.env, self.secrets, config.folder)
        self.rules = RuleChecker(settings.policy, config.registry, self.mcp.names)
        self.tool_lookup = ToolLookup(config.registry, self.mcp, self.rules)
        self.knowledge = config.knowledge
        self.trust = Trust(config, self.mcp)
        self.pool_limiters = PoolLimiters(PoolShares(store.database))
        self.execution_cache = ExecutionCache(config)
        self.notifier = Notifier(config)
        self.cluster = _cluster_of(config)
        self._budget_stores: dict[bool, BudgetStore] = {}
        distribute = DistributeFanOut(store, self.cluster, run_child)
        self.chain, self.files = chain(config, distribute, self.rules, self.trust, self.mcp.names)
        self.default_terms = Terms(
            budget=settings.budget.model_dump(mode="json", exclude_unset=True),
            limits=settings.limits.model_dump(mode="json", exclude_unset=True),
            workspace=None if config.workspace == config.folder else str(config.workspace),
        )
        """The budget, limits and workspace of a run that is given none."""

    @cached_property
    def state(self) -> "SharedState":
        from covey.state.shared_state import SharedState

        config, settings = self.config, self.config.settings
        return SharedState(
            self.store, self.secrets, settings.limits, settings.blackboards, config.memory_search
        )

    @cached_property
    def project_instructions(self) -> "ProjectInstructions":
        from covey.runtime.instructions import ProjectInstructions

        return ProjectInstructions(self.config)

    def budget_store(self, *, is_shared: bool) -> BudgetStore:
        """A batch's budget `is_shared`, since any process may go on with one of its rows."""
        in_journal, ledger = is_shared or self.cluster is not None, self.store.ledger
        if in_journal not in self._budget_stores:
            own = JournalBudgetStore(ledger) if in_journal else BudgetStore()
            caps = self.config.settings.budgets
            self._budget_stores[in_journal] = CappedBudgetStore(own, ledger, caps) if caps else own
        return self._budget_stores[in_journal]

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for each in (self.models, self.mcp, self._adapters, self.cluster, self.pool_limiters):
                if each is not None:
                    stack.push_async_callback(each.aclose)
            stack.push_async_callback(self.notifier.aclose)
            if self.config.has_private_snapshots and self.config.snapshots.is_used:
                stack.push_async_callback(asyncio.to_thread, self.config.snapshots.erase)
            stack.push_async_callback(self.execution_cache.aclose)

    async def last_turns_note(self, name: str, ctx: Context) -> Json:
        if (latest := (await self.store.turns_before(ctx.run)).latest) is None:
            return None
        last_turn = RunState(await self.store.verified_events(latest))
        notes = (step.notes or {} for step in last_turn.top.walk())
        return next((each[name] for each in notes if name in each), None)

    async def earlier_passages(self, ids: Collection[str], ctx: Context) -> list[Passage]:
        found, seen = dict[str, Passage](), {ctx.run}
        related = [frame_of(ctx).run.state.started]
        for started in related:  # A fork has no session, but the run that it comes from may.
            parent = started.parent if started.origin else None
            origins = [each for each in (started.forked_from, started.follows, parent) if each]
            for run in origins + await self._earlier_turns(started):
                if len(found) < len(ids) and run not in seen:
                    seen.add(run)
                    with suppress(NotFound):
                        state = RunState(await self.store.verified_events(run))
                        found |= {id: state.passages[id] for id in ids if id in state.passages}
                        related += [state.started] * (run in origins)
        return [*found.values()]

    async def _earlier_turns(self, started: RunStarted) -> list[str]:
        """Latest first."""

        if started.session is None:
            return []
        turns = await self.store.read(partial(earlier_turns, run=started.run))
        return [run for run, _ in reversed(turns)]

    async def merge_accepted_worktree(self, ctx: Context, call_key: str) -> None:
        await Worktrees(self.files).merge_accepted_worktree(ctx, call_key)

    def file_of(self, agent: str) -> str | None:
        source = self.registry.sources.get(agent)
        return source.name if source else None

    def model(self, name: str) -> Model:
        return self.config.own_models.get(name) or self.models.get(name)

    def choose_models(self, own: ModelLike | None, terms: Terms) -> list[Model]:
        names: list[str] = []
        for name in terms.model or model_names(own, self.config) or terms.default_model:
            if name == INHERIT:
                names += terms.default_model
            else:
                names += self._of_tier(name, terms.default_model) if name in TIERS else [name]
        if not names:
            raise ConfigError(NO_MODEL)
        return [self.model(name) for name in dict.fromkeys(names)]

    def _of_tier(self, tier: Tier, configured: list[str]) -> list[str]:
        """The configured models stay as fallbacks: an account may lack the tier's model."""
        if not configured or configured[0] in self.config.own_models:
            return configured
        return [self.models.of_tier(tier, configured[0]), *configured]

    def require(self, model: Model) -> None:
        """Raise if something that a call of `model` needs, such as a key, is missing."""
        only_submits = self.cluster and not self.cluster.has_worker_here
        if model.name not in self.config.own_models and not only_submits:
            self.models.require(model.name)

    def default_model(self) -> list[str]:
        return self.config.default_model or [*filter(None, [self.models.default()])]


def is_relative(model: str) -> bool:
    """Whether this name stands for another model, depending on the settings or the caller."""
    return model in (*TIERS, INHERIT)


def model_names(given: ModelLike | None, config: RuntimeConfig) -> list[str]:
    """The names of these models. A model object is registered, so that its name finds it."""
    names = []
    for model in [given] if given is not None and isinstance(given, str | Model) else given or ():
        if isinstance(model, str):
            names.append(model)
        elif not isinstance(model, Model):
            raise ConfigError(f'{model!r} is not a model. Give a name such as "provider/model".')
        else:
            _keep(model, config)
            names.append(model.name)
    return names


def _keep(model: Model, config: RuntimeConfig) -> None:
    known = config.own_models.setdefault(model.name, model)
    if known is model or id(model) in config.outdated_models:
        return
    if id(known) not in config.outdated_models:
        raise ConfigError(f'there are two models called "{model.name}". Rename one.')
    config.own_models[model.name] = model


def _cluster_of(config: RuntimeConfig) -> "Cluster | None":
    if (engine := config.settings.engine) is None:
        return None
    from covey.runtime.remote.cluster import Cluster
    from covey.runtime.remote.temporal import Scheduler

    scheduler = Scheduler(engine, config.settings.lease, config.env, config.folder)
    return Cluster(scheduler, config.store.outbox)
