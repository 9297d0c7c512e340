"""What was spent: by run, agent and model when a run ends or waits, and by day at each call."""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from covey.journal.connection import Db
from covey.journal.listing import listed_name
from covey.types.events import Spent
from covey.types.usage import Usage
from covey.types.values import Json

Spend = Mapping[tuple[str, str], Usage]
"""By agent and model."""

_SUMS = ("input_tokens", "output_tokens", "cached_tokens", "cost_usd", "saved_usd")


def write(db: Db, run: int, spend: Spend) -> None:
    rows = [
        (run, *map(db.keyring.seal_name, names), *map(usage.to_json().get, _SUMS))
        for names, usage in spend.items()
    ]
    if rows:
        db.execute("DELETE FROM spend WHERE run = ?", (run,))
        db.executemany("INSERT INTO spend VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)


def totals(db: Db, since: float) -> list[Json]:
    """Totals for the runs active since `since`, most expensive first. An unknown cost is None."""
    rows = db.execute(
        "SELECT spend.agent, model, count(*), sum(input_tokens), sum(output_tokens),"
        " sum(cached_tokens), CASE WHEN count(cost_usd) = count(*) THEN sum(cost_usd) END,"
        " sum(saved_usd) FROM spend JOIN runs ON run = number WHERE updated >= ?"
        " GROUP BY spend.agent, model ORDER BY 7 DESC NULLS LAST, 4 DESC",
        (since,),
    )
    keys, name = ("agent", "model", "runs", *_SUMS), db.keyring.open_name
    named = ((name(a), name(m), *(n and round(n, 9) for n in sums)) for a, m, *sums in rows)
    return [dict(zip(keys, row, strict=True)) for row in named]


DAY = 86_400
_ADD = (
    "INSERT INTO daily_spend VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (day, user, agent) DO UPDATE SET"
    " input_tokens = daily_spend.input_tokens + excluded.input_tokens,"
    " output_tokens = daily_spend.output_tokens + excluded.output_tokens,"
    " cost_usd = daily_spend.cost_usd + excluded.cost_usd"
)


def add_to_days(db: Db, user: str | None, attempts: Iterable[tuple[str, Spent]]) -> None:
    for agent, spent in attempts:
        if (usage := spent.usage).tokens or usage.cost_usd:
            cost = None if usage.cost_usd is None else float(usage.cost_usd)
            key = (int(spent.at // DAY), _user_cell(db, user), db.keyring.seal_name(agent))
            db.execute(_ADD, (*key, usage.input_tokens, usage.output_tokens, cost))


def by_day(db: Db, since: float) -> list[Json]:
    """Newest first, and the most expensive first within a day. Days are in UTC."""
    rows = db.execute(
        "SELECT day, user, agent, input_tokens, output_tokens, cost_usd FROM daily_spend"
        " WHERE day >= ? ORDER BY day DESC, cost_usd DESC NULLS LAST",
        (int(since // DAY),),
    )
    return [
        {
            "day": datetime.fromtimestamp(day * DAY, UTC).date().isoformat(),
            "user": db.keyring.secrets.mask(json.loads(db.keyring.open_name(user) or "null")),
            "agent": listed_name(db, agent),
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "cost_usd": cost and round(cost, 9),
        }
        for day, user, agent, input_tokens, output_tokens, cost in rows.fetchall()
    ]


def forget(db: Db, user: str) -> None:
    """The user's amounts stay in the totals, under no user."""
    columns = "day, agent, input_tokens, output_tokens, cost_usd"
    query = f"DELETE FROM daily_spend WHERE user = ? RETURNING {columns}"
    for day, *rest in db.execute(query, (_user_cell(db, user),)).fetchall():
        db.execute(_ADD, (day, _user_cell(db, None), *rest))


def _user_cell(db: Db, user: str | None) -> object:
    return db.keyring.seal_name(json.dumps(user))  # Quoted, so that no name can pass for None.
