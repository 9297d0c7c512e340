"""One command hook, and how its program is run."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal, TypeAlias

from covey.guard.rules import Rule
from covey.system.processes import ChildProcess
from covey.types.limits import MB

HookEvent: TypeAlias = Literal["PreToolUse", "PostToolUse"]

DEFAULT_TIMEOUT = 600
MAX_OUTPUT_BYTES = 64 * MB

_LIST_OF_NAMES = re.compile(r"[\w ,|-]+", re.ASCII)


@dataclass(frozen=True, slots=True)
class Exit:
    code: int
    stdout: str
    stderr: str


@dataclass(frozen=True, slots=True)
class CommandHook:
    event: HookEvent
    command: str
    args: tuple[str, ...] | None = None
    """If set, `command` is a program and these are its arguments. If not, it is a shell line."""
    condition: tuple[Rule, ...] | None = None
    """The hook's `if` setting. One of these rules has to match the call."""
    timeout: float = field(default=DEFAULT_TIMEOUT, compare=False)
    decides: bool = field(default=True, compare=False)
    """False for an `async` hook, whose answer changes nothing."""
    matcher: str = field(default="", compare=False)
    where: str = field(default="", compare=False)
    """The hook's file and line. Hooks that differ only in `compare=False` fields run once."""

    def __str__(self) -> str:
        return f"the {self.event} hook at {self.where}"

    def matches(self, names: Iterable[str]) -> bool:
        """Whether the matcher accepts any of a tool's names. Raises `re.error` if it is invalid."""
        if self.matcher in ("", "*"):
            return True
        if _LIST_OF_NAMES.fullmatch(self.matcher):
            listed = {name.strip() for name in re.split(r"[|,]", self.matcher)}
            return not listed.isdisjoint(names)
        return any(re.search(self.matcher, name) for name in names)

    async def run(self, stdin: bytes, project: Path, env: Mapping[str, str]) -> Exit:
        """Run the hook. Raises `OSError` if it cannot start, and `TimeoutError`.

        The hook runs in the project folder, never in another workspace, where an agent could have
        put a script of the same name. Its streams are files, since a pipe would stay open as long
        as any background process that the hook leaves.
        """
        with (
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as stdout,
            tempfile.TemporaryFile() as stderr,
        ):
            given.write(stdin)
            given.seek(0)
            child, env = ChildProcess(), {**env, "CLAUDE_PROJECT_DIR": str(project)}
            try:
                await child.start(
                    self._words(project), env, project, stdin=given, stdout=stdout, stderr=stderr
                )
                await child.exits_within(self.timeout)
            finally:
                status = child.status
                await (child.stop() if status is None else child.release())
            if status is None:
                raise TimeoutError
            return Exit(status, _read(stdout), _read(stderr))

    def _words(self, project: Path) -> list[str]:
        if self.args is None:
            # Hooks are mostly written on macOS, whose `sh` is bash.
            bash = shutil.which("bash", path="/bin:/usr/bin" if os.name == "posix" else None)
            return [bash or "sh", "-c", self.command]
        words = (self.command, *self.args)
        return [word.replace("${CLAUDE_PROJECT_DIR}", str(project)) for word in words]


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(MAX_OUTPUT_BYTES).decode(errors="replace")
