"""Dates as spreadsheets save them."""

import re
from contextlib import suppress
from datetime import date

# The month names in `calendar` are not used, because they follow the process's locale.
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_MIDNIGHT = re.compile(r"[ T]0?0:00(:00)?$")
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4})")
_NAMED = (
    re.compile(r"(?P<day>\d\d?)\.?[ -](?P<month>[a-z]{3,})\.?,?[ -](?P<year>\d{4})"),
    re.compile(r"(?P<month>[a-z]{3,})\.? (?P<day>\d\d?),? (?P<year>\d{4})"),
)


def date_readings(cell: str, declared: str | None = None) -> dict[str | None, date]:
    """The date in `cell` under each order that makes it valid. An unambiguous form has key None.

    With dots the day comes first, unless another order is `declared`. Two-digit years and serial
    numbers are not read, since both would need a guess.
    """
    text = _MIDNIGHT.sub("", cell.strip()).lower()
    parts: dict[str | None, tuple[str, str | int, str]] = {}
    if found := _YEAR_FIRST.fullmatch(text):
        parts[None] = found[1], found[3], found[4]
    elif found := _YEAR_LAST.fullmatch(text):
        first, mark, second, year = found.groups()
        if mark == "." and not declared:
            parts[None] = year, second, first
        else:
            parts = {"dmy": (year, second, first), "mdy": (year, first, second)}
    elif found := _NAMED[0].fullmatch(text) or _NAMED[1].fullmatch(text):
        months = (n for n, name in enumerate(_MONTHS, 1) if name.startswith(found["month"]))
        parts[None] = found["year"], next(months, 0), found["day"]
    readings = {}
    for order, (year, month, day) in parts.items():
        with suppress(ValueError):
            readings[order] = date(int(year), int(month), int(day))
    return readings
