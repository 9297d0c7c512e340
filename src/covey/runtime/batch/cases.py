"""The cases of an evaluation."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ValidationError

from covey.runtime.batch.file_format import FileFormat
from covey.runtime.batch.rows import read_rows
from covey.types.errors import ConfigError
from covey.types.schema import Options, explain, invalid
from covey.types.values import Json, as_text
from covey.workflows.expression import Condition

_TABLES = (".csv", ".tsv", ".txt")


class Case(Options):
    id: Annotated[str, BeforeValidator(as_text)] = ""
    prompt: str = ""
    input: Json = None
    expected: Json = None
    """The result, or for a mapping, some of its keys."""
    expect: Condition | None = None
    status: Literal["completed", "rejected", "waiting", "failed"] = "completed"

    @property
    def has_expected(self) -> bool:
        return "expected" in self.model_fields_set


def read_cases(path: Path, *, schema: Json, max_bytes: int, format: FileFormat) -> list[Case]:
    """`schema` types the columns of a table that make up the input."""
    cases: dict[str, Case] = {}
    is_table = path.suffix.lower() in _TABLES
    hints = sorted(Case.known_keys()) if is_table else []
    rows = read_rows(
        path, path.name, schema=schema, expected=hints, max_bytes=max_bytes, format=format
    )
    for row in rows:
        where = f"{path.name}:{row.line}"
        if row.problem:
            raise ConfigError(f"{where}: {row.problem}")
        try:
            case = Case.model_validate(_from_table(row.value, schema) if is_table else row.value)
        except ValidationError as error:
            raise ConfigError(f"{where}: {explain(error)}") from None
        case = case if case.id else case.model_copy(update={"id": str(len(cases) + 1)})
        if cases.setdefault(case.id, case) is not case:
            raise ConfigError(f'{where}: an earlier case has the id "{case.id}" too. Change one.')
    return list(cases.values())


def _from_table(cells: dict[str, Any], schema: Json) -> Json:
    """`expected.NAME` is one key of the result, and unknown columns make up the input."""
    typed = (schema or {}).get("properties", {})
    case: dict[str, Any] = {}
    parts: dict[str, dict[str, Any]] = {"input": {}, "expected": {}}
    for column, cell in cells.items():
        group, dot, key = column.partition(".")
        if dot and group.casefold() == "expected":
            parts["expected"] |= {key: cell} if cell != "" else {}
        elif column not in Case.known_keys() or column in typed:
            parts["input"][column] = cell
        if column in Case.known_keys() and cell != "" and (column == "id" or column not in typed):
            case[column] = cell
    for key, part in parts.items():
        if part and case.setdefault(key, part) is not part:
            problem = f'is given whole, and also by the column "{next(iter(part))}"'
            raise invalid([((key,), problem)])
    return case
