"""Pages for the project's agents, tools, health, shared state and costs."""

from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from covey.journal.listing import Selection, existing_offset
from covey.runtime.checks.doctor import served_findings
from covey.runtime.checks.preflight import unknown_tools_of_agents
from covey.runtime.inventory import tools_and_failures
from covey.server import views
from covey.server.depends import Offset, ServiceDep
from covey.server.pages.evaluations import summary
from covey.server.pages.paging import paginate
from covey.server.pages.rendering import render
from covey.server.pages.run_list import run_list
from covey.server.service import Service
from covey.types import bus
from covey.types.evaluation import EVALUATION
from covey.types.values import Json

router = APIRouter(prefix="/project")

ROWS = 50
EVALUATIONS = 10


@router.get("")
async def agents_page(request: Request, service: ServiceDep) -> Response:
    agents = await views.agents(service)
    warnings = [(name, str(each)) for name, each in unknown_tools_of_agents(service.services)]
    return await render(request, "project/agents.html", agents=agents, warnings=warnings)


@router.get("/notices")
async def notices(request: Request) -> Response:
    """The live parts of a page that is too costly to make again at every change."""
    return await render(request, "base.html")


@router.get("/tools")
async def tools_page(request: Request, service: ServiceDep) -> Response:
    tools, failures = await tools_and_failures(service.services)
    return await render(request, "project/tools.html", tools=tools, failures=failures)


@router.get("/pools")
async def pools_page(request: Request, service: ServiceDep) -> Response:
    return await render(request, "project/pools.html", pools=await service.runtime.pools())


@router.get("/health")
async def health_page(request: Request, service: ServiceDep) -> Response:
    findings = await served_findings(service.services)
    return await render(request, "project/health.html", findings=findings)


@router.get("/blackboards")
async def blackboards_page(
    request: Request,
    service: ServiceDep,
    board: str = "",
    prefix: str = "",
    offset: Offset = 0,
    changes: bool = False,
) -> Response:
    boards = await views.blackboards(service)
    name = board or next(iter(boards), "")
    shown = await board_view(service, name, prefix, offset, changes) if name else None
    return await render(request, "project/blackboards.html", boards=boards, board=shown)


@router.get("/messages")
async def messages_page(
    request: Request, service: ServiceDep, run: str = "", offset: Offset = 0
) -> Response:
    recent = (await views.runs(service, Selection(), ROWS))["runs"]
    run = run or (recent[0]["run"] if recent else "")
    log = await message_log(service, run, offset) if run else None
    return await render(request, "project/messages.html", recent=recent, log=log)


@router.get("/spend")
async def spend_page(
    request: Request,
    service: ServiceDep,
    days: Annotated[int | None, Query(gt=0, le=36500)] = None,
    offset: Offset = 0,
) -> Response:
    rows = await views.spend(service, days)
    daily = await service.runtime.spend(newer_than=timedelta(days) if days else None)
    shown, position = paginate(daily, offset, ROWS)
    return await render(
        request, "project/spend.html", rows=rows, days=days, daily=shown, **position
    )


@router.get("/evaluations")
async def evaluations_page(request: Request, service: ServiceDep, offset: Offset = 0) -> Response:
    listed = await run_list(service, Selection(agent=EVALUATION), offset, EVALUATIONS)
    for run in listed["runs"]:
        run |= await views.with_report(service, run)
        run["report"] = run["report"] and summary(run["report"])
    return await render(request, "project/evaluations.html", listed=listed)


async def board_view(service: Service, name: str, prefix: str, offset: int, changes: bool) -> Json:
    """A page of the board's entries, or with `changes`, of the board's audit trail."""
    read = partial(views.entries, service, name, prefix)
    if changes:
        read = partial(views.board_audit_trail, service, name)
    listed = await read(offset, ROWS)
    if offset != (offset := existing_offset(offset, ROWS, listed["total"])):
        listed = await read(offset, ROWS)
    controls = asdict(await service.runtime.blackboard(name).controls())
    view = {"name": name, "prefix": prefix, "changes": changes, "offset": offset, "limit": ROWS}
    return controls | listed | view


async def message_log(service: Service, run: str, offset: int) -> Json:
    published = [*(await service.run_cache.get(run)).state.messages.values()]
    shown, position = paginate(published, offset, ROWS)
    messages = [*map(_with_content, bus.Interest().among(shown))]
    return position | {"run": run, "messages": messages}


def _with_content(message: Json) -> Json:
    """The fields that every message has, and the others together as its `content`."""
    common = {key: value for key, value in message.items() if key in bus.Message.model_fields}
    content = {key: value for key, value in message.items() if key not in common}
    return {"content": content} | common
