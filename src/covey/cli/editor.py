"""The chat's line editor. It stays open during a turn, below the live tree."""

import asyncio
import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, TextIO, cast

from prompt_toolkit import ANSI, Application, PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_completions, has_focus
from prompt_toolkit.history import DummyHistory, History
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output.vt100 import Vt100_Output

from covey.cli.output import printable
from covey.cli.progress import FRAMES_PER_SECOND
from covey.cli.stdin import EXITS, PROMPT, Escaped, discard_typed

# Escape also begins the codes of arrow keys and of Alt with a key, so it waits for what may follow.
ESCAPE_SECONDS = 0.1
MENU_ROWS = 6


class Editor:
    """Enter puts a line in `lines`. An unsent draft is kept while the editor is closed."""

    def __init__(self, history: History, commands: Callable[[], Mapping[str, str]]) -> None:
        """`commands` returns the description of each slash command, by its name."""
        self.lines = deque[str]()
        """Whole lines that nothing has used yet."""
        self.on_escape: Callable[[], None] = lambda: None
        self._input = _Input(sys.stdin)
        self._output = Vt100_Output.from_pty(sys.stderr, term=os.environ.get("TERM"))
        # The terminal's reply to a query for the cursor's place could arrive after a prompt closed.
        self._output.enable_cpr = False
        self._session = PromptSession[str](
            lambda: ANSI(self._above() + PROMPT),
            multiline=True,
            prompt_continuation=" " * len(PROMPT),
            history=history,
            completer=_CommandCompleter(commands),
            complete_while_typing=False,
            reserve_space_for_menu=MENU_ROWS,
            key_bindings=self._bindings(),
            enable_suspend=True,
            erase_when_done=True,
            input=self._input,
            output=self._output,
        )
        self._above: Callable[[], str] = str
        self._stderr = _AbovePrompt(sys.stderr)
        self._screen = asyncio.Lock()
        self._editing: asyncio.Task[None] | None = None
        self._has_input = asyncio.Event()

    @property
    def height(self) -> int:
        buffer = self._session.default_buffer
        return buffer.document.line_count + MENU_ROWS * bool(buffer.complete_state)

    async def next_line(self) -> str | None:
        """None after Ctrl-C on an empty line."""
        if not self.lines:
            self._has_input.clear()
            async with self._open():
                await self._has_input.wait()
        return self.lines.popleft() if self.lines else None

    @contextlib.asynccontextmanager
    async def during_turn(self, above: Callable[[], str]) -> AsyncIterator[None]:
        """Take lines while the block runs. `above` returns the rows to draw over the prompt."""
        self._above, self._input.is_in_turn = above, True
        try:
            with contextlib.redirect_stdout(cast("TextIO", self._stderr)):
                async with self._open():
                    yield
        finally:
            self._above, self._input.is_in_turn = str, False

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Leave the terminal to a question."""
        try:
            await self._close()
            yield
        finally:
            if self._input.is_in_turn:
                self._start()

    async def ask(self, prompt: str) -> str | None:
        """Read an answer, which is kept out of the history. None for Ctrl-D. Raises `Escaped`."""
        keys = KeyBindings()
        keys.add("escape")(_if_alone(lambda event: event.app.exit(exception=Escaped)))
        session = PromptSession[str](
            prompt,
            history=DummyHistory(),
            key_bindings=keys,
            interrupt_exception=Escaped,
            enable_suspend=True,
            input=self._input,
            output=self._output,
        )
        try:
            return await self._prompt(session, Document)
        except EOFError:
            return None

    def discard_typed(self) -> None:
        discard_typed()
        clear_typeahead(self._input)

    def restore_terminal(self) -> None:
        """For a process that may exit before the editor can close."""
        import termios

        with contextlib.suppress(OSError, termios.error):  # The terminal may have gone.
            termios.tcsetattr(self._input.fileno(), termios.TCSANOW, self._input.usual_mode)
            os.write(self._output.fileno(), b"\x1b[?2004l")  # Ends bracketed paste.

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        with contextlib.redirect_stderr(cast("TextIO", self._stderr)):
            self._start()
            try:
                yield
            finally:
                self._input.is_in_turn = False  # So a question that ends later reopens nothing.
                await self._close()
                self._stderr.finish_line()

    def _start(self) -> None:
        self._editing = self._editing or asyncio.create_task(self._edit())

    async def _close(self) -> None:
        if editing := self._editing:
            self._editing = None
            editing.cancel()
        async with self._screen:
            pass

    async def _edit(self) -> None:
        session = self._session
        session.refresh_interval = 1 / FRAMES_PER_SECOND if self._input.is_in_turn else 0
        session.layout.focus(DEFAULT_BUFFER)  # A search of the history may have been cut short.
        try:
            await self._prompt(session, lambda: session.default_buffer.document)
        except EOFError:  # The terminal has gone.
            self._send(EXITS[0])

    async def _prompt(self, session: PromptSession[str], draft: Callable[[], Document]) -> str:
        app = session.app
        is_escape_a_key = self._input.is_in_turn or session is not self._session
        app.ttimeoutlen, app.timeoutlen = ESCAPE_SECONDS, ESCAPE_SECONDS if is_escape_a_key else 1
        async with self._screen:
            with self._stderr.above(app):
                return await session.prompt_async(
                    default=draft(), handle_sigint=False, set_exception_handler=False
                )

    def _send(self, line: str) -> None:
        self.lines.append(line)
        self._has_input.set()

    def _bindings(self) -> KeyBindings:
        keys, is_editing = KeyBindings(), has_focus(DEFAULT_BUFFER)

        @keys.add("enter", filter=is_editing)
        def send(event: KeyPressEvent) -> None:
            buffer = event.current_buffer
            if buffer.document.text_before_cursor.endswith("\\"):
                buffer.delete_before_cursor()
                return new_line(event)
            if line := buffer.text.rstrip():
                self._send(line)
            return buffer.reset(append_to_history=bool(line))

        @keys.add("escape", "enter", filter=is_editing)
        @keys.add("escape", "c-j", filter=is_editing)
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.newline(copy_margin=False)

        @keys.add("escape", filter=is_editing & has_completions)
        def close_menu(event: KeyPressEvent) -> None:
            event.current_buffer.cancel_completion()

        @keys.add("escape", filter=is_editing & ~has_completions)
        @_if_alone
        def stop_turn(_: KeyPressEvent) -> None:
            if self._input.is_in_turn:
                self.on_escape()

        @keys.add("c-c", filter=is_editing)
        def clear_or_quit(event: KeyPressEvent) -> None:
            if not event.current_buffer.text:
                self._has_input.set()
            event.current_buffer.reset()

        @keys.add("c-d", filter=is_editing)
        def delete_or_exit(event: KeyPressEvent) -> None:
            if event.current_buffer.text:
                event.current_buffer.delete()
            else:
                self._send(EXITS[0])

        return keys


def _if_alone(handle: Callable[[KeyPressEvent], None]) -> Callable[[KeyPressEvent], None]:
    """Alt with an unbound key, and the code of an unknown key, begin with Escape too."""
    return lambda event: handle(event) if len(event.key_processor.key_buffer) == 1 else None


class _Input(Vt100Input):
    """During a turn Ctrl-C stays a signal, which also gets through when the event loop is stuck."""

    def __init__(self, stdin: TextIO) -> None:
        import termios

        super().__init__(stdin)
        self.is_in_turn = False
        self.usual_mode = termios.tcgetattr(self.fileno())

    @contextlib.contextmanager
    def raw_mode(self) -> Iterator[None]:
        import termios

        with super().raw_mode():
            if self.is_in_turn:
                with contextlib.suppress(termios.error):
                    mode = termios.tcgetattr(self.fileno())
                    mode[3] |= termios.ISIG
                    # Ctrl-Z stays a key, since the editor restores the terminal before it suspends.
                    mode[6][termios.VSUSP] = os.fpathconf(self.fileno(), "PC_VDISABLE")
                    termios.tcsetattr(self.fileno(), termios.TCSANOW, mode)
            yield


class _AbovePrompt:
    """A stream whose lines appear above the open prompt.

    prompt_toolkit's `patch_stdout` writes lines from a thread, possibly after the turn's answer.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._thread = stream, threading.current_thread()
        self._app: Application[str] | None = None
        self._unfinished = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def above(self, app: Application[str]) -> Iterator[None]:
        self._app = app
        try:
            yield
        finally:
            self._app = None

    def write(self, text: str) -> int:
        app = self._app
        if app and (loop := app.loop) and threading.current_thread() is not self._thread:
            loop.call_soon_threadsafe(self.write, text)
            return len(text)
        lines, self._unfinished = self._unfinished + text, ""
        if app:
            lines, end, self._unfinished = lines.rpartition("\n")
            if lines := lines + end:
                app.renderer.erase()
                app.invalidate()
        self._stream.write(lines)
        self._stream.flush()
        return len(text)

    def finish_line(self) -> None:
        if self._unfinished:
            self.write("\n")


class _CommandCompleter(Completer):
    def __init__(self, commands: Callable[[], Mapping[str, str]]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, _: CompleteEvent) -> Iterator[Completion]:
        if (typed := document.text_before_cursor).startswith("/"):
            for name, about in self._commands().items():
                if f"/{name}".startswith(typed):
                    yield Completion(f"/{name}", -len(typed), display_meta=printable(about))
