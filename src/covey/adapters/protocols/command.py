"""Any program as an agent. It is the project's own code, so no sandbox or policy applies."""

import asyncio
import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey.adapters.base import BuiltIn
from covey.adapters.declared import CommandAgent
from covey.adapters.inputs import require_no_media
from covey.adapters.job import Job
from covey.adapters.protocols.payload import payload
from covey.adapters.task_parts import ALL_FILES
from covey.journal.keyring import KEY_VARIABLE
from covey.types.errors import ConfigError, CoveyError
from covey.types.text import DecodeError, Decoder
from covey.types.values import Json, decode, encode
from covey.types.variables import expanded

MAX_STDERR_BYTES = 64 * 1024
SHOWN_STDERR_CHARS = 2000
# Seconds for the last output to arrive, should a process that left the group still hold the pipes.
DRAIN_SECONDS = 2
_KILL_GROUP_AT_EOF = 'read line || kill -s KILL -- "-$0"'


class CommandAdapter(BuiltIn):
    file_kinds = ALL_FILES
    gets_unmasked_task = True

    async def run(self, target: CommandAgent, job: Job) -> Json:
        job.may_have_effects = False
        words, who = self.words(target), f'"{job.ctx.agent}"'
        if target.send != "json":
            require_no_media(job, "With send: json, it gets all files.")
        stdin = b""
        if target.send == "argument":
            words.append(_as_argument(job.transcript, words[0]))
        else:
            stdin = (
                encode(payload(job)) + b"\n" if target.send == "json" else job.transcript.encode()
            )
        text = await self.output(target, words, stdin, who, job)
        if target.receive == "text":
            return text.rstrip("\r\n")
        try:
            return decode(text)
        except ValueError as error:
            problem = f"{who} ran, but its stdout is not one JSON value ({error}). Log to stderr."
            raise CoveyError(problem, kind="result", partial=text) from None

    async def check(self, target: CommandAgent | None) -> None:
        if target is not None:
            self.words(target)

    def words(self, target: CommandAgent) -> list[str]:
        """The command line, with variables expanded and the program's full path."""
        for secret in target.secrets(self.env):
            self.secrets.add(secret)
        target.require_variables(self.env)
        name, *arguments = (expanded(word, self.env) for word in target.args)
        if not (folder := self._folder(target)).is_dir():
            raise ConfigError(f"the command's cwd, {folder}, is not a folder")
        wanted = os.path.expanduser(sys.executable if name == "python" else name)  # noqa: PTH111
        if os.sep in wanted or "/" in wanted:
            wanted = str(folder / wanted)
        if not (program := shutil.which(wanted, path=self._variables(target).get("PATH"))):
            advice = "Give each word as an item" if " " in name else "Install it, or give its path"
            raise ConfigError(f'there is no program "{name}" that can be run. {advice}.')
        return [str(Path(program).absolute()), *arguments]

    async def output(
        self,
        target: CommandAgent,
        words: list[str],
        stdin: bytes,
        who: str,
        job: Job | None = None,
    ) -> str:
        """Run the program and return its stdout. Its whole process group is killed at the end."""
        child = _Child(stdin, target.max_bytes, job.say if job else len)
        try:
            # A session of its own: Ctrl-C must not end a call that covey is letting finish.
            await asyncio.get_running_loop().subprocess_exec(
                lambda: child,
                *words,
                env=self._variables(target),
                cwd=self._folder(target),
                start_new_session=True,
            )
            if job:
                job.may_have_effects = True
            await child.tie_to_this_process()
            await asyncio.wait([child.ended], timeout=target.timeout)
            timed_out = not child.ended.done()
        except OSError as error:
            advice = ". Send the task on stdin" * (error.errno == errno.E2BIG)
            raise CoveyError(f"{who} cannot start: {error.strerror}{advice}") from None
        finally:
            await child.stop()
        child.add_output(b"", final=True)
        text = "".join(child.pieces)
        if timed_out:
            what = f"was killed after {target.timeout:g} s. It may or may not have taken effect"
            kind = "unknown_outcome"
        elif child.over_limit:
            what = f"was killed for writing over {target.max_bytes:,} bytes. Raise max_bytes"
            kind, text = "unknown_outcome", ""
        elif (status := child.status or 0) < 0:
            what, kind = f"was killed by signal {-status}", "unknown_outcome"
        elif status:
            what, kind = f"exited with status {status}", "error"
        elif fault := child.undecodable:
            what = f"ran, but line {fault.line} of its output is {fault}. Make it write UTF-8"
            kind = "result"
        else:
            return text
        # Redact before clipping, or the clip could leave half of a secret.
        stderr = self.secrets.redact(child.errors.decode(errors="replace")).strip()
        stderr = stderr if len(stderr) <= SHOWN_STDERR_CHARS else f"…{stderr[-SHOWN_STDERR_CHARS:]}"
        problem = f"{who} {what}." + f"\nThe end of its stderr:\n{stderr}" * bool(stderr)
        raise CoveyError(problem, kind=kind, partial=text or None)

    def _folder(self, target: CommandAgent) -> Path:
        return self.folder / os.path.expanduser(expanded(target.cwd or ".", self.env))  # noqa: PTH111

    def _variables(self, target: CommandAgent) -> dict[str, str]:
        inherited = {name: value for name, value in self.env.items() if name != KEY_VARIABLE}
        return inherited | {name: expanded(value, self.env) for name, value in target.env.items()}


def _as_argument(text: str, program: str) -> str:
    if "\0" in text:
        problem = "an argument cannot hold a NUL character. Send the task on stdin."
        raise CoveyError(problem, kind="input")
    if sys.platform == "win32" and program.lower().endswith((".bat", ".cmd")):
        raise ConfigError("cmd.exe would read the argument as commands. Send the task on stdin.")
    # Not every program knows `--`, but none takes a word that starts with a space for an option.
    return f" {text}" if text.startswith(("-", "+", "@", "/")) else text


class _Child(asyncio.SubprocessProtocol):
    def __init__(self, stdin: bytes, max_bytes: int, say: Callable[[str], object]) -> None:
        loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = loop.create_future()
        """Resolves when the program has exited or has written too much."""
        self.status: int | None = None
        self.pieces: list[str] = []
        self.errors = b""
        self.undecodable: DecodeError | None = None
        self._closed: asyncio.Future[None] = loop.create_future()
        self._process: asyncio.SubprocessTransport | None = None
        self._watcher: asyncio.subprocess.Process | None = None
        self._decoder = Decoder()
        self._stdin, self._bytes_left, self._say = stdin, max_bytes, say

    @property
    def over_limit(self) -> bool:
        return self._bytes_left < 0

    async def tie_to_this_process(self) -> None:
        """Have the program killed if covey dies, or it could overlap with a resume's rerun."""
        if sys.platform != "win32" and self._process is not None:
            self._watcher = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _KILL_GROUP_AT_EOF, str(self._process.get_pid())),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    async def stop(self) -> None:
        """Kill the process group, even after a clean exit, which may have left children."""
        if self._process is None:
            return
        pid = self._process.get_pid()
        with contextlib.suppress(OSError):  # The processes have already gone.
            if sys.platform != "win32":
                os.killpg(pid, signal.SIGKILL)
            elif self.status is None:
                kill = ["taskkill", "/F", "/T", "/PID", str(pid)]
                await asyncio.to_thread(subprocess.run, kill, capture_output=True)
        try:
            if self._watcher:
                await self._watcher.communicate(b"stand down\n")
            await asyncio.wait([self._closed], timeout=DRAIN_SECONDS)
        finally:
            self._process.close()

    def connection_made(self, transport: Any) -> None:
        self._process = transport
        pipe = transport.get_pipe_transport(0)
        pipe.write(self._stdin)
        pipe.close()

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self.errors = (self.errors + data)[-MAX_STDERR_BYTES:]
            return
        self._bytes_left -= len(data)
        if self.over_limit:
            self._end()
        else:
            self.add_output(data)

    def add_output(self, data: bytes, *, final: bool = False) -> None:
        try:
            if not self.undecodable and (text := self._decoder.decode(data, final=final)):
                self.pieces.append(text)
                self._say(text)
        except DecodeError as error:  # The program is left to finish its work.
            self.undecodable = error

    def process_exited(self) -> None:
        assert self._process is not None
        self.status = self._process.get_returncode()
        self._end()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set_result(None)

    def _end(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)
