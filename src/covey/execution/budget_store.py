"""Where accounts are kept. This bank serves runs that share one event loop."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NoReturn

from covey.execution.budgets import BudgetScope, Reservation
from covey.types.events import Spent

if TYPE_CHECKING:
    from covey.execution.frame import Frame


class BudgetStore:
    @asynccontextmanager
    async def reserved(
        self, frame: "Frame", reservation: Reservation
    ) -> AsyncIterator[tuple[int, BudgetScope]]:
        """Hold money and tokens for one attempt. Yields its output cap, and whose limit that is."""
        accounts = frame.budgets
        while full := reservation.waits_for(accounts):
            async with full.waiters:
                while reservation.waits_for([full]):
                    full.settled.clear()
                    await full.settled.wait()
        cap, tightest = reservation.cap(accounts)
        if not reservation.is_met(cap):
            await self.suspend(frame, tightest)
        for scope in accounts:
            scope.hold(+1, *reservation.at_most(cap))
        try:
            yield cap, tightest
        finally:
            for scope in accounts:
                scope.hold(-1, *reservation.at_most(cap))
                scope.settled.set()

    def spend(self, frame: "Frame", spent: Spent) -> None:
        frame.emit(spent)

    async def balances(
        self, frame: "Frame", accounts: Sequence[BudgetScope]
    ) -> Sequence[BudgetScope]:
        """The accounts as they stand, which children of this frame may draw on from now on."""
        return accounts

    async def suspend(self, frame: "Frame", scope: BudgetScope) -> NoReturn:
        await frame.run.suspend_with_error(frame, scope.exhausted_error())
