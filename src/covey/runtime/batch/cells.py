"""Gives a table's cells the types that a JSON Schema asks for, without guessing."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from covey.runtime.batch.file_format import FileFormat
from covey.types.schema import referenced
from covey.types.values import Json, clip, decode_exact

MAX_DIGITS = 400

_MARK_NAMES = {".": "point", ",": "comma"}
# 96.000 is probably thousands: a saved fraction seldom ends in zero, and a round sum often does.
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d\d0")
_DECIMAL_HINT = "Pass --decimal point for the first reading, or --decimal comma for the second."
_DATE_ORDER_HINT = "Pass --date-order mdy for the first date, or --date-order dmy for the second."
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "no", "n", "0"), False),
}
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_TYPE_DESCRIPTIONS = {
    "integer": "a whole number, such as 1234",
    "number": "a plain number, such as 1234.5",
    "boolean": "true or false",
    "array": 'a JSON list, such as ["a", "b"]',
    "object": 'a JSON object, such as {"a": 1}',
    "null": "nothing",
}
_SIGNS = {
    **{ord(each) + 0xFEE0: each for each in "0123456789+-.,"},  # The full-width forms.
    **dict.fromkeys(map(ord, "\xa0\u202f\u2009\u2019'"), " "),
    0x2212: "-",
}
# By decimal mark. Groups have three digits, or two before the last three, as in India.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)"
        rf"(?:\d*|[1-9]\d{{0,2}}([ {other}])(?:\d{{3}}\1)*\d{{3}}"
        rf"|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}})"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
# The month names in `calendar` are not used, because they follow the process's locale.
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_MIDNIGHT = re.compile(r"[ T]0?0:00(:00)?$")
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4})")
_WITH_MONTH_NAME = (
    re.compile(r"(?P<day>\d\d?)\.?[ -](?P<month>[a-z]{3,})\.?,?[ -](?P<year>\d{4})"),
    re.compile(r"(?P<month>[a-z]{3,})\.? (?P<day>\d\d?),? (?P<year>\d{4})"),
)


@dataclass(frozen=True, slots=True)
class Column:
    """What a schema allows in one column. `texts` are the branches that allow text."""

    types: frozenset[str]
    texts: tuple[Json, ...]
    required: bool

    @property
    def holds_dates(self) -> bool:
        dated = [branch.get("format") == "date" for branch in self.texts]
        return bool(dated) and all(dated) and self.types <= {"null"}

    @property
    def holds_decimals(self) -> bool:
        """Whether this is a `Decimal` field, whose schema allows a number or numeric text."""
        return "number" in self.types and any(_allows(branch, "1.5") for branch in self.texts)

    def stays_text(self, cell: str) -> bool:
        """Whether `cell` stays text. The schema validates that text later."""
        only_text = self.types <= {"null"}
        if not cell.strip():
            return only_text and any(_allows(branch, cell) for branch in self.texts)
        if self.texts and only_text:
            return True
        return any(_allows(branch, cell) for branch in self.texts)


def columns_of(schema: Json) -> dict[str, Column]:
    found = {}
    for parent in _branches(schema, schema):
        for name, subschema in parent.get("properties", {}).items():
            branches = list(_branches(subschema, schema)) or [{}]
            types = {kind for branch in branches for kind in _types(branch)}
            texts = tuple(branch for branch in branches if "string" in _types(branch))
            required = name in parent.get("required", ())
            found[name] = Column(frozenset(types - {"string"}), texts, required)
    return found


class Cells:
    """Reads the rows of one table.

    `sample` is the table's first rows, whose numbers show whether 1,234 is a fraction. Semicolons
    or a cell such as 96.000 hint at decimal commas, and then even 1.234 needs evidence from the
    sample. A date such as 01/02/2024 needs evidence from the other dates in its column. A decimal
    mark or date order in `format` overrides the sample.
    """

    def __init__(
        self,
        columns: dict[str, Column],
        sample: Sequence[dict[str, str]],
        format: FileFormat,
        semicolons: bool,
    ) -> None:
        self._columns, self._format = columns, format
        numeric = [name for name, each in columns.items() if each.types & {"integer", "number"}]
        cells = [row.get(name, "").strip() for row in sample for name in numeric]
        marks = {mark for each in map(_number_readings, cells) if len(each) == 1 for mark in each}
        self._mark = next(iter(marks)) if len(marks) == 1 else None
        self._plain = not (semicolons or marks or any(map(_LIKE_THOUSANDS.fullmatch, cells)))
        self._decimals = {name for name, column in columns.items() if column.holds_decimals}
        self._orders = {
            name: _sole_order(row.get(name, "") for row in sample)
            for name, column in columns.items()
            if column.holds_dates
        }

    def read(self, row: dict[str, str]) -> tuple[Json, str | None]:
        """The row's value, and what is wrong with it. An unreadable cell stays text."""
        value: dict[str, Json] = dict(row)
        problems, advice = [], set()
        for name, column in self._columns.items():
            if name not in row:
                continue
            is_decimal = name in self._decimals and bool(_number_readings(row[name]))
            if not is_decimal and name not in self._orders and column.stays_text(row[name]):
                continue
            if cell := row[name].strip():
                try:
                    value[name] = self._typed(cell, name, column)
                except ValueError as error:
                    problem, *shared_advice = error.args
                    problems.append(f'column "{name}": "{clip(cell, 60)}" {problem}')
                    advice.update(shared_advice)
            elif column.required and "null" in column.types:
                value[name] = None
            else:
                del value[name]
        return value, " ".join([*problems, *sorted(advice)]) or None

    def _typed(self, cell: str, name: str, column: Column) -> Json:
        types = column.types
        if "null" in types and cell.lower() == "null":
            return None
        if name in self._orders:
            return _date(cell, self._orders[name], self._format.date_order)
        if types & {"integer", "number"} and (readings := _number_readings(cell)):
            is_integer = "number" not in types
            number = self._reading(cell, readings, is_integer)
            if name in self._decimals and column.stays_text(cell):  # As text, it keeps every digit.
                is_plain = number == readings.get(".") and not re.search("[^0-9.eE+-]", cell)
                return cell if is_plain else f"{number:f}"
            return _number(cell, number, is_integer)
        if "boolean" in types and cell.lower() in _BOOLEANS:
            return _BOOLEANS[cell.lower()]
        if {"[": "array", "{": "object"}.get(cell[0]) in types:
            try:
                return decode_exact(cell)
            except ValueError as error:
                raise ValueError(f"is not valid JSON: {error}. Correct it.") from None
        wanted = ", or ".join(words for kind, words in _TYPE_DESCRIPTIONS.items() if kind in types)
        raise ValueError(f"cannot be read. Write {wanted}.")

    def _reading(self, cell: str, readings: dict[str, Decimal], is_integer: bool) -> Decimal:
        if declared := self._format.decimal:
            if declared not in readings:
                name = _MARK_NAMES[declared]
                raise ValueError(f"does not fit --decimal {name}. Fix the cell or the flag.")
            return readings[declared]
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        if self._mark:
            return readings[self._mark]
        if self._plain and ("," in cell) == is_integer:
            return readings["."]  # 1,234 as a whole number, or 1.234 as any number.
        raise ValueError(f"could be {readings['.']} or {readings[',']}.", _DECIMAL_HINT)


def _number(cell: str, number: Decimal, is_integer: bool) -> int | float:
    exponent = "e" in cell.lower()
    if not is_integer and (exponent or number.as_tuple().exponent):
        if not math.isfinite(float(number)):
            raise ValueError("is too large. Write a smaller number.")
        if Decimal(repr(float(number))) != number:
            raise ValueError("has more digits than a float can hold. Write at most 15.")
        return float(number)
    if number != int(number):
        raise ValueError(f"has a fraction. Write {_TYPE_DESCRIPTIONS['integer']}.")
    if exponent and int(number.as_tuple().exponent) > 0:
        raise ValueError("may have been rounded by a spreadsheet. Write all of its digits.")
    return int(number)


def _sole_order(cells: Iterable[str]) -> str | None:
    readings = map(_date_readings, cells)
    orders = {order for each in readings if len(each) == 1 for order in each if order}
    return orders.pop() if len(orders) == 1 else None


def _date(cell: str, column_order: str | None, declared: str | None) -> str:
    """`column_order` is the day and month order of the column's other dates."""
    if not (readings := _date_readings(cell, declared)):
        raise ValueError("cannot be read. Write a date, such as 2024-03-15.")
    if declared and None not in readings:
        if declared not in readings:
            raise ValueError(f"does not fit --date-order {declared}. Fix the cell or the flag.")
        return readings[declared].isoformat()
    if len(dates := set(readings.values())) == 1:
        return dates.pop().isoformat()
    if column_order is None:
        raise ValueError(f"could be {readings['mdy']} or {readings['dmy']}.", _DATE_ORDER_HINT)
    return readings[column_order].isoformat()


def _date_readings(cell: str, declared: str | None = None) -> dict[str | None, date]:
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
    elif found := _WITH_MONTH_NAME[0].fullmatch(text) or _WITH_MONTH_NAME[1].fullmatch(text):
        months = (n for n, name in enumerate(_MONTHS, 1) if name.startswith(found["month"]))
        parts[None] = found["year"], next(months, 0), found["day"]
    readings = {}
    for order, (year, month, day) in parts.items():
        with suppress(ValueError):
            readings[order] = date(int(year), int(month), int(day))
    return readings


def _number_readings(cell: str) -> dict[str, Decimal]:
    """The value of `cell` under each decimal mark with which it is a valid number."""
    if len(cell) > MAX_DIGITS:
        return {}
    text = cell.strip().translate(_SIGNS)
    return {
        mark: Decimal(text.replace(" ", "").replace(other, "").replace(mark, "."))
        for mark, other in (".,", ",.")
        if _NUMBERS[mark].fullmatch(text)
    }


def _branches(schema: Json, root: Json, seen: tuple[str, ...] = ()) -> Iterator[Json]:
    """The simple schemas in `schema`, after following local references and expanding unions."""
    if not isinstance(schema, dict):
        return
    parts = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    if isinstance(ref := schema.get("$ref"), str) and ref.startswith("#") and ref not in seen:
        seen = (*seen, ref)
        parts.append(referenced(ref, root))
    if not parts or "type" in schema or "properties" in schema:
        yield schema
    for part in parts:
        for branch in _branches(part, root, seen):
            yield {"type": schema["type"]} | branch if "type" in schema else branch


def _choices(branch: Json) -> list[Json] | None:
    return [branch["const"]] if "const" in branch else branch.get("enum")


def _types(branch: Json) -> list[str]:
    if named := branch.get("type"):
        return [named] if isinstance(named, str) else list(named)
    if choices := _choices(branch):
        return [_JSON_TYPES[type(choice)] for choice in choices]
    return ["string"]


def _allows(branch: Json, cell: str) -> bool:
    if (choices := _choices(branch)) is not None:
        return cell in choices
    if "pattern" in branch:
        return re.search(branch["pattern"], cell) is not None
    return bool(cell.strip()) or "format" not in branch
