"""What is typed or piped. Piped text is read without hanging on a pipe that stays silent."""

import contextlib
import os
import queue
import stat
import sys
import threading
from collections.abc import Iterator

from covey.project.source import text_of
from covey.types.errors import ConfigError
from covey.types.text import DecodeError, Decoder

SILENCE_SECONDS = 30
# How long a run that already has a prompt waits for piped text to add.
PEEK_SECONDS = 0.2
TOO_LARGE = "Send less, or raise limits.input_bytes in covey.yaml."
PROMPT = "> "
EXITS = ("/exit", "/quit")
HISTORY_FILE = ".covey/chat-history"


class Escaped(Exception):
    """Escape was pressed at a question."""


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def can_ask() -> bool:
    """Whether to prompt. A background job would be suspended for reading the terminal."""
    if sys.stdin is None or not sys.stdin.isatty():
        return False
    try:
        return sys.platform == "win32" or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:  # Not the controlling terminal, so job control does not apply.
        return True


def discard_typed() -> None:
    """What was typed before a question appeared is not an answer to it."""
    if sys.platform != "win32":
        import termios

        with contextlib.suppress(termios.error):  # The terminal may have gone.
            termios.tcflush(sys.stdin.fileno(), termios.TCIFLUSH)


def read_piped(max_size: int, *, needed: bool, encoding: str | None = None) -> str | None:
    """Read all of stdin. Returns None if input is not `needed` and none has arrived yet."""
    if sys.stdin is None:
        return ""
    chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    descriptor = sys.stdin.fileno()

    def pump() -> None:
        size = 0
        try:
            while size <= max_size and (chunk := os.read(descriptor, 1 << 16)):
                size += len(chunk)
                chunks.put(chunk)
        except OSError:  # Such as under nohup, which leaves stdin open for writing only.
            pass
        chunks.put(b"")

    # A thread, since only that can wait on a pipe with a timeout on every platform.
    threading.Thread(target=pump, daemon=True).start()
    is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
    data = bytearray()
    while True:
        should_wait = needed or data or is_file
        try:
            chunk = chunks.get(timeout=SILENCE_SECONDS if should_wait else PEEK_SECONDS)
        except queue.Empty:
            if not should_wait:
                return None
            raise ConfigError(
                f"stdin was silent for {SILENCE_SECONDS} s and did not end. "
                "Give the prompt as an argument, or close the pipe."
            ) from None
        if not chunk:
            return text_of(bytes(data), "stdin", max_size, TOO_LARGE, encoding)
        data += chunk


def piped_lines(max_size: int) -> Iterator[str]:
    """Yield lines of stdin as they arrive. A long line is cut after `max_size` characters."""
    decoder, pending = Decoder(), ""
    while True:
        data = sys.stdin.buffer.readline(max_size)
        try:
            pending += decoder.decode(data, final=not data)
        except DecodeError as error:
            raise ConfigError(error.explain("stdin", "Send it as UTF-8.")) from None
        *lines, pending = pending.split("\n")
        yield from lines
        if not data or len(pending) >= max_size:
            yield pending
            pending = ""
        if not data:
            return
