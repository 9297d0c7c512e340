"""Applies the caps across runs, `budgets`, on top of each run's own budgets."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import NoReturn
from weakref import WeakKeyDictionary

from covey.execution.budget_store import BudgetStore
from covey.execution.budgets import BudgetScope, Reservation
from covey.execution.execution import Execution
from covey.execution.frame import Frame
from covey.execution.step_state import StepState
from covey.journal.ledger import Ledger
from covey.runtime.journal_budgets import JournalBudgetStore
from covey.types.caps import Cap
from covey.types.events import Noted, Spent
from covey.types.limits import Budget
from covey.types.usage import Usage

CAP_REACHED = "cap-reached"
"""The note that a cap, and not one of the run's own budgets, has stopped this execution."""


class CappedBudgetStore(BudgetStore):
    """A call reserves in `own` first, and then in the journal, where all processes see it."""

    def __init__(self, own: BudgetStore, ledger: Ledger, caps: Sequence[Cap]) -> None:
        self._own, self._caps = own, _CapStore(ledger, caps)
        self._inputs: WeakKeyDictionary[Frame, Usage] = WeakKeyDictionary()
        """What the input of each attempt is expected to use."""

    def scopes_of(self, frame: Frame) -> Sequence[BudgetScope]:
        return (*self._own.scopes_of(frame), *self._caps.scopes_of(frame))

    @contextlib.asynccontextmanager
    async def reserved(
        self, frame: Frame, reservation: Reservation
    ) -> AsyncIterator[tuple[int, BudgetScope]]:
        limits, price = [], reservation.price
        estimate = Usage(reservation.estimate)
        self._inputs[frame] = price.charge(estimate) if price else estimate
        async with contextlib.AsyncExitStack() as stack:
            for store in (each for each in (self._own, self._caps) if each.scopes_of(frame)):
                limits.append(await stack.enter_async_context(store.reserved(frame, reservation)))
                reservation = replace(reservation, wanted=limits[-1][0])
            yield min(limits, key=lambda limit: limit[0])

    def spend(self, frame: Frame, spent: Spent) -> None:
        self._own.spend(frame, spent)
        usage, task = spent.usage, asyncio.current_task()
        if not usage.tokens and task and task.cancelling():
            # The provider may charge for the input, so cancelling must not get round a cap.
            usage = self._inputs.get(frame, usage)
        self._caps.charge(frame, usage)

    async def balances(self, frame: Frame, scopes: Sequence[BudgetScope]) -> Sequence[BudgetScope]:
        own = await self._own.balances(frame, [each for each in scopes if not each.cap])
        return (*own, *await self._caps.balances(frame, [each for each in scopes if each.cap]))

    async def suspend(self, frame: Frame, scope: BudgetScope) -> NoReturn:
        await (self._caps if scope.cap else self._own).suspend(frame, scope)


class _CapStore(JournalBudgetStore):
    def __init__(self, ledger: Ledger, caps: Sequence[Cap]) -> None:
        super().__init__(ledger)
        self._caps = caps
        self._scopes: WeakKeyDictionary[Execution, list[BudgetScope]] = WeakKeyDictionary()

    def scopes_of(self, frame: Frame) -> Sequence[BudgetScope]:
        if frame.run not in self._scopes:
            self._scopes[frame.run] = _accounts(self._caps, frame.run)
        return self._scopes[frame.run]

    async def suspend(self, frame: Frame, scope: BudgetScope) -> NoReturn:
        frame.run.top.emit(Noted(name=CAP_REACHED))
        await super().suspend(frame, scope)


def _accounts(caps: Sequence[Cap], run: Execution) -> list[BudgetScope]:
    """Caps with the same `per` and window share an account, which has the lower amounts."""
    started, found = run.state.started, dict[str, BudgetScope]()
    for cap in caps:
        if holder := cap.holder(started.user, run.session, started.labels):
            id = cap.account(holder, started.user)
            both = [cap, *([found[id].budget] if id in found else [])]
            usd = min((each.usd for each in both if each.usd is not None), default=None)
            tokens = min((each.tokens for each in both if each.tokens is not None), default=None)
            found[id] = BudgetScope(
                id, Budget(usd=usd, tokens=tokens), StepState(""), holder, cap=cap
            )
    return list(found.values())
