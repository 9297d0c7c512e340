"""Separates thinking that a server puts at the start of the text, between tags."""

from typing import Literal

# Gemini uses the first, and open models on a server that does not parse their output the second.
_TAGS = ("thought", "think")


class InlineThinking:
    """Sorts pieces of text into what is thought and what is said, and returns those two.

    A tag may be cut anywhere, so whatever could be the start of one is held back.
    """

    def __init__(self) -> None:
        self.tag = ""
        self._held = ""
        self._place: Literal["before", "inside", "after", "answer"] = "before"

    @property
    def is_open(self) -> bool:
        return self._place == "inside"

    def feed(self, piece: str) -> tuple[str, str]:
        thought, text, self._held = "", self._held + piece, ""
        if self._place == "before":
            text = self._before(text)
        if self._place == "inside":
            thought, text = self._inside(text)
        if self._place == "after" and (text := text.lstrip()):
            self._place = "answer"
        return thought, text

    def end(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self.is_open else ("", held)

    def _before(self, text: str) -> str:
        start = text.lstrip()
        if tag := next((tag for tag in _TAGS if start.startswith(f"<{tag}>")), ""):
            self.tag, self._place = tag, "inside"
            return start.removeprefix(f"<{tag}>")
        if any(f"<{tag}>".startswith(start) for tag in _TAGS):
            self._held = text
            return ""
        self._place = "answer"
        return text

    def _inside(self, text: str) -> tuple[str, str]:
        closing = f"</{self.tag}>"
        thought, closed, rest = text.partition(closing)
        if closed:
            self._place = "after"
        elif "<" in text and closing.startswith(tail := text[text.rindex("<") :]):
            thought, self._held = text.removesuffix(tail), tail
        return thought, rest
