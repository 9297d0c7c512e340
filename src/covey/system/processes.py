"""Child processes that do not outlive covey. The sandbox has a stricter supervisor of its own."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from covey.types.secrets import Secrets

MAX_LOG_BYTES = 64 * 1024
SHOWN_LOG_CHARS = 2000
# How long the last output may take, should a process that left the group still hold the pipes.
DRAIN_SECONDS = 2
# covey holds the other end of this script's stdin, which the system closes however covey ends.
# Its arguments are the process group, and the seconds to wait before SIGTERM and before SIGKILL.
_WATCHDOG = """read line || {
    [ "$2" = 0 ] || { sleep "$1"; kill -s TERM -- "-$0" && sleep "$2" || exit; }
    kill -s KILL -- "-$0"
}"""


class ChildProcess(asyncio.SubprocessProtocol):
    """A program and its process group. A subclass overrides `on_stdout` and `on_exit`.

    `grace` is how many seconds the program gets to exit by itself: after the end of its input,
    and again after SIGTERM. On Windows, nothing stops the program if covey is killed.
    """

    def __init__(self, grace: float = 0) -> None:
        self.status: int | None = None
        """The exit status, or the negated number of the signal that killed the program."""
        self._grace = grace
        self._log = b""
        self._is_released = False
        self._exited, self._closed = asyncio.Event(), asyncio.Event()
        self._transport: asyncio.SubprocessTransport | None = None
        self._watchdog: asyncio.subprocess.Process | None = None

    async def start(
        self,
        words: Sequence[str],
        env: Mapping[str, str],
        cwd: Path | None = None,
        **streams: IO[bytes] | int,
    ) -> None:
        """Raises `OSError` if the program cannot start. Streams that are not given are pipes.

        The program is watched only once this returns, since the watchdog needs its id. To close
        that gap, a shell would have to start the program, and shells change the environment.
        """
        # A session of its own: Ctrl-C must not end a call that covey is letting finish.
        options: dict[str, Any] = {"env": env, "cwd": cwd, "start_new_session": True, **streams}
        loop = asyncio.get_running_loop()
        transport, _ = await loop.subprocess_exec(lambda: self, *words, **options)
        if sys.platform != "win32":
            waits = (self._grace if self._reads_input else 0, self._grace)
            self._watchdog = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _WATCHDOG, str(transport.get_pid()), *map("{:g}".format, waits)),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    @property
    def has_started(self) -> bool:
        return self._transport is not None

    @property
    def _reads_input(self) -> bool:
        return bool(self._transport and self._transport.get_pipe_transport(0))

    def write(self, data: bytes, *, last: bool = False) -> None:
        """Send input, unless the program has closed its end. `last` closes covey's end."""
        stdin: Any = self._transport and self._transport.get_pipe_transport(0)
        if stdin and not stdin.is_closing():
            stdin.write(data)
            if last:
                stdin.close()

    def log(self, data: bytes) -> None:
        self._log = (self._log + data)[-MAX_LOG_BYTES:]

    def log_tail(self, secrets: Secrets) -> str:
        """The end of stderr, and of whatever else was passed to `log`."""
        # Redact before clipping, or the clip could leave half of a secret.
        text = secrets.redact(self._log.decode(errors="replace")).strip()
        return text if len(text) <= SHOWN_LOG_CHARS else f"…{text[-SHOWN_LOG_CHARS:]}"

    async def exits_within(self, seconds: float) -> bool:
        return await _is_set_within(self._exited, seconds)

    async def stop(self) -> None:
        """End the process group, even after a clean exit, which may have left children."""
        if self._transport is None or self._is_released:
            return
        try:
            self.write(b"", last=True)
            if self._grace and not (self._reads_input and await self.exits_within(self._grace)):
                self._signal(force=False)
                await self.exits_within(self._grace)
        finally:  # Also when cancelled.
            self._signal(force=True)
            await self.release()

    async def release(self) -> None:
        """Stop watching the program. Any background process that it started may continue."""
        self._is_released = True
        try:
            if self._watchdog:
                await self._watchdog.communicate(b"stop\n")
            await _is_set_within(self._closed, DRAIN_SECONDS)
        finally:
            if self._transport:
                self._transport.close()

    def on_stdout(self, data: bytes) -> None:
        self.log(data)

    def on_exit(self) -> None:
        """More output may follow, and a process that the program started may keep a pipe open."""

    def _signal(self, *, force: bool) -> None:
        assert self._transport is not None
        pid = self._transport.get_pid()
        with contextlib.suppress(OSError):  # The process group has already gone.
            if sys.platform != "win32":
                os.killpg(pid, signal.SIGKILL if force else signal.SIGTERM)
            elif self.status is None:
                subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True)

    # The event loop calls the rest.

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        (self.log if fd == 2 else self.on_stdout)(data)

    def process_exited(self) -> None:
        assert self._transport is not None
        self.status = self._transport.get_returncode()
        self._exited.set()
        self.on_exit()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
