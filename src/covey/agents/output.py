"""An agent's declared output: a JSON Schema or a Python type."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from covey.types.declared import DeclaredType, TypeLike
from covey.types.values import InexactJson, Json, as_text, decode_exact

OutputLike: TypeAlias = TypeLike


class Output(DeclaredType):
    def __init__(self, declared: OutputLike, what: str) -> None:
        super().__init__(declared, f"{what}: output")

    @property
    def instruction(self) -> str:
        return (
            "Give your final answer as JSON that matches this schema, and nothing else:\n"
            + as_text(self.schema)
        )

    def parse(self, text: str) -> Json:
        """The answer in a model's reply. Raises `ValueError` with what the model should correct."""
        first_problem: ValueError | None = None
        is_text = self.schema.get("type") == "string"
        try:
            values = values_in(text)
        except InexactJson:
            if not is_text:
                raise
            values = []
        for value in [*values, text.strip()] if is_text else values:
            try:
                return self.checked(value)
            except ValueError as error:
                first_problem = first_problem or error
        raise first_problem or ValueError("the reply is not valid JSON")


def values_in(text: str) -> list[Json]:
    """The whole text as JSON, or else each fenced block, or else each object or list in it.

    Raises `InexactJson` for a duplicate key or an infinite number.
    """
    # JSON cannot hold a raw line break, so a fence at the start of a line is never inside a value.
    fences = list(re.finditer(r"^[ \t]*`{3,}[\w-]*[ \t]*\r?$", text, re.MULTILINE))
    blocks = [text[a.end() : b.start()] for a, b in zip(fences[::2], fences[1::2], strict=False)]
    values = []
    for candidates in ([text], blocks, _bracketed(text)):
        for candidate in candidates:
            try:
                values.append(decode_exact(candidate))
            except InexactJson:
                raise
            except ValueError:
                continue
        if values:
            break
    return values


def _bracketed(text: str) -> Iterator[str]:
    """Only the outermost brackets: a part of a broken answer must not pass for the whole."""
    depth = start = 0
    for token in re.finditer(r'"(?:[^"\\\n]|\\.)*"|[\[\]{}]', text):
        if token[0] in "[{":
            start = start if depth else token.start()
            depth += 1
        elif token[0] in "]}" and depth and not (depth := depth - 1):
            yield text[start : token.end()]
