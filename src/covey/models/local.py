"""Starts and stops llama.cpp's server for `local/` models."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from secrets import token_urlsafe
from typing import IO

from covey.execution.protocols import Listener
from covey.models.providers import Provider
from covey.models.transport import Transport
from covey.types.errors import ConfigError, ModelError
from covey.types.secrets import Secrets

INSTALL = "install llama.cpp, as with `brew install llama.cpp`, so that llama-server is on PATH"
POLL_SECONDS = 0.05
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
        self._running: _Process | None = None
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
        # Nothing is awaited between the check and the start, so concurrent calls share one server.
        if self._running is None or self._running.has_ended:
            if self._running:
                self._running.release()
            self._running = self._start()
        running = self._running
        while not running.healthy:
            if running.has_ended:
                tail = self._secrets.redact(running.log_tail)
                raise ModelError(f"local/{self._source}: llama-server stopped. It said:\n{tail}")
            listener.alive()  # A first download must not time out.
            await running.probe()
        return running.transport

    def _start(self) -> "_Process":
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
        return _Process(command, env | {"LLAMA_API_KEY": key}, port, transport)

    async def aclose(self) -> None:
        running, self._running = self._running, None
        transports, self._transports = self._transports, []
        if running:
            running.release()
        for transport in transports:
            await transport.aclose()
        while running and not running.has_ended:  # noqa: ASYNC110  (Popen has nothing to await)
            await asyncio.sleep(POLL_SECONDS)


class _Process:
    def __init__(
        self, command: list[str], env: dict[str, str], port: int, transport: Transport
    ) -> None:
        self.transport = transport
        self.healthy = False
        self._port = port
        self._probing = False
        self._log_tail = ""
        with ExitStack() as stack:
            self._log: IO[bytes] = stack.enter_context(tempfile.TemporaryFile("a+b"))
            # A new session, so that Ctrl-C reaches only covey, which then stops the server.
            self._watchdog = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    str(Path(__file__).with_name("watchdog.py")),
                    *command,
                ],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                env=env,
                start_new_session=True,
            )
            stack.pop_all()

    @property
    def has_ended(self) -> bool:
        return self._watchdog.poll() is not None

    @property
    def log_tail(self) -> str:
        if self._log.closed:
            return self._log_tail
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 4000))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return "\n".join(lines[-8:]) or "(nothing)"

    def release(self) -> None:
        """Close the watchdog's standard input, which makes it stop the server."""
        assert self._watchdog.stdin is not None
        self._log_tail = self.log_tail
        self._watchdog.stdin.close()
        self._log.close()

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
