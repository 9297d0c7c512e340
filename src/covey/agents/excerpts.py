"""Bounded views of long texts, and the tool that pages through the rest."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

from pydantic import Field

from covey.execution.tool import Tool
from covey.tools.function import function_tool
from covey.types.errors import ToolError, unknown

MAX_BYTES = 100_000
MIN_BYTES = 300
PAGER = "read_result"
_NOTICE_BYTES = 200


class Excerpts:
    """The full texts come from recorded steps, so a resume has them again."""

    def __init__(self) -> None:
        self._full_texts: dict[str, str] = {}
        self.page_bytes = MAX_BYTES

    @property
    def any(self) -> bool:
        return bool(self._full_texts)

    def share(self, texts: Sequence[tuple[str, str]], capacity: int | None) -> list[str]:
        """Cut the (id, text) pairs so that together they take about `capacity` bytes.

        Short texts stay whole, and the long ones share what is left.
        """
        left = capacity or len(texts) * MAX_BYTES
        if len(texts) == 1:
            return [self.cut(*texts[0], min(MAX_BYTES, max(MIN_BYTES, left)))]
        shown = [""] * len(texts)
        by_length = sorted(range(len(texts)), key=lambda n: len(texts[n][1]))
        for place, number in enumerate(by_length):
            share = min(MAX_BYTES, max(MIN_BYTES, left // (len(texts) - place)))
            shown[number] = self.cut(*texts[number], share)
            left -= len(shown[number].encode())
        return shown

    def cut(self, id: str, text: str, max_bytes: int) -> str:
        """`text` if it fits in `max_bytes`; otherwise its start and its end, with a notice."""
        if len(text) <= max_bytes and len(text.encode()) <= max_bytes:
            return text
        text = self._full_texts.setdefault(id, text)  # It may be an excerpt already.
        capacity = max_bytes - _NOTICE_BYTES
        head = _truncate(text, capacity * 4 // 5)
        tail = _truncate(text[: -capacity // 5 - 1 : -1], capacity // 5)[::-1]
        return (
            f"{head}\n[Cut: characters {len(head):,} to {len(text) - len(tail):,} of {len(text):,} "
            f'are left out. Read them with {PAGER}(id="{id}", offset={len(head)}).]\n{tail}'
        )

    @cached_property
    def pager(self) -> Tool:
        async def read_result(id: str, offset: Annotated[int, Field(ge=0)] = 0) -> str:
            """Read more of a text that was cut.

            Args:
                id: The id given where the text was cut.
                offset: The character to start from.
            """
            if (text := self._full_texts.get(id)) is None:
                raise ToolError(unknown("id", id, self._full_texts))
            size = self.page_bytes
            page = _truncate(text[offset : offset + size], size - _NOTICE_BYTES)
            if (end := offset + len(page)) >= len(text):
                return f"{page}\n[End of the text.]"
            more = f'{PAGER}(id="{id}", offset={end})'
            return f"{page}\n[Of {len(text):,} characters. Go on with {more}.]"

        return function_tool(read_result, read_only=True)


def _truncate(text: str, size: int) -> str:
    return text[:size].encode()[:size].decode(errors="ignore")
