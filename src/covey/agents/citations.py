"""Checks that an answer cites only retrieved passages, and quotes them correctly."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

from covey.execution.context import Context, frame_of
from covey.types.passages import CITATIONS_NOTE, PASSAGE_ID, Passage, cited_in
from covey.types.values import Json, clip, plain, texts_in

_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
# What a model may take for a citation: [3], [^1], [doc-17] or [leave.md]. Not a[0], or a [link](x).
_CITATION = re.compile(
    r"(?<!\w)[\[【]\^?(?=[^\]】\s]{0,99}(?:\d|\.\w))([^\]】\s]{1,100})[\]】](?!\()"
)
_QUOTE = re.compile(r'(?<!\w)"([^"\n]+)"|[“„]([^“”\n]+)[”“]|«([^«»\n]+)»|「([^「」\n]+)」|^ *>(.+)')
_SENTENCE_END = re.compile(r"[.!?。]\s+(?![\s\[(])")
_OMISSION = re.compile(r"\.\.\.|…|\[[^\[\]]*\]")


async def check_citations(
    answer: Json, turn: int, ctx: Context, *, has_knowledge: bool, task: str
) -> None:
    """Raises `ValueError`, for the model to read. The verdict is recorded for a resume to use."""
    frame, name = frame_of(ctx), f"{CITATIONS_NOTE}{turn}"
    text = "\n".join(texts_in(answer))
    ids = {*PASSAGE_ID.findall(text)}
    if (verdict := (frame.state.notes or {}).get(name)) is None and (ids or has_knowledge):
        retrieved = frame.run.state.passages
        if missing := ids - retrieved.keys():
            earlier = await frame.run.journal_call(
                frame.run.services.earlier_passages(missing, ctx)
            )
            retrieved = retrieved | {each.id: each for each in earlier}
        if has_knowledge or retrieved:
            problem = next(_problems(text, retrieved, task, is_strict=has_knowledge), None)
            verdict = frame.note(name, problem or plain(cited_in(text, retrieved)))
    if isinstance(verdict, str):
        raise ValueError(verdict)


def _problems(
    text: str, retrieved: Mapping[str, Passage], task: str, *, is_strict: bool
) -> Iterator[str]:
    prose = _CODE.sub(" ", text)
    others = [e for e in _CITATION.finditer(prose) if is_strict and not PASSAGE_ID.search(e[0])]
    seen = [task, *(each.text for each in retrieved.values())]
    made_up = [id for id in PASSAGE_ID.findall(text) if id not in retrieved]
    made_up += (each[1] for each in others if not any(each[0] in known for known in seen))
    for id in made_up:
        yield (
            f"it cites [{id}], which is no passage that was retrieved in this conversation. Cite "
            "only the ids that the search gave you, each in square brackets"
        )
    for quote, ids in _quotes(text):
        cited = [retrieved[id] for id in ids]
        sources = [task, *(f"{each.source} {each.heading} {each.text}" for each in cited)]
        if not any(_is_quoted_from(quote, each) for each in sources):
            yield (
                f'the words "{clip(quote, 200)}" are not in [{ids[0]}]. Quote a passage exactly '
                "and cite that passage, or write without quotation marks"
            )


def _quotes(text: str) -> Iterator[tuple[str, Sequence[str]]]:
    """Each quotation that goes with a citation, and the ids of the passages that it may be from."""
    paragraphs = re.split(r"\n\s*\n", re.sub(r"(?s)```.*?```", "", text))
    for place, paragraph in enumerate(paragraphs):
        nearby = PASSAGE_ID.findall(paragraph)
        if not nearby and paragraph.lstrip().startswith(">"):
            nearby = PASSAGE_ID.findall(" ".join(paragraphs[max(place - 1, 0) : place + 2]))
        for line in paragraph.splitlines() if nearby else ():
            for found in _QUOTE.finditer(_CODE.sub(lambda code: code[0].replace('"', "'"), line)):
                sentence = _SENTENCE_END.split(line[found.end() :], maxsplit=1)[0]
                ids = PASSAGE_ID.findall(sentence) or PASSAGE_ID.findall(line) or nearby
                yield PASSAGE_ID.sub("", found[found.lastindex or 0]).strip(), ids


def _is_quoted_from(quote: str, source: str) -> bool:
    """Case, spacing and punctuation may differ. An ellipsis or brackets leave words out."""
    words, at = _words(source), 0
    for part in filter(str.strip, map(_words, _OMISSION.split(quote))):
        if (at := words.find(part, at)) < 0:
            return False
        at += len(part) - 1
    return True


def _words(text: str) -> str:
    """With a space around each word, so that 5 is not found in 25."""
    from covey.state.memory.words import words_in

    folded = unicodedata.normalize("NFKC", text)
    spaced = re.sub(
        r"(?<=[^\x00-\u0dff])|(?=[^\x00-\u0dff])", " ", folded
    )  # Scripts without spaces.
    return f" {' '.join(words_in(spaced))} "
