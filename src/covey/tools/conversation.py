"""`ask_user` and `handoff`: the tools with which a model leads a conversation."""

from collections.abc import Mapping
from functools import cache

from covey.execution.context import Context, call_from_code, frame_of
from covey.execution.handoffs import MAX_HANDOFFS
from covey.execution.tool import Tool
from covey.execution.wait_steps import question_step, text_of
from covey.tools.delegate import with_agents
from covey.tools.function import function_tool
from covey.types.errors import ToolError
from covey.types.task import Task
from covey.types.text import DecodeError
from covey.types.values import Json

ASK_USER, HANDOFF = "ask_user", "handoff"


async def _ask_user(question: str, ctx: Context, options: list[str] | None = None) -> object:
    """Ask the user for something that you need in order to go on, and get their answer.

    Args:
        question: One short question.
        options: Answers to choose from, if there are few. The user may give another.
    """
    message = await call_from_code(ctx, *question_step(question, options or (), None, None), "ask")
    parts: list[object] = [text_of(message)]
    for file in Task.from_json(message).files:
        try:
            parts.append(file if file.is_image else f"[{file.name}]\n{file.text()}")
        except DecodeError:
            parts.append(f"[The user attached {file.name}, which you cannot read here.]")
    return parts if parts[1:] else parts[0]


@cache
def ask_user() -> Tool:
    return function_tool(_ask_user, name=ASK_USER, read_only=True)


async def _handoff(agent: str, reason: str, ctx: Context) -> Json:
    """Hand the conversation to another agent, who answers the user from now on.

    That agent sees the whole conversation. Say nothing more yourself.

    Args:
        agent: Its name.
        reason: Why, and what it should know.
    """
    if frame_of(ctx).scope.handoff_count >= MAX_HANDOFFS:
        raise ToolError("this turn has been handed off too often. Answer the user yourself.")
    return {"handed_to": agent, "reason": reason}


def handoff_among(agents: Mapping[str, str]) -> Tool:
    """`handoff` for these agents, given as descriptions by name. The loop acts on its result."""
    return with_agents(_generic_handoff(), agents)


@cache
def _generic_handoff() -> Tool:
    return function_tool(_handoff, name=HANDOFF, subject="agent", read_only=True)
