"""Runs git with no settings of the user's, so that no hook, filter or pager of theirs runs."""

import os
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from covey.system.programs import find_git
from covey.types.errors import CoveyError

MAX_SECONDS = 600
_SETTINGS = (
    *("core.fsmonitor=", f"core.hooksPath={os.devnull}", "core.compression=1", "gc.auto=0"),
    *("user.name=covey", "user.email=covey@localhost", "init.defaultBranch=main"),
)


class GitError(CoveyError):
    kind = "git"


def git(
    *words: str | Path,
    cwd: Path,
    input: bytes = b"",
    env: Mapping[str, str | Path] | None = None,
) -> bytes:
    """What git prints. This blocks."""
    if (program := find_git()) is None:
        raise GitError("git is not installed")
    settings = [word for each in _SETTINGS for word in ("-c", each)]
    variables = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull, "LC_ALL": "C"}
    variables |= {name: str(value) for name, value in (env or {}).items()}
    try:
        done = subprocess.run(
            [program, "--literal-pathspecs", *settings, *words],
            cwd=cwd,
            env=variables,
            input=input,
            capture_output=True,
            timeout=MAX_SECONDS,
            check=False,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise GitError(f"git failed: {error}") from None
    if done.returncode:
        raise GitError(f"git failed: {done.stderr.decode(errors='replace').strip()[-300:]}")
    return done.stdout


def names_in(output: bytes) -> list[str]:
    """For the output of a command with -z."""
    return os.fsdecode(output).split("\0")[:-1]


def as_input(names: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{each}\0" for each in names))


def merged(ours: bytes, base: bytes, theirs: bytes) -> bytes | None:
    """A three-way merge of lines. None if the changes overlap, or the files are not text."""
    with tempfile.TemporaryDirectory(prefix="covey-") as folder:
        for name, content in zip("abc", (ours, base, theirs), strict=True):
            Path(folder, name).write_bytes(content)
        try:
            return git("merge-file", "-p", "a", "b", "c", cwd=Path(folder))
        except GitError:
            return None
