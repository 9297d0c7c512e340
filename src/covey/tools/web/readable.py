"""What a reader would see of a page, as Markdown-like text."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from urllib.parse import urljoin

from covey.tools.web.markup import BLOCKS, HEADINGS, End, Start, parse, words
from covey.tools.web.writer import LINE, PARAGRAPH, Writer

# Absolute links can make the text far longer than the page.
MAX_TEXT_LENGTH = 20_000_000
_MAX_LINK_LENGTH = 2000
_MAX_ROW_LENGTH = 10_000
_MAX_COLSPAN = 50
_MAX_COLUMNS = 100

_INVISIBLE_TAGS = words(
    "script style template svg canvas iframe noembed noframes audio video select datalist "
    "annotation annotation-xml rp"
)
_HIDING_STYLE = re.compile(r"(?:^|;)\s*(?:display\s*:\s*none|visibility\s*:\s*hidden)", re.I)
_LANGUAGE = re.compile(r"\blang(?:uage)?-([\w+#-]{1,30})")
_MARKS = {"code": ("`", "`"), "sup": ("^", "")} | dict.fromkeys(
    ("del", "s", "strike"), ("~~", "~~")
)
_LINE_TAGS = words("br div dt dd li caption option")

Element = Iterator[None]
"""A generator that runs up to its `yield` at the start tag, and finishes at the end tag."""


def readable(page: str, url: str) -> str:
    reader = _Reader(url)
    open_elements: list[Element] = []
    for token in _visible(page):
        if isinstance(token, str):
            reader.text(token)
        elif isinstance(token, Start):
            open_elements.append(reader.element(token))
            next(open_elements[-1])
        else:
            next(open_elements.pop(), None)
        if reader.out.size > MAX_TEXT_LENGTH:
            return f"{reader}\n\n[The rest of the page is left out: its text is too long.]"
    return str(reader)


def plain(fragment: str) -> str:
    """The words of a line of HTML."""
    return " ".join("".join(each for each in _visible(fragment) if isinstance(each, str)).split())


def _visible(page: str) -> Iterator[Start | End | str]:
    hidden = 0
    for token in parse(page):
        if isinstance(token, Start) and (hidden or _is_hidden(token)):
            hidden += 1
        elif not hidden:
            yield token
        elif isinstance(token, End):
            hidden -= 1


def _is_hidden(start: Start) -> bool:
    if start.tag in ("html", "body"):  # Some pages are hidden only until a script has run.
        return False
    attributes = start.attributes
    return (
        start.tag in _INVISIBLE_TAGS
        or (start.tag == "dialog" and "open" not in attributes)
        or attributes.get("hidden", "until-found") != "until-found"
        or attributes.get("aria-hidden") == "true"
        or bool(_HIDING_STYLE.search(attributes.get("style", "")))
    )


def _number(start: Start, attribute: str) -> int:
    value = start.attributes.get(attribute, "").strip()
    return int(value) if value.isdecimal() and len(value) < 10 else 1


@dataclass(slots=True)
class _Table:
    rows_written: int = 0
    row: int = 0
    cells: list[int] = field(default_factory=list)
    """Where each cell of the current row starts in the text."""
    spanned_until: dict[int, int] = field(default_factory=dict)
    """For each column, the first row that no `rowspan` from above covers."""


class _Reader:
    def __init__(self, url: str) -> None:
        self.out = Writer()
        self._base = url[:_MAX_LINK_LENGTH]
        self._title = ""
        self._verbatim: list[str] | None = None
        self._language = ""
        self._spans: set[str] = set()
        self._numbers: list[int | None] = []
        self._tables: list[_Table] = []
        self._structures = 0
        """How many headings, code blocks and tables there have been. None fits in a table's row."""
        self._handlers: dict[str, Callable[[Start], Element]] = {
            **dict.fromkeys(BLOCKS | _LINE_TAGS, self._block),
            **dict.fromkeys(HEADINGS, self._heading),
            **dict.fromkeys(("ul", "ol", "menu"), self._list),
            **dict.fromkeys(("a", *_MARKS), self._span),
            **dict.fromkeys(("td", "th"), self._cell),
            "li": self._item,
            "blockquote": self._quotation,
            "pre": self._code_block,
            "table": self._table,
            "tr": self._row,
            "title": self._page_title,
        }

    def __str__(self) -> str:
        text, title = str(self.out), f"# {self._title}"
        if not self._title or text.partition("\n")[0] == title:
            return text
        return f"{title}\n\n{text}".rstrip()

    def text(self, text: str) -> None:
        if self._verbatim is None:
            self.out.text(text)
        elif text:
            self._verbatim.append(text)

    def element(self, start: Start) -> Element:
        if self._verbatim is not None:
            return self._within_code(start, self._verbatim)
        return self._handlers.get(start.tag, self._inline)(start)

    def _inline(self, start: Start) -> Element:
        if start.tag == "base":
            self._base = self._absolute(start.attributes.get("href", "")) or self._base
        elif start.tag == "img" and (alt := start.attributes.get("alt", "").strip()):
            self.out.text(f"(image: {alt})")
        yield
        if start.tag in ("button", "label"):
            self.out.text(" ")

    def _block(self, start: Start) -> Element:
        breaks = LINE if start.tag in _LINE_TAGS or self._numbers else PARAGRAPH
        self.out.gap(breaks)
        yield
        self.out.gap(breaks)

    def _indented(self, breaks: int, first_line: str, later_lines: str) -> Element:
        self.out.gap(breaks)
        self.out.indent(first_line, later_lines)
        yield
        self.out.dedent()
        self.out.gap(breaks)

    def _heading(self, start: Start) -> Element:
        self._structures += 1
        return self._indented(PARAGRAPH, "#" * int(start.tag[1]) + " ", "")

    def _quotation(self, start: Start) -> Element:
        return self._indented(PARAGRAPH, "> ", "> ")

    def _list(self, start: Start) -> Element:
        breaks = LINE if self._numbers else PARAGRAPH
        self.out.gap(breaks)
        self._numbers.append(_number(start, "start") if start.tag == "ol" else None)
        yield
        self._numbers.pop()
        self.out.gap(breaks)

    def _item(self, start: Start) -> Element:
        marker = "- "
        if self._numbers and (number := self._numbers[-1]) is not None:
            number = _number(start, "value") if "value" in start.attributes else number
            marker, self._numbers[-1] = f"{number}. ", number + 1
        return self._indented(LINE, marker, " " * len(marker))

    def _span(self, start: Start) -> Element:
        marks = None if start.tag in self._spans else self._marks(start)
        if marks:
            self._spans.add(start.tag)
            self.out.start_span(*marks)
        yield
        if marks:
            self.out.end_span()
            self._spans.remove(start.tag)

    def _marks(self, start: Start) -> tuple[str, str] | None:
        if start.tag != "a":
            return _MARKS[start.tag]
        target = self._absolute(start.attributes.get("href", ""))
        return ("[", f"]({target})") if target else None

    def _absolute(self, link: str) -> str | None:
        """None for a link that leads to no other page."""
        link = link.strip()
        if not link or link.startswith("#") or len(link) > _MAX_LINK_LENGTH:
            return None
        try:
            target = urljoin(self._base, link).replace(" ", "%20")
        except ValueError:
            return None
        is_supported = target.lower().startswith(("http://", "https://", "mailto:"))
        return target if is_supported and len(target) <= _MAX_LINK_LENGTH else None

    def _page_title(self, start: Start) -> Element:
        pieces: list[str] = []
        self._verbatim = pieces
        yield
        self._verbatim = None
        self._title = self._title or " ".join("".join(pieces).split())

    def _code_block(self, start: Start) -> Element:
        self._structures += 1
        pieces: list[str] = []
        self._verbatim = pieces
        self._language = ""
        self._note_language(start)
        yield
        self._verbatim = None
        if (code := "".join(pieces)).strip():
            self.out.code(code.removeprefix("\n").removesuffix("\n"), self._language)

    def _within_code(self, start: Start, pieces: list[str]) -> Element:
        if start.tag == "code":
            self._note_language(start)
        yield
        unfinished = pieces and not pieces[-1].endswith("\n")
        if start.tag == "br" or (start.tag in BLOCKS and unfinished):
            pieces.append("\n")

    def _note_language(self, start: Start) -> None:
        if found := _LANGUAGE.search(start.attributes.get("class", "")):
            self._language = found[1]

    def _table(self, start: Start) -> Element:
        self._structures += 1
        self._tables.append(_Table())
        yield from self._block(start)
        self._tables.pop()

    def _row(self, start: Start) -> Element:
        """Cells are written as blocks, and become one line unless they lay out a whole page."""
        if not self._tables:
            yield from self._block(start)
            return
        table, structures, size = self._tables[-1], self._structures, self.out.size
        table.cells = []
        margins = self.out.suspend_margins()
        yield
        self.out.restore_margins(margins)
        table.row += 1
        fits = self._structures == structures and self.out.size - size <= _MAX_ROW_LENGTH
        if fits and table.cells and self.out.size > size:
            cells = [each.replace("|", "\\|") for each in self.out.take_cells(table.cells)]
            self._write_row(table, cells)

    def _write_row(self, table: _Table, cells: list[str]) -> None:
        for line in [cells] if table.rows_written else [cells, ["---"] * len(cells)]:
            self.out.set_gap(LINE if table.rows_written else PARAGRAPH)
            self.out.text(f"| {' | '.join(line)} |")
            table.rows_written += 1
        self.out.gap(LINE)

    def _cell(self, start: Start) -> Element:
        self.out.gap(LINE)
        table = self._tables[-1] if self._tables else _Table()
        # Add empty cells below a `rowspan`, so that values stay under their headings.
        while table.spanned_until.get(len(table.cells), 0) > table.row:
            table.cells.append(self.out.position)
        column = len(table.cells)
        table.cells.append(self.out.position)
        yield
        self.out.gap(LINE)
        last = min(column + min(_number(start, "colspan"), _MAX_COLSPAN), _MAX_COLUMNS)
        table.cells += [self.out.position] * (last - column - 1)
        if (rows := _number(start, "rowspan")) > 1:
            table.spanned_until.update(dict.fromkeys(range(column, last), table.row + rows))
