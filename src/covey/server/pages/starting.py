"""Starting a run, by itself or as the turn of a conversation."""

from secrets import token_hex

from fastapi import APIRouter, Response

from covey.execution.protocols import traits_of
from covey.server import views
from covey.server.api.runs import Offset
from covey.server.depends import ServiceDep
from covey.server.pages.cards import Watched, cards
from covey.server.pages.fields import form_of
from covey.server.pages.rendering import PageDep
from covey.types.errors import NotFound
from covey.types.outcome import UNFINISHED

router = APIRouter()

TURNS = 20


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
    return await page.render(
        "conversation.html",
        session=session,
        user=user,
        agent=agent or turns[-1]["agent"],
        turns=turns[max(end - TURNS, 0) : end],
        earlier=skip + TURNS if end > TURNS else None,
        skip=skip,
        latest=latest,
        cards=await cards(service, latest["approvals"] if latest else [], watched),
    )
