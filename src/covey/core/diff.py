"""The difference between a recorded value and today's, for a person to read."""

import difflib
import json

from covey.core.values import Json

MAX_LINES = 60
MAX_LINE_LENGTH = 500


def diff(recorded: Json, now: Json) -> str:
    """A unified diff of the two as JSON. Empty if they are equal."""
    lines = list(
        difflib.unified_diff(_lines(recorded), _lines(now), "recorded", "now", lineterm="", n=2)
    )
    more = [f"[and {len(lines) - MAX_LINES} more lines]"] * (len(lines) > MAX_LINES)
    return "\n".join([line[:MAX_LINE_LENGTH] for line in lines[:MAX_LINES]] + more)


def _lines(value: Json) -> list[str]:
    text = json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False, default=str)
    return text.replace("\\n", "\\n\n").split("\n")
