"""A trace, as the page shows it and the API returns it."""

from covey.reports.trace import Trace
from covey.server.service import Service
from covey.types.errors import Taken
from covey.types.values import Json, digest


def view(found: Trace) -> Json:
    runs = [each.to_json() | {"title": each.title} for each in found.runs]
    return found.to_json() | {"runs": runs, "digest": _digest(found)}


async def planned(service: Service, found: Trace) -> Json:
    return view(found) | {"plan": await service.runtime.undo_trace(found, dry_run=True)}


def require_unchanged(found: Trace, seen: str | None) -> None:
    """An undo must take back nothing that its caller has not seen."""
    if seen not in (None, _digest(found)):
        raise Taken("the trace has changed since you saw it. Trace the source again first.")


def _digest(found: Trace) -> str:
    """Made of steps' keys only, since a user or a memory's key may hold a secret."""
    effects = [[each.run, each.step] for each in found.effects]
    return digest([effects, sorted(each.writer for each in found.memories)], 16)
