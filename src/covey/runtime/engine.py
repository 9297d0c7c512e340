"""`Engine`: the part of a runtime that belongs to one event loop, with its running runs."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable

from covey.execution.budget_store import BudgetStore
from covey.execution.middleware.hooks import hooks, veto
from covey.guard.git_credentials import GitCredentials
from covey.guard.grants.guardian import Guardian
from covey.guard.hooks.middleware import CommandHooks
from covey.guard.policy import Policy
from covey.guard.rates import Rates
from covey.guard.sandbox.sandbox import Sandbox
from covey.runtime.chain import chain
from covey.runtime.config import RuntimeConfig
from covey.runtime.distribute import DistributeFanOut
from covey.runtime.pool_limiters import PoolLimiters
from covey.runtime.remote.budget_store import JournalBudgetStore
from covey.runtime.remote.cluster import Cluster
from covey.runtime.remote.run import RemoteRun
from covey.runtime.remote.temporal import Scheduler
from covey.runtime.runner import RunCommand, Runner, SharedResources, require_same
from covey.runtime.services import RuntimeServices
from covey.runtime.trust import Trust
from covey.types.errors import JournalError
from covey.types.events import Terms
from covey.types.outcome import Outcome

INBOX_POLL_SECONDS = 0.1


class Engine:
    def __init__(self, config: RuntimeConfig) -> None:
        self.config = config
        self.services = RuntimeServices(config)
        self.hooks = hooks(config.middleware)
        settings, store, guards = config.settings, config.store, lambda: config.registry.guards
        git = GitCredentials(config.secrets)
        git.learn(config.folder, config.workspace)
        sandbox = Sandbox(settings.policy.sandbox, config.env, git)
        self.trust = Trust(config, self.services)
        guardian = Guardian(settings.guardian, store.grants, self.trust.delegation)
        policy = Policy(settings.policy, config.folder, store.path, sandbox, guardian, guards, git)
        commands = CommandHooks(
            guards, config.folder, config.env, self.services.mcp.names, policy.permit
        )
        rates = Rates(settings.policy.rate_limits, store.meter)
        self.cluster: Cluster | None = None
        budget_store = BudgetStore()
        if settings.engine:
            scheduler = Scheduler(settings.engine, settings.lease, config.env, config.folder)
            self.cluster, budget_store = (
                Cluster(scheduler, store.outbox),
                JournalBudgetStore(store.ledger),
            )
        middleware = chain(
            settings,
            DistributeFanOut(self),
            self.hooks,
            veto(config.middleware),
            self.services.rules,
            policy,
            commands,
            rates,
            guardian,
        )
        self.pool_limiters = PoolLimiters(store.pools)
        self._shared = SharedResources(
            config, self.services, middleware, budget_store, self.pool_limiters
        )
        self.default_terms = Terms(
            budget=settings.budget.model_dump(mode="json", exclude_unset=True),
            limits=settings.limits.model_dump(mode="json", exclude_unset=True),
            workspace=None if config.workspace == config.folder else str(config.workspace),
        )
        """The budget, limits and workspace of a run that is given none."""
        self.live: dict[str, Runner] = {}
        """The runs that this event loop is executing."""
        self._followed: dict[str, Runner] = {}
        self.detached = False
        """Runs are submitted to the cluster, and this process does not wait for them."""
        self.parents: Counter[str] = Counter()
        """How many child runs each live run is waiting for."""
        self.on_parent: Callable[[], object] = lambda: None
        self._inbox_poller: asyncio.Task[None] | None = None

    def runner_for(self, command: RunCommand) -> Runner:
        """The run's runner, which is created if it has none here. On a cluster, a `RemoteRun`."""
        cluster = None if command.here else self.cluster
        drivers = self._followed if cluster else self.live
        if (runner := drivers.get(command.id)) is None or runner.task.done():
            runner = (
                RemoteRun(command, self._shared, cluster)
                if cluster
                else Runner(command, self._shared)
            )
            drivers[command.id] = runner
            if cluster and self.detached:
                runner.interrupt()
            runner.task.add_done_callback(lambda _: _forget(drivers, runner))
        if self.live and (self._inbox_poller is None or self._inbox_poller.done()):
            self._inbox_poller = asyncio.create_task(self._poll_inbox())
        return runner

    async def run_child(self, command: RunCommand) -> Outcome:
        run, runner = command.parent, self.runner_for(command)
        assert run is not None
        if (theirs := runner.command.started) and (ours := command.started):
            require_same(theirs, ours)
        self.parents[run.id] += 1
        self.on_parent()
        # Like an effect, a local child run gets a moment to stop on an interruption.
        run.effects += (is_here := self.cluster is None)
        try:
            return await run.journal_call(asyncio.shield(runner.task))
        finally:
            run.effects -= is_here
            self.parents[run.id] -= 1
            if not self.parents[run.id]:
                del self.parents[run.id]
            if run.suspending:
                run.top.notify()
            if not (runner.task.done() or runner.interrupted):
                runner.interrupt()
            if not is_here:  # Otherwise a cancellation could look for the child before it exists.
                await runner.recorded.wait()

    @property
    def load(self) -> int:
        """How many runs this event loop is executing or following."""
        return len(self.live) + len(self._followed)

    def interrupt(self) -> None:
        for runner in self._runners():
            runner.interrupt()

    async def aclose(self) -> None:
        """Interrupt the live runs, which stay resumable, and close every connection."""
        for runner in self._runners():
            if not runner.interrupted:
                runner.interrupt()
        try:
            if self.load:
                await asyncio.wait([runner.task for runner in self._runners()])
            if self._inbox_poller:
                self._inbox_poller.cancel()
                await asyncio.wait([self._inbox_poller])
            await self.pool_limiters.aclose()
            if self.cluster:
                await self.cluster.aclose()
        finally:
            await self.services.aclose()

    def _runners(self) -> list[Runner]:
        return [*self.live.values(), *self._followed.values()]

    async def _poll_inbox(self) -> None:
        """Deliver answers and cancellations, which other processes leave in the inbox."""
        while self.live:
            await asyncio.sleep(INBOX_POLL_SECONDS)
            with contextlib.suppress(JournalError):  # The runs' own writes will report the error.
                mail = await self.config.store.pending_items()
                for runner in self.live.values() if mail else ():
                    runner.read_inbox(mail)


def _forget(drivers: dict[str, Runner], runner: Runner) -> None:
    if drivers.get(runner.id) is runner:
        del drivers[runner.id]
