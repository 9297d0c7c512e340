"""What a command sees of the machine beyond the workspace: its programs, and a bare environment."""

import configparser
import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from covey.guard.workspace import Workspace

DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")

_PROGRAMS = (
    *("usr", "bin", "sbin", "lib", "lib32", "lib64", "nix/store", "sys/devices/system/cpu"),
    *("System/Library", "Library/Developer", "Applications/Xcode.app", "private/var/select"),
    "private/var/db/timezone",
    *("opt/homebrew/bin", "opt/homebrew/lib", "opt/homebrew/opt", "opt/homebrew/Cellar"),
)
# Not all of /etc, which also holds password hashes, host keys and services' credentials.
_SETTINGS = (
    *("alternatives", "fonts", "gai.conf", "group", "host.conf", "hosts", "java*", "ld.so.*"),
    *("locale.alias", "localtime", "mime.types", "nsswitch.conf", "os-release", "passwd"),
    *("protocols", "python3*", "resolv.conf", "services", "terminfo", "timezone"),
    *("ssl/cert.pem", "ssl/certs", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs"),
    *("ca-certificates", "crypto-policies", "debian_version", "perl"),
)
_PYTHON_ENTRIES = ("bin", "lib", "lib64", "include", "ssl", "pyvenv.cfg", "Python", "Resources")
_VARIABLES = re.compile(r"LANG|LANGUAGE|LC_\w+|TZ|USER|LOGNAME")
_VENVS = (".venv", "venv")


def readable(workspace: Path, more: Iterable[Path]) -> list[Path]:
    """The paths that a command may read, outermost first, both as named and resolved."""
    named = [*_system_paths(), *_workspace_python_paths(workspace), *more]
    found = sorted({form for path in named if path.exists() for form in (path, path.resolve())})
    kept: list[Path] = []
    for path in found:
        if not any(path.is_relative_to(above) for above in (workspace, *kept)):
            kept.append(path)
    return kept


@cache
def _system_paths() -> list[Path]:
    prefixes = (sys.prefix, sys.base_prefix)
    return [
        *(Path("/", each) for each in _PROGRAMS),
        *(path for pattern in _SETTINGS for path in Path("/etc").glob(pattern)),
        *(Path(prefix, each) for prefix in prefixes for each in _PYTHON_ENTRIES),
        *(link.parent for link in _chain_of_links(Path(sys.executable))),
        # covey's own scripts, and its plugin, without which pytest does not start.
        Path(__file__).parents[3],
    ]


def _chain_of_links(path: Path) -> Iterator[Path]:
    yield path
    while path.is_symlink():
        path = Path(os.path.normpath(path.parent / path.readlink()))
        yield path


def _workspace_python_paths(workspace: Path) -> Iterator[Path]:
    for name in _VENVS:
        with contextlib.suppress(OSError, RuntimeError):
            python = workspace / name / "bin" / "python"
            for prefix in {python.resolve(strict=True), python.readlink()}:
                # The workspace chooses this path, so it must really be an installation of Python.
                prefix = Path(os.path.normpath(python.parent / prefix)).parent.parent
                if not prefix.resolve().is_relative_to(workspace) and _is_python(prefix):
                    yield from (prefix / each for each in _PYTHON_ENTRIES)


def installed_packages(original: Path) -> list[Path]:
    """A worktree has no copy of these. Node finds its packages in the folders above by itself."""
    folders = (original / name for name in (*_VENVS, "node_modules"))
    # Not through a link, which a command could have pointed anywhere.
    return [
        *(each for each in folders if not each.is_symlink()),
        *_workspace_python_paths(original),
    ]


def _is_python(prefix: Path) -> bool:
    return any(prefix.glob("lib/python3*/os.py"))


def environment(
    given: Mapping[str, str],
    names: Sequence[str],
    workspace: Workspace,
    scratch: Path,
    visible: Sequence[Path],
) -> dict[str, str]:
    """Of the `given` variables, a command gets only the locale, the user's name and `names`."""
    root, original = workspace.root, workspace.original
    # An editable install would import the original's code, and not the worktree's.
    has_own_source = original != root and (root / "src").is_dir()
    folders = [
        *filter(Path.is_dir, (top / name / "bin" for top in (root, original) for name in _VENVS)),
        Path(sys.executable).parent,
        *map(Path, [*given.get("PATH", "").split(os.pathsep), "/usr/bin", "/bin"]),
    ]
    on_path = [f for f in folders if any(f.is_relative_to(each) for each in (root, *visible))]
    return {
        "PATH": os.pathsep.join(dict.fromkeys(map(str, on_path))),
        "HOME": str(scratch / "home"),
        "TMPDIR": str(scratch / "tmp"),
        "TERM": "dumb",
        "NO_COLOR": "1",
        "PYTHONUTF8": "1",
        # Bytecode is matched to its source by the second, so a quick edit could go unnoticed.
        "PYTHONDONTWRITEBYTECODE": "1",
        "GIT_CONFIG_NOSYSTEM": "1",
        **({"PYTHONPATH": str(root / "src")} if has_own_source else {}),
        **{name: value for name, value in given.items() if _VARIABLES.fullmatch(name)},
        **{name: given[name] for name in names if name in given},
    }


def prepare_scratch(scratch: Path, hidden: Iterable[str]) -> None:
    """Create the scratch folders, with a git author and a git ignore list of the hidden files."""
    settings = scratch / "home" / ".config" / "git"
    for folder in (settings, scratch / "tmp", scratch / "shm"):
        folder.mkdir(parents=True)
    (settings / "config").write_text(_git_author(), encoding="utf-8")
    patterns = ("/" + re.sub(r"([\\*?\[ ])", r"\\\1", name).replace("\n", "?") for name in hidden)
    (settings / "ignore").write_bytes(os.fsencode("\n".join(patterns)))


def _git_author() -> str:
    """The user's git name and email. Other settings are not copied, since they can hold tokens."""
    own = configparser.RawConfigParser(strict=False, allow_no_value=True)
    own.read_dict({"user": {"name": "covey", "email": "covey@localhost"}})
    for name in (".config/git/config", ".gitconfig"):
        with contextlib.suppress(OSError, ValueError, RuntimeError, configparser.Error):
            lines = (Path.home() / name).read_text(encoding="utf-8").splitlines()
            own.read_file(line.strip() for line in lines)
    return f"[user]\nname = {own['user']['name']}\nemail = {own['user']['email']}\n"
