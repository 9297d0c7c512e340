"""What a step records about the way to undo it. `runtime/undo` carries that out."""

import inspect
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import reduce, update_wrapper
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any, TypeAlias

from covey.types.errors import ConfigError
from covey.types.values import Json

if TYPE_CHECKING:
    from covey.execution.step_state import StepState

UndoFunction: TypeAlias = Callable[..., Any]

UNDO = "undo"
"""The name of a step's note: the `agent`, or the `function` and the tool's `defaults`."""
UNDO_SUFFIX = ":undo"
"""A run has at most one undo run, since that run's id is its own with this suffix."""
FILES = "files-changed-"
"""Followed by a number, the note of a step's `changes` to files. See `covey.snapshots`."""
BEFORE_FILES = "files-before-"
"""Followed by the same number, the note of where the files' earlier state is kept meanwhile."""
TAINTS_REMOVED = "taints-removed"
"""A write's note of the taints of the text that it replaced, which an undo brings back."""
FILES_TO_RESTORE = "files-to-restore"
"""A fork's note of the changes to take back before it begins."""
ON_FAILURE = "on_failure"
"""The name of the note on an agent whose failure undoes the run."""


def file_notes(step: "StepState") -> list[Json]:
    return [data for name, data in (step.notes or {}).items() if name.startswith(FILES)]


def pending_snapshot(step: "StepState") -> Json:
    """The note of the name `BEFORE_FILES`, if the step has yet to record what it changed."""
    return step.notes and step.notes.get(f"{BEFORE_FILES}{len(file_notes(step)) + 1}")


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


def with_variables_as_now(function: UndoFunction) -> UndoFunction:
    """A copy of a closure, so that an undo made in a loop keeps its own round's variables."""
    if not (isinstance(function, FunctionType) and function.__closure__):
        return function
    cells = tuple(CellType(each.cell_contents) for each in function.__closure__)
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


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
    if isinstance(function, FunctionType) and any(map(_is_empty, function.__closure__ or ())):
        raise ConfigError(
            f"{what}: its undo reads a variable that is set only after the step. Let the undo take "
            "the result as its parameter."
        )
    for each in [each for each in parameters_of(function) if each.name != "ctx"][1:]:
        is_optional = each.default is not each.empty or each.kind is each.VAR_POSITIONAL
        if not (is_optional or each.name in arguments):
            others = "".join(f", {name}" for name in arguments)
            raise ConfigError(
                f'{what}: its undo needs "{each.name}". An undo gets the result first, and may '
                f"also take: ctx{others}."
            )


def _is_empty(cell: CellType) -> bool:
    with suppress(ValueError):
        _ = cell.cell_contents
        return False
    return True
