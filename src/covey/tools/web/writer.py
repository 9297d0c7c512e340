"""Builds Markdown-like text. Breaks, spaces and marks are written only before the next word."""

import re
from dataclasses import dataclass

LINE, PARAGRAPH = 1, 2
_MAX_INDENT = 12


@dataclass(slots=True)
class _Margin:
    next_line: str
    later_lines: str


@dataclass(slots=True)
class _Span:
    opening: str
    closing: str
    begun: bool = False


class Writer:
    def __init__(self) -> None:
        self.size = 0
        self._pieces: list[str] = []
        self._margins: list[_Margin] = []
        self._spans: list[_Span] = []
        self._breaks = 0
        self._space = False

    def __str__(self) -> str:
        return "".join(self._pieces).lstrip("\n")

    @property
    def position(self) -> int:
        return len(self._pieces)

    def text(self, text: str) -> None:
        self._space |= text[:1].isspace()
        if not (words := " ".join(text.split())):
            return
        if self._breaks or not self._pieces:
            self._put("\n" * self._breaks + self._margin())
        elif self._space:
            self._put(" ")
        for span in self._spans:
            if not span.begun:
                self._put(span.opening)
                span.begun = True
        self._put(words)
        self._breaks, self._space = 0, text[-1].isspace()

    def code(self, code: str, language: str) -> None:
        """Write a fenced block, without a margin, which would change the code."""
        ticks = max((len(each[0]) for each in re.finditer("`+", code)), default=0)
        fence = "`" * max(3, ticks + 1)
        self.gap(PARAGRAPH)
        self._put(f"\n\n{fence}{language}\n{code}\n{fence}")

    def gap(self, breaks: int) -> None:
        """End the line, and close the spans that have begun on the line."""
        while self._spans and self._spans[0].begun:
            self.end_span()
        self._breaks = max(self._breaks, breaks)

    def indent(self, first_line: str, later_lines: str) -> None:
        self._margins.append(_Margin(first_line, later_lines))

    def dedent(self) -> None:
        self._margins.pop()

    def start_span(self, opening: str, closing: str) -> None:
        self._spans.append(_Span(opening, closing))

    def end_span(self) -> None:
        if self._spans and (span := self._spans.pop()).begun:
            self._put(span.closing)

    def take_cells(self, positions: list[int]) -> list[str]:
        """Remove the cells that start at `positions`, and return each cell as one line."""
        ends = [*positions[1:], self.position]
        cells = ["".join(self._pieces[a:b]) for a, b in zip(positions, ends, strict=True)]
        del self._pieces[positions[0] :]
        return [" ".join(cell.split()) for cell in cells]

    def suspend_margins(self) -> list[_Margin]:
        margins, self._margins = self._margins, []
        return margins

    def restore_margins(self, margins: list[_Margin]) -> None:
        self._margins = margins

    def set_gap(self, breaks: int) -> None:
        self._breaks = breaks

    def _margin(self) -> str:
        margin = ""
        for each in self._margins[-_MAX_INDENT:]:
            margin += each.next_line
            each.next_line = each.later_lines
        return margin

    def _put(self, piece: str) -> None:
        self._pieces.append(piece)
        self.size += len(piece)
