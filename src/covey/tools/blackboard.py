"""The blackboard as tools. Their docstrings are what models are told."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial
from typing import Annotated

from pydantic import Field

from covey.execution.context import Context, frame_of
from covey.execution.tool import Tool
from covey.journal.boards import Entry
from covey.state.blackboard.api import Blackboard, Proposal
from covey.state.blackboard.settings import OWN
from covey.tools.function import function_tool, with_choices
from covey.types.values import Json

MAX_LISTED = 1000
Seconds = Annotated[float, Field(gt=0)]


async def blackboard_read(key: str, ctx: Context, board: str = OWN) -> Json:
    """Read a key of the blackboard, where agents share JSON values. Version 0 means absent."""
    entry = await _open(board, ctx).read(key)
    return _shown(entry) if entry else {"key": key, "version": 0}


async def blackboard_list(ctx: Context, prefix: str = "", board: str = OWN) -> Json:
    """Read all the keys of the blackboard that start with a prefix."""
    entries = await _open(board, ctx).list(prefix)
    shown = [*map(_shown, entries[:MAX_LISTED])]
    if len(entries) > MAX_LISTED:
        shown.append(f"[and {len(entries) - MAX_LISTED} more. Give a longer prefix.]")
    return shown


async def blackboard_wait(
    key: str, ctx: Context, after: int = 0, timeout: Seconds = 60, board: str = OWN
) -> Json:
    """Wait until a key of the blackboard has a version above `after`, and read it."""
    seconds = min(timeout, frame_of(ctx).scope.limits.call_timeout)
    return _shown(await _open(board, ctx).wait(key, after=after, timeout=seconds))


async def blackboard_write(
    key: str,
    value: Json,
    ctx: Context,
    if_version: int | None = None,
    ttl: Seconds | None = None,
    board: str = OWN,
) -> Json:
    """Write a JSON value to the blackboard.

    Args:
        if_version: The version that you read. The write fails if another came since.
        ttl: Seconds until it expires.
    """
    return {"version": await _open(board, ctx).write(key, value, ttl=ttl, if_version=if_version)}


async def blackboard_delete(
    key: str, ctx: Context, if_version: int | None = None, board: str = OWN
) -> Json:
    """Delete a key of the blackboard."""
    return {"deleted": await _open(board, ctx).delete(key, if_version=if_version)}


async def blackboard_commit(
    values: dict[str, Json],
    versions: dict[str, int],
    ctx: Context,
    delete: tuple[str, ...] = (),
    dry_run: bool = False,
    board: str = OWN,
) -> Json:
    """Change several keys of the blackboard at once, or none of them if there is a conflict.

    Args:
        values: The new values by key.
        versions: By key, the versions that you read and that your change rests on.
        dry_run: Only say whether it would succeed.
    """
    opened, proposal = _open(board, ctx), Proposal(values, delete, versions)
    if dry_run:
        return {"valid": await opened.validate(proposal)}
    return {"versions": await opened.commit(proposal)}


def blackboard_tools(declared: Collection[str]) -> list[Tool]:
    """Models can name only the `declared` boards: any other may hold another user's data."""
    boards = list(dict.fromkeys([OWN, *declared]))
    return [_limited_to(boards, tool) for tool in _for_any_board()]


@cache
def _for_any_board() -> list[Tool]:
    reads = (blackboard_read, blackboard_list, blackboard_wait)
    writes = (blackboard_write, blackboard_delete, blackboard_commit)
    return [function_tool(f, read_only=f in reads, stateful=True) for f in (*reads, *writes)]


def _limited_to(boards: list[str], tool: Tool) -> Tool:
    properties = {k: v for k, v in tool.parameters["properties"].items() if k != "board"}
    if len(boards) > 1:
        about = f'"{OWN}" is this run\'s own. The others are shared by all runs.'
        properties["board"] = {
            "type": "string",
            "enum": boards,
            "default": OWN,
            "description": about,
        }
    parameters = tool.parameters | {"properties": properties}
    return with_choices(replace(tool, parameters=parameters), "board", boards)


def _open(board: str, ctx: Context) -> Blackboard:
    """The tool call is already a step, so the operation runs in it without creating another."""
    return Blackboard(partial(frame_of(ctx).run.services.state.operate, ctx=ctx), board)


def _shown(entry: Entry) -> Json:
    return {"key": entry.key, "value": entry.value, "version": entry.version, "by": entry.by}
