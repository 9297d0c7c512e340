"""How taints spread through the tree of steps. `RunState` applies this as it folds events.

A step's input has all that its parent had seen by then, and its result goes back to the parent.
`guard/taint/` records where taints come in, and decides what a tainted agent may do.
"""

from collections.abc import Iterator

from covey.execution.step_state import USER_CODE, StepState
from covey.types import events as ev
from covey.types.taint import CLEAN, PRIVATE, Taint, joined
from covey.types.values import Json, texts_in

CODE_KINDS = (
    *(*USER_CODE, "workflow", "pool", "strategy", "batch", "evaluation", "undo"),
    *("mcp", "browser", "computer"),
)
"""The kinds of agent whose model calls, if any, are steps. Another kind may call a model unseen."""
ECHO_TOOLS = (
    *("todowrite", "read_result", "tool_search", "handoff", "request_access", "write"),
    *("memory_put", "memory_delete", "blackboard_write", "blackboard_delete", "blackboard_commit"),
)
"""Built-in tools whose results tell an agent nothing new."""
_PUBLIC_TOOLS = {*ECHO_TOOLS, "web_fetch", "web_search", "delegate", "ask_user", "skill"}


def inherit(step: StepState, event: ev.StepStarted) -> None:
    """Set the taint of a step's input."""
    parent = step.parent
    assert parent is not None
    siblings = parent.children
    if event.receives is not None and all(name in siblings for name in event.receives):
        seen = joined(result_taint(siblings[name]) for name in event.receives)
    elif event.split_after == "":
        seen = CLEAN
    elif event.split_after in siblings:
        seen = siblings[event.split_after].parent_taint
    elif event.action == "tool" and parent.reply_taint is not None:
        seen = parent.reply_taint  # The model wrote this call before any other call's result.
    else:
        seen = parent.taint
    step.input_taint = joined((step.input_taint, parent.input_taint, seen, event.input_taint))
    step.taint |= step.input_taint


def pass_up(step: StepState) -> None:
    """Give a finished step's taint to its parent."""
    parent = step.parent
    assert parent is not None
    if step.action == "model" or (step.action == "agent" and step.kind not in CODE_KINDS):
        step.taint = step.taint.through_a_model()
    elif not step.taint.is_private and _has_private_result(step, parent):
        step.taint |= PRIVATE
    step.parent_taint = parent.taint = parent.taint | result_taint(step)
    if step.action == "model":
        parent.reply_taint = parent.taint


def result_taint(step: StepState) -> Taint:
    """A number holds no instruction, but may be a secret."""
    if step.is_choice:
        return PRIVATE if step.taint.is_private else CLEAN
    return step.taint


def _has_private_result(step: StepState, parent: StepState) -> bool:
    if step.value is None:  # An error that the user's code raised may quote its data.
        return bool(step.traceback)
    if step.action == "tool":
        return not (
            step.name in _PUBLIC_TOOLS
            or step.name.startswith(("browser.", "computer.", "provider."))
        )
    # A model agent's own steps only list its tools and compute its instructions.
    return step.action == "step" and parent.kind != "model"


def is_choice(value: Json, schema: Json) -> bool:
    """Whether a value has only numbers, booleans and words that its schema spells out."""
    words = set(words_of_schema(schema))

    def is_fixed(part: Json) -> bool:
        if isinstance(part, dict):
            return words.issuperset(part) and all(map(is_fixed, part.values()))
        if isinstance(part, list):  # A long list of numbers or choices could spell out a text.
            return len(part) <= len(words) and all(isinstance(e, str) and e in words for e in part)
        return not isinstance(part, str) or part in words

    return is_fixed(value)


def words_of_schema(schema: Json) -> Iterator[str]:
    """The names of its properties, and its fixed choices."""
    if isinstance(schema, list):
        yield from (word for each in schema for word in words_of_schema(each))
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in ("enum", "const"):
                yield from texts_in(value, keys=True)
            elif key == "properties" and isinstance(value, dict):
                yield from (*value, *words_of_schema([*value.values()]))
            else:
                yield from words_of_schema(value)
