"""The page of a conversation."""

from fastapi import APIRouter, Request, Response

from covey.journal.listing import existing_offset
from covey.runtime.turns import chosen_model
from covey.server import views
from covey.server.depends import Offset, ServiceDep
from covey.server.pages.cards import Watched, cards
from covey.server.pages.rendering import render
from covey.server.pages.run_list import other_waits
from covey.server.pages.turns import exchanges
from covey.types.errors import NotFound
from covey.types.outcome import UNFINISHED
from covey.types.values import Json

router = APIRouter()

TURNS = 20


@router.get("/conversation")
async def conversation_page(
    request: Request,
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
    end = len(turns) - (skip := existing_offset(skip, TURNS, len(turns)))
    shown, active = turns[max(end - TURNS, 0) : end], _active_turn(turns)
    approvals: list[Json] = []
    for turn in shown:
        turn |= await exchanges(service.store, turn["run"], turn["agent"])
        turn |= {"is_open": turn["status"] in UNFINISHED, "waits": []}
        if turn["is_open"]:
            run = await views.run(service, turn["run"])
            turn["waits"] = await other_waits(service, run)
            approvals += run["approvals"]
    active = active and await views.run(service, active["run"])
    waits = await other_waits(service, active) if active else []
    is_asking = any(each["kind"] == "question" for each in waits)
    return await render(
        request,
        "conversation.html",
        session=session,
        user=user,
        agent=agent or turns[-1]["agent"],
        model=await chosen_model(service.store, session, user),
        turns=shown,
        earlier=skip + TURNS if end > TURNS else None,
        skip=skip,
        active=active,
        may_steer=active and active["status"] == "running" and not is_asking,
        cards=await cards(service, approvals, watched),
    )


def _active_turn(turns: list[Json]) -> Json:
    """The turn whose text streams. Turns run in order, so later running turns are only queued."""
    running = (turn for turn in turns if turn["status"] == "running")
    unfinished = (turn for turn in turns[-1:] if turn["status"] in UNFINISHED)
    return next(running, None) or next(unfinished, None)
