"""What an end user sees. Each field is picked by name, so one that is added later stays hidden."""

import contextlib
import time
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace

from covey.journal.listing import RunInfo, Selection
from covey.reports.feedback import feedback_on, verdict_of
from covey.runtime.feed import KEEP_ALIVE_SECONDS, TextSoFar
from covey.server import views
from covey.server.access import Caller
from covey.server.problems import Refused
from covey.server.screening import screens_answers
from covey.server.service import Service
from covey.types import events as ev
from covey.types.errors import Failure
from covey.types.feedback import Feedback
from covey.types.outcome import iso
from covey.types.values import Json, digest

_SUMMARY = ("run", "agent", "status", "title", "session", "started_at", "updated_at")
_TURN = ("run", "agent", "prompt", "input", "files", "started_at")
_WAIT = ("kind", "until", "question", "options", "schema", "problem")
_CITATION = ("id", "source", "location", "heading", "page", "lines")
_FEEDBACK = ("verdict", "note", "expected", "at")
_FAILURES = {
    "budget": "A usage limit has been reached.",
    "rejected": "The request was declined.",
    "cancelled": "The request was cancelled.",
    "error": "Something went wrong.",
}


async def run(service: Service, id: str) -> Json:
    full = await views.run(service, id)
    shown = _picked(full, (*_SUMMARY, "prompt", "input", "files", "last_event"))
    return shown | _outcome(service, full)


async def runs(service: Service, caller: Caller, selection: Selection, limit: int) -> Json:
    if selection.labels or selection.parent is not None or selection.search is not None:
        raise Refused(403, "role", "a user's token cannot select by label, parent or search")
    if selection.before is not None:
        await service.require_own(caller, selection.before)
    selection = replace(selection, user=caller.acting_for(selection.user), limit=limit + 1)
    found: list[RunInfo] = []
    while len(found) <= limit and (page := await service.store.runs(selection)):
        found += filter(caller.may_see, page)
        selection = replace(selection, before=page[-1].run)
    listed = [
        _picked(each, _SUMMARY) | {"waits": shown_waits(each["waits"])}
        for each in await views.summaries(service, found[:limit])
    ]
    return {"runs": listed, "next": found[limit - 1].run if found[limit:] else None}


async def feedback(service: Service, caller: Caller, run: str) -> Json:
    """Only the caller's own. Without the run's events, nothing of its approvers is read."""
    await service.require_own(caller, run)
    own = [each for each in await feedback_on(service.store, run, ()) if each.by == caller.name]
    return {"feedback": [*map(shown_feedback, own)], "verdict": verdict_of(own)}


def shown_feedback(given: Feedback) -> Json:
    return _picked(given.to_json(), _FEEDBACK)


async def conversation(
    service: Service, caller: Caller, session: str, user: str | None
) -> list[Json]:
    turns = await views.conversation(service, session, caller.acting_for(user))
    return [
        _picked(turn, _TURN) | _ending(service, turn)
        for turn in turns
        if caller.may_use(turn["agent"])
    ]


async def agents(service: Service, caller: Caller) -> list[Json]:
    return [
        _picked(each, ("name", "description", "input_schema", "output_schema"))
        for each in await views.agents(service)
        if caller.may_use(each["name"]) and not each["name"].endswith(":*")
    ]


async def events(
    service: Service, source: AsyncGenerator[ev.Event | None, None]
) -> AsyncGenerator[Json, None]:
    """The events of `source` that are fit for its user. None is a keep-alive."""
    speaking: set[str] = set()
    sent_at = time.monotonic()
    async with contextlib.aclosing(source):
        async for event in source:
            if event and (fields := _fields(service, event, speaking)) is not None:
                about = {"type": type(event).__name__, "run": event.run, "seq": event.seq}
                yield about | {"at": event.at} | fields
            elif event is None or time.monotonic() - sent_at > KEEP_ALIVE_SECONDS:
                yield None
            else:
                continue
            sent_at = time.monotonic()


def _fields(service: Service, event: ev.Event, speaking: set[str]) -> Json:
    """None for an event that users do not get. `speaking` holds the steps that have sent text."""
    match event:
        case ev.TextDelta(for_user=True) | TextSoFar(for_user=True):
            speaking.add(event.step)
            return {"step": digest(event.step, 6), "text": event.text}
        case ev.StepRetried() | ev.StepFailed() | ev.StepCancelled() if event.step in speaking:
            speaking.remove(event.step)
            return {"step": digest(event.step, 6)}
        case ev.WaitStarted() if event.wait.question:
            return {"wait": _picked(event.wait.to_json(), _WAIT)}
        case ev.ApprovalAsked():
            return {"wait": {"kind": "approval", "until": iso(event.approval.expires_at)}}
        case ev.RunStarted() | ev.RunResumed():
            return {}
        case ev.RunEnded():
            return {"outcome": _outcome(service, event.outcome.to_json())}
    return None


def _outcome(service: Service, full: Json) -> Json:
    waits = {"waits": shown_waits(full["waits"])}
    return _ending(service, full) | waits | _picked(full, ["next_turn"])


def failure(kind: str) -> Failure:
    """A failure's own message and kind may describe the project."""
    kind = kind if kind in _FAILURES else "error"
    return Failure(kind, _FAILURES[kind])


def _ending(service: Service, full: Json) -> Json:
    """Unless a run has completed, its result is partial work, or an answer that was refused."""
    error = None
    if full["error"]:
        shown = failure(full["error"]["kind"])
        error = {"kind": shown.kind, "message": shown.message}
    is_completed = full["status"] == "completed"
    result = full["result"] if is_completed else None
    ending = {"status": full["status"], "result": result, "error": error}
    if is_completed and (cited := full.get("citations")):
        ending["citations"] = shown_citations(cited, with_text=not screens_answers(service))
    return ending


def shown_citations(citations: Iterable[Json], *, with_text: bool) -> list[Json]:
    """A passage's text could reveal what a hook has taken out of the answer."""
    return [
        _picked(each, _CITATION) | {"text": each["text"] if with_text else None}
        for each in citations
    ]


def shown_waits(waits: Iterable[Json]) -> list[Json]:
    return [_picked(wait, _WAIT) for wait in waits]


def _picked(full: Json, keys: Iterable[str]) -> Json:
    return {key: full[key] for key in keys if key in full}
