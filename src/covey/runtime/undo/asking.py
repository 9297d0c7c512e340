"""The questions that an undo run asks, and the names of the attempts that they lead to."""

from collections.abc import Iterator
from itertools import count

from covey.execution.context import Context
from covey.types.outcome import Answer
from covey.types.values import Json


async def ask_person(ctx: Context, name: str, question: str, data: Json = None) -> Answer:
    return await ctx.approve(
        question, data=data, name=name, needs_person=True, check=False, on_change="keep"
    )


def attempt_names(name: str) -> Iterator[str]:
    """Each attempt is a step of its own, since a resume would repeat the recorded failure."""
    yield name
    yield from (f"{name}.attempt-{number}" for number in count(2))
