"""Word's .docx, through python-docx.

The text is taken from the elements, because the library's `text` leaves out tracked insertions,
content controls, fields and text boxes, and includes hidden text.
"""

import io
import re
import zipfile
from collections.abc import Iterator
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

MAX_UNPACKED_BYTES = 50_000_000

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_FALLBACK = "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback"
_MATH_TEXT = "{http://schemas.openxmlformats.org/officeDocument/2006/math}t"
_SKIPPED = {_FALLBACK, f"{_W}del", f"{_W}moveFrom", f"{_W}pPr", f"{_W}rPr"}
_CHARACTERS = {
    f"{_W}{tag}": character
    for tag, character in {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}.items()
}
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_HEADING_STYLE = re.compile(r"heading ([1-9])", re.IGNORECASE)
_MAX_STYLE_DEPTH = 20
_MAX_COLUMN_SPAN = 63  # The most columns that Word allows.

Block = tuple[int | None, str]
"""A heading's level and title, or None and text that starts with the line ends that precede it."""


def read_word(data: bytes) -> list[Chunk]:
    try:
        import docx
    except ImportError:
        raise Unreadable(f"a Word file needs the documents extra. {INSTALL_THE_EXTRA}") from None
    if data.startswith(_OLE_SIGNATURE):
        raise Unreadable(
            "the file is locked, or in Word's old format. Save it as .docx, without a password."
        )
    try:
        blocks = list(_document_blocks(docx.Document(_without_media(data))))
    except Unreadable:
        raise
    except Exception as error:  # zipfile, zlib, lxml and python-docx have no error in common.
        raise Unreadable(
            "the file is damaged, or is not a Word document. Save it again as .docx."
        ) from error
    check_length(sum(len(text) for _, text in blocks))
    path, passages = HeadingPath(), list[Chunk]()
    section: list[str] = []
    for level, text in (*blocks, (0, "")):
        if level is None:
            section.append(text)
        else:
            passages += split("".join(section) or path.ended_by(level), str(path))
            path.enter(level, text)
            section = []
    return passages


def _without_media(data: bytes) -> io.BytesIO:
    """A copy with only the XML filled in, since python-docx unpacks every part without a limit."""
    copy, size = io.BytesIO(), 0
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(copy, "w") as target:
        for name, part in {each.filename: each for each in source.infolist()}.items():
            wanted = part.file_size if name.lower().endswith((".xml", ".rels")) else 0
            if (size := size + wanted) > MAX_UNPACKED_BYTES:
                raise Unreadable(
                    f"the document unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB, "
                    f"without its images. {SPLIT_THE_FILE}"
                )
            if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile("zipfile unpacks other methods without a limit")
            with source.open(part) as file:
                target.writestr(name, file.read(wanted))
    return copy


def _document_blocks(document: Any) -> Iterator[Block]:
    from docx.oxml import parse_xml

    styles = {each.get(f"{_W}styleId"): each for each in document.styles.element}
    yield from _blocks(document.element.body, styles)
    for relation in document.part.rels.values():
        if (kind := relation.reltype.rpartition("/")[2]) in ("footnotes", "endnotes"):
            yield 0, kind.capitalize()
            for note in parse_xml(relation.target_part.blob):
                if text := _text(note).strip():
                    yield None, f"\n\n[^{note.get(f'{_W}id')}]: {text}"


def _blocks(parent: Any, styles: dict[str, Any]) -> Iterator[Block]:
    was_item = False
    for element in _children(parent, "p", "tbl"):
        if element.tag == f"{_W}tbl":
            rows = (_row(row) for row in _children(element, "tr"))
            yield None, "\n\n" + "\n".join(row for row in rows if row.strip("| "))
            was_item = False
        elif text := _text(element).strip():
            level, indent = _role(element, styles)
            if level is not None and len(text) <= MAX_HEADING_LENGTH:
                yield level, text
            elif indent is not None:
                yield None, ("\n" if was_item else "\n\n") + f"{'  ' * indent}- {text}"
            else:
                yield None, f"\n\n{text}"
            was_item = indent is not None


def _children(parent: Any, *tags: str) -> Iterator[Any]:
    """The nearest descendants with these tags, which may be inside content controls."""
    for child in parent:
        if child.tag in [f"{_W}{tag}" for tag in tags]:
            yield child
        elif child.tag not in _SKIPPED:
            yield from _children(child, *tags)


def _row(row: Any) -> str:
    cells: list[str] = []
    for cell in _children(row, "tc"):
        cells.append(" ".join(_text(cell).split()).replace("|", "\\|"))
        # Empty cells after a merged one keep the values under their headings.
        cells += [""] * (min(int(_value(cell, "tcPr", "gridSpan") or 1), _MAX_COLUMN_SPAN) - 1)
    return f"| {' | '.join(cells)} |"


def _text(element: Any) -> str:
    tag = element.tag
    if tag in (f"{_W}t", _MATH_TEXT):
        return element.text or ""
    if tag in (f"{_W}footnoteReference", f"{_W}endnoteReference"):
        return f"[^{element.get(f'{_W}id')}]"
    if tag in _SKIPPED or (tag == f"{_W}r" and _is_hidden(element)):
        return ""
    text = _CHARACTERS.get(tag) or "".join(map(_text, element))
    return f"\n{text}\n" if tag == f"{_W}p" else text


def _is_hidden(run: Any) -> bool:
    vanish = run.find(f"{_W}rPr/{_W}vanish")
    return vanish is not None and vanish.get(f"{_W}val") not in ("0", "false", "off")


def _role(paragraph: Any, styles: dict[str, Any]) -> tuple[int | None, int | None]:
    """A paragraph's level as a heading and its depth in a list, which styles can give too."""
    level = numbering = depth = None
    element, style = paragraph, _value(paragraph, "pPr", "pStyle")
    for _ in range(_MAX_STYLE_DEPTH):
        name = _value(element, "name") or ""
        if level is None and (outline := _value(element, "pPr", "outlineLvl")):
            level = int(outline) + 1
        elif level is None and (found := _HEADING_STYLE.fullmatch(name)):
            level = int(found[1])
        elif level is None and name.lower() == "title":
            level = 0
        numbering = numbering or _value(element, "pPr", "numPr", "numId")
        depth = depth or _value(element, "pPr", "numPr", "ilvl")
        if style is None or (element := styles.get(style)) is None:
            break
        style = _value(element, "basedOn")
    # The last outline level stands for body text, and numbering 0 for no list.
    return (
        level if level is not None and level <= 9 else None,
        None if numbering in (None, "0") else min(int(depth or 0), 8),
    )


def _value(element: Any, *path: str) -> str | None:
    found = element.find("/".join(f"{_W}{tag}" for tag in path))
    return None if found is None else found.get(f"{_W}val")
