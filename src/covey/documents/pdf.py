"""PDF, through PDFium. The headings are the entries of the outline."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from covey.documents.chunk import (
    INSTALL_THE_EXTRA,
    MAX_HEADING_LENGTH,
    SPLIT_THE_FILE,
    Chunk,
    HeadingPath,
    Unreadable,
    check_length,
)
from covey.documents.splitting import split

MAX_PAGES = 5000
_MAX_BOOKMARKS = 50_000
_MAX_BOOKMARKS_PER_PAGE = 50  # Each costs a pass over the page.

# PDFium is not thread-safe, even across documents. Each object is also closed under this lock,
# because a finalizer could run in any thread.
_LOCK = threading.Lock()
# PDFium joins a word that is hyphenated at a line's end, and leaves U+0002 or U+FFFE in the word.
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\xad\ufffe]")
_PAGE_NUMBER = re.compile(r"\d{1,4}")
_NUMBERING = re.compile(r"\s*(?:(?:\d+|[A-Z](?=\.))(?:\.\d+)*\.?\s+)?")


@dataclass(frozen=True, slots=True)
class _Bookmark:
    level: int
    title: str
    top: float | None
    """The height on the page to which the bookmark leads."""


def read_pdf(data: bytes) -> list[Chunk]:
    with _LOCK:
        try:
            import pypdfium2 as pdfium
        except ImportError:
            raise Unreadable(f"a PDF needs the documents extra. {INSTALL_THE_EXTRA}") from None
        try:
            with closing(pdfium.PdfDocument(data)) as document:
                return _read(document)
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise Unreadable("the PDF is locked. Save a copy without a password.") from None
            raise Unreadable("the file is damaged, or is not a PDF. Export it again.") from None


def _read(document: Any) -> list[Chunk]:
    if len(document) > MAX_PAGES:
        raise Unreadable(f"the PDF has over {MAX_PAGES:,} pages. {SPLIT_THE_FILE}")
    outline, path, length = _outline(document), HeadingPath(), 0
    passages: list[Chunk] = []
    for index in range(len(document)):
        with closing(document[index]) as page, closing(page.get_textpage()) as content:
            lines = _lines(content)
            check_length(length := length + sum(map(len, lines)))
            for text in _sections(content, lines, outline[index], path):
                passages += split(text, str(path), page=index + 1)
    if not length:
        raise Unreadable("the PDF has no text, and may be a scan. Add text with an OCR program.")
    return passages


def _outline(document: Any) -> defaultdict[int, list[_Bookmark]]:
    """The bookmarks of each page."""
    from pypdfium2 import raw

    outline = defaultdict(list)
    for entry in islice(document.get_toc(), _MAX_BOOKMARKS):
        if target := entry.get_dest():
            view, position = target.get_view()
            if view == raw.PDFDEST_VIEW_XYZ:
                position = position[1:]
            elif view not in (raw.PDFDEST_VIEW_FITH, raw.PDFDEST_VIEW_FITBH):
                position = []
            top = position[0] if position else None
            with suppress(UnicodeDecodeError):
                title = _NOT_TEXT.sub("", entry.get_title()[:MAX_HEADING_LENGTH])
                outline[target.get_index()].append(_Bookmark(entry.level, title, top))
    return outline


def _lines(content: Any, above: float | None = None) -> list[str]:
    text = _NOT_TEXT.sub("", content.get_text_bounded(bottom=above))
    return [line.rstrip() for line in text.splitlines() if line.strip()]


def _sections(
    content: Any, lines: list[str], bookmarks: list[_Bookmark], path: HeadingPath
) -> Iterator[str]:
    """Each section's text on one page. While a text is yielded, `path` holds its headings."""
    keys = [_key(line) for line in lines] if bookmarks else []
    first = 0
    for bookmark in bookmarks[:_MAX_BOOKMARKS_PER_PAGE]:
        # The height alone is wrong on a page with columns, and the title alone can match a running
        # header. So the heading is the line with the title that is nearest to the height.
        near = max(first, len(_lines(content, bookmark.top)) if bookmark.top else 0)
        key = _key(bookmark.title)
        matches = [at for at in range(first, len(lines)) if key and keys[at] == key]
        start = min(matches, key=lambda at: abs(at - near), default=near)
        # A page's number above its first heading is not text of the previous section.
        if not (first == 0 and start == 1 and _PAGE_NUMBER.fullmatch(lines[0])):
            yield "\n".join(lines[first:start])
        path.enter(bookmark.level, lines[start] if matches else bookmark.title)
        first = start + bool(matches)
    yield "\n".join(lines[first:])


def _key(title: str) -> str:
    """A title without its number, spaces and case, in which the outline and the page can differ."""
    if len(title) > MAX_HEADING_LENGTH:
        return ""
    return "".join(_NUMBERING.sub("", title, count=1).casefold().split())
