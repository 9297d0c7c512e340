"""`${NAME}` and `${NAME:-default}` in settings."""

import re
from collections.abc import Iterable, Mapping

VARIABLE = re.compile(r"\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}")


def unset(variables: Iterable[re.Match[str]], env: Mapping[str, str]) -> list[str]:
    """The names of the variables that have neither a value nor a default."""
    return sorted({each["name"] for each in variables if each["default"] is None} - env.keys())


def expanded(text: str, env: Mapping[str, str]) -> str:
    """A variable that is `unset` becomes empty."""
    return VARIABLE.sub(lambda each: env.get(each["name"]) or each["default"] or "", text)
