"""Routes for a run's feedback, which is recorded under the name of the token that gave it."""

from typing import Any

from fastapi import APIRouter

from covey.server import user_views, views
from covey.server.api import shapes
from covey.server.api.bodies import ExactRoute
from covey.server.api.runs import user_response
from covey.server.depends import CanGiveFeedback, CanView, ServiceDep

router = APIRouter(prefix="/runs", tags=["feedback"], route_class=ExactRoute)


@router.post("/{run}/feedback", response_model=shapes.Feedback)
async def give_feedback(
    run: str, body: shapes.GiveFeedback, caller: CanGiveFeedback, service: ServiceDep
) -> Any:
    """Replaces the caller's earlier feedback on the run. Takes the role `run` or `approve`."""
    given = await service.give_feedback(caller, run, body.good, body.note, body.expected)
    return (
        given.to_json() if caller.user is None else user_response(user_views.shown_feedback(given))
    )


@router.get("/{run}/feedback", response_model=shapes.RunFeedback)
async def list_feedback(run: str, caller: CanView, service: ServiceDep) -> Any:
    """Oldest first, with what approvers corrected or rejected."""
    if caller.user is not None:
        return user_response(await user_views.feedback(service, caller, run))
    return await views.feedback(service, run)
