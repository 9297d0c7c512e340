"""Pages that list, show and start runs, and pages for conversations and approvals."""

from contextlib import suppress
from functools import partial
from secrets import token_hex
from typing import Literal, get_args

from fastapi import APIRouter, Response
from markupsafe import Markup

from covey.execution.protocols import traits_of
from covey.execution.run_state import RunState
from covey.execution.undo import UNDO_SUFFIX
from covey.journal.boards import OF_A_RUN
from covey.journal.listing import Selection
from covey.reports.tree import find_step
from covey.runtime.amendments import Amendments
from covey.runtime.batch import agent as batch
from covey.runtime.evaluation import plan as evaluation
from covey.runtime.undo.plan import UNDO_AGENT
from covey.server import graph, views
from covey.server.access import Caller
from covey.server.api.runs import Offset
from covey.server.api.shapes import FeedbackFilter
from covey.server.depends import CanView, ServiceDep
from covey.server.pages import evaluations
from covey.server.pages.cards import MAX_OPEN, Watched, cards
from covey.server.pages.cost_chart import cost_chart
from covey.server.pages.fields import form_of
from covey.server.pages.project import board_page, message_page
from covey.server.pages.rendering import PageDep
from covey.server.pages.turns import exchanges
from covey.server.resuming import keeps_an_approval
from covey.server.run_cache import OpenRun
from covey.server.service import Service
from covey.types.errors import NotFound
from covey.types.outcome import FINAL, UNFINISHED, Status
from covey.types.values import Json

router = APIRouter()

RUNS = 50
STEPS = 200
TURNS = 20
WAITS = 20


@router.get("/")
async def runs_page(
    page: PageDep,
    service: ServiceDep,
    search: str = "",
    status: Status | Literal[""] = "",
    agent: str = "",
    user: str = "",
    feedback: FeedbackFilter | Literal[""] = "",
    before: str | None = None,
) -> Response:
    chosen = Selection(
        statuses=[status] if status else [],
        agent=agent or None,
        user=user or None,
        search=search,
        before=before,
    )
    filters = {"search": search, "status": status, "agent": agent, "user": user}
    return await page.render(
        "runs.html",
        listed=await _listed(service, chosen, feedback or None),
        filters=filters | {"feedback": feedback},
        before=before,
        statuses=get_args(Status),
        agents=sorted(service.services.agents),
    )


@router.get("/runs/{id}")
async def run_page(
    id: str,
    page: PageDep,
    service: ServiceDep,
    caller: CanView,
    watched: Watched,
    tab: Literal["steps", "cases", "runs", "messages", "blackboard"] | None = None,
    step: str | None = None,
    under: str | None = None,
    offset: Offset | None = None,
    before: str | None = None,
    prefix: str = "",
) -> Response:
    run = await views.run(service, id)
    has_children = run["agent"] in (batch.NAME, evaluation.NAME)
    report = None
    if (run["agent"], run["status"]) == (evaluation.NAME, "completed"):
        report, run["result"] = run["result"], None  # Only the parts that are shown need masking.
    tabs = [*["cases"] * bool(report), *["runs"] * has_children, "steps", "messages", "blackboard"]
    chosen_tab = tab if tab in tabs else "steps" if step else tabs[0]
    feedback = await views.feedback(service, id) if await service.takes_feedback(id) else None
    asked = await cards(service, run["approvals"], watched)
    waits = await _other_waits(service, run)
    is_asking = not has_children and any(each["kind"] == "question" for each in waits)
    asker = is_asking and (await exchanges(service.store, id, run["agent"]))["speaker"]
    undo = run["undo"] and await service.run_cache.info(run["undo"])
    shown: Json = {}
    if chosen_tab == "cases":
        shown["cases"] = evaluations.case_list(report, offset or 0)
    elif chosen_tab == "runs":
        shown["listed"] = await _listed(service, Selection(parent=id, before=before))
    elif chosen_tab == "messages":
        shown["log"] = await message_page(service, id, offset or 0)
    elif chosen_tab == "blackboard":
        shown["board"] = await board_page(service, OF_A_RUN + id, prefix, offset or 0)
    opened = await service.run_cache.get(id)
    if chosen_tab == "steps":
        drawn = graph.graph_of(service, opened)
        offset = _offset_of(opened, step, under) if offset is None else offset
        chosen = views.step(opened, step) if step else None
        shown = {
            "tree": views.steps(opened, offset, STEPS, under) | {"limit": STEPS, "under": under},
            "chosen": chosen,
            "drawing": drawn and _marked(graph.svg(drawn), chosen),
        }
    return await page.render(
        "run.html",
        run=run,
        tab=chosen_tab,
        tabs=tabs,
        before=before,
        is_final=run["status"] in FINAL or bool(undo),
        # The waits of a batch's rows and of a fan-out's parts are steps of other runs.
        waits=[each | {"is_own": each["step"] in opened.state.steps} for each in waits],
        asker=asker,
        undo=undo,
        undoes=id.removesuffix(UNDO_SUFFIX) if run["agent"] == UNDO_AGENT else None,
        summary=report and evaluations.summary(report),
        chart=report and cost_chart(report["variants"]),
        feedback=feedback,
        is_trial=opened.state.terms.trial is not None,
        has_children=has_children,
        todos=views.todos(opened),
        message_count=len(opened.state.messages),
        cards=asked,
        may_keep=partial(_may_keep, caller, opened.state),
        max_approvals=MAX_OPEN,
        **shown,
    )


@router.get("/approvals")
async def approvals_page(
    page: PageDep, service: ServiceDep, watched: Watched, run: str | None = None, offset: Offset = 0
) -> Response:
    inbox = await views.approvals(service, run, offset, MAX_OPEN)
    return await page.render(
        "approvals.html",
        cards=await cards(service, inbox["approvals"], watched),
        total=inbox["total"],
        offset=offset,
        limit=MAX_OPEN,
    )


@router.get("/start")
async def start_page(
    page: PageDep, service: ServiceDep, agent: str = "", as_json: bool = False
) -> Response:
    listed = await views.agents(service)
    named = [each for each in listed if not each["name"].endswith(":*")]
    chosen = None
    if agent:
        name, found = service.agent(agent)
        schema = traits_of(found).input_schema
        form = form_of(schema) if schema and not as_json else None
        chosen = {"name": name, "description": found.description, "form": form}
    return await page.render(
        "start.html",
        agents=named,
        has_unlisted=len(named) < len(listed),
        chosen=chosen,
        new_session=f"chat-{token_hex(4)}",
    )


@router.get("/conversation")
async def conversation_page(
    page: PageDep,
    service: ServiceDep,
    watched: Watched,
    session: str,
    user: str | None = None,
    agent: str = "",
    skip: Offset = 0,
) -> Response:
    """`skip` counts from the latest turn."""
    turns = await views.conversation(service, session, user)
    if not (turns or agent):
        raise NotFound(f'unknown conversation "{session}"')
    is_open = turns and turns[-1]["status"] in UNFINISHED
    latest = await views.run(service, turns[-1]["run"]) if is_open else None
    end = max(len(turns) - skip, 0)
    shown = turns[max(end - TURNS, 0) : end]
    waits = await service.store.open_waits([turn["run"] for turn in shown])
    for turn in shown:
        turn |= await exchanges(service.store, turn["run"], turn["agent"])
        if latest and latest["run"] == turn["run"]:  # Its approvals have cards.
            turn["waits"] = await _other_waits(service, latest)
        else:
            turn["waits"] = await _unanswered(service, [e.to_json() for e in waits[turn["run"]]])
    return await page.render(
        "conversation.html",
        session=session,
        user=user,
        agent=agent or turns[-1]["agent"],
        turns=shown,
        earlier=skip + TURNS if end > TURNS else None,
        skip=skip,
        latest=latest,
        cards=await cards(service, latest["approvals"] if latest else [], watched),
    )


async def _listed(service: Service, selection: Selection, verdict: str | None = None) -> Json:
    listed = await views.runs(service, selection, RUNS, verdict)
    for run in listed["runs"]:
        run["waits"] = await _unanswered(service, run["waits"], limit=2)
    return listed


async def _other_waits(service: Service, run: Json) -> list[Json]:
    """All but approvals. A failed or interrupted run has none: it waits only to be resumed."""
    if run["status"] not in ("running", "waiting"):
        return []
    return await _unanswered(service, [each for each in run["waits"] if each["kind"] != "approval"])


async def _unanswered(service: Service, waits: list[Json], limit: int = WAITS) -> list[Json]:
    """A run lists its waits as they were when it stopped, and a batch's rows go on without it."""
    found: list[Json] = []
    for wait in waits:
        with suppress(NotFound):  # Its run has been erased.
            if (row := await service.store.asked(wait["id"])).is_open and row.answer is None:
                found.append(wait)
        if len(found) == limit:
            break
    return found


def _may_keep(caller: Caller, state: RunState, step: str | None = None) -> bool:
    """Whether the caller may keep `step` on a resume, or every step if `step` is None."""
    wanted = Amendments(keep=(step,)) if step else Amendments(keep_all=True)
    return caller.may("run") and (caller.may("approve") or not keeps_an_approval(state, wanted))


def _marked(drawing: Markup, chosen: Json) -> Markup:
    node = Markup(' data-step="{}"').format(chosen["key"] if chosen else "")
    return drawing.replace(node, node + Markup(' aria-current="true"'))


def _offset_of(opened: OpenRun, key: str | None, under: str | None) -> int:
    """The offset of the page of the step tree that contains the step `key`."""
    if not key:
        return 0
    wanted, shown = find_step(opened.state, key), views.steps_under(opened, under)
    return shown.index(wanted) // STEPS * STEPS if wanted in shown else 0
