"""Each part of a task reaches a foreign agent, or the call fails before it starts.

Earlier results, and whatever a workflow gives to all its steps, may be dropped, since a step takes
only what it needs. Files may never be dropped: a step that skipped a file would still answer.
"""

import re
from collections.abc import Collection
from typing import Literal, TypeAlias

from covey.execution.context import Context, frame_of
from covey.types.errors import NothingDone
from covey.types.messages import File
from covey.types.task import Task
from covey.types.values import Json

FileKind: TypeAlias = Literal["text", "image", "pdf", "binary"]

MODEL_FILES: tuple[FileKind, ...] = ("text", "image", "pdf")
ALL_FILES: tuple[FileKind, ...] = (*MODEL_FILES, "binary")

_PROMPT = "the prompt"
_PLURALS = {"text": "text", "image": "images", "pdf": "PDFs", "binary": "binary files"}
_FILE_ADVICE = "In a workflow, `receives` keeps files from a step."
_ENCODING_ADVICE = "Save text as UTF-8, or name its encoding, as in --encoding cp1252. "
# Matches a repeated step. The workflow has added its reason to a prompt that was accepted before.
_LATER_ROUND = re.compile(r"\.round-\d+$")


class InputRefused(NothingDone):
    """Raised only before the agent starts."""

    kind = "input"


def require_file_kinds(agent: str, task: Task, kinds: Collection[FileKind]) -> None:
    if set(kinds) >= set(ALL_FILES):
        return
    refused = {file.name: kind for file in task.files if (kind := _kind_of(file)) not in kinds}
    if refused:
        readable = " or ".join(_PLURALS[kind] for kind in kinds) or "nothing"
        encoding = _ENCODING_ADVICE if "binary" in refused.values() else ""
        raise InputRefused(
            f'"{agent}" cannot read {", ".join(refused)}. Attach {readable}. '
            f"{encoding}{_FILE_ADVICE}"
        )


def refuse_dropped(agent: str, dropped: Task, shared: Collection[str], advice: str) -> None:
    """Raise unless all of `dropped` is earlier results, or is named in `shared`."""
    names = [name for name in _parts(dropped) if name not in shared]
    names += [f"the file {file.name}" for file in dropped.files]
    if names:
        raise InputRefused(
            f'"{agent}" cannot take {", ".join(names)}. {advice}'
            + f" {_FILE_ADVICE}" * bool(dropped.files)
        )


def shared_parts(task: Task, ctx: Context) -> set[str]:
    """The names of the parts of `task` that the workflow gives to every step."""
    step, parts = frame_of(ctx), _parts(task)
    if step.parent is step.run.top and step.run.state.started.origin:
        return set(parts)  # A fan-out's part on a cluster, whose workflow is in another run.
    if not step.parent or step.parent.scope.shared_task is None:
        return set()
    common = _parts(step.parent.scope.shared_task)
    shared = {name for name in parts.keys() & common if parts[name] == common[name]}
    return shared | {_PROMPT} if _LATER_ROUND.search(step.name) else shared


def _parts(task: Task) -> dict[str, Json]:
    parts: dict[str, Json] = {_PROMPT: task.prompt} if task.prompt.strip() else {}
    if isinstance(task.input, dict):
        return parts | {f'the input key "{key}"': value for key, value in task.input.items()}
    return parts if task.input is None else parts | {"the input": task.input}


def _kind_of(file: File) -> FileKind:
    if file.is_media:
        return "image" if file.is_image else "pdf"
    try:
        file.text()
    except ValueError:
        return "binary"
    return "text"
