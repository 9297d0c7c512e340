"""The step of `ctx.step`, with its arguments to record."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from covey.execution.threads import invoke
from covey.execution.tool import Arguments, FunctionStep
from covey.types.values import Json, displayed, sort_sets

if TYPE_CHECKING:
    from covey.execution.context import Context


def function_step(
    name: str, function: Callable[..., Any], args: Sequence[object], **options: Any
) -> tuple[FunctionStep, Arguments]:
    """The function gets `args` themselves. The recorded arguments only identify the call."""

    def call(_: Arguments, ctx: "Context") -> Awaitable[Any]:
        return invoke(partial(function, *args), name=ctx.key, gives_result=True)

    step = FunctionStep(name=name, invoke=call, function_name=_name_of(function), **options)
    return step, {"args": [*map(_recorded, args)]}


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def _recorded(argument: object) -> Json:
    """A value with no JSON form becomes its type's name."""
    placeholder = f"<{type(argument).__name__}>"
    if hasattr(argument, "__next__"):  # Reading an iterator would use it up.
        return placeholder
    try:
        return sort_sets(argument, displayed(argument))
    except (ValueError, TypeError):
        return placeholder
