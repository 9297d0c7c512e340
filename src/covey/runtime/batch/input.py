"""A batch's rows: from a file, from the caller, or from the journal's copy for workers."""

import sqlite3
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from covey.execution.protocols import Agent, traits_of
from covey.journal.references import name_of
from covey.runtime.batch.child_runs import asynchronous
from covey.runtime.batch.file_format import FileFormat
from covey.runtime.batch.rows import Row, read_rows
from covey.runtime.services import RuntimeServices
from covey.types.errors import ConfigError, unknown
from covey.types.task import Task
from covey.types.values import Json, as_text, decode, digest, encode

PAGE_BYTES = 1_000_000
_IN_ORDER = "SELECT item FROM rows ORDER BY rowid"


@dataclass(frozen=True, slots=True)
class Item:
    key: str
    identity: str
    """A stable id for the row, derived from its key, or else from its content."""
    task: Json
    problem: str | None


class BatchInput:
    """A file's rows, all checked before any runs. They are kept on disk to bound memory use."""

    def __init__(self, services: RuntimeServices, task: Task, file: str) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE rows (identity TEXT, line INTEGER, item BLOB)")
        self._db.execute("CREATE INDEX by_identity ON rows (identity)")
        self._db.execute("CREATE TABLE copies (content TEXT PRIMARY KEY, count INTEGER)")
        self._services, self._task, self._file = services, task, file
        self.size = 0

    def close(self) -> None:
        self._db.close()

    @property
    def has_key(self) -> bool:
        return bool(self._task.input.get("key"))

    def has(self, identity: str) -> bool:
        query = "SELECT 1 FROM rows WHERE identity = ?"
        return self._db.execute(query, (identity,)).fetchone() is not None

    def agent_named(self, name: str) -> Agent | None:
        return self._services.config.registry.find(name)

    def __iter__(self) -> Iterator[Item]:
        for (item,) in self._db.execute(_IN_ORDER):
            yield Item(**decode(item))

    def read(self, format: FileFormat) -> None:
        config, column = self._services.config, self._task.input.get("key")
        agent = self._services.agent(self._task.input["agent"])
        path = Path(self._file)
        rows = read_rows(
            path,
            path.name,
            schema=_input_schema(self._services, agent),
            expected=[column] if column else [],
            max_bytes=config.settings.limits.input_bytes,
            format=format,
        )
        for row in rows:
            self.size += 1
            where = f"{path.name}:{row.line}"
            key = self._key(row, column, where) if column else str(self.size)
            identity = digest(key) if column else self._identity_by_content(row)
            task = Task.build(config.secrets, self._task.prompt, row.value).to_json()
            item = Item(key, identity, task, row.problem and f"{where}: {row.problem}")
            self._add(item, row.line)

    def pages(self) -> Iterator[dict[str, str]]:
        """All the rows, as pages of JSON to attach to the journal, each by its attachment name."""
        items: list[str] = []
        size = 0
        for number, (item,) in enumerate(self._db.execute(_IN_ORDER), 1):
            items.append(item.decode())
            size += len(item)
            if size >= PAGE_BYTES or number == self.size:
                page = f"[{','.join(items)}]"
                yield {name_of(page): page}
                items, size = [], 0

    def add_page(self, page: str) -> None:
        for item in decode(page):
            self.size += 1
            self._add(Item(**item), self.size)

    def _add(self, item: Item, line: int) -> None:
        self._db.execute("INSERT INTO rows VALUES (?, ?, ?)", (item.identity, line, encode(item)))

    def _key(self, row: Row, column: str, where: str) -> str:
        cells = row.value if isinstance(row.value, dict) else {}
        if column not in cells and self.size == 1:
            raise ConfigError(f"{where}: --key: {unknown('column', column, cells)}")
        if not (key := _key_in(cells, column)):
            raise ConfigError(f'{where}: this row has no "{column}". Fill it in, or drop --key.')
        query = "SELECT line FROM rows WHERE identity = ?"
        if first := self._db.execute(query, (digest(key),)).fetchone():
            raise ConfigError(
                f'{where}: the key "{key}" is also on line {first[0]}. Use a column that is unique.'
            )
        return key

    def _identity_by_content(self, row: Row) -> str:
        content = digest(row.value, 16)
        query = "INSERT INTO copies VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1"
        self._db.execute(query, (content,))
        query = "SELECT count FROM copies WHERE content = ?"
        return digest([content, *self._db.execute(query, (content,)).fetchone()])


async def streamed(
    services: RuntimeServices, task: Task, rows: Iterable[object] | AsyncIterable[object]
) -> AsyncIterator[Item]:
    """A row is a `Task`, a prompt or an input. An invalid row fails without stopping the rest."""
    config, column, number = services.config, task.input.get("key"), 0
    max_bytes = config.settings.limits.input_bytes
    async for row in asynchronous(rows):
        number += 1
        key, identity = str(number), f"{number:09}"
        if isinstance(row, Task):
            raw = row
        else:
            raw = Task(row) if isinstance(row, str) else Task(task.prompt, row)
        try:
            built = Task.build(config.secrets, raw.prompt, raw.input, raw.files, raw.context)
            if len(built.prompt.encode()) + len(encode(built.input)) > max_bytes:
                raise ConfigError(
                    f"it is over the limit of {max_bytes:,} bytes (limits.input_bytes)"
                )
            if column:
                if not (given := _key_in(built.input, column)):
                    raise ConfigError(f'its input has no "{column}". Fill it in, or drop key=.')
                key, identity = given, digest(given)
        except ConfigError as error:
            yield Item(key, identity, {}, str(error))
        else:
            yield Item(key, identity, built.to_json(), None)


def _key_in(cells: Json, column: str) -> str:
    key = cells.get(column) if isinstance(cells, dict) else None
    return "" if key is None else as_text(key).strip()


def _input_schema(services: RuntimeServices, agent: Agent) -> Json:
    """The agent's input schema. A pool or a strategy uses the schema of the agent behind it."""
    traits = traits_of(agent)
    if traits.kind in ("pool", "strategy"):
        return _input_schema(services, services.agent(traits.members[0]))
    return traits.input_schema
