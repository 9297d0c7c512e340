"""Finds the credentials in a repository's configuration and registers them as secrets."""

import base64
import contextlib
import os
import re
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from covey.types.limits import MB
from covey.types.secrets import Secrets, is_maskable_alone, is_plain_word

MAX_CONFIG_BYTES = 4 * MB

_LOGIN = re.compile(r"""([a-z][a-z0-9+.-]*)://([^\s/"']+)@([^\s/"'@]+)([^\s"']*)""", re.IGNORECASE)
_HEADER = re.compile(r"""extraheader[ \t]*=[ \t]*"?[\w-]+:[ \t]*([^"\r\n]+)""", re.IGNORECASE)
# `github.token`, a helper that echoes `password=...`, or an address with `?access_token=...`.
_NAMED = re.compile(
    r"""(?:token|password|passwd|smtppass|secret|apikey)[ \t]*=[ \t\\"']*([^\s\\"';&$`]+)""",
    re.IGNORECASE,
)
_INCLUDED = re.compile(r"""^[ \t]*path[ \t]*=[ \t]*"?([^"\r\n]+)""", re.IGNORECASE | re.MULTILINE)
_TOKEN = re.compile(r"(?=.*\d)[\w.~=+-]{16,}|(gh[a-z]|github_pat|glpat|hf)[_-].+")
# The passwords that git hosts expect when the token is given as the user name.
_NO_PASSWORD = ("", "x-oauth-basic")

FRESH_SECONDS = 0.02

Stamp = tuple[int, int, int] | None


class GitCredentials:
    """Rereads files that have changed, since remotes can be added while a server runs."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._stamps: dict[Path, dict[Path, Stamp]] = {}
        """For each `.git`, the files that were read and their stamps at that time."""
        self._checked: tuple[tuple[Path, ...], float] = ((), 0)

    def learn_if_stale(self, *paths: Path) -> None:
        """`learn`, unless this method has just done so and nothing else has called `learn` since.

        Each system call hands the GIL to the journal's thread, which slows a burst of tool calls.
        """
        checked, at = self._checked
        if checked != paths or time.monotonic() > at + FRESH_SECONDS:
            self.learn(*paths)
            self._checked = paths, time.monotonic()

    def learn(self, *paths: Path) -> None:
        """Add the credentials of the repositories that `paths` lie in. Any thread may call this."""
        self._checked = ((), 0)
        for git in _git_paths(*paths):
            if os.access(git, os.F_OK):
                known = self._stamps.get(git)
                if not known or any(_stamp(file) != stamp for file, stamp in known.items()):
                    self._stamps[git] = self._read(git)

    def _read(self, git: Path) -> dict[Path, Stamp]:
        stamps: dict[Path, Stamp] = {}
        files = [git.with_name(".gitmodules"), *_config_files(git)]
        for file in files:
            if (file := Path(os.path.realpath(file))) not in stamps:
                stamps[file] = _stamp(file)  # Before the read, so that no later change is missed.
                text = _text(file)
                for secret in credentials_in(text):
                    self._secrets.add(secret)
                included = (os.path.expanduser(each.strip()) for each in _INCLUDED.findall(text))  # noqa: PTH111
                files += [file.parent / each for each in included]
        return stamps


def credentials_in(config: str) -> Iterator[str]:
    for scheme, login, host, path in _LOGIN.findall(config):
        for spelling in {login, unquote(login)}:
            yield from _secrets_in_login(spelling, host, path, is_ssh="ssh" in scheme)
    for header in _HEADER.findall(config):
        scheme, _, value = header.strip().rpartition(" ")
        yield value
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                yield from _secrets_in_login(base64.b64decode(value).decode(), "", "", is_ssh=False)
    yield from (each for each in _NAMED.findall(config) if not is_plain_word(each))


def _secrets_in_login(login: str, host: str, path: str, *, is_ssh: bool) -> Iterator[str]:
    """The secrets in a login. A user name is masked on its own only if it looks like a token."""
    user, _, password = login.partition(":")
    if password not in _NO_PASSWORD and is_maskable_alone(password):
        yield password
    if _TOKEN.fullmatch(user) and user not in path and not is_ssh:
        yield user
    elif not is_maskable_alone(password) and (password or not is_ssh):
        yield f"//{login}@{host}"  # The slashes keep it from matching an email address.


@lru_cache(256)
def _git_paths(*paths: Path) -> set[Path]:
    return {folder / ".git" for path in paths for folder in (path, *path.parents)}


def _config_files(git: Path) -> list[Path]:
    """`.git` is a folder, or in a worktree or a submodule, a file that points to the folder."""
    folders = [git if git.is_dir() else git.parent / _text(git).removeprefix("gitdir:").strip()]
    if common := _text(folders[0] / "commondir").strip():
        folders.append(folders[0] / common)
    files = [folder / name for folder in folders for name in ("config", "config.worktree")]
    for kind in ("modules", "worktrees"):
        for parent, below, names in os.walk(folders[-1] / kind):
            if "HEAD" in names:  # A repository's own folder. Leave its objects alone.
                below[:] = [name for name in below if name in ("modules", "worktrees")]
            files += [Path(parent, name) for name in names if name.startswith("config")]
    return files


def _stamp(file: Path) -> Stamp:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _text(file: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        if file.is_file():  # Reading a pipe would block.
            with file.open("rb") as opened:
                return opened.read(MAX_CONFIG_BYTES).decode(errors="replace").replace("\0", "")
    return ""
