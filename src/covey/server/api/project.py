"""Routes for the project's agents, tools, health and costs."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Query

from covey.pools.use import PoolUse
from covey.runtime.checks.doctor import served_findings
from covey.runtime.inventory import list_tools
from covey.server import user_views, views
from covey.server.api import shapes
from covey.server.api.runs import user_response
from covey.server.depends import CanView, Limit, Offset, ServiceDep

router = APIRouter(tags=["project"])


@router.get("/me")
async def get_caller(caller: CanView) -> dict[str, Any]:
    """The name and the roles of the token, and the `user` of a user's token."""
    if caller.user is not None:
        return {"name": caller.name, "roles": [], "user": caller.user}
    return {"name": caller.name, "roles": sorted({"view", *caller.roles})}


@router.get("/project", response_model=shapes.Project)
async def get_project(service: ServiceDep) -> Any:
    return views.project(service)


@router.get("/agents", response_model=list[shapes.Agent])
async def list_agents(caller: CanView, service: ServiceDep) -> Any:
    if caller.user is not None:
        return user_response(await user_views.agents(service, caller))
    return await views.agents(service)


@router.get("/tools", operation_id="list_tools")
async def tools(service: ServiceDep) -> list[dict[str, Any]]:
    """This starts the project's MCP servers."""
    return await list_tools(service.services)


@router.get("/pools")
async def list_pools(service: ServiceDep) -> list[PoolUse]:
    """How much of each pool is in use, in all the processes that share the journal."""
    return await service.runtime.pools()


@router.get("/health", response_model=list[shapes.Finding])
async def get_health(service: ServiceDep) -> Any:
    """The files, journal, sandbox, models, MCP servers and foreign agents. Calls no model."""
    return [*map(asdict, await served_findings(service.services))]


@router.get("/spend/days")
async def get_daily_spend(
    service: ServiceDep, days: Annotated[float, Query(gt=0, le=36_500)] = 30
) -> list[dict[str, Any]]:
    """Usage by day, user and agent, newest first. Purged runs count too."""
    return await service.runtime.spend(newer_than=days * 86_400)


@router.get("/spend", response_model=list[shapes.Spend])
async def get_spend(service: ServiceDep, days: Annotated[float | None, Query(gt=0)] = None) -> Any:
    """By agent and model, of runs active in the last `days`, until each last ended or waited."""
    return await views.spend(service, days)


@router.get("/evaluations", response_model=shapes.Runs)
async def list_evaluations(
    service: ServiceDep, before: str | None = None, limit: Limit = 20
) -> Any:
    """Newest first. A completed evaluation has a `report`, and a failed one has an `error`."""
    return await views.evaluations(service, before, limit)


@router.get("/conversation", response_model=shapes.Conversation)
async def get_conversation(
    session: str,
    caller: CanView,
    service: ServiceDep,
    user: str | None = None,
    offset: Offset = 0,
    limit: Limit = 200,
) -> Any:
    """The conversation's turns, oldest first."""
    if caller.user is not None:
        turns = await user_views.conversation(service, caller, session, user)
    else:
        turns = await views.conversation(service, session, user)
    return {"turns": turns[offset : offset + limit], "total": len(turns)}
