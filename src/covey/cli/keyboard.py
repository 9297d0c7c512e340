"""Reads what is typed during a turn of a chat, while the live tree has the screen."""

import asyncio
import codecs
import contextlib
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

EXIT = "/exit"
# An escape sequence, such as an arrow key's, is one key.
_KEY = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|O.)|.", re.DOTALL)
_CTRL_D, _CTRL_U, _CTRL_W = "\x04", "\x15", "\x17"


class Keyboard:
    """The terminal's own echo is off while this listens, since each redraw would erase it."""

    def __init__(self) -> None:
        self.lines = deque[str]()
        """Whole lines that nothing has used yet."""
        self.draft = ""
        self._decoder = codecs.getincrementaldecoder(sys.stdin.encoding)("replace")
        self._descriptor = sys.stdin.fileno()
        self._mode: list[Any] | None = None
        self._is_wanted = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self._is_wanted = True
        self._start()
        try:
            yield
        finally:
            self._is_wanted = False
            self._stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the terminal to a prompt. The draft is kept for afterwards."""
        self._stop()
        try:
            yield
        finally:
            self._start()

    def restore_echo(self) -> None:
        if sys.platform != "win32" and self._mode:
            import termios

            with contextlib.suppress(termios.error):  # The terminal may have gone.
                termios.tcsetattr(self._descriptor, termios.TCSANOW, self._mode)

    def _start(self) -> None:
        if sys.platform != "win32" and self._is_wanted and not self._mode:
            import termios

            with contextlib.suppress(termios.error):
                self._mode, mode = (termios.tcgetattr(self._descriptor) for _ in range(2))
                mode[3] &= ~(termios.ICANON | termios.ECHO)
                mode[6][termios.VMIN], mode[6][termios.VTIME] = 1, 0
                termios.tcsetattr(self._descriptor, termios.TCSANOW, mode)
                asyncio.get_running_loop().add_reader(self._descriptor, self._read)

    def _stop(self) -> None:
        if self._mode:
            self._read()
            asyncio.get_running_loop().remove_reader(self._descriptor)
            self.restore_echo()
            self._mode = None

    def _read(self) -> None:
        from select import select

        while select([self._descriptor], [], [], 0)[0]:
            try:
                data = os.read(self._descriptor, 4096)
            except OSError:
                data = b""
            if not data:
                asyncio.get_running_loop().remove_reader(self._descriptor)
                return
            for key in _KEY.findall(self._decoder.decode(data)):
                self._press(key)

    def _press(self, key: str) -> None:
        if key in ("\r", "\n"):
            if line := self.draft.strip():
                self.lines.append(line)
            self.draft = ""
        elif key in ("\x7f", "\b"):
            self.draft = self.draft[:-1]
        elif key == _CTRL_W:
            self.draft = "".join(self.draft.rstrip().rpartition(" ")[:2])
        elif key == _CTRL_U:
            self.draft = ""
        elif key == _CTRL_D and not self.draft:
            self.lines.append(EXIT)
        elif key >= " " or key == "\t":
            self.draft += key
