"""What each agent spent on each model. A run's rows are written whenever it ends or waits."""

from collections.abc import Mapping

from covey.journal.connection import Db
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
