"""A server as a child process.

The SDK's own transport hides the process: it cannot say how a server ended, and it leaves one
running if a second Ctrl-C arrives during the grace period.
"""

import asyncio
import contextlib
import json
import os
import shutil
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from covey.system.processes import ChildProcess
from covey.tools.mcp.attempt import Fault
from covey.tools.mcp.settings import McpServerSettings
from covey.types.errors import ToolError
from covey.types.limits import MB
from covey.types.secrets import Secrets
from covey.types.values import plain

GRACE_SECONDS = 1.5
# Seconds for the last output and the exit status to arrive, once either has.
SETTLE_SECONDS = 0.25
MAX_MESSAGE_LENGTH = 256 * MB

# Beyond the SDK's list of what a server may inherit: its locale, and what `uvx` needs to download.
_INHERITED = (
    *("LANG", "LC_ALL", "TZ", "TMPDIR", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
)


class Stdio(ChildProcess):
    def __init__(
        self, settings: McpServerSettings, folder: Path, secrets: Secrets, ended: Callable[[], None]
    ) -> None:
        super().__init__(GRACE_SECONDS)
        self._settings = settings
        self._cwd = folder / os.path.expanduser(settings.cwd or ".")  # noqa: PTH111
        self._secrets = secrets
        self._ended = ended
        self._line = bytearray()
        self._flooded = False

    def loss(self) -> Fault:
        if self._flooded:
            return Fault(f"sent a message over the limit of {MAX_MESSAGE_LENGTH // MB} MB")
        if self.status is None:
            return Fault("closed its output")
        if self.status < 0:
            return Fault(f"was killed by signal {-self.status}")
        return Fault(f"exited with status {self.status}")

    def last_output(self) -> str:
        text = self.log_tail(self._secrets)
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
                    await self.stop()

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
            await self.start([command, *settings.args], env, self._cwd)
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
            self.write(line.encode() + b"\n")

    def on_stdout(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._receive((self._line + end).decode("utf-8-sig", "replace"))
            self._line.clear()
        self._line += rest
        if len(self._line) > MAX_MESSAGE_LENGTH:
            self._flooded = True
            self._line.clear()
            self.on_exit()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != 2:
            self.on_exit()

    def on_exit(self) -> None:
        self._ended()
        asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._inbox.close)

    def _receive(self, line: str) -> None:
        try:
            # By way of `json`, which takes the half surrogate pairs that JavaScript can emit.
            message = jsonrpc_message_adapter.validate_python(
                plain(json.loads(line)), by_name=False
            )
        except (ValueError, TypeError, RecursionError):
            self.log(line.encode() + b"\n")  # A banner, or a stray print.
            return
        with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            self._inbox.send_nowait(SessionMessage(message))
