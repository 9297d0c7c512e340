"""Chooses the agent, the priority and the budget share for each row of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from covey.execution.budgets import BudgetScope
from covey.execution.frame import Frame
from covey.execution.step_state import StepState
from covey.pools.agents import DEFAULT_WINDOW, PRIORITY, Pool, Strategy
from covey.pools.slots import Priority
from covey.runtime.batch.child_runs import DEFAULT_CONCURRENCY
from covey.runtime.batch.input import Item
from covey.runtime.services import RuntimeServices
from covey.types.errors import CoveyError
from covey.types.values import digest


@dataclass(frozen=True, slots=True)
class PlacedItem:
    item: Item
    agent: str
    priority: Priority = "normal"
    labels: Mapping[str, str] = field(default_factory=dict)


class Partitioner:
    """With a strategy, the batch holds the budget and sends the rows directly to the pools."""

    def __init__(self, services: RuntimeServices, frame: Frame, name: str) -> None:
        agent, run = services.agent(name), frame.run
        self._name, self._labels = name, run.state.started.labels
        self._strategy = agent if isinstance(agent, Strategy) else None
        concurrency = run.state.terms.options.get("concurrency")
        self.window: int = concurrency or DEFAULT_CONCURRENCY
        self.shares: list[BudgetScope] = []
        pools = {name: agent} if isinstance(agent, Pool) else {}
        if strategy := self._strategy:
            pools = strategy.pools(services)
            self._share_budget(frame, strategy)
        # On a cluster, dispatch the next rows while the previous rows still run.
        lead = 2 if services.cluster else 1
        self.widths = {key: concurrency or lead * p.spec.capacity for key, p in pools.items()}
        if pools:
            ahead = strategy.spec.window if strategy else DEFAULT_WINDOW
            self.window = max(ahead, sum(self.widths.values()))

    def place(self, item: Item) -> PlacedItem:
        if not self._strategy or item.problem:
            return PlacedItem(item, self._name)
        try:
            pool, priority = self._strategy.place(
                item.task.get("input"), self._labels, item.identity
            )
        except CoveyError:  # The row's run fails with the same error, and so records the reason.
            return PlacedItem(item, self._name)
        return PlacedItem(item, pool, priority, {PRIORITY: priority})

    def _share_budget(self, frame: Frame, strategy: Strategy) -> None:
        """A budget that was given to the batch replaces the strategy's own."""
        run, top = frame.run, frame.run.state.top
        if not frame.scope.budgets and strategy.spec.budget:
            file = run.services.file_of(self._name)
            budget = BudgetScope(f"{run.id}/", strategy.spec.budget, top, self._name, file=file)
            frame.scope = replace(frame.scope, budgets=(budget,))
        if not frame.scope.budgets:
            return
        for pool in strategy.spec.shares:
            if share := strategy.share(pool, frame.scope.budgets[0].budget):
                id = f"{run.id}/{digest(['share', pool])}"
                self.shares.append(BudgetScope(id, share, StepState("", top), pool, is_share=True))
