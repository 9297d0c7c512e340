"""Durations that are turned into dates: ages and lifetimes."""

import re
from datetime import timedelta
from typing import TypeAlias

from covey.types.errors import ConfigError

Age: TypeAlias = timedelta | float | str
"""A `timedelta`, seconds, or text such as "30d"."""

MAX_LIFETIME = 10**9
"""Seconds, which is about 31 years. Anything that expires does so within this time."""

_MAX_AGE = timedelta.max.days * 86_400
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def parse_age(age: Age) -> timedelta:
    """Raises `ValueError` for anything else, and for a negative age, which would match all runs."""
    seconds: object = age
    if isinstance(age, timedelta):
        seconds = age.total_seconds()
    elif isinstance(age, str):
        if not (found := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", age.strip())):
            raise ValueError(f'"{age}" is not an age, such as 90s, 30m, 12h, 7d or 2w')
        seconds = float(found[1]) * _UNITS[found[2]]
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise ValueError(f'{age!r} is not an age. Give a timedelta, seconds, or text such as "30d"')
    if not 0 <= seconds <= _MAX_AGE:
        raise ValueError(f"{age!r} is negative or out of range")
    return age if isinstance(age, timedelta) else timedelta(seconds=seconds)


def parse_duration(duration: Age, what: str) -> float:
    """Seconds to wait. Raises `ConfigError`, which begins with `what`."""
    try:
        seconds = parse_age(duration).total_seconds()
    except ValueError as error:
        raise ConfigError(f"{what}: {str(error).replace('an age', 'a duration')}") from None
    if seconds > MAX_LIFETIME:
        raise ConfigError(f"{what}: {duration} is over the limit of 31 years")
    return seconds
