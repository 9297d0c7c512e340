"""Accounts that are kept in the journal, for runs on many machines to share."""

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
        """The name of each attempt that holds something."""

    @contextlib.asynccontextmanager
    async def reserved(
        self, frame: Frame, need: Reservation
    ) -> AsyncIterator[tuple[int, BudgetScope]]:
        await self._open(frame, frame.accounts)
        self._calls[frame] = token_hex(8)
        try:
            cap, tightest = need.cap(await self._hold(frame, need))
            if not need.is_met(cap):
                await self.halt(frame, tightest)
            yield cap, tightest
        finally:
            if frame in self._calls:
                self._charge(frame, NOTHING)

    def spend(self, frame: Frame, spent: Spent) -> None:
        frame.emit(spent)
        if frame.accounts:
            self._charge(frame, spent.usage)

    async def balances(
        self, frame: Frame, accounts: Sequence[BudgetScope]
    ) -> Sequence[BudgetScope]:
        if not accounts:
            return ()
        await self._open(frame, accounts)
        return await frame.run.guarded(self._ledger.balances(accounts))

    async def halt(self, frame: Frame, account: BudgetScope) -> NoReturn:
        await frame.run.guarded(self._ledger.run_out(account.id))
        await super().halt(frame, account)

    async def _open(self, frame: Frame, accounts: Sequence[BudgetScope]) -> None:
        run = frame.run
        if new := [a for a in accounts if a.id.startswith(f"{run.id}/") and a not in self._opened]:
            self._opened.update(new)
            await run.guarded(self._ledger.open(run.id, new))

    async def _hold(self, frame: Frame, need: Reservation) -> list[BudgetScope]:
        async def attempt() -> list[BudgetScope]:
            held = self._ledger.hold(self._calls[frame], frame.accounts, need)
            return await frame.run.guarded(held)

        if full := need.waits_for(balances := await attempt()):
            # Only the first in this process asks again, so a long line costs nothing.
            async with self._lines.setdefault(full.id, asyncio.Lock()):
                while need.waits_for(balances := await attempt()):  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS)
        return balances

    def _charge(self, frame: Frame, usage: Usage) -> None:
        """Nobody waits for it. Until it has been written, the call's hold stands for it."""
        call, ids = self._calls.pop(frame, ""), [account.id for account in frame.accounts]

        def write() -> None:
            self._ledger.charge(call, ids, usage).add_done_callback(again)

        def again(written: "asyncio.Future[None]") -> None:
            if written.exception():
                asyncio.get_running_loop().call_later(1, write)

        write()
