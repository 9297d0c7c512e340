"""Numbers and times, as people read them."""

import time
from datetime import datetime
from decimal import Decimal

from covey.types.usage import dollars
from covey.types.values import Json

_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def count(number: int) -> str:
    return f"{number:,}"


def money(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"${amount:,.2f}" if amount == round(amount, 2) else dollars(Decimal(str(amount)))


def tokens(usage: Json) -> int:
    return int(usage["input_tokens"] + usage["output_tokens"])


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    size, unit = _unit(seconds)
    return f"{seconds / size:.{int(seconds < 10 * size)}f} {unit}"


def elapsed(run: Json) -> float:
    """Seconds from the run's start to its latest event, or to now if it is running."""
    end = time.time() if run["status"] == "running" else _epoch(run["updated_at"])
    return end - _epoch(run["started_at"])


def relative(moment: str) -> str:
    ahead = _epoch(moment) - time.time()
    if -60 < ahead < 1:
        return "just now"
    size, unit = _unit(abs(ahead))
    if ahead > 0:  # With some slack, or a sleep of two days would at once be due "in 1 d".
        return f"in {int(ahead / size + 0.1)} {unit}"
    return f"{-ahead // size:.0f} {unit} ago"


def _unit(seconds: float) -> tuple[int, str]:
    return next(((size, unit) for size, unit in _UNITS if seconds >= size), (1, "s"))


def _epoch(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()
