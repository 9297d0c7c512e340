"""Separates thinking that a server puts at the start of the text, between tags."""

from typing import Literal

# Gemini uses "thought". Open models use "think", on servers that do not parse their output.
_TAGS = ("thought", "think")


class InlineThinking:
    """Splits streamed text into thinking and answer. `feed` and `end` return that pair.

    A tag may be split across pieces, so text that could be the start of a tag is held back.
    """

    def __init__(self) -> None:
        self.tag = ""
        self._held = ""
        self._position: Literal["before", "inside", "after", "answer"] = "before"

    @property
    def is_open(self) -> bool:
        return self._position == "inside"

    def feed(self, piece: str) -> tuple[str, str]:
        thought, text, self._held = "", self._held + piece, ""
        if self._position == "before":
            text = self._before(text)
        if self._position == "inside":
            thought, text = self._inside(text)
        if self._position == "after" and (text := text.lstrip()):
            self._position = "answer"
        return thought, text

    def end(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self.is_open else ("", held)

    def _before(self, text: str) -> str:
        start = text.lstrip()
        if tag := next((tag for tag in _TAGS if start.startswith(f"<{tag}>")), ""):
            self.tag, self._position = tag, "inside"
            return start.removeprefix(f"<{tag}>")
        if any(f"<{tag}>".startswith(start) for tag in _TAGS):
            self._held = text
            return ""
        self._position = "answer"
        return text

    def _inside(self, text: str) -> tuple[str, str]:
        closing = f"</{self.tag}>"
        thought, closed, rest = text.partition(closing)
        if closed:
            self._position = "after"
        elif "<" in text and closing.startswith(tail := text[text.rindex("<") :]):
            thought, self._held = text.removesuffix(tail), tail
        return thought, rest
