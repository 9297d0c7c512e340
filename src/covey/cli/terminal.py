"""Terminal-only features: the live tree, and prompts that interrupt it."""

import asyncio
import contextlib
import os
import sys
import textwrap
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from covey.cli.output import masked, note, printable
from covey.cli.progress import FRAMES_PER_SECOND, MARKS, Line, Progress
from covey.cli.stdin import PROMPT, discard_typed
from covey.execution.threads import invoke
from covey.types.outcome import Approval

if TYPE_CHECKING:
    from covey.cli.editor import Editor

STREAMED_LINES = 3
MIN_LABEL = 16
WAITING_LINES = 3
_NO_CONTEXT = contextlib.nullcontext()


class Terminal:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._console = Console(file=sys.stderr, highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._shown = False
        self._left_open: set[str] = set()
        """The approvals whose prompts closed without an answer from this terminal."""
        self._prompting: Approval | None = None
        self.editor: Editor | None = None
        """In a chat, the editor draws the tree, above the line that is being typed."""

    @contextlib.asynccontextmanager
    async def showing(self, *, keep: bool = True) -> AsyncIterator[None]:
        """Draw the tree while the block runs. With `keep`, its last state stays on the screen."""

        async def redraw() -> None:
            while True:
                if not self._prompting:
                    self._announce_verdicts()
                if self._live:
                    self._live.update(self._tree(self._console.height - 2), refresh=True)
                await asyncio.sleep(1 / FRAMES_PER_SECOND)

        self._shown = True
        self._start()
        drawing = asyncio.create_task(redraw())
        try:
            async with (
                self.editor.during_turn(self._render_above_prompt) if self.editor else _NO_CONTEXT
            ):
                yield
        finally:
            drawing.cancel()
            self._shown = False
            self._close_prompt()
            self._stop()
            self._announce_verdicts()
            if keep:
                self._console.print(self._tree(None))

    @contextlib.asynccontextmanager
    async def asking(self, approval: Approval) -> AsyncIterator[None]:
        """Take the tree off the screen while the block asks a question."""
        async with self.editor.paused() if self.editor else _NO_CONTEXT:
            self._stop()
            self._prompting = approval
            try:
                self._announce_verdicts()
                self.discard_typed()
                yield
                self._prompting = None
            finally:
                self._close_prompt()
                self._start()

    async def read_line(self, prompt: str) -> str | None:
        """None for Ctrl-D. In a chat, Escape raises `Escaped`."""
        if self.editor:
            return await self.editor.ask(prompt)
        sys.stderr.write(prompt)
        sys.stderr.flush()
        if not (line := await _read_line()):
            note("")
        return line or None

    def discard_typed(self) -> None:
        if self.editor:
            self.editor.discard_typed()
        else:
            discard_typed()

    def _render_above_prompt(self) -> str:
        """The tree, and the lines that wait for the turn's end, with the terminal's codes."""
        assert self.editor is not None
        lines = [" ".join(masked(printable(each)).split()) for each in self.editor.lines]
        waiting = [_row((f"{PROMPT}{each}  (next)", "dim")) for each in lines[:WAITING_LINES]]
        height = self._console.height - 1 - self.editor.height - len(waiting)
        with self._console.capture() as drawn:
            self._console.print(Group(self._tree(max(height, 1)), *waiting), soft_wrap=False)
        return drawn.get()

    def _close_prompt(self) -> None:
        """End the line of a question that was not answered here."""
        if asked := self._prompting:
            self._prompting = None
            self.discard_typed()  # Or half an answer would go to the next question, or the shell.
            self._left_open.add(asked.id)
            if not self.editor:
                note("")

    def _announce_verdicts(self) -> None:
        """An answer is announced only once it is in the journal, after its prompt has closed."""
        for id in self._left_open & self._progress.verdicts.keys():
            self._left_open.remove(id)
            note(f"{id} was {self._progress.verdicts[id]}")

    def _start(self) -> None:
        if self._shown and not (self._live or self.editor):
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()

    def _stop(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _tree(self, height: int | None) -> Group:
        rows = [row for line in self._progress.lines() for row in self._rows(line)]
        if height is not None and len(rows) > height:
            latest = [Text("  …", "dim"), *rows[2 - height :]] if height > 2 else []
            rows = [rows[0], *latest]
        return Group(*rows)

    def _rows(self, line: Line) -> list[Text]:
        margin, text = "  " * line.indent, printable(line.text)
        if line.status == "streamed":
            wrapped = textwrap.wrap(text, max(20, self._console.width - len(margin)))
            return [_row((margin + each, "dim")) for each in wrapped[-STREAMED_LINES:]]
        if line.status is None:
            return [_row((margin + text, "dim"))]
        mark, colour = MARKS[line.status]
        # In a narrow window, truncate the arguments first, and then the time and cost.
        label = Text(text)
        label_width = self._console.width - len(margin) - len(line.remark) - 4
        label.truncate(max(label_width, MIN_LABEL), overflow="ellipsis")
        return [_row(margin, (mark, colour), f" {label.plain}  ", (line.remark, "dim"))]


def _row(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


async def _read_line() -> str:
    """The wait can be cancelled, since the answer may come from another process."""
    if sys.platform == "win32":
        return str(await invoke(sys.stdin.readline))
    descriptor, loop = sys.stdin.fileno(), asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
        return os.read(descriptor, 4096).decode(errors="replace")
    finally:
        loop.remove_reader(descriptor)
