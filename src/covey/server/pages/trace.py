"""The page that traces a source, and undoes what derives from it."""

from fastapi import APIRouter, Request, Response

from covey.execution.undo import UNDO_SUFFIX
from covey.journal.listing import Selection
from covey.runtime.undo.plan import UNDO_AGENT
from covey.server import traces
from covey.server.depends import ServiceDep
from covey.server.pages.rendering import render
from covey.server.service import Service
from covey.types.errors import ConfigError
from covey.types.outcome import UNFINISHED
from covey.types.values import Json

router = APIRouter()

ROWS = 200


@router.get("/trace")
async def trace_page(request: Request, service: ServiceDep, source: str = "") -> Response:
    shown, problem = None, None
    if source.strip():
        try:
            shown = await _shown(service, source)
        except ConfigError as error:  # Such as an unknown step. The box stays, to correct it in.
            problem = str(error)
    return await render(request, "trace.html", source=source, found=shown, problem=problem)


async def _shown(service: Service, source: str) -> Json:
    found = await traces.planned(service, await service.runtime.trace(source))
    parts, plan = ("runs", "effects", "memories", "plan"), found["plan"]
    return {part: found[part][:ROWS] for part in parts} | {
        "totals": {part: len(found[part]) for part in parts},
        "digest": found["digest"],
        "to_undo": sum(each["status"] in ("planned", "in_doubt") for each in plan),
        "to_cancel": [*dict.fromkeys(each["run"] for each in plan if each["ends_run"])],
        "undos": await _unfinished_undos(service, {each["run"] for each in found["runs"]}),
    }


async def _unfinished_undos(service: Service, runs: set[str]) -> list[Json]:
    """The undos of `runs` that failed or wait. An undo's id begins with `RUN` or `RUN:NUMBER`."""
    undos = await service.store.runs(Selection(statuses=[*UNFINISHED, "failed"], agent=UNDO_AGENT))
    ids = ((each, each.run.removesuffix(UNDO_SUFFIX)) for each in undos)
    return [each.to_json() for each, id in ids if runs & {id, id.rpartition(":")[0]}]
