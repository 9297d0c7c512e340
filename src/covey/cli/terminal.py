"""Terminal-only features: the live tree, and interactive approval prompts."""

import asyncio
import contextlib
import os
import sys
import textwrap
from collections.abc import AsyncIterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from covey.cli.keyboard import Keyboard
from covey.cli.output import describe_approval, json_argument, masked, note, printable, whoami
from covey.cli.progress import MARKS, Line, Progress
from covey.execution.threads import invoke
from covey.types.errors import ConfigError
from covey.types.outcome import Answer, Approval

FRAMES_PER_SECOND = 10
STREAMED_LINES = 3
MIN_LABEL = 16


class Terminal:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._console = Console(file=sys.stderr, highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._asking = asyncio.Lock()
        self._shown = False
        self._left_open: set[str] = set()
        self._prompting: Approval | None = None
        self.keyboard: Keyboard | None = None

    @contextlib.asynccontextmanager
    async def showing(self, *, keep: bool = True) -> AsyncIterator[None]:
        """Draw the tree while the block runs. With `keep`, its last state stays on the screen."""

        async def redraw() -> None:
            while True:
                if self._live:
                    self._tell_verdicts()
                    typed = self._typed()
                    tree = self._tree(self._console.height - 2 - len(typed))
                    self._live.update(Group(tree, *typed), refresh=True)
                await asyncio.sleep(1 / FRAMES_PER_SECOND)

        self._shown = True
        self._start()
        drawing = asyncio.create_task(redraw())
        try:
            with self.keyboard.listening() if self.keyboard else contextlib.nullcontext():
                yield
        finally:
            drawing.cancel()
            self._shown = False
            self._close_prompt()
            self._stop()
            self._tell_verdicts()
            if keep:
                self._console.print(self._tree(None))

    async def ask(self, approval: Approval) -> Answer | None:
        async with self._asking, contextlib.AsyncExitStack() as stack:
            if self.keyboard:
                stack.enter_context(self.keyboard.paused())
            self._stop()
            self._prompting = approval
            try:
                self._tell_verdicts()
                _discard_typed()
                note(f"\n{describe_approval(approval)}")
                answer = await _answer(approval)
                self._prompting = None
                return answer
            finally:
                self._close_prompt()
                self._start()

    def tell(self, text: str) -> None:
        if not self._prompting:
            self._console.print(Text(masked(printable(text))))

    def _typed(self) -> list[Text]:
        """The end of the line that is being typed."""
        if not (self.keyboard and self.keyboard.draft):
            return []
        return [_row("> " + printable(self.keyboard.draft)[-max(self._console.width - 4, 1) :])]

    def _close_prompt(self) -> None:
        """End the line of a question that was not answered here."""
        if asked := self._prompting:
            self._prompting = None
            _discard_typed()  # Or half an answer would go to the next question, or to the shell.
            self._left_open.add(asked.id)
            note("")

    def _tell_verdicts(self) -> None:
        """An answer is announced only once it is in the journal, after its prompt has closed."""
        for id in self._left_open & self._progress.verdicts.keys():
            self._left_open.remove(id)
            note(f"{id} was {self._progress.verdicts[id]}")

    def _start(self) -> None:
        if self._shown and not self._live:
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


async def _answer(approval: Approval) -> Answer | None:
    takes_result = approval.kind == "unknown_outcome"
    prompt = "[y]es, [n]o or [l]ater, and a note if you like: "
    if takes_result:
        prompt = "[y]es, run it; [r]esult JSON, it did happen; [n]o, nobody knows; or [l]ater: "
    while True:
        sys.stderr.write(prompt)
        sys.stderr.flush()
        if not (line := await _read_line()):
            note("")
            return None
        word, _, remark = line.strip().partition(" ")
        word = word.lower().rstrip(",:")
        if word in ("y", "yes", "n", "no"):
            return Answer(word.startswith("y"), whoami(), remark.strip())
        if word in ("l", "later"):
            return None
        if takes_result and word in ("r", "result"):
            try:
                if (result := json_argument(remark, "the result")) is not None:
                    return Answer(False, whoami(), data=result)
            except ConfigError as error:
                note(f'{error} For example: r "refund 8812"')


def _discard_typed() -> None:
    """What was typed before the question appeared is not an answer to it."""
    if sys.platform != "win32":
        import termios

        with contextlib.suppress(termios.error):  # The terminal may have gone.
            termios.tcflush(sys.stdin.fileno(), termios.TCIFLUSH)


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
