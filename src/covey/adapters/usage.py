"""A foreign agent reports usage after spending it, so a budget can only stop later calls."""

from dataclasses import replace
from decimal import Decimal

from covey.execution.frame import Frame
from covey.types.errors import Failure
from covey.types.events import Spent
from covey.types.usage import Usage
from covey.types.values import Json

_UNPRICED, _PRICED = "unpriced-", "priced-"


class UsageMeter:
    """Records the usage of one foreign agent call. `model` overrides the reported model name.

    Under a cap in dollars, tokens with no known price would leave the total unknown for good, even
    after the cap is raised. So they are noted as unpriced, and charged once a price is set.
    """

    def __init__(self, agent: Frame, model: str | None) -> None:
        self._agent = agent
        self._model = model

    def add(self, step: Frame, model: str | None, usage: Usage) -> None:
        if step.done and step.run.ending:  # From a thread that has outlived its run.
            return
        model = self._model or model or "unknown"
        capped = any(
            scope.budget.usd is not None for scope in step.run.budget_store.scopes_of(step)
        )
        if price := step.run.services.price(model):
            usage = price.charge(usage)
        elif usage.cost_usd is None and capped:
            counts = [usage.input_tokens, usage.output_tokens]
            counts += [usage.cached_tokens, usage.cache_write_tokens]
            self._agent.note(f"{_UNPRICED}{step.run.state.seq}", [model, *counts])
            usage = replace(usage, cost_usd=Decimal(0))
        step.run.budget_store.spend(step, Spent(model=model, usage=usage))

    async def require_budget(self, step: Frame) -> None:
        """Suspend the run if a budget is used up."""
        store = step.run.budget_store
        for scope in await store.balances(step, store.scopes_of(step)):
            used, budget = scope.used, scope.budget
            cost = used.cost_usd
            over_cost = budget.usd is not None and (cost is None or cost >= budget.usd)
            if over_cost or (budget.tokens is not None and used.tokens >= budget.tokens):
                await store.suspend(step, scope)

    async def settle(self) -> None:
        """Charge the unpriced tokens. Suspends the run if their price is still unknown."""
        frame = self._agent
        notes: dict[str, Json] = dict(frame.state.notes or {})
        for name, unpriced in notes.items():
            priced = _PRICED + name.removeprefix(_UNPRICED)
            if name.startswith(_UNPRICED) and priced not in notes:
                reported_model, *counts = unpriced
                model = self._model or reported_model
                if (price := frame.run.services.price(model)) is None:
                    await frame.run.suspend_with_error(frame, _no_price(frame.scope.agent, model))
                cost = price.charge(Usage(*counts)).cost_usd
                frame.run.budget_store.spend(frame, Spent(model=model, usage=Usage(cost_usd=cost)))
                frame.note(priced, True)


def _no_price(agent: str, model: str) -> Failure:
    return Failure(
        "config",
        f'a budget in dollars needs a price for the model "{model}", which "{agent}" has used. Set '
        "input_usd and output_usd for it under providers.NAME.models, or name it with "
        'covey.adapt(..., model="provider/model"). Then resume: its work is kept.',
    )
