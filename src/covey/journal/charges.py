"""What has been spent under the caps across runs. A charge counts until it leaves its window."""

import math
from decimal import Decimal

from covey.journal.connection import Db
from covey.types.caps import account_prefix
from covey.types.usage import Usage

# Charges are summed in this many slots per window, so that a busy account has few rows.
SLOTS = 288
NANO = 10**9


def add(db: Db, account: str, seconds: float, usage: Usage) -> None:
    """Rounds up, both the time and the amount."""
    now, slot = db.clock.now(), math.ceil(seconds / SLOTS)
    until, nano = math.ceil((now + seconds) / slot) * slot, math.ceil((usage.cost_usd or 0) * NANO)
    if usage.tokens or nano:
        db.execute(
            "INSERT INTO charges VALUES (?, ?, ?, ?) ON CONFLICT (account, until) DO UPDATE SET"
            " tokens = charges.tokens + excluded.tokens,"
            " nano_usd = charges.nano_usd + excluded.nano_usd",
            (account, until, usage.tokens, nano),
        )
        db.execute("DELETE FROM charges WHERE until <= ?", (int(now),))


def total(db: Db, account: str) -> tuple[Usage, tuple[float, float] | None]:
    """What counts now, and when the first and the last of that stops counting."""
    query = "SELECT sum(tokens), sum(nano_usd), min(until), max(until) FROM charges"
    found = db.execute(f"{query} WHERE account = ? AND until > ?", (account, int(db.clock.now())))
    tokens, nano, first, last = found.fetchone()
    return Usage(tokens or 0, cost_usd=Decimal(nano or 0) / NANO), first and (first, last)


def forget(db: Db, user: str) -> None:
    for table in ("charges", "holds"):
        db.execute(f"DELETE FROM {table} WHERE account LIKE ?", (f"{account_prefix(user)}%",))
