"""Renders untrusted text as HTML. No other part of the UI turns a value into markup."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from urllib.parse import quote

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from markupsafe import Markup, escape

from covey.types.passages import PASSAGE_ID
from covey.types.values import Json

# Characters that are invisible or that reorder text. Tab and newline are allowed.
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f"
    r"\u200b-\u200f\u2028-\u202e\u2060-\u206f\u3164\ud800-\udfff\ufe00-\ufe0f\ufeff\uffa0"
    r"\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+"?)(:?)|(true|false|null|-?\d[\d.eE+-]*)')
# In rendered HTML, every `<` and `>` that is not part of a tag has been escaped.
_TAG_OR_ID = re.compile(rf"<a .*?</a>|<[^>]*>|({PASSAGE_ID.pattern})", re.DOTALL)
_LINKED = ("http://", "https://", "mailto:")


def visible(text: object) -> Markup:
    """Escaped, and with each character that could hide or disguise something spelled out."""
    return Markup(
        _INVISIBLE.sub(lambda found: f"<mark>U+{ord(found[0]):04X}</mark>", str(escape(text)))
    )


def pretty(value: Json) -> str:
    """JSON in which every character can be seen."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return _INVISIBLE.sub(lambda found: json.dumps(found[0])[1:-1], text)


def highlight(text: str) -> Markup:
    """Highlight `text`, which is JSON and may be truncated."""
    parts: list[str] = []
    done = 0
    for found in _JSON_TOKEN.finditer(text):
        kind = "literal" if found[3] else "key" if found[2] else "string"
        parts += [text[done : found.start()], Markup('<b class="{}">{}</b>').format(kind, found[0])]
        done = found.end()
    return Markup().join([*parts, text[done:]])


def markdown(text: str, *, is_untrusted: bool = False) -> Markup:
    """A link in untrusted text could carry data out with one click, so it is shown as text."""
    return Markup(_parser().render(text, {"is_untrusted": is_untrusted}))


def link_citations(html: Markup, citations: Iterable[Json], run: str) -> Markup:
    """Link each cited id to the element `RUN-ID`. Tags, and other links, stay as they are."""
    ids = {each["id"] for each in citations}

    def link(found: re.Match[str]) -> str:
        if found[1] not in ids:
            return found[0]
        return Markup('<a href="#{0}-{1}">{1}</a>').format(quote(run), found[1])

    return Markup(_TAG_OR_ID.sub(link, str(escape(html))))


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802
        return url.lower().startswith(_LINKED)


@cache
def _parser() -> MarkdownIt:
    parser = _Parser("commonmark", {"html": False, "breaks": True})
    parser.enable(["table", "strikethrough"]).disable("image")
    parser.core.ruler.push("confine", _confine)
    return parser


def _confine(state: StateCore) -> None:
    for block in state.tokens:
        if style := block.attrs.pop("style", None):  # The content security policy allows none.
            block.attrs["class"] = str(style).removeprefix("text-align:")
        if block.children and state.env["is_untrusted"]:
            block.children = [*_without_links(block.children)]
        for token in block.children or ():
            if token.type == "link_open":
                # A link's text can claim any address, so the tooltip shows the real one.
                address = token.attrs.setdefault("href", "")
                token.attrs |= {"title": address, "rel": "noreferrer", "target": "_blank"}


def _without_links(tokens: Iterable[Token]) -> Iterator[Token]:
    """Each link becomes its text and then its address, or only the address if they are the same."""
    open_links: list[Token] = []
    for token in tokens:
        if token.type == "link_open":
            open_links.append(token)
        elif token.type == "link_close":
            link = open_links.pop()
            # With `dir`, a bidirectional character in the text cannot reverse the address.
            address = Token(
                "code_inline", "code", 0, {"dir": "ltr"}, content=str(link.attrs["href"])
            )
            before, after = (Token("text", "", 0, content=each) for each in (" (", ")"))
            yield from [address] if link.markup == "autolink" else [before, address, after]
        elif not (open_links and open_links[-1].markup == "autolink"):
            yield token
