"""The difference between a recorded value and the current value, for a person to read."""

import json
from difflib import unified_diff

from covey.types.values import Json

MAX_LINES = 60
# A longer line is wrapped and not cut, so that the change always shows.
WIDTH = 200


def diff(recorded: Json, now: Json) -> str:
    """A unified diff of the two values as JSON. Empty if they are equal."""
    lines = list(unified_diff(_lines(recorded), _lines(now), "recorded", "now", lineterm="", n=2))
    more = [f"[and {len(lines) - MAX_LINES} more lines]"] * (len(lines) > MAX_LINES)
    return "\n".join(lines[:MAX_LINES] + more)


def _lines(value: Json) -> list[str]:
    text = json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False, default=str)
    lines = text.replace("\\n", "\\n\n").split("\n")
    return [line[start : start + WIDTH] for line in lines for start in range(0, len(line), WIDTH)]
