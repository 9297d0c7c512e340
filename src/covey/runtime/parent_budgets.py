"""How a child run comes to draw on the budgets of the run above it."""

from collections.abc import Iterable, Mapping

from covey.execution.budgets import Account
from covey.execution.execution import Run
from covey.execution.run_state import Record
from covey.execution.step_state import StepRecord
from covey.runtime.config import Parts
from covey.types.limits import Budget
from covey.types.usage import NOTHING, Usage


async def accounts_above(
    record: Record, parent: Run | None, given: tuple[Account, ...], parts: Parts
) -> tuple[Account, ...]:
    """On a cluster the ledger knows their balances. Otherwise `record` is hung below theirs."""
    if parent and not parts.settings.engine:
        record.top.parent = given[-1].record if given else parent.record.top
        return given
    lent = {id: Account.lent(id, terms) for id, terms in record.terms.shared.items()}
    if parts.settings.engine and (record.started.origin or not record.has_waited):
        return tuple(lent.values())
    if (id := record.started.parent) is None or not await parts.store.ends(id):
        return ()
    # A row that is taken further on its own, as after an approval.
    batch = Record(await parts.store.verified_events(id))
    if budget := Budget.of(batch.terms.budget, "budget"):
        lent[f"{id}/"] = Account(f"{id}/", budget, batch.top)
    record.top.parent = batch.top
    for account in lent.values():
        if account.is_share:
            account.record.parent, record.top.parent = batch.top, account.record
        else:
            account.record = batch.top
    count_family(await parts.store.family_usage(id), batch.top, lent.values())
    if parts.settings.engine:  # The batch may have begun before there was a cluster.
        await parts.store.ledger.open(id, [*lent.values()], if_new=True)
    return tuple(lent.values())


def count_family(
    by_agent: Mapping[str, tuple[Usage, Usage]], top: StepRecord, accounts: Iterable[Account]
) -> None:
    """Set a parent's records to what its children have used, and what they hold in reserve."""
    top.usage = sum((used for used, _ in by_agent.values()), NOTHING)
    top.lost = sum((held for _, held in by_agent.values()), NOTHING)
    for account in accounts:
        if account.is_share and (amounts := by_agent.get(account.holder or "")):
            account.record.usage, account.record.lost = amounts
