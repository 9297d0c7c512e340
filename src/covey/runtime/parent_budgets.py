"""Connects a child run to the budgets of its parent."""

from collections.abc import Iterable, Mapping

from covey.execution.budgets import BudgetScope
from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.runtime.commands import Command, RunChild
from covey.runtime.config import RuntimeConfig
from covey.types.limits import Budget
from covey.types.usage import NOTHING, Usage


async def parent_budgets(
    state: RunState, command: Command, config: RuntimeConfig
) -> tuple[BudgetScope, ...]:
    """The budgets that a child run shares with its parent.

    The ledger has their balances. On one machine, `state` is also attached below the parent's
    steps, so that its usage adds to theirs.
    """
    if isinstance(command, RunChild) and not config.settings.engine:
        given = command.budgets
        state.top.parent = given[-1].step if given else command.parent.state.top
        return given
    shared = {id: BudgetScope.from_json(id, terms) for id, terms in state.terms.shared.items()}
    if config.settings.engine and (state.started.origin or not state.has_waited):
        return tuple(shared.values())
    if (id := state.started.parent) is None or not await config.store.ends(id):
        return ()
    # A batch's row that is resumed on its own, as after an approval.
    batch = RunState(await config.store.verified_events(id))
    if budget := Budget.of(batch.terms.budget, "budget"):
        shared[f"{id}/"] = BudgetScope(f"{id}/", budget, batch.top)
    state.top.parent = batch.top
    for scope in shared.values():
        if scope.is_share:
            scope.step.parent, state.top.parent = batch.top, scope.step
        else:
            scope.step = batch.top
    count_child_usage(await config.store.child_usage(id), batch.top, shared.values())
    if shared:  # In a journal of format 4, only a batch on a cluster has accounts.
        await config.store.ledger.open(id, [*shared.values()], if_new=True)
    return tuple(shared.values())


def count_child_usage(
    by_agent: Mapping[str, tuple[Usage, Usage]], top: StepState, accounts: Iterable[BudgetScope]
) -> None:
    """Set a parent's usage to what its child runs have used, and what they have reserved."""
    top.usage = sum((used for used, _ in by_agent.values()), NOTHING)
    top.lost = sum((held for _, held in by_agent.values()), NOTHING)
    for scope in accounts:
        if scope.is_share and (amounts := by_agent.get(scope.holder or "")):
            scope.step.usage, scope.step.lost = amounts
