"""Any program as an agent. It is the project's own code, so no sandbox or policy applies."""

import asyncio
import errno
import os
import shutil
import sys
from pathlib import Path

from covey.adapters.base import BuiltIn
from covey.adapters.declared import CommandAgent
from covey.adapters.inputs import require_no_media
from covey.adapters.job import Job
from covey.adapters.protocols.payload import payload
from covey.adapters.task_parts import ALL_FILES
from covey.journal.keyring import KEY_VARIABLE
from covey.system.processes import ChildProcess
from covey.types.errors import ConfigError, CoveyError
from covey.types.text import DecodeError, Decoder
from covey.types.values import Json, decode, encode
from covey.types.variables import expanded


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
        elif target.send == "json":
            stdin = encode(payload(job)) + b"\n"
        else:
            stdin = job.transcript.encode()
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
        target.register_secrets(self.env, self.secrets)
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
        child = _Child(target.max_bytes, job)
        try:
            await child.start(words, self._variables(target), self._folder(target))
            child.write(stdin, last=True)
            await asyncio.wait([child.ended], timeout=target.timeout)
            timed_out = not child.ended.done()
        except OSError as error:
            advice = ". Send the task on stdin" * (error.errno == errno.E2BIG)
            raise CoveyError(f"{who} cannot start: {error.strerror}{advice}") from None
        finally:
            if job and child.has_started:
                job.may_have_effects = True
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
        stderr = child.log_tail(self.secrets)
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


class _Child(ChildProcess):
    def __init__(self, max_bytes: int, job: Job | None) -> None:
        super().__init__()
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Resolves when the program has exited or has written too much."""
        self.pieces: list[str] = []
        self.undecodable: DecodeError | None = None
        self._decoder = Decoder()
        self._bytes_left, self._job = max_bytes, job

    @property
    def over_limit(self) -> bool:
        return self._bytes_left < 0

    def on_stdout(self, data: bytes) -> None:
        self._bytes_left -= len(data)
        if self.over_limit:
            self.on_exit()
        else:
            self.add_output(data)

    def add_output(self, data: bytes, *, final: bool = False) -> None:
        try:
            if not self.undecodable and (text := self._decoder.decode(data, final=final)):
                self.pieces.append(text)
                if self._job:
                    self._job.say(text)
        except DecodeError as error:  # The program is left to finish its work.
            self.undecodable = error

    def on_exit(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)
