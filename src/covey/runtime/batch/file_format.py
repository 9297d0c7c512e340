"""The user's settings for reading a file of rows or cases: encoding, decimal mark, date order."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from covey.types.errors import ConfigError
from covey.types.text import codec_name

DECIMAL_MARKS = {".": ".", "point": ".", ",": ",", "comma": ","}
DATE_ORDERS = {order: order for order in ("dmy", "mdy", "ymd")}


@dataclass(frozen=True, slots=True)
class FileFormat:
    """Batches and evaluations store these fields in their run options, under the same names."""

    encoding: str | None = None
    decimal: str | None = None
    date_order: str | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Validate and normalize the format's keys in `options`. Other keys are ignored."""
        encoding = options.get("encoding")
        try:
            encoding = None if encoding is None else codec_name(encoding)
        except ValueError as error:
            raise ConfigError(f"encoding: {error}") from None
        decimal = _choice(options, "decimal", DECIMAL_MARKS)
        return cls(encoding, decimal, _choice(options, "date_order", DATE_ORDERS))

    def given(self) -> dict[str, str]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name))}


def _choice(options: Mapping[str, Any], key: str, choices: Mapping[str, str]) -> str | None:
    if (value := options.get(key)) is None:
        return None
    if str(value) not in choices:
        raise ConfigError(f"{key} should be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[value]
