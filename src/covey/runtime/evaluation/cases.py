"""The cases of an evaluation."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, ValidationError, model_validator

from covey.runtime.batch.file_format import FileFormat
from covey.runtime.batch.rows import read_rows
from covey.types.errors import ConfigError, Failure
from covey.types.limits import MB
from covey.types.messages import File, Message
from covey.types.schema import Options, explain, invalid
from covey.types.values import Json, as_text, decode, digest, plain, plain_input
from covey.workflows.expression import Condition

_TABLES = (".csv", ".tsv", ".txt")
# In a table, every other column is a part of the input.
_COLUMNS = ("id", "prompt", "input", "expected", "expect", "status")
MAX_CASE_BYTES = 256 * MB
"""A case from a run holds the run's files and tool results, and not only its input."""


def _file(given: Any, info: Any) -> Json:
    """A path, which is relative to the file of cases, or a file as `covey cases` prints it."""
    try:
        if isinstance(given, str | Path):
            given = File.read((info.context or Path()) / given)
        return (given if isinstance(given, File) else File.from_json(given)).to_json()
    except ConfigError as error:
        raise ValueError(str(error)) from None
    except (LookupError, TypeError, AttributeError):
        raise ValueError("should be a path, or have a name, a media_type and base64") from None


def _message(given: Any) -> Json:
    try:
        if isinstance(given, Mapping) and "content" in given:
            given = {("text" if key == "content" else key): each for key, each in given.items()}
        message = given if isinstance(given, Message) else Message.from_json(given)
    except (LookupError, TypeError, AttributeError, ValueError):
        message = None
    if not (message and message.role in ("user", "assistant", "tool")):
        raise ValueError("should have a `role`, which is user or assistant, and a `text`")
    if not isinstance(message.text, str):
        raise ValueError("its text should be text")
    return message.to_json()


def _json(given: object) -> Json:
    try:
        return plain_input(given)
    except TypeError as error:
        raise ValueError(f"should be JSON: {error}") from None


def _shorthand(key: str, kind: type) -> BeforeValidator:
    """Lets one value of this type stand for a mapping with only that key."""
    return BeforeValidator(lambda given: {key: given} if isinstance(given, kind) else given)


def _by_tool(given: Any) -> Any:
    if isinstance(given, Mapping):
        return [{"tool": tool, "result": result} for tool, result in given.items()]
    return given


def _failure(given: Any) -> Any:
    return {"kind": "tool", "message": given} if isinstance(given, str) else given


Value = Annotated[Json, BeforeValidator(_json)]


class CallPattern(Options):
    tool: str
    arguments: dict[str, Value] = Field(default_factory=dict)
    """Some of the call's arguments."""


class RecordedCall(Options):
    tool: str
    step: str | None = None
    """Of several equal calls, the step with this key gets this result."""
    arguments: dict[str, Value] | None = None
    """All of the call's arguments. None matches every call of the tool."""
    result: Value = None
    error: Annotated[Failure | None, BeforeValidator(_failure)] = None


class ScriptedApproval(Options):
    tool: str | None = None
    """None answers any approval."""
    step: str | None = None
    """Of several approvals, the step with this key gets this answer."""
    approve: bool = Field(True, validation_alias=AliasChoices("approve", "approved"))
    note: str = ""
    data: Value = None
    arguments: dict[str, Value] | None = None


class ScriptedSignal(Options):
    name: str
    data: Value = None


class Turn(Options):
    """A user's message, and what the answer to it should be."""

    prompt: str = ""
    input: Value = None
    files: list[Annotated[Json, BeforeValidator(_file)]] = Field(default_factory=list)
    expected: Value = None
    """The result, or for a mapping, some of its keys."""
    unexpected: Value = None
    """A result that is known to be wrong."""
    expect: Condition | None = None
    expected_calls: list[Annotated[CallPattern, _shorthand("tool", str)]] = Field(
        default_factory=list
    )
    unexpected_calls: list[Annotated[CallPattern, _shorthand("tool", str)]] = Field(
        default_factory=list
    )

    def has(self, key: str) -> bool:
        return key in self.model_fields_set

    @property
    def has_checks(self) -> bool:
        values = self.has("expected") or self.has("unexpected")
        return bool(values or self.expect or self.expected_calls or self.unexpected_calls)


class Case(Turn):
    """With `turns`, the checks here are for the last result, and for the calls of all turns."""

    id: Annotated[str, BeforeValidator(as_text)] = ""
    status: Literal["completed", "rejected", "waiting", "failed"] = "completed"
    turns: list[Annotated[Turn, _shorthand("prompt", str)]] = Field(default_factory=list)
    history: list[Annotated[Json, BeforeValidator(_message)]] = Field(default_factory=list)
    user: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    tools: Annotated[list[RecordedCall], BeforeValidator(_by_tool)] = Field(default_factory=list)
    approvals: list[Annotated[ScriptedApproval, _shorthand("approve", bool)]] = Field(
        default_factory=list
    )
    answers: list[Value] = Field(default_factory=list)
    signals: list[ScriptedSignal] = Field(default_factory=list)
    handoffs: dict[str, str] = Field(default_factory=dict)
    run: str | None = None
    """The run that the case was made from."""
    note: str = ""

    @model_validator(mode="after")
    def _has_one_task(self) -> Self:
        if self.turns and (self.prompt or self.input is not None or self.files):
            raise ValueError("with `turns`, the prompt, the input and the files belong in a turn")
        return self

    @property
    def messages(self) -> list[Turn]:
        """The turns. A case without any has one, with no checks of its own."""
        return self.turns or [
            Turn.model_construct(prompt=self.prompt, input=self.input, files=self.files)
        ]

    @property
    def task_digest(self) -> str:
        """Tells this case from a different case that has the same id."""
        return digest([self.history, [(e.prompt, e.input, e.files) for e in self.messages]])

    @property
    def recorded_calls(self) -> list[Json]:
        return [plain(each.given()) for each in self.tools]


def digest_of(cases: Iterable[Case]) -> str:
    """A key counts even if it is empty: `tools: {}` protects a case."""
    return digest([[repr(each), sorted(each.model_fields_set)] for each in cases])


def read_cases(path: Path, *, schema: Json, max_bytes: int, format: FileFormat) -> list[Case]:
    """`schema` types the columns of a table that make up the input. `max_bytes` limits its rows."""
    is_table = path.suffix.lower() in _TABLES
    hints, max_bytes = (sorted(_COLUMNS), max_bytes) if is_table else ([], MAX_CASE_BYTES)

    def rows() -> Iterator[tuple[str, Json]]:
        for row in read_rows(
            path, path.name, schema=schema, expected=hints, max_bytes=max_bytes, format=format
        ):
            where = f"{path.name}:{row.line}"
            if row.problem:
                raise ConfigError(f"{where}: {row.problem}")
            try:
                yield where, _from_table(row.value, schema) if is_table else row.value
            except ValidationError as error:
                raise ConfigError(f"{where}: {explain(error)}") from None

    return checked_cases(rows(), path.parent)


def checked_cases(given: Iterable[tuple[str, object]], folder: Path) -> list[Case]:
    """Each item has its place, for error messages. Paths of files are relative to `folder`."""
    cases: dict[str, Case] = {}
    for where, value in given:
        try:
            case = Case.model_validate(value, context=folder)
        except ValidationError as error:
            raise ConfigError(f"{where}: {explain(error)}") from None
        case = case if case.id else case.model_copy(update={"id": str(len(cases) + 1)})
        if cases.setdefault(case.id, case) is not case:
            raise ConfigError(f'{where}: an earlier case has the id "{case.id}" too. Change one.')
    return list(cases.values())


def _stubs(cell: object) -> dict[str, Json] | None:
    """The mapping in a `tools` cell. If that were taken for input, the real tools would run."""
    with suppress(ValueError):
        if isinstance(stubs := decode(str(cell)), dict):
            return stubs
    return None


def _from_table(cells: dict[str, Any], schema: Json) -> Json:
    """`expected.NAME` is one key of the result, and unknown columns make up the input."""
    typed = (schema or {}).get("properties", {})
    case: dict[str, Any] = {}
    parts: dict[str, dict[str, Any]] = {"input": {}, "expected": {}}
    for column, cell in cells.items():
        group, dot, key = column.partition(".")
        if dot and group.casefold() == "expected":
            parts["expected"] |= {key: cell} if cell != "" else {}
        elif column == "tools" and column not in typed and (stubs := _stubs(cell)) is not None:
            case[column] = stubs
        elif column not in _COLUMNS or column in typed:
            parts["input"][column] = cell
        if column in _COLUMNS and cell != "" and (column == "id" or column not in typed):
            case[column] = cell
    for key, part in parts.items():
        if part and case.setdefault(key, part) is not part:
            problem = f'is given whole, and also by the column "{next(iter(part))}"'
            raise invalid([((key,), problem)])
    return case
