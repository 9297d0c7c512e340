"""A task as the first message that a model reads."""

from collections.abc import Callable

from covey.agents.excerpts import Excerpts
from covey.types.errors import CoveyError
from covey.types.messages import File, Message
from covey.types.shared import Shared, shared_text, without_copying
from covey.types.task import Task
from covey.types.text import SAVE_OR_DECLARE_ATTACHMENT, DecodeError
from covey.types.values import Json, as_text, encode


def first_message(task: Task, excerpts: Excerpts, capacity: int | None) -> Message:
    """Files, input and earlier results take `capacity` bytes at most."""

    def fitted(texts: list[str]) -> list[str]:
        if capacity is None or sum(len(text.encode()) for text in texts) <= capacity:
            return texts
        return excerpts.share([(f"task-{n}", text) for n, text in enumerate(texts, 1)], capacity)

    pieces = _pieces(task, fitted)
    message = Message("user", "".join(pieces), tuple(f for f in task.files if f.is_media))
    if any(isinstance(piece, Shared) for piece in pieces):
        message.pieces.extend(pieces)
    return message


def whole_text(task: Task) -> str:
    return "".join(_pieces(task, fitted=lambda texts: texts))


def _pieces(task: Task, fitted: Callable[[list[str]], list[str]]) -> list[str]:
    """Files, input and earlier results come first. The prompt comes last, and is never cut."""
    sections = [("file", file.name, _text_of(file)) for file in task.files if not file.is_media]
    if task.input is not None:
        sections.append(("input", "", as_text(task.input)))
    results = without_copying(task.context)
    sections += [("result", name, _result_text(result)) for name, result in results.items()]

    pieces: list[str] = []
    texts = fitted([text for *_, text in sections])
    for (tag, name, _), text in zip(sections, texts, strict=True):
        attribute = f" name={encode(name).decode()}" if name else ""
        pieces += [f"<{tag}{attribute}>\n", text, f"\n</{tag}>", "\n\n"]
    if task.prompt:
        return [*pieces, task.prompt]
    # Providers refuse an empty message, and an agent's instructions may be all that it needs.
    return pieces[:-1] or ["Begin."]  # Without the last separator.


def _result_text(result: Json) -> str:
    return result.cached(shared_text) if isinstance(result, Shared) else as_text(result)


def _text_of(file: File) -> str:
    try:
        return file.text()
    except DecodeError as error:
        formats = "Attach a PDF, a PNG, JPEG, GIF or WebP image, or text."
        remedy = f"{formats} {SAVE_OR_DECLARE_ATTACHMENT}"
        problem = f"a model cannot read the attached file {error.explain(file.name, remedy)}"
        raise CoveyError(problem, kind="input") from None
