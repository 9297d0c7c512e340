"""Pending approvals. An answer is recorded under the name of the token that gave it."""

from typing import Any

from fastapi import APIRouter

from covey.server import views
from covey.server.api import shapes
from covey.server.api.bodies import ExactRoute
from covey.server.api.runs import Wait, after_waiting
from covey.server.depends import CanApprove, Limit, Offset, ServiceDep
from covey.types.outcome import Answer

router = APIRouter(prefix="/approvals", tags=["approvals"], route_class=ExactRoute)


@router.get("", response_model=shapes.Approvals)
async def list_approvals(
    service: ServiceDep, run: str | None = None, offset: Offset = 0, limit: Limit = 100
) -> Any:
    """The approvals that wait for an answer, oldest first."""
    return await views.approvals(service, run, offset, limit)


@router.post("/{id}/approve", response_model=shapes.Run, status_code=202)
async def approve(
    id: str, caller: CanApprove, service: ServiceDep, wait: Wait, body: shapes.Consent | None = None
) -> Any:
    """The same answer again changes nothing, and a different answer gets 409."""
    answer = Answer(True, **dict(body or shapes.Consent()))
    return await after_waiting(service, await service.answer(caller, id, answer), wait)


@router.post("/{id}/reject", response_model=shapes.Run, status_code=202)
async def reject(
    id: str,
    caller: CanApprove,
    service: ServiceDep,
    wait: Wait,
    body: shapes.Rejection | None = None,
) -> Any:
    answer = Answer(False, **dict(body or shapes.Rejection()))
    return await after_waiting(service, await service.answer(caller, id, answer), wait)
