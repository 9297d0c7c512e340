"""The part of a runtime that lives on one event loop: its connections and its live runs."""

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
from covey.runtime.runner import Rig, RunCommand, Runner, require_same
from covey.runtime.services import RuntimeServices
from covey.runtime.trust import Trust
from covey.types.errors import JournalError
from covey.types.events import Terms
from covey.types.outcome import Outcome

INBOX_POLL_SECONDS = 0.1


class Engine:
    def __init__(self, parts: RuntimeConfig) -> None:
        self.parts = parts
        self.host = RuntimeServices(parts)
        self.hooks = hooks(parts.middleware)
        settings, store, guards = parts.settings, parts.store, lambda: parts.registry.guards
        git = GitCredentials(parts.secrets)
        git.learn(parts.folder, parts.workspace)
        sandbox = Sandbox(settings.policy.sandbox, parts.env, git)
        self.trust = Trust(parts, self.host)
        guardian = Guardian(settings.guardian, store.grants, self.trust.delegation)
        policy = Policy(settings.policy, parts.folder, store.path, sandbox, guardian, guards, git)
        commands = CommandHooks(guards, parts.folder, parts.env, self.host.mcp.names, policy.permit)
        rates = Rates(settings.policy.rate_limits, store.meter)
        self.cluster: Cluster | None = None
        bank = BudgetStore()
        if settings.engine:
            scheduler = Scheduler(settings.engine, settings.lease, parts.env, parts.folder)
            self.cluster, bank = Cluster(scheduler, store.outbox), JournalBudgetStore(store.ledger)
        links = chain(
            settings,
            DistributeFanOut(self),
            self.hooks,
            veto(parts.middleware),
            self.host.rules,
            policy,
            commands,
            rates,
            guardian,
        )
        self.gates = PoolLimiters(store.pools)
        self._rig = Rig(parts, self.host, links, bank, self.gates)
        self.usual_terms = Terms(
            budget=settings.budget.model_dump(mode="json", exclude_unset=True),
            limits=settings.limits.model_dump(mode="json", exclude_unset=True),
            workspace=None if parts.workspace == parts.folder else str(parts.workspace),
        )
        """What a run has unless it is given others."""
        self.live: dict[str, Runner] = {}
        """The runs that are played here."""
        self._followed: dict[str, Runner] = {}
        self.detached = False
        """Runs are handed to the cluster, and not followed there."""
        self.parents: Counter[str] = Counter()
        """Those of the live runs that wait for children, and for how many."""
        self.on_parent: Callable[[], object] = lambda: None
        self._postman: asyncio.Task[None] | None = None

    def drive(self, order: RunCommand) -> Runner:
        """The run's driver, or on a cluster, its envoy. If it has one here already, that one."""
        cluster = None if order.here else self.cluster
        drivers = self._followed if cluster else self.live
        if (driver := drivers.get(order.id)) is None or driver.task.done():
            driver = RemoteRun(order, self._rig, cluster) if cluster else Runner(order, self._rig)
            drivers[order.id] = driver
            if cluster and self.detached:
                driver.interrupt()
            driver.task.add_done_callback(lambda _: _forget(drivers, driver))
        if self.live and (self._postman is None or self._postman.done()):
            self._postman = asyncio.create_task(self._make_rounds())
        return driver

    async def play_child(self, order: RunCommand) -> Outcome:
        run, driver = order.parent, self.drive(order)
        assert run is not None
        if (theirs := driver.order.started) and (ours := order.started):
            require_same(theirs, ours)
        self.parents[run.id] += 1
        self.on_parent()
        # Like an effect, a child that is played here gets a moment to stop on an interruption.
        run.effects += (is_here := self.cluster is None)
        try:
            return await run.guarded(asyncio.shield(driver.task))
        finally:
            run.effects -= is_here
            self.parents[run.id] -= 1
            if not self.parents[run.id]:
                del self.parents[run.id]
            if run.halted:
                run.top.notify()
            if not (driver.task.done() or driver.interrupted):
                driver.interrupt()
            if not is_here:  # Or it might be created after whatever is to cancel it has looked.
                await driver.recorded.wait()

    @property
    def load(self) -> int:
        """How many runs are under way here, or are followed from here."""
        return len(self.live) + len(self._followed)

    def interrupt(self) -> None:
        for driver in self._drivers():
            driver.interrupt()

    async def aclose(self) -> None:
        """Interrupt the live runs, which stay resumable, and close every connection."""
        for driver in self._drivers():
            if not driver.interrupted:
                driver.interrupt()
        try:
            if self.load:
                await asyncio.wait([driver.task for driver in self._drivers()])
            if self._postman:
                self._postman.cancel()
                await asyncio.wait([self._postman])
            await self.gates.aclose()
            if self.cluster:
                await self.cluster.aclose()
        finally:
            await self.host.aclose()

    def _drivers(self) -> list[Runner]:
        return [*self.live.values(), *self._followed.values()]

    async def _make_rounds(self) -> None:
        """Other processes reach a live run only through the inbox."""
        while self.live:
            await asyncio.sleep(INBOX_POLL_SECONDS)
            with contextlib.suppress(JournalError):  # The runs' own writes will report it.
                mail = await self.parts.store.mail()
                for driver in self.live.values() if mail else ():
                    driver.read(mail)


def _forget(drivers: dict[str, Runner], driver: Runner) -> None:
    if drivers.get(driver.id) is driver:
        del drivers[driver.id]
