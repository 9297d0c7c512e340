"""Checks that an answer cites only retrieved passages, and quotes them correctly."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from covey.execution.context import Context
from covey.execution.frame import Frame
from covey.execution.screening import shown_citations
from covey.types.outcome import Outcome
from covey.types.passages import CITATIONS_NOTE, ID_PREFIX, PASSAGE_ID, Passage, cited_in, ids_in
from covey.types.task import Task
from covey.types.values import Json, clip, plain, texts_in

_LIKE_AN_ID = re.compile(rf"(?<![a-z/-]){ID_PREFIX}[0-9a-z]+-\d+|(?<=\[){ID_PREFIX}[\w-]+(?=\])")
_NUMBER = r"(?:(?:source|ref|reference|doc|document|passage)s?[ :#]{0,2})?[1-9]\d?"
# [3], [^1], [1, 2], [Source 1], [leave.md] or [Handbook, p. 4]. Not b[1], [2025] or a [link](x).
_MARK = re.compile(
    rf"(?<!\b[a-z])[\[【]\^?(?:(?P<numbers>{_NUMBER}(?: ?[,;-] ?{_NUMBER})*)"
    r"|[^\[\]【】\n]{1,100}(?:\.(?:md|txt|pdf|docx|html|rst|csv)|\bp(?:age|\.) ?\d+)"
    r"|[\d:]+†[^\]】\n]{0,100})[\]】](?!\()",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(rf"^[-* ]*\[\^?(\d+)\].*?(?:({PASSAGE_ID.pattern})|https?://)", re.MULTILINE)


class CitationCheck:
    """For one call of a model agent."""

    def __init__(self, frame: Frame, task: Task, *, has_knowledge: bool) -> None:
        self._frame, self._task, self._has_knowledge = frame, task, has_knowledge
        has_collections = frame.run.services.knowledge.has_collections
        self._given_ids = ids_in(task.as_input()) if has_collections and not has_knowledge else []
        self._may_refuse = has_knowledge or bool(self._given_ids)

    def before_turn(self) -> None:
        """An answer that may be refused is streamed only once it has passed, as for a hook."""
        self._may_refuse |= bool(self._frame.run.state.passages)
        if self._may_refuse:
            self._frame.screened_by = self._frame

    async def check(self, answer: Json, turn: int) -> None:
        """Raises `ValueError`, for the model to read. The verdict is recorded for a resume."""
        frame, name = self._frame, f"{CITATIONS_NOTE}{turn}"
        if (verdict := (frame.state.notes or {}).get(name)) is None and self._may_refuse:
            retrieved = await _retrieved(ids_in(answer), frame)
            # Without any passage, what looks like an id may be something else.
            if self._has_knowledge or retrieved or await _retrieved(self._given_ids, frame):
                problem = next(self._problems(answer, retrieved), None)
                verdict = frame.note(name, problem or plain(cited_in(answer, retrieved)))
        if isinstance(verdict, str):
            raise ValueError(verdict)

    def _problems(self, answer: Json, retrieved: Mapping[str, Passage]) -> Iterator[str]:
        from covey.agents import quotations

        task = self._task
        said = [each.text for each in task.history if each.role == "user"]
        asked = "\n".join(texts_in([task.prompt, task.input, said]))
        shown = [f"[{each.source}] {each.text}" for each in retrieved.values()]
        seen = "\n".join(texts_in([asked, dict(task.context), shown]))
        texts = [_with_footnotes_resolved(each) for each in texts_in(answer, keys=True)]
        marks = _LIKE_AN_ID.findall(text := "\n".join(texts))
        if self._has_knowledge:
            marks += (each[0] for each in _MARK.finditer(quotations.without_code(text)))
        made_up = [id for id in ids_in(answer) if id not in retrieved]
        made_up += (each for each in marks if each not in retrieved and each not in seen)
        for mark in made_up:
            yield (
                f"it cites [{mark.strip('[]')}], which is no passage that was retrieved in this "
                "conversation. Cite only the ids that the search gave you, each in square brackets"
            )
        for quotation in quotations.with_citations(texts):
            if not quotation.is_honest([retrieved[id] for id in quotation.ids], asked):
                yield (
                    f'the words "{clip(quotation.words, 200)}" are not in [{quotation.ids[0]}]. '
                    "Quote a passage exactly and cite it, or write without quotation marks"
                )


async def with_earlier_citations(outcome: Outcome, top: Frame) -> Outcome:
    """A run's result may cite what an earlier turn retrieved, with no model to check it."""
    if outcome.status != "completed" or not top.run.services.knowledge.has_collections:
        return outcome
    retrieved = await _retrieved(ids_in(outcome.result), top)
    return replace(outcome, citations=shown_citations(top.state, outcome.result, retrieved))


async def _retrieved(ids: Collection[str], frame: Frame) -> Mapping[str, Passage]:
    """The run's passages, and those among `ids` that earlier turns have retrieved."""
    run = frame.run
    if not (missing := ids - run.state.passages.keys()):
        return run.state.passages
    earlier = await run.journal_call(run.services.earlier_passages(missing, Context(frame)))
    return run.state.passages | {each.id: each for each in earlier}


def _with_footnotes_resolved(text: str) -> str:
    """A mark such as [1] stands for the id on its footnote's line. A web address needs no check."""
    footnotes = dict(_FOOTNOTE.findall(text))

    def resolved(mark: re.Match[str]) -> str:
        numbers = re.findall(r"\d+", mark["numbers"] or "")
        if not numbers or numbers - footnotes.keys():
            return mark[0]
        return f"[{', '.join(footnotes[each] for each in numbers)}]"

    return _MARK.sub(resolved, text)
