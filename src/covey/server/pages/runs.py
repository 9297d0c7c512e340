"""Pages that list, show and start runs, and the inbox of approvals."""

from functools import partial
from secrets import token_hex
from typing import Literal, get_args

from fastapi import APIRouter, Request, Response
from markupsafe import Markup

from covey.execution.protocols import traits_of
from covey.execution.run_state import RunState
from covey.execution.undo import UNDO_SUFFIX
from covey.journal.boards import OF_A_RUN
from covey.journal.listing import Selection, existing_offset
from covey.reports.audit import trail
from covey.reports.tree import find_step
from covey.runtime.amendments import Amendments
from covey.runtime.batch import agent as batch
from covey.runtime.undo.plan import UNDO_AGENT
from covey.server import graph, views
from covey.server.access import Caller
from covey.server.api.shapes import FeedbackFilter
from covey.server.depends import CanView, Offset, ServiceDep
from covey.server.pages import evaluations
from covey.server.pages.cards import MAX_OPEN, Watched, cards
from covey.server.pages.cost_chart import cost_chart
from covey.server.pages.fields import form_of
from covey.server.pages.paging import paginate
from covey.server.pages.project import board_view, message_log
from covey.server.pages.rendering import render
from covey.server.pages.run_list import other_waits, run_list
from covey.server.pages.turns import exchanges
from covey.server.resuming import keeps_an_approval
from covey.server.run_cache import CachedRun
from covey.server.service import Service
from covey.types.evaluation import EVALUATION
from covey.types.outcome import FINAL, Status, iso
from covey.types.values import Json

router = APIRouter()

RUNS = 50
STEPS = 200
_TABS_OF_EVERY_RUN = ("steps", "messages", "blackboard", "audit")


@router.get("/")
async def runs_page(
    request: Request,
    service: ServiceDep,
    search: str = "",
    status: Status | Literal[""] = "",
    agent: str = "",
    user: str = "",
    feedback: FeedbackFilter | Literal[""] = "",
    offset: Offset = 0,
) -> Response:
    chosen = Selection(
        statuses=[status] if status else [],
        agent=agent or None,
        user=user or None,
        search=search.strip(),
    )
    filters = {"search": search, "status": status, "agent": agent, "user": user}
    return await render(
        request,
        "runs.html",
        listed=await run_list(service, chosen, offset, RUNS, feedback or None),
        filters=filters | {"feedback": feedback},
        statuses=get_args(Status),
        agents=sorted(service.services.agents),
    )


@router.get("/runs/{id}")
async def run_page(
    id: str,
    request: Request,
    service: ServiceDep,
    caller: CanView,
    watched: Watched,
    tab: Literal["steps", "cases", "runs", "messages", "blackboard", "audit"] | None = None,
    step: str | None = None,
    under: str | None = None,
    offset: Offset | None = None,
    prefix: str = "",
    changes: bool = False,
) -> Response:
    run = await views.run(service, id)
    has_children = run["agent"] in (batch.NAME, EVALUATION)
    report = None
    if (run["agent"], run["status"]) == (EVALUATION, "completed"):
        report, run["result"] = run["result"], None  # Only the parts that are shown need masking.
    tabs = [*["cases"] * bool(report), *["runs"] * has_children, *_TABS_OF_EVERY_RUN]
    chosen_tab = tab if tab in tabs else "steps" if step else tabs[0]
    feedback = await views.feedback(service, id) if await service.takes_feedback(id) else None
    asked = await cards(service, run["approvals"], watched)
    waits = await other_waits(service, run)
    is_asking = not has_children and any(each["kind"] == "question" for each in waits)
    asker = is_asking and (await exchanges(service.store, id, run["agent"]))["speaker"]
    undo = run["undo"] and await service.run_cache.info(run["undo"])
    shown: Json = {}
    if chosen_tab == "cases":
        shown["cases"] = evaluations.case_list(report, offset or 0)
    elif chosen_tab == "runs":
        shown["listed"] = await run_list(service, Selection(parent=id), offset or 0, RUNS)
    elif chosen_tab == "messages":
        shown["log"] = await message_log(service, id, offset or 0)
    elif chosen_tab == "blackboard":
        shown["board"] = await board_view(service, OF_A_RUN + id, prefix, offset or 0, changes)
    elif chosen_tab == "audit":
        shown["trail"] = await _audit_trail(service, id, offset or 0)
    cached = await service.run_cache.get(id)
    if chosen_tab == "steps":
        shown = _steps_tab(service, cached, step, under, offset)
    return await render(
        request,
        "run.html",
        run=run,
        tab=chosen_tab,
        tabs=tabs,
        is_final=run["status"] in FINAL or bool(undo),
        # The waits of a batch's rows and of a fan-out's parts are steps of other runs.
        waits=[each | {"is_own": each["step"] in cached.state.steps} for each in waits],
        asker=asker,
        undo=undo,
        undoes=id.removesuffix(UNDO_SUFFIX) if run["agent"] == UNDO_AGENT else None,
        summary=report and evaluations.summary(report),
        chart=report and cost_chart(report["variants"]),
        feedback=feedback,
        is_trial=cached.state.terms.trial is not None,
        has_children=has_children,
        todos=views.todos(cached),
        message_count=len(cached.state.messages),
        cards=asked,
        may_keep=partial(_may_keep, caller, cached.state),
        max_approvals=MAX_OPEN,
        **shown,
    )


@router.get("/approvals")
async def approvals_page(
    request: Request,
    service: ServiceDep,
    watched: Watched,
    run: str | None = None,
    offset: Offset = 0,
) -> Response:
    offset = existing_offset(offset, MAX_OPEN, await service.store.count_approvals(run))
    inbox = await views.approvals(service, run, offset, MAX_OPEN)
    return await render(
        request,
        "approvals.html",
        cards=await cards(service, inbox["approvals"], watched),
        total=inbox["total"],
        offset=offset,
        limit=MAX_OPEN,
    )


@router.get("/start")
async def start_page(request: Request, service: ServiceDep, agent: str = "") -> Response:
    listed = await views.agents(service)
    named = [each for each in listed if not each["name"].endswith(":*")]
    chosen = None
    if agent:
        name, found = service.agent(agent)
        schema = traits_of(found).input_schema
        form = form_of(schema) if schema else None
        chosen = {"name": name, "description": found.description, "form": form}
    return await render(
        request,
        "start.html",
        agents=named,
        has_unlisted=len(named) < len(listed),
        chosen=chosen,
        new_session=f"chat-{token_hex(4)}",
    )


def _steps_tab(
    service: Service, cached: CachedRun, step: str | None, under: str | None, offset: int | None
) -> Json:
    if offset is None:
        offset = _offset_of(cached, step, under)
    offset = existing_offset(offset, STEPS, len(views.steps_under(cached, under)))
    drawn, chosen = graph.graph_of(service, cached), views.step(cached, step) if step else None
    return {
        "tree": views.steps(cached, offset, STEPS, under) | {"limit": STEPS, "under": under},
        "chosen": chosen,
        "drawing": drawn and _marked(graph.svg(drawn), chosen),
    }


async def _audit_trail(service: Service, run: str, offset: int) -> Json:
    lines, position = paginate(trail(await service.store.events(run)), offset, STEPS)
    entries = [
        {"at": iso(line.entry.at), "event": line.entry.event, "step": line.entry.step.key}
        | {"facts": line.entry.facts, "content": line.content, "withheld": line.withheld}
        for line in lines
    ]
    return position | {"entries": entries}


def _may_keep(caller: Caller, state: RunState, step: str | None = None) -> bool:
    """Whether the caller may keep `step` on a resume, or every step if `step` is None."""
    wanted = Amendments(keep=(step,)) if step else Amendments(keep_all=True)
    return caller.may("run") and (caller.may("approve") or not keeps_an_approval(state, wanted))


def _marked(drawing: Markup, chosen: Json) -> Markup:
    node = Markup(' data-step="{}"').format(chosen["key"] if chosen else "")
    return drawing.replace(node, node + Markup(' aria-current="true"'))


def _offset_of(cached: CachedRun, key: str | None, under: str | None) -> int:
    """The offset of the page of the step tree that contains the step `key`."""
    if not key:
        return 0
    wanted, shown = find_step(cached.state, key), views.steps_under(cached, under)
    return shown.index(wanted) // STEPS * STEPS if wanted in shown else 0
