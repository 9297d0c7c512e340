"""Blackboard routes. `board` is the name of a shared blackboard, or `run:ID`."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Query

from covey.server import views
from covey.server.api import shapes
from covey.server.api.bodies import ExactRoute
from covey.server.depends import CanRun, Limit, Offset, ServiceDep
from covey.state.blackboard.api import Blackboard
from covey.types.errors import CoveyError

router = APIRouter(prefix="/blackboards", tags=["blackboards"], route_class=ExactRoute)


@router.get("")
async def list_blackboards(service: ServiceDep) -> dict[str, int]:
    """How many keys each shared board has."""
    return await views.blackboards(service)


@router.get("/{board}", response_model=shapes.Entries)
async def list_entries(
    board: str, service: ServiceDep, prefix: str = "", offset: Offset = 0, limit: Limit = 200
) -> Any:
    return await views.entries(service, board, prefix, offset, limit)


@router.put("/{board}/entry")
async def write_entry(
    board: str, key: str, body: shapes.Write, caller: CanRun, service: ServiceDep
) -> dict[str, int]:
    blackboard = await _require_unpaused(service.blackboard(caller, board), board)
    return {
        "version": await blackboard.write(key, body.value, ttl=body.ttl, if_version=body.if_version)
    }


@router.delete("/{board}/entry")
async def delete_entry(
    board: str,
    key: str,
    caller: CanRun,
    service: ServiceDep,
    if_version: Annotated[int | None, Query()] = None,
) -> dict[str, bool]:
    blackboard = await _require_unpaused(service.blackboard(caller, board), board)
    return {"deleted": await blackboard.delete(key, if_version=if_version)}


@router.get("/{board}/controls", response_model=shapes.Controls)
async def get_controls(board: str, service: ServiceDep) -> Any:
    return asdict(await service.runtime.blackboard(board).controls())


@router.patch("/{board}/controls", response_model=shapes.Controls)
async def set_controls(
    board: str, body: shapes.Controls, caller: CanRun, service: ServiceDep
) -> Any:
    blackboard = service.blackboard(caller, board)
    if body.throttle is not None:
        await blackboard.throttle(body.throttle)
    if body.paused is not None:
        await (blackboard.pause if body.paused else blackboard.resume)()
    return asdict(await blackboard.controls())


@router.get("/{board}/audit", response_model=shapes.BoardTrail)
async def get_board_audit_trail(
    board: str, service: ServiceDep, offset: Offset = 0, limit: Limit = 200
) -> Any:
    """The changes that were made outside any run, by a named caller, in 90 days. Newest first."""
    return await views.board_audit_trail(service, board, offset, limit)


async def _require_unpaused(blackboard: Blackboard, board: str) -> Blackboard:
    if (await blackboard.controls()).paused:
        raise CoveyError(f"{board} is paused", kind="paused")
    return blackboard
