"""Guards the protected paths that do not exist yet, since a mount needs an existing mount point.

The few with fixed names get an empty placeholder folder while commands run. The others cannot be
listed beforehand, so any that a command creates is quarantined (renamed) when the command ends.
"""

import contextlib
import os
import pickle
import re
import stat
import sys
from pathlib import Path
from weakref import WeakSet

from covey.guard import own_files
from covey.guard.sandbox.scan import Scan, own_paths, scan_workspace
from covey.guard.workspace import Workspace

SUFFIX = ".quarantined"
# The sticky bit marks a placeholder, so that whichever command ends last can remove them all.
_PLACEHOLDER = stat.S_ISVTX | 0o755
# What `git init`, `git clone` and setting an author write. None of it runs anything.
_PLAIN_GIT_SETTING = re.compile(
    r'\s*(\[(core|user|init|extensions|(remote|branch) "[\w./-]+")\]'
    r"|(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks"
    r"|name|email|defaultbranch|objectformat|refstorage|url|fetch|remote|merge) ?=(?!.*::)[^\\]*|)",
    re.IGNORECASE,
)

_watches: "WeakSet[Watch]" = WeakSet()


class Watch:
    """Watches one command. `finish` must be called, by the reaper if covey dies."""

    def __init__(self, workspace: Workspace, *, placeholders: bool) -> None:
        import fcntl

        root, project = workspace.root, workspace.project
        self.workspace = workspace
        self._modules = bool(
            project
            and project.is_relative_to(root)
            and own_files.runs_python(project, workspace.scripts)
        )
        self._modes = {each: each.stat().st_mode for each in (root, project) if each}
        # Removing a placeholder undoes its mounts, so removal waits until no command holds this.
        self.lock = os.open(project or root, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(self.lock, fcntl.LOCK_SH)
            for path in fixed_names(workspace) if placeholders else ():
                with contextlib.suppress(OSError):
                    path.mkdir(_PLACEHOLDER)
            self.before: Scan = scan_workspace(workspace, modules=self._modules)
        except BaseException:
            self._release()
            raise
        _watches.add(self)

    def finish(self) -> list[str]:
        """Quarantine new protected paths. Returns their new names, relative to the workspace."""
        try:
            for folder, mode in self._modes.items():  # Undo a chmod that would block the scan.
                if folder.stat().st_mode != mode:
                    folder.chmod(stat.S_IMODE(mode))
            after = scan_workspace(self.workspace, modules=self._modules, before=self.before)
            made = after.reserved - self.before.reserved
            for other in list(_watches):  # Watches that began later saw these as existing.
                other.before.reserved -= made
            harmful = [each for path in sorted(made) for each in _harmful_in(path)]
            return [str(_quarantine(path).relative_to(self.workspace.root)) for path in harmful]
        finally:
            self._release()

    def _release(self) -> None:
        import fcntl

        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in reversed(fixed_names(self.workspace)):
                _remove_placeholder(path)
        except OSError:  # Usually, another command still holds the lock.
            pass
        finally:
            os.close(self.lock)


def fixed_names(workspace: Workspace) -> list[Path]:
    """Protected paths that are known whether or not they exist, each after its parent."""
    root, project = workspace.root, workspace.project
    paths = own_paths(workspace, modules=False)
    if project and project.is_relative_to(root):
        paths += [project / ".env", project / ".covey"]
    paths += [root / ".git/hooks"] if (root / ".git").is_dir() else ()
    with_parents = {each for path in paths for each in (path.parent, path)}
    # Never through a link, which could lead out of the workspace.
    return sorted(p for p in with_parents if root in p.parents and p.resolve() == p)


def is_placeholder(path: Path) -> bool:
    try:
        mode = path.lstat().st_mode
        return stat.S_ISDIR(mode) and bool(mode & stat.S_ISVTX)
    except OSError:
        return False


def _remove_placeholder(path: Path) -> None:
    if is_placeholder(path):
        try:
            path.rmdir()
        except OSError:  # The folder is no longer empty, so it becomes an ordinary folder.
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~stat.S_ISVTX)


def _harmful_in(path: Path) -> list[Path]:
    """What to quarantine: nothing of a plain new repository, and only `__init__` of a package."""
    if path.is_symlink():
        return [path]
    if path.parent.name == ".git" and path.name == "hooks" and path.is_dir():
        return [each for each in path.iterdir() if each.suffix != ".sample"]
    if path.parent.name == ".git" and path.name == "config" and path.is_file():
        with path.open(errors="replace") as file:
            text = file.read(65536)
            plain = not file.read(1) and all(map(_PLAIN_GIT_SETTING.fullmatch, text.split("\n")))
        return [] if plain else [path]
    if is_placeholder(path) and not any(path.iterdir()):
        return []
    return own_files.initialisers(path) or [path]


def _quarantine(path: Path) -> Path:
    target = path.with_name(path.name[:200] + SUFFIX)
    while os.path.lexists(target):
        target = path.with_name(f"{path.name[:200]}.{os.urandom(3).hex()}{SUFFIX}")
    with contextlib.suppress(FileNotFoundError):  # Another command's watch renamed it first.
        path.parent.chmod(path.parent.stat().st_mode | stat.S_IRWXU)
        path.rename(target)
    return target


def finish_orphaned() -> None:
    """The reaper runs this if covey dies during a command. Its input comes from covey alone."""
    watch: Watch = pickle.loads(bytes.fromhex(sys.stdin.read()))
    watch.finish()
