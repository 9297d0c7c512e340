"""Lists the turns of a conversation, each of which is a run."""

from dataclasses import dataclass
from typing import Any

from covey.execution.run_state import RunState
from covey.execution.screening import shown_task
from covey.journal.listing import RunInfo, Selection
from covey.journal.store import Store
from covey.types import events as ev
from covey.types.errors import Failure
from covey.types.outcome import Status
from covey.types.passages import Passage
from covey.types.values import Json


@dataclass(frozen=True, slots=True)
class Turn:
    run: str
    agent: str
    prompt: str
    input: Json
    status: Status
    result: Any
    error: Failure | None
    started_at: float
    citations: list[Passage]
    files: list[str]
    """The names of the attached files."""


async def runs_of(store: Store, session: str, user: str | None) -> list[RunInfo]:
    """Oldest first. The same session name under another user is another conversation."""
    found = await store.runs(Selection(session=session, user=user))
    return [info for info in reversed(found) if user is not None or info.user is None]


async def turns(store: Store, session: str, user: str | None) -> list[Turn]:
    found = []
    for info in await runs_of(store, session, user):
        if (ends := await store.ends(info.run)) is None:  # Erased just now.
            continue
        started, last = ends
        if isinstance(last, ev.RunEnded):
            outcome, task = last.outcome, started.task if last.task is None else last.task
        else:
            outcome, task = None, shown_task(RunState(await store.events(info.run)))
        found.append(
            Turn(
                info.run,
                info.agent,
                task.get("prompt", ""),
                task.get("input"),
                info.status,
                outcome.result if outcome else None,
                outcome.error if outcome else None,
                info.started_at,
                outcome.citations if outcome else [],
                [each["name"] for each in started.task.get("files", ())],
            )
        )
    return found
