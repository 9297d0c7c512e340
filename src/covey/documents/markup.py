"""Markdown, HTML and reStructuredText: finds the headings, and splits the text between them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from covey.documents.chunk import (
    MAX_HEADING_LENGTH,
    SPLIT_THE_FILE,
    Chunk,
    HeadingPath,
    Unreadable,
    check_length,
)
from covey.documents.splitting import Span, split
from covey.tools.web.readable import readable

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

MAX_LINES = 200_000  # The Markdown parser holds several objects for each line.

_FRONTMATTER = re.compile(
    r"""(?:---|\+\+\+)[ \t]*\n((?:[ \t]*\n|#.*\n){0,20}["']?[\w.-]+["']?[ \t]*[:=](?s:.*?))"""
    r"^(?:---|\.\.\.|\+\+\+)[ \t]*$",
    re.MULTILINE,
)
_TITLE = re.compile(
    rf"^title *[:=] *([^\s>|].{{0,{MAX_HEADING_LENGTH - 1}}})$", re.MULTILINE | re.IGNORECASE
)
_LOOKS_LIKE_MARKDOWN = re.compile(r">\s*(?=#|```|~~~)")
_ADORNMENT = re.compile(r"([!-/:-@\[-`{-~])\1+")


@dataclass(frozen=True, slots=True)
class _Heading:
    """`start` and `end` count lines from 0, as a slice does."""

    start: int
    end: int
    level: int
    title: str


def read_markdown(text: str) -> Iterator[Chunk]:
    lines = _lines(text)
    if not (found := _FRONTMATTER.match(text)):
        return _sections(lines, _markdown_marks(text, is_generated=False))
    end = found[0].count("\n") + 1
    marks = _markdown_marks("\n" * (end - 1) + text[found.end() :], is_generated=False)
    title = _TITLE.search(found[1])
    name = title[1].strip() if title else ""
    if name[:1] in ("'", '"'):
        name = name[1:].rpartition(name[0])[0] or name
    # Other keys, such as an owner or a date, can answer a question, so they stay as text.
    has_only_title = title and title[0].strip() == found[1].strip()
    return _sections(lines, [_Heading(0, end if has_only_title else 0, 0, name), *marks])


def read_html(page: str) -> Iterator[Chunk]:
    # The HTML reader writes Markdown without escapes. Decoded text holds no NUL, so a NUL can keep
    # a paragraph such as "# of days" from being read as a heading.
    marked = readable(_LOOKS_LIKE_MARKDOWN.sub("\\g<0>\0", page), "")
    check_length(len(marked))
    lines = _lines(marked.replace("\0", ""))
    for passage in _sections(lines, _markdown_marks(marked, is_generated=True)):
        yield replace(passage, lines=None)  # They are not the file's lines.


def read_rst(text: str) -> Iterator[Chunk]:
    lines = _lines(text)
    return _sections(lines, _rst_headings([line.rstrip() for line in lines]))


def _lines(text: str) -> list[str]:
    if text.count("\n") > MAX_LINES:
        raise Unreadable(f"the text has over {MAX_LINES:,} lines. {SPLIT_THE_FILE}")
    return text.split("\n")


def _sections(lines: list[str], marks: Iterable[_Heading | Span]) -> Iterator[Chunk]:
    """`marks` are the headings and the lines of each code block, in order."""
    offsets = [0, *accumulate(len(line) + 1 for line in lines)]
    path, title_line, first = HeadingPath(), 0, 0
    blocks: list[Span] = []
    for mark in (*marks, _Heading(len(lines), len(lines), 0, "")):
        if isinstance(mark, _Heading):
            text = "\n".join(lines[first : mark.start])
            yield from split(text, str(path), line=first + 1, blocks=blocks)
            if not text.strip() and (title := path.ended_by(mark.level)):
                yield Chunk(title, str(path), lines=(title_line, first))
            path.enter(mark.level, mark.title)
            title_line, first, blocks = mark.start + 1, mark.end, []
        else:
            blocks.append((offsets[mark[0]] - offsets[first], offsets[mark[1]] - offsets[first]))


@cache
def _parser(*disabled: str) -> "MarkdownIt":
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark").disable(disabled)
    parser.parse("*a*")  # Rules are compiled on first use, which is not safe in several threads.
    return parser


def _markdown_marks(text: str, *, is_generated: bool) -> Iterator[_Heading | Span]:
    # Finding sections takes none of these rules, and each is slow or quadratic on some input.
    disabled = ["inline", "reference", "blockquote"]
    disabled += ["lheading", "html_block"] if is_generated else []
    tokens = _parser(*disabled).parse(text)
    for index, token in enumerate(tokens):
        start, end = token.map or (0, 0)
        if token.type in ("fence", "code_block"):
            yield start, end
        elif token.type == "heading_open" and token.level == 0:
            source = tokens[index + 1].content
            # A rule directly under a paragraph or a quotation is not meant as an underline.
            is_text = end - start > 2 or (end - start == 2 and source.startswith((">", "[")))
            if not is_text and len(source) <= MAX_HEADING_LENGTH:
                yield _Heading(start, end, int(token.tag[1]), _plain(source, is_generated))


def _plain(source: str, is_generated: bool) -> str:
    """A heading without its inline markup."""
    parser = _parser("html_inline", "emphasis", "entity", "escape") if is_generated else _parser()
    # The parser has replaced each NUL with U+FFFD.
    tokens = parser.parseInline(source.replace("\ufffd", ""))[0].children or []
    return "".join(token.content for token in tokens if token.type != "html_inline")


def _rst_headings(lines: list[str]) -> Iterator[_Heading]:
    """A heading's level is the order in which its style of adornment first appears."""
    levels: dict[tuple[str, bool], int] = {}
    free = 0  # The first line that is not part of an earlier heading.
    for at, (title, underline) in enumerate(pairwise(lines)):
        if at < free or not title or not _ADORNMENT.fullmatch(underline):
            continue
        has_overline = at > free and lines[at - 1] == underline
        start = at - has_overline
        if (
            (start == free or not lines[start - 1])
            and (has_overline or not title[0].isspace())
            and len(underline) >= min(len(title), 4)
            and len(title) <= MAX_HEADING_LENGTH
            and not _ADORNMENT.fullmatch(title)
        ):
            free = at + 2
            level = levels.setdefault((underline[0], has_overline), len(levels))
            yield _Heading(start, free, level, title)
