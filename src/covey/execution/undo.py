"""What a step records about the way to undo it. `runtime/undo` carries that out."""

import inspect
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import reduce
from typing import Any, TypeAlias

from covey.types.errors import ConfigError

UndoFunction: TypeAlias = Callable[..., Any]

UNDO = "undo"
"""The name of a step's note: `{"function": reference}`, or `{"agent": name}`."""
ON_FAILURE = "on_failure"
"""The name of the note on an agent whose failure undoes the run."""


def reference_to(function: UndoFunction) -> str:
    """`module:name`. A lambda or a nested function has a reference that finds nothing."""
    inner = getattr(function, "function", function)  # Of a tool.
    name = getattr(inner, "__qualname__", type(inner).__qualname__)
    reference = f"{getattr(inner, '__module__', '')}:{name}"
    return reference if function_at(reference) is function else f":{name}"


def function_at(reference: str) -> UndoFunction | None:
    """Looks only in modules that are loaded, so that a journal never chooses what is imported."""
    module, _, name = reference.partition(":")
    with suppress(KeyError, AttributeError):
        found = reduce(getattr, name.split("."), sys.modules[module])
        return found if callable(found) else None
    return None


def parameters_of(function: UndoFunction) -> list[inspect.Parameter]:
    """`ctx` gets the context, the first other one the result, and the rest the call's arguments."""
    try:
        parameters = inspect.signature(getattr(function, "function", function)).parameters
    except ValueError:  # Some built-in functions have no signature.
        return [inspect.Parameter("result", inspect.Parameter.POSITIONAL_ONLY)]
    return [each for each in parameters.values() if each.kind is not each.VAR_KEYWORD]


def require_usable(function: object, arguments: Collection[str], what: str) -> None:
    """Checked before the effect, and not only when the effect has to be undone."""
    if not callable(function):
        raise ConfigError(f"{what}: undo should be a function, not {function!r}")
    for each in [each for each in parameters_of(function) if each.name != "ctx"][1:]:
        is_optional = each.default is not each.empty or each.kind is each.VAR_POSITIONAL
        if not (is_optional or each.name in arguments):
            others = "".join(f", {name}" for name in arguments)
            raise ConfigError(
                f'{what}: its undo needs "{each.name}". An undo gets the result first, and may '
                f"also take: ctx{others}."
            )
