"""A server as a child process.

The SDK's own transport hides the process: it cannot say how a server ended, and it leaves one
running if a second Ctrl-C arrives during the grace period.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from covey.tools.mcp.attempt import Fault
from covey.tools.mcp.settings import McpServerSettings
from covey.types.errors import ToolError
from covey.types.limits import MB
from covey.types.secrets import Secrets
from covey.types.values import plain

# Seconds to exit after the end of input, and again after SIGTERM.
GRACE_SECONDS = 1.5
# Seconds for the last output and the exit status to arrive, once either has.
SETTLE_SECONDS = 0.25
MAX_MESSAGE_LENGTH = 256 * MB
KEPT_OUTPUT = 64 * 1024
SHOWN_OUTPUT = 2000

# Beyond the SDK's list of what a server may inherit: its locale, and what `uvx` needs to download.
_INHERITED = (
    *("LANG", "LC_ALL", "TZ", "TMPDIR", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
)


class Stdio(asyncio.SubprocessProtocol):
    def __init__(
        self, settings: McpServerSettings, folder: Path, secrets: Secrets, ended: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._cwd = folder / os.path.expanduser(settings.cwd or ".")  # noqa: PTH111
        self._secrets = secrets
        self._ended = ended
        self._line = bytearray()
        self._output = b""
        self._exited = asyncio.Event()
        self._status: int | None = None
        self._flooded = False

    def loss(self) -> Fault:
        if self._flooded:
            return Fault(f"sent a message over the limit of {MAX_MESSAGE_LENGTH // MB} MB")
        if self._status is None:
            return Fault("closed its output")
        if self._status < 0:
            return Fault(f"was killed by signal {-self._status}")
        return Fault(f"exited with status {self._status}")

    def last_output(self) -> str:
        # Redacted before it is cut, or the cut could leave half of a secret.
        text = self._secrets.redact(self._output.decode(errors="replace")).strip()
        text = text if len(text) <= SHOWN_OUTPUT else f"…{text[-SHOWN_OUTPUT:]}"
        return f"\nIts last output:\n{text}" if text else ""

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        self._inbox, incoming = anyio.create_memory_object_stream[SessionMessage](float("inf"))
        outgoing, outbox = anyio.create_memory_object_stream[SessionMessage]()
        with self._inbox, incoming, outgoing, outbox:
            with anyio.CancelScope(shield=True):
                await self._spawn()
            writer = asyncio.create_task(self._write(outbox))
            try:
                yield incoming, outgoing
            finally:
                writer.cancel()
                with anyio.CancelScope(shield=True):
                    await self._stop()

    async def _spawn(self) -> None:
        settings = self._settings
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        env = get_default_environment() | inherited | settings.env
        command = sys.executable if settings.command == "python" else settings.command or ""
        if sys.platform == "win32":  # `npx` is really npx.cmd.
            command = shutil.which(command, path=env.get("PATH")) or command
        if not self._cwd.is_dir():
            raise ToolError(f"cannot start: its cwd, {self._cwd}, is not a folder")
        try:
            # A session of its own: Ctrl-C must not end a call that covey is letting finish.
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self,
                command,
                *settings.args,
                env=env,
                cwd=self._cwd,
                start_new_session=True,
            )
        except FileNotFoundError:
            advice = (
                "Put its arguments in args" if " " in command else "Install it, or give its path"
            )
            raise ToolError(f'cannot start: there is no command "{command}". {advice}') from None
        except OSError as error:
            raise ToolError(f'cannot start: "{command}": {error.strerror}') from None

    async def _write(self, outbox: MemoryObjectReceiveStream[SessionMessage]) -> None:
        async for each in outbox:
            line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
            if not self._stdin.is_closing():
                self._stdin.write(line.encode() + b"\n")

    async def _stop(self) -> None:
        try:
            self._stdin.close()
            if not await self._exits_within(GRACE_SECONDS):
                self._signal(force=False)
                await self._exits_within(GRACE_SECONDS)
        finally:
            # Also when cancelled, and also after a clean exit, for any children that it left.
            self._signal(force=True)
            try:
                await self._exits_within(GRACE_SECONDS)
            finally:
                self._process.close()

    async def _exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._exited.wait()
        return self._exited.is_set()

    def _signal(self, *, force: bool) -> None:
        pid = self._process.get_pid()
        with contextlib.suppress(OSError):  # The process group is already gone.
            if sys.platform != "win32":
                os.killpg(pid, signal.SIGKILL if force else signal.SIGTERM)
            elif not self._exited.is_set():
                subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True)

    def connection_made(self, transport: Any) -> None:
        self._process: asyncio.SubprocessTransport = transport
        self._stdin: asyncio.WriteTransport = transport.get_pipe_transport(0)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self._remember(data)
            return
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._receive((self._line + end).decode("utf-8-sig", "replace"))
            self._line.clear()
        self._line += rest
        if len(self._line) > MAX_MESSAGE_LENGTH:
            self._flooded = True
            self._line.clear()
            self._end()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != 2:
            self._end()

    def process_exited(self) -> None:
        # A child process may keep the output pipe open.
        self._status = self._process.get_returncode()
        self._exited.set()
        self._end()

    def _end(self) -> None:
        self._ended()
        asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._inbox.close)

    def _receive(self, line: str) -> None:
        try:
            # By way of `json`, which takes the half surrogate pairs that JavaScript can emit.
            message = jsonrpc_message_adapter.validate_python(
                plain(json.loads(line)), by_name=False
            )
        except (ValueError, TypeError, RecursionError):
            self._remember(line.encode() + b"\n")  # A banner, or a stray print.
            return
        with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            self._inbox.send_nowait(SessionMessage(message))

    def _remember(self, output: bytes) -> None:
        self._output = (self._output + output)[-KEPT_OUTPUT:]
