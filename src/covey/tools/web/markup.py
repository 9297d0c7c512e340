"""HTML as a stream of texts and properly nested tags, in time linear in its length.

Pages are untrusted, and each of these parsers fails on some page:

- `html.parser` (Python 3.11.7) takes seconds over 24 KB of unfinished tags, and needs 500 MB for
  a tag of 2 MB.
- selectolax 1.0 copies an unclosed `<b>`, with its attributes, into every later paragraph, as the
  HTML standard requires. An 80 KB page takes 400 MB, and a limit on nesting does not help.
- lxml 6.2 ends elements early, and so shows the text of `<b hidden><p>text</p></b>`.
"""

import html
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(slots=True)
class Start:
    tag: str
    attributes: dict[str, str]
    self_closing: bool = False


@dataclass(slots=True)
class End:
    tag: str


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


HEADINGS = words("h1 h2 h3 h4 h5 h6")
BLOCKS = HEADINGS | words(
    "address article aside blockquote center dd details dialog div dl dt fieldset figcaption "
    "figure footer form header hgroup hr li main menu nav ol p pre section summary table ul"
)

_VOID = words("area base br col embed hr img input link meta param source track wbr")
_RAW_TEXT_ENDS = {
    tag: re.compile(rf"</{tag}[\s/>]|\Z", re.IGNORECASE)
    for tag in words("script style title textarea iframe noembed noframes")
}
# A start tag closes open elements of the first group, but none outside an element of the second.
_IMPLIED_ENDS = {
    "a": (("a",), ("td", "th")),
    "li": (("li",), ("ul", "ol", "menu", "table")),
    **dict.fromkeys(("dt", "dd"), (("dt", "dd"), ("dl", "table"))),
    **dict.fromkeys(("td", "th"), (("td", "th"), ("table",))),
    "tr": (("caption", "td", "th", "tr"), ("table",)),
    **dict.fromkeys(
        ("thead", "tbody", "tfoot"),
        (("caption", "colgroup", "tr", "thead", "tbody", "tfoot"), ("table",)),
    ),
}
_MAX_DEPTH = 10_000
_MAX_ATTRIBUTES = 1000

# A comment, a declaration or a tag's name. An unclosed comment takes the rest of the page.
_OPENING = re.compile(
    r"<(?:!--(?:-?>|.*?(?:--!?>|\Z))|(/?)([a-zA-Z][^\s/>]*)|[!?/][^>]*>?)", re.DOTALL
)
# An attribute or the tag's end. The pattern always matches, so nothing is ever scanned twice.
_IN_TAG = re.compile(
    r"""[\s/]*(?:>|\Z|([^\s/>][^\s/>=]*)(?:\s*=\s*(?:"([^"]*)"?|'([^']*)'?|([^\s>]*)))?)"""
)
_REFERENCE = re.compile(r"&(?:#\d{1,12};?|#[xX][\da-fA-F]{1,12};?|\w{1,32};)")
_OVERLONG_NUMBER = re.compile(r"&#\d{13,};?")  # `int` rejects very long numbers.


def parse(page: str) -> Iterator[Start | End | str]:
    """Every `Start` gets its `End`, in order. Character references are resolved."""
    elements = _OpenElements()
    for token in _tokens(page.replace("\r\n", "\n").replace("\r", "\n")):
        if isinstance(token, str):
            yield token
        elif isinstance(token, Start):
            yield from elements.start(token)
        elif token.tag == "br":
            yield from elements.start(Start("br", {}))
        else:
            yield from elements.end(token.tag)
    yield from elements.close_from(0)


def _tokens(page: str) -> Iterator[Start | End | str]:
    at = 0
    while found := _OPENING.search(page, at):
        if found.start() > at:
            yield _unescaped(page[at : found.start()])
        at = found.end()
        if not found[2]:
            continue
        start, at = _rest_of_tag(found[2].lower(), page, at)
        if found[1]:
            yield End(start.tag)
            continue
        yield start
        raw = None if start.self_closing else _RAW_TEXT_ENDS.get(start.tag)
        if raw and (end := raw.search(page, at)):
            yield _unescaped(page[at : end.start()])
            at = end.start()
    yield _unescaped(page[at:])


def _rest_of_tag(tag: str, page: str, at: int) -> tuple[Start, int]:
    attributes: dict[str, str] = {}
    while (found := _IN_TAG.match(page, at)) and found[1]:
        at = found.end()
        if len(attributes) < _MAX_ATTRIBUTES:
            value = found[2] or found[3] or found[4] or ""
            if "&" in value:  # `&copy=1` in an address is not a reference.
                value = _REFERENCE.sub(lambda each: html.unescape(each[0]), value)
            attributes.setdefault(found[1].lower(), value)
    assert found
    return Start(tag, attributes, found[0].endswith("/>")), found.end()


def _unescaped(text: str) -> str:
    return html.unescape(_OVERLONG_NUMBER.sub("\ufffd", text)) if "&" in text else text


class _OpenElements:
    """Each tag's depths are indexed, so that no token costs a walk up the stack."""

    def __init__(self) -> None:
        self._tags: list[str] = []
        self._depths: defaultdict[str, list[int]] = defaultdict(list)

    def start(self, start: Start) -> Iterator[Start | End]:
        if start.tag in BLOCKS:
            yield from self._close(("p",), within=("table", "button", "template"))
        if implied := _IMPLIED_ENDS.get(start.tag):
            yield from self._close(*implied)
        yield from self.close_from(_MAX_DEPTH)
        yield start
        if start.tag in _VOID or start.self_closing:
            yield End(start.tag)
        else:
            self._depths[start.tag].append(len(self._tags))
            self._tags.append(start.tag)

    def end(self, tag: str) -> Iterator[End]:
        tags = tuple(HEADINGS) if tag in HEADINGS else (tag,)
        return self._close(tags, within=("table", "template") if tag != "template" else ())

    def close_from(self, depth: int) -> Iterator[End]:
        while len(self._tags) > depth:
            tag = self._tags.pop()
            self._depths[tag].pop()
            if not self._depths[tag]:
                del self._depths[tag]
            yield End(tag)

    def _close(self, tags: tuple[str, ...], within: tuple[str, ...]) -> Iterator[End]:
        for tag in tags:
            depths = self._depths.get(tag)
            if depths and depths[-1] >= max(map(self._depth, within), default=0):
                yield from self.close_from(depths[-1])

    def _depth(self, tag: str) -> int:
        return self._depths[tag][-1] if tag in self._depths else -1
