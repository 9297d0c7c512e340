"""Finds the quotations in an answer that go with a citation, and compares them with passages."""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex

from covey.types.passages import PASSAGE_ID, Passage

_ID = PASSAGE_ID.pattern
_CODE = re.compile(r'```.*?```|`[^`\n]*`|\{\s*"[^"\n]*"\s*:.*\}|\A\s*\[\s*".*"\s*\]\s*\Z', re.S)
_LINK_TARGET = re.compile(rf"(?<=\])\((?![^()]*{_ID})[^()\s]*(?: \"[^\"]*\")?\)")
_TAG = re.compile(r"</?[a-z][^<>]*>")

_QUOTED = re.compile(
    r'(?<![a-zA-Z0-9=])"(?=\S)[^"]+"|[“„][^“”]+[”“]|«[^«»]+»|「[^「」]+」|『[^『』]+』'
    r"|(?<![a-zA-Z0-9=])[‘'](?!\s|\d\ds)(?:[^‘’']|\b[’']\b)+[’'](?![a-zA-Z])|\x02[^\x03]+\x03"
)
"""The last form is a line of a block quote, as `_as_quotations` writes it."""
_BLOCK_QUOTE = re.compile(r"(?:^[-* \t]*>.*\n{0,2})+", re.MULTILINE)
# A line such as "**Note:** …", "[!TIP]" or "— Handbook", and the end of a line from "(Source:" on.
_NOT_QUOTED = re.compile(r"[^\w\"“]*(?:\w+(?: \w+)?\**:|\[!)|[*_]*(?:[—–]|--)")
_ATTRIBUTION = re.compile(rf"(?:(?:[—–(]|--|^- |\b\w+:)[^—–()]{{0,60}}?|\[)?{_ID}")
# A line that only names the sources of the text above it.
_SOURCES = (
    rf"\W{{0,9}}(?:\w+:\W*{_ID}"
    rf"|(?:[—–]|[Ss]ources?\b|[-*] \[).{{0,60}}?{_ID}"
    rf"|{_ID}\W*?(?:$|{_ID}))"
)
_JOINED_LINES = re.compile(rf"(?<=:)[ *]*\n+|\n+(?={_SOURCES})", re.MULTILINE)
_PARAGRAPH_END = re.compile(r"\n\n|\n(?= *(?:[-*+|]|\d+\.) )")

# These three read a paragraph in which each quotation is `\0`.
_SENTENCE_END = re.compile(rf"[.!?](?:\W*{_ID})+\W+(?=[A-Z])|[.!?][*_)]*\s|[。！？\n]")
_TWO_WORDS = r"[^\w.!?。]*(?:\w+[^\w.!?。]+){0,2}"
_CITED_JUST_AFTER = re.compile(rf"(?:{_TWO_WORDS}|\W*(?:\w+:\W*)?){_ID}")
_CITED_JUST_BEFORE = re.compile(rf"{_ID}\b{_TWO_WORDS}\Z")

_OMISSION = re.compile(r"\.\.\.|…|\[sic\]|(?<=\w)\[\w{1,3}\]")
_NEGATIONS = {
    *("not", "no", "never", "cannot", "none", "nobody", "nothing", "neither", "nor", "non"),
    *("without", "unless", "except"),
}
# A whole number, a sign of a currency, a word, or one character of a script without spaces.
_WORD = regex.compile(r"(?V1)\d+(?:[.,]\d+)*|[\p{Sc}%]|[[\p{L}\p{M}]&&[\x00-\u0dff]]+|[\p{L}\p{M}]")


@dataclass(frozen=True, slots=True)
class Quotation:
    words: str
    ids: Sequence[str]
    """The passages that its paragraph cites."""
    is_attributed: bool
    """At most two words are between it and a citation."""

    def is_honest(self, cited: Sequence[Passage], asked: str) -> bool:
        """Quotation marks are also for terms, and for the user's words, which are `asked`."""
        words = _words(self.words)
        is_term = len(words) <= (1 if self.is_attributed else 2) and all(map(str.isalpha, words))
        sources = [spelling for each in cited for spelling in _spellings(each)]
        sources += [asked] * (not self.is_attributed)
        return is_term or any(_is_quoted_from(self.words, each) for each in sources)


def without_code(text: str) -> str:
    """Only the ids remain of code and JSON."""
    return _CODE.sub(lambda code: " ".join(PASSAGE_ID.findall(code[0])) or "…", text)


def with_citations(texts: Sequence[str]) -> Iterator[Quotation]:
    """The quotations with a citation before them in their sentence, or after in their paragraph.

    `texts` are an answer's strings. One that is only an id, as in a typed answer, is for them all.
    """
    listed = " ".join(each for each in texts if PASSAGE_ID.fullmatch(each.strip("[] ")))
    for text in texts:
        for paragraph in _paragraphs(text):
            yield from _in_paragraph(f"{paragraph} {listed}")


def _paragraphs(text: str) -> list[str]:
    """Each has the line that introduces it with a colon, and the line that names its sources."""
    # Inline code may be a part of a quotation, but its own quotation marks start none.
    text = _CODE.sub(lambda code: re.sub(r"[\"'>]", " ", code[0]), text.replace("\0", " "))
    text = re.sub(r"\n\s*\n", "\n\n", _LINK_TARGET.sub("", text))
    return _PARAGRAPH_END.split(_JOINED_LINES.sub(" ", _BLOCK_QUOTE.sub(_as_quotations, text)))


def _as_quotations(block: re.Match[str]) -> str:
    """A block quote as one sentence, in which each quoted line is a quotation."""
    parts, is_quoted = [], True
    for line in (each.partition(">")[2].strip("> ") for each in block[0].splitlines()):
        is_quoted = not line or (is_quoted and not _NOT_QUOTED.match(line))
        end = found.start() if (found := _ATTRIBUTION.search(line)) else len(line)
        if is_quoted and (words := line[:end].rstrip(" .!?。")) and not _QUOTED.match(line):
            line = f"\x02{words}\x03{line[end:]}"
        parts.append(line)
    return " ".join(parts) + "\n\n"


def _in_paragraph(paragraph: str) -> Iterator[Quotation]:
    def masked(text: str) -> str:
        """A full stop inside the closing mark ends the sentence."""
        return _QUOTED.sub(lambda each: "\0" + "." * (each[0][-2] in ".!?"), text)

    ids = PASSAGE_ID.findall(paragraph)
    for found in _QUOTED.finditer(paragraph) if ids else ():
        before = _SENTENCE_END.split(masked(paragraph[: found.start()]))[-1]
        after = "".join(PASSAGE_ID.findall(found[0])[:1]) or masked(paragraph[found.start() :])
        if PASSAGE_ID.search(f"{before} {after}"):
            is_attributed = _CITED_JUST_BEFORE.search(before) or _CITED_JUST_AFTER.match(after)
            yield Quotation(PASSAGE_ID.sub("", found[0][1:-1]).strip(), ids, bool(is_attributed))


def _spellings(passage: Passage) -> Iterator[str]:
    """The passage as it is written, and as a reader sees it."""
    yield (text := f"{passage.source} {passage.heading} {passage.text}")
    yield _TAG.sub(" ", _LINK_TARGET.sub("", text))
    if passage.source.lower().endswith(".csv"):
        yield text.replace(",", " ")


def _is_quoted_from(quote: str, source: str) -> bool:
    """Case, spacing and punctuation may differ, but no number. An ellipsis hides no negation."""
    words = _words(source)
    quote = re.sub(r"\[(\w)\](?=\w)", r"\1", quote)  # As in "[n]ew parents".
    starts = {*range(len(words) + 1)}
    for part in filter(None, map(_words, _OMISSION.split(quote))):
        starts = {n + len(part) for n in starts if words[n : n + len(part)] == part}
        for n, word in enumerate(words):
            if n in starts and word not in _NEGATIONS:
                starts.add(n + 1)
    return bool(starts)


def _words(text: str) -> list[str]:
    folded = unicodedata.normalize("NFKC", html.unescape(text)).casefold()
    return _WORD.findall(re.sub(r"n['’]t\b", " not", folded))
