"""A numbered page of runs, with the waits that are still open."""

from contextlib import suppress
from dataclasses import replace

from covey.journal.listing import RunPage, Selection
from covey.reports.feedback import runs_with_feedback
from covey.server import views
from covey.server.service import Service
from covey.types.errors import NotFound
from covey.types.values import Json

MAX_WAITS = 20


async def run_list(
    service: Service, selection: Selection, offset: int, limit: int, verdict: str | None = None
) -> Json:
    if verdict is None:
        page = await service.store.run_page(selection, offset, limit)
    else:  # A verdict is read from all of a run's events, so count no further than is needed.
        needed = offset + limit + 1
        found = await runs_with_feedback(service.store, replace(selection, limit=needed), verdict)
        page = RunPage.of(found, offset, limit, is_partial=len(found) == needed)
    runs = await views.summaries(service, page.runs)
    for run in runs:
        run["waits"] = await unanswered(service, run["waits"], limit=2)
    counts = {"total": page.counted, "is_partial": page.is_partial}
    return {"runs": runs, "offset": page.offset, "limit": limit} | counts


async def other_waits(service: Service, run: Json) -> list[Json]:
    """All but approvals. A failed or interrupted run has none: it waits only to be resumed."""
    if run["status"] not in ("running", "waiting"):
        return []
    return await unanswered(service, [each for each in run["waits"] if each["kind"] != "approval"])


async def unanswered(service: Service, waits: list[Json], limit: int = MAX_WAITS) -> list[Json]:
    """A run lists its waits as they were when it stopped, and a batch's rows go on without it."""
    found: list[Json] = []
    for wait in waits:
        with suppress(NotFound):  # Its run has been erased.
            if (row := await service.store.asked(wait["id"])).is_open and row.answer is None:
                found.append(wait)
        if len(found) == limit:
            break
    return found
