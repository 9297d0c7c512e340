"""Reserves and charges budgets in memory, for runs that share one event loop."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NoReturn

from covey.execution.budgets import BudgetScope, Reservation
from covey.types.events import Spent

if TYPE_CHECKING:
    from covey.execution.frame import Frame


class BudgetStore:
    def scopes_of(self, frame: "Frame") -> Sequence[BudgetScope]:
        """Every budget that a step's model calls draw on."""
        return frame.scope.budgets

    @asynccontextmanager
    async def reserved(
        self, frame: "Frame", reservation: Reservation
    ) -> AsyncIterator[tuple[int, BudgetScope]]:
        """Reserve money and tokens for one model attempt.

        Yields the attempt's output cap, and the budget that sets that cap.
        """
        scopes = frame.scope.budgets
        while full := reservation.waits_for(scopes):
            async with full.waiters:
                while reservation.waits_for([full]):
                    full.settled.clear()
                    await full.settled.wait()
        cap, tightest = reservation.cap(scopes)
        if not reservation.is_met(cap):
            await self.suspend(frame, tightest)
        for scope in scopes:
            scope.hold(+1, *reservation.at_most(cap))
        try:
            yield cap, tightest
        finally:
            for scope in scopes:
                scope.hold(-1, *reservation.at_most(cap))
                scope.settled.set()

    def spend(self, frame: "Frame", spent: Spent) -> None:
        frame.emit(spent)

    async def balances(
        self, frame: "Frame", scopes: Sequence[BudgetScope]
    ) -> Sequence[BudgetScope]:
        """The budgets with their current balances. This frame's child runs may now draw on them."""
        return scopes

    async def suspend(self, frame: "Frame", scope: BudgetScope) -> NoReturn:
        await frame.run.suspend_with_error(frame, scope.exhausted_error())
