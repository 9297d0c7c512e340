"""Budgets that are kept in the journal, so that runs in many processes can share them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from secrets import token_hex
from typing import NoReturn
from weakref import WeakSet, WeakValueDictionary

from covey.execution.budget_store import BudgetStore
from covey.execution.budgets import BudgetScope, Reservation
from covey.execution.frame import Frame
from covey.journal.ledger import Ledger
from covey.types.events import Spent
from covey.types.usage import NOTHING, Usage

POLL_SECONDS = 0.05


class JournalBudgetStore(BudgetStore):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._opened: WeakSet[BudgetScope] = WeakSet()
        self._lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._calls: dict[Frame, str] = {}
        """The id of each attempt that has a reservation."""

    @contextlib.asynccontextmanager
    async def reserved(
        self, frame: Frame, reservation: Reservation
    ) -> AsyncIterator[tuple[int, BudgetScope]]:
        await self._open(frame, self.scopes_of(frame))
        self._calls[frame] = token_hex(8)
        try:
            cap, tightest = reservation.cap(await self._hold(frame, reservation))
            if not reservation.is_met(cap):
                await self.suspend(frame, tightest)
            yield cap, tightest
        finally:
            if frame in self._calls:
                self.charge(frame, NOTHING)

    def spend(self, frame: Frame, spent: Spent) -> None:
        frame.emit(spent)
        self.charge(frame, spent.usage)

    async def balances(
        self, frame: Frame, accounts: Sequence[BudgetScope]
    ) -> Sequence[BudgetScope]:
        if not accounts:
            return ()
        await self._open(frame, accounts)
        return await frame.run.journal_call(self._ledger.balances(accounts))

    async def suspend(self, frame: Frame, scope: BudgetScope) -> NoReturn:
        await frame.run.journal_call(self._ledger.run_out(scope.id))
        await super().suspend(frame, scope)

    async def _open(self, frame: Frame, accounts: Sequence[BudgetScope]) -> None:
        run = frame.run
        if new := [a for a in accounts if a.id.startswith(f"{run.id}/") and a not in self._opened]:
            self._opened.update(new)
            await run.journal_call(self._ledger.open(run.id, new))

    async def _hold(self, frame: Frame, reservation: Reservation) -> list[BudgetScope]:
        async def attempt() -> list[BudgetScope]:
            held = self._ledger.hold(self._calls[frame], self.scopes_of(frame), reservation)
            return await frame.run.journal_call(held)

        if full := reservation.waits_for(balances := await attempt()):
            # Only the first waiter in this process polls the journal.
            async with self._lines.setdefault(full.id, asyncio.Lock()):
                while reservation.waits_for(balances := await attempt()):  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS)
        return balances

    def charge(self, frame: Frame, usage: Usage) -> None:
        """Write the charge in the background. Until it is written, the reservation covers it."""
        call, scopes = self._calls.pop(frame, ""), self.scopes_of(frame)

        def write() -> None:
            self._ledger.charge(call, scopes, usage).add_done_callback(again)

        def again(written: "asyncio.Future[None]") -> None:
            if written.exception():
                asyncio.get_running_loop().call_later(1, write)

        if scopes:
            write()
