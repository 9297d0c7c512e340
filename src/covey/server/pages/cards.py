"""Approval cards. A card stays on the page after its approval closes, and shows the outcome."""

import asyncio
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

from fastapi import Depends, Header

from covey.runtime.asked_calls import TEXT_ARGUMENTS, asked_call, diff_of
from covey.server import views
from covey.server.service import Service
from covey.types.errors import NotFound
from covey.types.outcome import EXPIRED, UNFINISHED, Approval, iso
from covey.types.values import Json

MAX_OPEN = 20
MAX_WATCHED = 200


async def _watched(covey_watched: Annotated[str, Header()] = "") -> list[str]:
    return [*dict.fromkeys(covey_watched.split())][:MAX_WATCHED]


Watched = Annotated[list[str], Depends(_watched)]
"""The ids of the cards that the browser shows, and that may still change."""

_OPEN = {"state": "open", "answer": None, "error": None, "may_change": True}


async def cards(service: Service, waiting: list[Json], watched: list[str]) -> list[Json]:
    """Cards for the watched approvals, then for other waiting ones, up to `MAX_OPEN` open cards."""
    by_id = {each["id"]: each | _OPEN for each in waiting}
    shown = [by_id.pop(id, None) or await _card(service, id) for id in watched]
    capacity = MAX_OPEN - sum(each["state"] == "open" for each in shown)
    shown += [*by_id.values()][: max(capacity, 0)]
    return [await _with_context(service, await _with_diff(service, each)) for each in shown]


async def _with_context(service: Service, card: Json) -> Json:
    """Adds when the question was asked, and the user and the task of its run and of the root."""
    try:
        asked = await service.store.asked(card["id"])
        (event,) = await service.store.events(asked.run, asked.seq - 1, 1)
        own = root = await service.run_cache.info(asked.run)
        while root.parent:
            root = await service.run_cache.info(root.parent)
    except NotFound:
        return card | {"root": None, "user": None, "task": "", "asked_at": None}
    return card | {"root": root.run, "user": own.user, "task": own.title, "asked_at": iso(event.at)}


async def _with_diff(service: Service, card: Json) -> Json:
    """An open call is compared with its file. After the answer, the file may hold the change."""
    if card["state"] == "open" and card["tool"] in TEXT_ARGUMENTS and card["kind"] == "tool":
        with suppress(NotFound):
            config, approval = service.services.config, await service.store.approval(card["id"])
            call = asked_call(config, approval, (await service.run_cache.get(approval.run)).state)
            return card | {"diff": await asyncio.to_thread(diff_of, config, call)}
    return card


async def _card(service: Service, id: str) -> Json:
    try:
        approval, asked = await service.store.approval(id), await service.store.asked(id)
        card, answer = views.approval(approval) | _OPEN, asked.answer
        now = service.store.clock.now()
        has_expired = asked.expires_at is not None and asked.expires_at <= now
        if answer is None and asked.is_open and has_expired:
            answer = EXPIRED
        if answer is None:
            return card if asked.is_open else card | {"state": "withdrawn", "may_change": False}
        card |= {"state": "answered", "answer": asdict(answer), "may_change": False}
        if answer.approved and approval.kind != "gate":
            card |= await _result_of_call(service, approval)
        return card
    except NotFound:
        return {"id": id, "run": None, "state": "erased", "may_change": False}


async def _result_of_call(service: Service, approval: Approval) -> Json:
    """A call that a person has approved can still be refused by the policy, or fail."""
    cached = await service.run_cache.get(approval.run)
    step = cached.state.steps.get(approval.step)
    asked = [step.asking, *(each for each, _ in step.answers)] if step else []
    if step is None or not any(each and each.id == approval.id for each in asked):
        return {}  # The step has been redone since.
    may_change = not step.finished and cached.info.status in UNFINISHED
    return {"error": step.error and asdict(step.error), "may_change": may_change}
