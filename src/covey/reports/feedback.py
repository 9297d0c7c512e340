"""A run's feedback: what people gave, and what its approvers corrected or rejected."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from covey.journal import feedback as stored
from covey.journal.listing import RunInfo, Selection
from covey.journal.store import Store
from covey.types import events as ev
from covey.types.errors import ConfigError, unknown
from covey.types.feedback import END_USER, Feedback, Verdict
from covey.types.outcome import Approval

ANY = "any"


async def feedback_on(store: Store, run: str, events: Iterable[ev.Event]) -> list[Feedback]:
    """Oldest first, and masked."""
    given = await store.read(partial(stored.masked, run=run))
    return sorted([*_from_approvers(events), *given], key=lambda each: each.at)


def verdict_of(feedback: Sequence[Feedback]) -> Verdict | None:
    return ranked(feedback)[-1].verdict if feedback else None


def ranked(feedback: Sequence[Feedback]) -> list[Feedback]:
    """By rising priority: end users' opinions, approvers' objections, staff's opinions."""
    return sorted(feedback, key=lambda e: (not (e.by or "").startswith(END_USER), e.step is None))


async def runs_with_feedback(store: Store, chosen: Selection, verdict: str) -> list[RunInfo]:
    """Newest first. `verdict` may be `ANY`."""
    if verdict not in (verdicts := (*get_args(Verdict), ANY)):
        raise ConfigError(unknown("feedback", str(verdict), verdicts))
    ids = await store.read(stored.candidates) if store.exists else set()
    ids = ids if chosen.ids is None else ids.intersection(chosen.ids)
    found: list[RunInfo] = []
    for info in await store.runs(replace(chosen, ids=[*ids], limit=None)):
        if len(found) == chosen.limit:
            break
        actual = verdict_of(await feedback_on(store, info.run, await store.events(info.run)))
        if actual and verdict in (actual, ANY):
            found.append(info)
    return found


def _from_approvers(events: Iterable[ev.Event]) -> Iterator[Feedback]:
    asked: dict[str, Approval] = {}
    for event in events:
        if isinstance(event, ev.RunStarted) and event.terms.trial:  # A script has answered.
            return
        if isinstance(event, ev.ApprovalAsked):
            asked[event.approval.id] = event.approval
        elif isinstance(event, ev.ApprovalAnswered) and (approval := asked.get(event.id)):
            answer = event.answer
            objects = not answer.approved or answer.arguments not in (None, approval.data)
            # A no to "run it again?" says that the call had worked.
            if objects and not answer.expired and approval.kind != "unknown_outcome":
                verb = "Corrected" if answer.approved else "Rejected"
                what = f"{verb}: {approval.tool or approval.question}"
                note = f"{what}. {answer.note}" if answer.note else what
                yield Feedback("bad", note, None, answer.by, event.at, event.step)
