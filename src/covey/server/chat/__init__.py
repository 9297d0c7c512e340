"""Chat front ends. Each protocol hands a request to a `Thread`, and encodes the `reply`."""

from fastapi import APIRouter, Request, Response

from covey.server.chat import ai_sdk, completions
from covey.server.depends import CanRun, ServiceDep

router = APIRouter(include_in_schema=False)
router.include_router(completions.router)
router.include_router(ai_sdk.router)


@router.post("/ag-ui/{agent:path}")
async def run_ag_ui(agent: str, request: Request, caller: CanRun, service: ServiceDep) -> Response:
    from covey.server.chat import ag_ui  # Its library takes a while to import.

    return await ag_ui.respond(service, caller, agent, await request.body())
