"""Memory as tools. Their docstrings are what models are told."""

from functools import partial
from typing import Annotated

from pydantic import Field

from covey.execution.context import Context, frame_of
from covey.state.memory.api import Match, Memory
from covey.tools.function import function_tool
from covey.types.values import Json, as_text

MAX_SHOWN = 4000
"""The characters shown of each match, so that one long value cannot crowd the others out."""


async def memory_put(key: str, value: Json, ctx: Context) -> Json:
    """Remember a value for later runs, replacing any under this key."""
    await _open(ctx).put(key, value)
    return {"stored": key}


async def memory_get(key: str, ctx: Context) -> Json:
    """Recall the value under a key."""
    absent = object()
    value = await _open(ctx).get(key, absent)
    return {"key": key, "found": False} if value is absent else {"key": key, "value": value}


async def memory_search(
    query: str, ctx: Context, limit: Annotated[int, Field(ge=1, le=50)] = 5
) -> Json:
    """Find remembered values whose text is like the query, best first."""
    return [*map(_shown, await _open(ctx).search(query, limit))]


async def memory_delete(key: str, ctx: Context) -> Json:
    """Forget a key."""
    return {"deleted": await _open(ctx).delete(key)}


def _open(ctx: Context) -> Memory:
    """The tool call is already a step, so the operation runs in it without creating another."""
    return Memory(partial(frame_of(ctx).run.services.state.operate, ctx=ctx))


def _shown(match: Match) -> Json:
    value = match.value
    if len(text := as_text(value)) > MAX_SHOWN:
        value = f"{text[:MAX_SHOWN]} [cut: memory_get has all of it]"
    return {"key": match.key, "value": value, "score": float(f"{match.score:.2g}")}


MEMORY_TOOLS = [
    function_tool(each, read_only=each in (memory_get, memory_search), stateful=True)
    for each in (memory_put, memory_get, memory_search, memory_delete)
]
