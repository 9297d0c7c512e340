"""A passage of a document, as a search finds it and an answer cites it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

from covey.types.values import Json, texts_in

SEARCH_KNOWLEDGE, READ_KNOWLEDGE = "search_knowledge", "read_knowledge"
CITATIONS_NOTE = "citations-"
"""The prefix of the notes that say which passages an answer cites, or what is wrong with it."""
ID_PREFIX = "doc-"
PASSAGE_ID = re.compile(rf"\b{ID_PREFIX}[0-9a-f]{{10}}-\d+\b")


@dataclass(frozen=True, slots=True)
class Passage:
    id: str
    """It changes whenever the file does, so one id always stands for the same text."""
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


def passages_in(result: Json) -> Iterator[Passage]:
    """The passages in a tool's result or a note. A hook may have put anything in their place."""
    for each in result if isinstance(result, list) else ():
        match each:
            case {"id": str(id), "source": str(source), "text": str(text)}:
                lines = each.get("lines") and tuple(each["lines"])
                yield Passage(id, source, text, each.get("heading", ""), each.get("page"), lines)


def cited_in(result: Json, retrieved: Mapping[str, Passage]) -> list[Passage]:
    """The retrieved passages whose ids `result` has, in order."""
    ids = (id for text in texts_in(result) for id in PASSAGE_ID.findall(text)) if retrieved else ()
    return [retrieved[id] for id in dict.fromkeys(ids) if id in retrieved]
