"""A passage of a document, as a search finds it and an answer cites it."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields

from covey.types.values import Json, texts_in

SEARCH_KNOWLEDGE, READ_KNOWLEDGE = "search_knowledge", "read_knowledge"
CITATIONS_NOTE = "citations-"
"""The prefix of the notes that say which passages an answer cites, or what is wrong with it."""
ID_PREFIX = "doc-"
PASSAGE_ID = re.compile(rf"\b{ID_PREFIX}[0-9a-f]{{10}}-\d+\b")


@dataclass(frozen=True, slots=True)
class Passage:
    """A part of a document, which a search finds and a result can cite."""

    id: str
    """Changes whenever the file does, so one id always stands for the same text."""
    source: str
    """The file's path in the project."""
    text: str
    heading: str = ""
    page: int | None = None
    lines: tuple[int, int] | None = None
    score: float = 0.0
    """For the result of a search: above 0, and at most 1."""

    @property
    def location(self) -> str:
        """Such as "Leave > Parents, lines 12-19"."""
        first, last = self.lines or (0, 0)
        lines = f"line {first}" if first == last else f"lines {first}-{last}"
        parts = (self.heading, self.page and f"page {self.page}", self.lines and lines)
        return ", ".join(str(each) for each in parts if each)

    def to_json(self) -> Json:
        data = {each.name: getattr(self, each.name) for each in fields(self)}
        return data | {"lines": self.lines and [*self.lines], "location": self.location}


def passages_in(value: Json, *, with_scores: bool = False) -> Iterator[Passage]:
    """The passages in a JSON value, at any depth."""
    match value:
        case {"id": str(id), "source": str(source), "text": str(text)}:
            lines = value.get("lines") and tuple(value["lines"])
            score = value.get("score", 0.0) if with_scores else 0.0
            yield Passage(
                id, source, text, value.get("heading", ""), value.get("page"), lines, score
            )
        case dict() | list():
            for each in value.values() if isinstance(value, dict) else value:
                yield from passages_in(each, with_scores=with_scores)


def passages_shown(result: Json, *, with_scores: bool = False) -> list[Passage]:
    """The passages in a search's result, as the hooks left it, so that masked words stay masked."""
    for form in (result, _objects_in(result) if isinstance(result, str) else None):
        if found := [*passages_in(form, with_scores=with_scores)]:
            return found
    # In a form of a hook's own, nothing says which words belong to which id.
    return [Passage(id, "", "\n".join(texts_in(result))) for id in ids_in(result)]


def _objects_in(text: str) -> list[Json]:
    found = []
    for start in re.finditer(r'\{\s*"', text):
        with suppress(ValueError):
            found.append(json.JSONDecoder().raw_decode(text, start.start())[0])
    return found


def ids_in(value: Json) -> list[str]:
    """The ids of passages in `value`, in order and once each."""
    return [*dict.fromkeys(PASSAGE_ID.findall("\n".join(texts_in(value, keys=True))))]


def cited_in(result: Json, retrieved: Mapping[str, Passage]) -> list[Passage]:
    """The retrieved passages whose ids `result` has, in order."""
    return [retrieved[id] for id in ids_in(result) if id in retrieved] if retrieved else []
