"""Routes that list and undo what derives from a source."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from covey.server import traces
from covey.server.api import shapes
from covey.server.api.bodies import ExactRoute
from covey.server.depends import CanRun, ServiceDep

router = APIRouter(prefix="/trace", tags=["trace"], route_class=ExactRoute)

Source = Annotated[str, Query(description="An address, a host, a file, a tool or RUN/STEP.")]


@router.get("", response_model=shapes.Trace)
async def get_trace(source: Source, service: ServiceDep) -> Any:
    """The runs, effects and memories that derive from `source`, oldest first."""
    return traces.view(await service.runtime.trace(source))


@router.get("/undo", response_model=shapes.TracePlan)
async def plan_trace_undo(source: Source, service: ServiceDep) -> Any:
    """The trace, with the `plan` for each effect."""
    return await traces.planned(service, await service.runtime.trace(source))


@router.post("/undo", response_model=shapes.TraceUndone)
async def undo_trace(body: shapes.UndoTrace, caller: CanRun, service: ServiceDep) -> Any:
    """Removes the memories and undoes the effects. Answers once each undo has ended or waits."""
    found = await service.runtime.trace(body.source)
    traces.require_unchanged(found, body.digest)
    undos = [each.to_json() for each in await service.undo_trace(caller, found)]
    return await traces.planned(service, found) | {"undos": undos}
