"""MCP on a pair of pipes. Check the SDK's version before importing this."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator
from typing import TextIO, cast

import anyio
from mcp.server.stdio import stdio_server

from covey.runtime.runtime import Runtime, manager_of
from covey.server.access import Caller
from covey.server.mcp.server import Call, Tools, exact_request
from covey.server.service import Service
from covey.system.signals import on_stop_signal
from covey.types.values import decode


async def serve_pipes(runtime: Runtime, by: str, reading: TextIO, writing: TextIO) -> None:
    """Serve until the input ends or a signal arrives. Unfinished runs stay resumable."""
    lines = _Lines(reading)
    on_stop_signal(lambda _: lines.end())
    service = Service(runtime, await manager_of(runtime), None)
    server = Tools(service, Caller(by, frozenset({"run"})), lines.client_cancelled).server()
    pipes = stdio_server(cast("anyio.AsyncFile[str]", lines), anyio.wrap_file(writing))
    async with runtime, service.running():
        try:
            async with pipes as (incoming, outgoing):
                await server.run(incoming, outgoing, server.create_initialization_options())
        except* BrokenPipeError:  # The client has gone.
            pass


class _Lines:
    """Reads lines in a thread. The SDK's reader cannot be stopped while the pipe is idle."""

    def __init__(self, pipe: TextIO) -> None:
        self._loop = asyncio.get_running_loop()
        self._unread: asyncio.Queue[str] = asyncio.Queue()
        self._cancelled: set[str] = set()
        threading.Thread(target=self._pump, args=[pipe], daemon=True).start()

    async def __aiter__(self) -> AsyncIterator[str]:
        while line := await self._unread.get():
            with contextlib.suppress(ValueError, LookupError, TypeError):  # The SDK reports it.
                if (message := decode(line))["method"] == "notifications/cancelled":
                    self._cancelled.add(str(message["params"]["requestId"]))
            yield exact_request(line)

    def client_cancelled(self, call: Call) -> bool:
        return str(call.request_id) in self._cancelled

    def end(self) -> None:
        self._put("")

    def _pump(self, pipe: TextIO) -> None:
        with contextlib.suppress(OSError):
            for line in pipe:
                self._put(line)
        self.end()

    def _put(self, line: str) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._unread.put_nowait, line)
