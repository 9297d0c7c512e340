"""Budgets shared by runs in many processes: what was used, and what calls have reserved."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from covey.execution.budgets import BudgetScope, Reservation
from covey.execution.step_state import StepState
from covey.journal import charges
from covey.journal.codec import adapter
from covey.journal.connection import Db
from covey.journal.database import Database
from covey.types.limits import Budget
from covey.types.usage import Usage
from covey.types.values import encode


class Ledger:
    """Calls to the ledger take effect in the order in which they are made."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._owners = database.owners

    def open(
        self, run: str, scopes: Sequence[BudgetScope], *, if_new: bool = False
    ) -> "asyncio.Future[None]":
        """Set the budgets of a run's own scopes, and their usage if the ledger has missed some.

        That happens while a run goes on without one of its earlier budgets.
        """
        ordered = sorted(scopes, key=lambda each: each.id)
        rows = [(each.id, run, each.budget.model_dump_json(), _text(each.used)) for each in ordered]
        spent = [(each.id, each.step.usage) for each in ordered if each.step.usage.tokens]
        known = "NOTHING" if if_new else "UPDATE SET budget = excluded.budget, ran_out = 0"

        def work(db: Db) -> None:
            query = f"INSERT INTO accounts VALUES (?, ?, ?, ?, 0) ON CONFLICT (id) DO {known}"
            db.executemany(query, rows)
            for id, usage in spent:
                query = f"SELECT used FROM accounts WHERE id = ?{db.for_update}"
                used = adapter(Usage).validate_json(db.execute(query, (id,)).fetchone()[0])
                if used.tokens < usage.tokens:
                    db.execute("UPDATE accounts SET used = ? WHERE id = ?", (_text(usage), id))

        return self._database.submit(work, "write")

    async def balances(self, scopes: Sequence[BudgetScope]) -> list[BudgetScope]:
        """Copies of the scopes, with what all processes have used and reserved."""
        return await self._database.submit(lambda db: self._read(db, scopes, ""), "write")

    async def hold(
        self, call: str, scopes: Sequence[BudgetScope], reservation: Reservation
    ) -> list[BudgetScope]:
        """Reserve for a call if the budgets allow. Returns the balances before the reservation."""

        def work(db: Db) -> list[BudgetScope]:
            self._owners.enrol()
            balances = self._read(db, scopes, db.for_update)
            if not reservation.waits_for(balances) and reservation.is_met(
                cap := reservation.cap(balances)[0]
            ):
                tokens, usd = reservation.at_most(cap)
                rows = [(each.id, call, self._owners.name, tokens, str(usd)) for each in scopes]
                db.executemany("INSERT INTO holds VALUES (?, ?, ?, ?, ?)", rows)
            return balances

        return await self._database.submit(work, "write")

    def charge(
        self, call: str, scopes: Sequence[BudgetScope], usage: Usage
    ) -> "asyncio.Future[None]":
        """Add the call's actual usage, and release its reservation if it has one."""

        def work(db: Db) -> None:
            for scope in sorted(scopes, key=lambda each: each.id):
                id = scope.id
                if scope.cap:
                    db.lock(id)
                    charges.add(db, id, scope.cap.seconds, usage)
                query = f"SELECT used FROM accounts WHERE id = ?{db.for_update}"
                for (used,) in db.execute(query, (id,)).fetchall():
                    total = _text(adapter(Usage).validate_json(used) + usage)
                    db.execute("UPDATE accounts SET used = ? WHERE id = ?", (total, id))
                db.execute("DELETE FROM holds WHERE account = ? AND call = ?", (id, call))

        return self._database.submit(work, "write")

    async def run_out(self, id: str) -> None:
        query = "UPDATE accounts SET ran_out = 1 WHERE id = ?"
        await self._database.submit(lambda db: db.execute(query, (id,)).rowcount, "write")

    def _read(self, db: Db, scopes: Sequence[BudgetScope], lock: str) -> list[BudgetScope]:
        # Lock in a fixed order, or two calls could each lock a scope that the other waits for.
        read = {a.id: self._balance(db, a, lock) for a in sorted(scopes, key=lambda a: a.id)}
        return [read[each.id] for each in scopes]

    def _balance(self, db: Db, scope: BudgetScope, lock: str) -> BudgetScope:
        state = StepState("")
        balance = replace(scope, step=state)
        query = f"SELECT budget, used, ran_out FROM accounts WHERE id = ?{lock}"
        for budget, used, ran_out in db.execute(query, (scope.id,)).fetchall():
            balance.budget, balance.exhausted = Budget.model_validate_json(budget), bool(ran_out)
            state.usage = adapter(Usage).validate_json(used)
        if scope.cap:
            db.lock(scope.id)
            self._charge_reservations_of_dead_processes(db, scope.id, scope.cap.seconds)
            state.usage, balance.frees = charges.total(db, scope.id)
        query = "SELECT process, tokens, usd FROM holds WHERE account = ?"
        holds = db.execute(query, (scope.id,)).fetchall()
        alive = {each: self._owners.alive(db, each) for each in {row[0] for row in holds}}
        for process, tokens, usd in holds:
            if alive[process]:
                balance.hold(+1, tokens, Decimal(usd))
            else:  # The process died, but the provider may have charged for the call.
                state.lost += Usage(tokens, cost_usd=Decimal(usd))
        return balance

    def _charge_reservations_of_dead_processes(self, db: Db, account: str, seconds: float) -> None:
        """A call whose process died may have been paid for, so it counts for one window."""
        query = "SELECT DISTINCT process FROM holds WHERE account = ?"
        for (process,) in db.execute(query, (account,)).fetchall():
            if not self._owners.alive(db, process):
                query = "DELETE FROM holds WHERE account = ? AND process = ? RETURNING tokens, usd"
                for tokens, usd in db.execute(query, (account, process)).fetchall():
                    charges.add(db, account, seconds, Usage(tokens, cost_usd=Decimal(usd)))


def _text(usage: Usage) -> str:
    return encode(usage).decode()
