"""Starts and stops llama.cpp's server for `local/` models."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from secrets import token_urlsafe

from covey.execution.protocols import Listener
from covey.models.providers import Provider
from covey.models.transport import Transport
from covey.system.processes import ChildProcess
from covey.types.errors import ConfigError, ModelError
from covey.types.secrets import Secrets

INSTALL = "install llama.cpp, as with `brew install llama.cpp`, so that llama-server is on PATH"
POLL_SECONDS = 0.05
GRACE_SECONDS = 3
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")


def find_program(env: Mapping[str, str]) -> str | None:
    return shutil.which("llama-server", path=env.get("PATH"))


class LlamaServer:
    """`source` is a GGUF file's path, or a repository on the Hugging Face hub."""

    def __init__(
        self,
        source: str,
        provider: Provider,
        folder: Path,
        env: Mapping[str, str],
        secrets: Secrets,
    ) -> None:
        self._source = source
        self._provider = provider
        self._folder = folder
        self._env = env
        self._secrets = secrets
        self._running: _Server | None = None
        self._starting = asyncio.Lock()
        self._transports: list[Transport] = []

    def command(self) -> list[str]:
        """Raises `ConfigError` if the server could not start."""
        source, name = self._source, f"local/{self._source}"
        path = self._folder / os.path.expanduser(source)  # noqa: PTH111  (never raises)
        if path.is_file():
            model = ["--model", str(path.absolute())]
        elif _REPOSITORY.fullmatch(source) and not source.lower().endswith(".gguf"):
            model = ["--hf-repo", source]
        else:
            raise ConfigError(
                f"{name}: there is no file {path}. After local/, give a GGUF file's path or a "
                "repository on the Hugging Face hub, such as ggml-org/gpt-oss-20b-GGUF."
            )
        if not (program := find_program(self._env)):
            raise ConfigError(f"{name} cannot be called: {INSTALL}.")
        given = self._provider.models.get(source)
        window = ["--ctx-size", str(given.context)] if given and given.context else []
        return [program, *model, *window, "--jinja"]

    async def ready(self, listener: Listener) -> Transport:
        """Start the server unless it is running, and wait until it has loaded its model."""
        async with self._starting:  # Concurrent calls share one server.
            if self._running is None or self._running.status is not None:
                if self._running:
                    await self._running.stop()
                self._running = await self._start()
            server = self._running
        while not server.healthy:
            if server.status is not None:
                await server.stop()  # This also reads its last output.
                tail = server.log_tail(self._secrets) or "(nothing)"
                raise ModelError(f"local/{self._source}: llama-server stopped. It said:\n{tail}")
            listener.on_progress()  # A first download must not time out.
            await server.probe()
        return server.transport

    async def _start(self) -> "_Server":
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        key = token_urlsafe(24)  # Other users of this machine can reach the port.
        self._secrets.add(key)
        provider = replace(self._provider, url=f"http://127.0.0.1:{port}/v1", key=key)
        self._transports.append(transport := Transport(provider, self._env, self._secrets))
        env = {
            name: value
            for name, value in {**os.environ, **self._env}.items()
            if self._secrets.redact(value) == value or name == "HF_TOKEN"
        }
        command = [*self.command(), "--host", "127.0.0.1", "--port", str(port)]
        server = _Server(port, transport)
        try:
            await server.start(command, env | {"LLAMA_API_KEY": key}, stdin=subprocess.DEVNULL)
        except BaseException as error:
            await server.stop()
            if isinstance(error, OSError):
                problem = f"local/{self._source}: llama-server cannot start: {error.strerror}"
                raise ModelError(problem) from None
            raise
        return server

    async def aclose(self) -> None:
        running, self._running = self._running, None
        transports, self._transports = self._transports, []
        for transport in transports:
            await transport.aclose()
        if running:
            await running.stop()


class _Server(ChildProcess):
    def __init__(self, port: int, transport: Transport) -> None:
        super().__init__(GRACE_SECONDS)
        self.transport = transport
        self.healthy = False
        self._port = port
        self._probing = False

    async def probe(self) -> None:
        """Check the server's health, unless another caller is checking. Sleep if not ready."""
        if not self._probing:
            self._probing = True
            try:
                async with asyncio.timeout(1):
                    self.healthy = b" 200 " in await self._health()
            except OSError:  # Not listening yet. `TimeoutError` is an `OSError` too.
                pass
            finally:
                self._probing = False
        if not self.healthy:
            await asyncio.sleep(POLL_SECONDS)

    async def _health(self) -> bytes:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            writer.write(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n")
            return await reader.readline()
        finally:
            writer.close()
