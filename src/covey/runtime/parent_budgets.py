"""How a child run comes to draw on the budgets of the run above it."""

from collections.abc import Iterable, Mapping

from covey.execution.budgets import BudgetScope
from covey.execution.execution import Execution
from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.runtime.config import RuntimeConfig
from covey.types.limits import Budget
from covey.types.usage import NOTHING, Usage


async def parent_budgets(
    state: RunState, parent: Execution | None, given: tuple[BudgetScope, ...], config: RuntimeConfig
) -> tuple[BudgetScope, ...]:
    """On a cluster the ledger knows their balances. Otherwise `record` is hung below theirs."""
    if parent and not config.settings.engine:
        state.top.parent = given[-1].step if given else parent.state.top
        return given
    lent = {id: BudgetScope.from_json(id, terms) for id, terms in state.terms.shared.items()}
    if config.settings.engine and (state.started.origin or not state.has_waited):
        return tuple(lent.values())
    if (id := state.started.parent) is None or not await config.store.ends(id):
        return ()
    # A row that is taken further on its own, as after an approval.
    batch = RunState(await config.store.verified_events(id))
    if budget := Budget.of(batch.terms.budget, "budget"):
        lent[f"{id}/"] = BudgetScope(f"{id}/", budget, batch.top)
    state.top.parent = batch.top
    for scope in lent.values():
        if scope.is_share:
            scope.step.parent, state.top.parent = batch.top, scope.step
        else:
            scope.step = batch.top
    count_child_usage(await config.store.child_usage(id), batch.top, lent.values())
    if config.settings.engine:  # The batch may have begun before there was a cluster.
        await config.store.ledger.open(id, [*lent.values()], if_new=True)
    return tuple(lent.values())


def count_child_usage(
    by_agent: Mapping[str, tuple[Usage, Usage]], top: StepState, accounts: Iterable[BudgetScope]
) -> None:
    """Set a parent's records to what its children have used, and what they hold in reserve."""
    top.usage = sum((used for used, _ in by_agent.values()), NOTHING)
    top.lost = sum((held for _, held in by_agent.values()), NOTHING)
    for scope in accounts:
        if scope.is_share and (amounts := by_agent.get(scope.holder or "")):
            scope.step.usage, scope.step.lost = amounts
