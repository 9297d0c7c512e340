"""Finds what in a workspace a command must not see, and what it must not change."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from covey.guard import own_files
from covey.guard.instruction_files import NESTED_NAMES, is_nested
from covey.guard.workspace import Place, Workspace
from covey.types.errors import ToolError

MAX_ENTRIES = 1_000_000

# Installed packages are large, and their test keys are nobody's credentials.
_NOT_SEARCHED = re.compile(r"(.*/)?(node_modules|site-packages|\.git/(.+/)?objects)", re.DOTALL)
# What makes git run a command, or look elsewhere for its settings.
_GIT_SETTINGS = re.compile(
    r"(.*/)?\.git(/(modules|worktrees)/(?!.*/?(refs|logs)/).+)?/"
    r"(config|config\.worktree|commondir|hooks)",
    re.DOTALL,
)


@dataclass(slots=True)
class Scan:
    hidden: set[Path] = field(default_factory=set)
    read_only: set[Path] = field(default_factory=set)
    reserved: set[Path] = field(default_factory=set)
    """The hidden or read-only paths that a command must not create either."""
    imports: set[Path] = field(default_factory=set)
    """What the instruction files import or link to, present or not."""

    @property
    def repositories(self) -> set[Path]:
        """Folders in the repositories that were found, whose settings are always reserved."""
        return {path.parent for path in self.reserved if ".git" in path.parts}


def scan_workspace(workspace: Workspace, *, modules: bool, before: Scan | None = None) -> Scan:
    """Scan the workspace. With `modules`, the project's top-level Python is protected too.

    `before` is the scan from before a command, which could write to all that it does not hide.
    """
    root, found = workspace.root, Scan()
    own = {path for path in own_paths(workspace, modules=modules) if os.path.lexists(path)}
    # An `ask` rule with no pattern is enforced by asking about the command itself.
    rules = [r for r in workspace.rules if r.verdict == "deny" or (r.restricts and r.pattern)]
    unreadable = [rule for rule in rules if rule.covers("read")]
    unwritable = [rule for rule in rules if rule.covers("edit")]
    unsearched: list[Path] = []
    nested: list[str] = []
    pending, seen = [(".", True, False, False)], 0
    while pending:
        relative, is_folder, is_special, is_read_only = pending.pop()
        if (seen := seen + 1) > MAX_ENTRIES:
            raise ToolError(
                f"the workspace is over the limit of {MAX_ENTRIES:,} files for commands"
            )
        refusal = workspace.refusal(relative)
        if refusal or any(rule.matches_path(relative) for rule in unreadable):
            _add_real_path(found.hidden, root / relative, root)
            found.reserved.update([root / relative] if refusal and refusal.guard == "paths" else ())
            continue
        if is_special and (root / relative).is_socket():  # It leads to a process outside.
            _add_real_path(found.hidden, root / relative, root)
        nested += [relative] * (not is_folder and relative.endswith(NESTED_NAMES))
        if not is_read_only and (
            (_configures_git(relative, is_folder) and not _is_allowed(workspace, root / relative))
            or any(rule.matches_path(relative) for rule in unwritable)
        ):
            is_read_only = True
            found.reserved.add(root / relative)
            _add_real_path(found.read_only, root / relative, root)
        elif is_special and (is_read_only or not own.isdisjoint((root / relative).parents)):
            _add_real_path(found.read_only, root / relative, root)
        if is_folder and not unwritable and _NOT_SEARCHED.fullmatch(relative):
            unsearched.append(root / relative)
        elif is_folder:
            try:
                pending += [(*entry, is_read_only) for entry in _entries(root, relative)]
            except FileNotFoundError:
                pass
            except OSError:  # Hide it, or a command could chmod it and read unscanned files.
                found.hidden.add(root / relative)
    for folder in [*unsearched, *(found.hidden - before.hidden if before else ())]:
        for path in _git_settings_in(folder, root, force=before is not None):
            found.reserved.add(path)
            _add_real_path(found.read_only, path, root)
    for path in own | _instructions(workspace, nested, found, before):
        found.reserved.add(path)
        _add_real_path(found.read_only, path, root)
    return found


def own_paths(workspace: Workspace, *, modules: bool) -> list[Path]:
    """The project's own files in the workspace, present or not, unless a rule allows them."""
    root, project = workspace.root, workspace.project
    paths = [*own_files.own_folders()]
    if project:
        entries = [project / entry for entry in own_files.ENTRIES] + workspace.scripts
        paths += [*entries, *(entry.resolve() for entry in entries)]
        # Often links or absent, which should need neither an approval nor a placeholder.
        instructions = (project / entry for entry in own_files.INSTRUCTIONS)
        paths += [each.resolve() for each in instructions if each.exists()]
        paths += own_files.modules_of(project, every=modules)
        if workspace.own_depth(".") is not None:
            paths.append(root)
    inside = (path for path in dict.fromkeys(paths) if path.is_relative_to(root))
    return [path for path in inside if not _is_allowed(workspace, path)]


def linked_paths(workspace: Workspace) -> list[Path]:
    """Protected names that are links, or lie behind one. No mount keeps a link in its place."""
    root = workspace.root
    paths = [*own_paths(workspace, modules=False), root / ".git/config", root / ".git/hooks"]
    paths += [workspace.project / name for name in (".env", ".covey") if workspace.project]
    return [path for path in paths if path.is_relative_to(root) and path.resolve() != path]


def _instructions(
    workspace: Workspace, candidates: list[str], found: Scan, before: Scan | None
) -> set[Path]:
    """The subfolders' instruction files among `candidates`, and the imports that exist."""
    root, project = workspace.root, workspace.project
    if project is None:
        return set()
    inside = (root / each for each in candidates if (root / each).is_relative_to(project))
    names = (path.relative_to(project).as_posix() for path in inside)
    nested = [name for name in names if is_nested(project, name)]
    # Not the imports of a file that the command made, which could name any file to quarantine it.
    found.imports = before.imports if before else workspace.instruction_paths(nested)
    paths = {*filter(os.path.isfile, found.imports), *(project / name for name in nested)}
    return {p for p in paths if p.is_relative_to(root) and not _is_allowed(workspace, p)}


def _configures_git(relative: str, is_folder: bool) -> bool:
    is_pointer = not is_folder and relative.rpartition("/")[2] == ".git"
    return is_pointer or bool(_GIT_SETTINGS.fullmatch(relative))


def _git_settings_in(folder: Path, root: Path, *, force: bool) -> Iterator[Path]:
    """The git settings of nested repositories. Once one is staged, `git status` runs its code."""
    pending = [folder.relative_to(root).as_posix()] if folder.is_dir() else []
    for relative in pending:
        try:
            if force and not os.access(root / relative, os.R_OK | os.X_OK):
                (root / relative).chmod((root / relative).stat().st_mode | stat.S_IRWXU)
            entries = list(_entries(root, relative))
        except OSError:
            continue
        for name, is_folder, _ in entries:
            if ".git" in name and _configures_git(name, is_folder):
                yield root / name
            elif is_folder:
                pending.append(name)


def _is_allowed(workspace: Workspace, path: Path) -> bool:
    """Whether an allow rule spells out this protected path, and so lifts its protection."""
    relative = path.relative_to(workspace.root).as_posix()
    depth = workspace.own_depth(relative)
    place = Place(path, relative, relative)
    return workspace.allows_by_name(place, max(depth or relative.count("/") + 1, 1))


def _add_real_path(paths: set[Path], path: Path, root: Path) -> None:
    """Add the real path behind `path`, if that exists inside the workspace."""
    real = Path(os.path.realpath(path))
    if real.is_relative_to(root) and real.exists() and (real != root or path == root):
        paths.add(real)


def _entries(root: Path, folder: str) -> Iterator[tuple[str, bool, bool]]:
    """Each name, whether it is a folder, and whether it is neither that nor a regular file."""
    with os.scandir(root / folder) as entries:
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            is_special = not (is_folder or entry.is_file(follow_symlinks=False))
            yield entry.name if folder == "." else f"{folder}/{entry.name}", is_folder, is_special
