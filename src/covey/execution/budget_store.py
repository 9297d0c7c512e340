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
        self, frame: "Frame", need: Reservation
    ) -> AsyncIterator[tuple[int, BudgetScope]]:
        """Hold money and tokens for one attempt. Yields its output cap, and whose limit that is."""
        accounts = frame.accounts
        while full := need.waits_for(accounts):
            async with full.line:
                while need.waits_for([full]):
                    full.settled.clear()
                    await full.settled.wait()
        cap, tightest = need.cap(accounts)
        if not need.is_met(cap):
            await self.halt(frame, tightest)
        for account in accounts:
            account.hold(+1, *need.at_most(cap))
        try:
            yield cap, tightest
        finally:
            for account in accounts:
                account.hold(-1, *need.at_most(cap))
                account.settled.set()

    def spend(self, frame: "Frame", spent: Spent) -> None:
        frame.emit(spent)

    async def balances(
        self, frame: "Frame", accounts: Sequence[BudgetScope]
    ) -> Sequence[BudgetScope]:
        """The accounts as they stand, which children of this frame may draw on from now on."""
        return accounts

    async def halt(self, frame: "Frame", account: BudgetScope) -> NoReturn:
        await frame.run.halt(frame, account.run_out())
