"""`tool_search`, through which a model loads the tools that it needs from a long list."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from covey.execution.tool import Tool
from covey.tools.function import function_tool
from covey.types.messages import BYTES_PER_TOKEN, ToolSpec
from covey.types.values import Json, clip, decode, encode

NAME = "tool_search"
RESULTS = 5
MAX_SERVERS_NAMED = 30
# How many times a word of a tool's name counts.
NAME_WEIGHT = 2

_CAMEL_CASE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_ENDING = re.compile(r"(?<=\w{3})(?:(?:at)?ions?|at(?:e|es|ed|ing)|ing|ies|ed|es|e|y|(?<!s)s)$")


def tokens_of(spec: ToolSpec) -> int:
    return len(encode(spec)) // BYTES_PER_TOKEN


class ToolSearch:
    """A resume rebuilds the loaded tools from the recorded results and calls."""

    def __init__(self, tools: Sequence[Tool], max_tokens: int) -> None:
        self._specs = {tool.spec.name: tool.spec for tool in tools}
        self._servers = Counter(t.name.partition(".")[0] for t in tools if "." in t.name)
        self._max_tokens = max_tokens
        self.loaded: list[ToolSpec] = []
        """In the order of loading. Using a tool changes nothing here, to keep the prompt cache."""
        self._by_last_use: dict[str, None] = {}

    @cached_property
    def tool(self) -> Tool:
        async def tool_search(query: str) -> Json:
            found = [self._specs[name] for name in self._index.search(query, RESULTS)]
            listed = [{"name": e.name, "description": clip(e.description, 200)} for e in found]
            return listed or "No tool matches. Try other words."

        servers = ", ".join(f"{s} ({n})" for s, n in self._servers.most_common(MAX_SERVERS_NAMED))
        description = (
            f"You have {len(self._specs)} more tools, which are not listed. Describe the action "
            f"that you need, or give a tool's name. The {RESULTS} best matches are loaded, and you "
            "can call them in your next reply. Search before you say that you lack a tool."
        ) + f" They are from: {servers}." * bool(servers)
        return function_tool(tool_search, description=description, read_only=True)

    def load_results(self, text: str) -> None:
        """Load the tools that a search's result names. A hook or an error may have replaced it."""
        with suppress(ValueError, TypeError, LookupError):
            self.load([each["name"] for each in decode(text)])

    def load(self, names: Sequence[str]) -> None:
        """Past the limit, the tools that were used longest ago are unloaded."""
        wanted = [name for name in dict.fromkeys(names) if name in self._specs]
        new = [self._specs[name] for name in wanted if name not in self._by_last_use]
        for name in wanted:
            self._by_last_use.pop(name, None)
            self._by_last_use[name] = None
        if not new:
            return
        excess = sum(map(tokens_of, (*self.loaded, *new))) - self._max_tokens
        for name in list(self._by_last_use)[: -min(len(wanted), RESULTS)]:
            if excess > 0:
                excess -= tokens_of(self._specs[name])
                del self._by_last_use[name]
        self.loaded = [each for each in (*self.loaded, *new) if each.name in self._by_last_use]

    @cached_property
    def _index(self) -> "ToolIndex":
        return ToolIndex(list(self._specs.values()))


class ToolIndex:
    """Ranks tools by BM25, over their names, descriptions and parameters."""

    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        from covey.state.memory.bm25 import Bm25

        self._names, self._ranker = [spec.name for spec in reversed(specs)], Bm25(_terms)
        self._ranker.add(dict(enumerate(map(_text_of, reversed(specs)))))  # The first wins a tie.

    def search(self, query: str, limit: int) -> list[str]:
        found = [self._names[number] for number, _ in self._ranker.rank(query, limit)]
        exact = query.strip().replace(".", "__", 1)
        return [*dict.fromkeys([exact] * (exact in self._names) + found)][:limit]


def _text_of(spec: ToolSpec) -> str:
    return " ".join([*[spec.name] * NAME_WEIGHT, spec.description, *_schema_texts(spec.parameters)])


def _schema_texts(schema: Json) -> Iterator[str]:
    """The names, descriptions and choices in a schema, without JSON Schema's own keywords."""
    if isinstance(schema, list):
        for each in schema:
            yield from _schema_texts(each)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key == "description" and isinstance(value, str):
                yield value
            elif key in ("properties", "enum") and isinstance(value, dict | list):
                yield from map(str, value)
            yield from _schema_texts(value)


def _terms(text: str) -> Counter[str]:
    from covey.state.memory.words import words_in

    return Counter(_ENDING.sub("", word) for word in words_in(_CAMEL_CASE.sub(" ", text)))
