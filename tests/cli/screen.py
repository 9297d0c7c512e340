"""A command on a real pseudo-terminal."""

import contextlib
import os
import re
import select
import subprocess
import sys
import termios

import pyte

SILENCE_SECONDS = 60
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")
# Opening a terminal makes it a new session's own, so that Ctrl-C becomes a signal.
_TAKE = "import os, sys; os.open(os.ttyname(0), os.O_RDWR); os.execv(sys.argv[1], sys.argv[1:])"


class Screen:
    def __init__(self, command, folder, *, rows=40, columns=100, env=None):
        self._ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (rows, columns))
        usual = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-c", _TAKE, *command],
            cwd=folder,
            env=usual | {"TERM": "xterm", "PYTHONUTF8": "1"} | (env or {}),
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        )
        os.close(theirs)
        self.raw = b""
        self._seen = 0
        self._emulated = pyte.Screen(columns, rows)
        self._stream, self._fed = pyte.ByteStream(self._emulated), 0

    @property
    def text(self):
        """All that was written, every frame of the tree included."""
        return _CONTROL.sub("", self.raw.decode(errors="replace"))

    def expect(self, pattern):
        """Wait for text that comes after what was last expected."""
        while not (found := re.compile(pattern).search(self.text, self._seen)):
            assert self._read(), f"{pattern!r} never came:\n{self.text}"
        self._seen = found.end()
        return found

    @property
    def display(self):
        """What a person would see now, without the blanks that end its rows."""
        self._stream.feed(self.raw[self._fed :])
        self._fed = len(self.raw)
        return "\n".join(row.rstrip() for row in self._emulated.display).rstrip()

    def see(self, pattern):
        """Wait until the display has this. An editor redraws only what differs, so use it there."""
        while not (found := re.search(pattern, self.display)):
            assert self._read(), f"{pattern!r} never showed:\n{self.display}"
        return found

    def colour_of(self, text):
        rows = enumerate(self.display.split("\n"))
        row, column = next((at, row.index(text)) for at, row in rows if text in row)
        return self._emulated.buffer[row][column].fg

    @property
    def echoes(self):
        """Whether the terminal is in the mode that a shell expects."""
        wanted = termios.ECHO | termios.ICANON | termios.ISIG
        return termios.tcgetattr(self._ours)[3] & wanted == wanted

    def signal(self, number):
        self._process.send_signal(number)

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def type_until_exit(self, key):
        """Signals that arrive together count as one, so no fixed number of them is enough."""
        with contextlib.suppress(OSError):
            while self._process.poll() is None:
                self.type(key)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(0.1)

    def exit_code(self):
        while self._read():
            pass
        assert "Traceback" not in self.text
        assert self.raw.rfind(b"\x1b[?25l") <= self.raw.rfind(b"\x1b[?25h"), "no cursor is left"
        return self._process.wait()

    def close(self):
        self._process.kill()
        self._process.wait()
        os.close(self._ours)

    def _read(self):
        assert select.select([self._ours], [], [], SILENCE_SECONDS)[0], f"stuck at:\n{self.display}"
        try:
            data = os.read(self._ours, 1 << 16)
        except OSError:  # How Linux says that the other side has closed.
            return False
        self.raw += data
        return bool(data)
