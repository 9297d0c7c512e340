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
    record: RunState, parent: Execution | None, given: tuple[BudgetScope, ...], parts: RuntimeConfig
) -> tuple[BudgetScope, ...]:
    """On a cluster the ledger knows their balances. Otherwise `record` is hung below theirs."""
    if parent and not parts.settings.engine:
        record.top.parent = given[-1].record if given else parent.record.top
        return given
    lent = {id: BudgetScope.lent(id, terms) for id, terms in record.terms.shared.items()}
    if parts.settings.engine and (record.started.origin or not record.has_waited):
        return tuple(lent.values())
    if (id := record.started.parent) is None or not await parts.store.ends(id):
        return ()
    # A row that is taken further on its own, as after an approval.
    batch = RunState(await parts.store.verified_events(id))
    if budget := Budget.of(batch.terms.budget, "budget"):
        lent[f"{id}/"] = BudgetScope(f"{id}/", budget, batch.top)
    record.top.parent = batch.top
    for account in lent.values():
        if account.is_share:
            account.record.parent, record.top.parent = batch.top, account.record
        else:
            account.record = batch.top
    count_child_usage(await parts.store.family_usage(id), batch.top, lent.values())
    if parts.settings.engine:  # The batch may have begun before there was a cluster.
        await parts.store.ledger.open(id, [*lent.values()], if_new=True)
    return tuple(lent.values())


def count_child_usage(
    by_agent: Mapping[str, tuple[Usage, Usage]], top: StepState, accounts: Iterable[BudgetScope]
) -> None:
    """Set a parent's records to what its children have used, and what they hold in reserve."""
    top.usage = sum((used for used, _ in by_agent.values()), NOTHING)
    top.lost = sum((held for _, held in by_agent.values()), NOTHING)
    for account in accounts:
        if account.is_share and (amounts := by_agent.get(account.holder or "")):
            account.record.usage, account.record.lost = amounts
