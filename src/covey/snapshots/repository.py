"""Snapshots of whole folders, in a git repository of covey's own.

The repository is only a cache, which shows what a command has changed and what was there before.
Those changes then go into the journal. So only the snapshots of steps under way have to be kept.
"""

import contextlib
import os
import shutil
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from covey.guard.workspace import Workspace
from covey.snapshots.git import GitError, as_input, git, names_in
from covey.snapshots.locks import lock_file
from covey.snapshots.versions import MAX_FILE_BYTES, Change, Version
from covey.types.limits import MB
from covey.types.values import Json, decode, digest, encode

MAX_FILES, MAX_BYTES = 500_000, 2000 * MB
# A folder without git has no .gitignore to name these.
_DEFAULT_EXCLUDES = (
    *(".covey", "node_modules/", ".venv/", "venv/", "__pycache__/"),
    *(".pytest_cache/", ".mypy_cache/", ".ruff_cache/", ".covey-*.tmp"),
)
_NO_CONVERSION = "* -text -filter -ident -working-tree-encoding\n"
_NO_FILE = ("000000", "160000")
_USUAL_MODES = (0o100644, 0o100755)
_EMPTY_BLOB = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
_FILES_PER_READ = 200
_MANY_FILES = 1000


class Snapshot(NamedTuple):
    tree: str
    left_out: dict[str, Json]
    """The ignored files and folders, with None, and the unsaved files, with their size and time."""
    modes: dict[str, int]
    """The permissions that git does not keep, by path."""


class Repository:
    """Every method blocks. `name` identifies a kept snapshot, and starts with its run's digest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_used = False
        self._lock = threading.Lock()

    def keep(self, name: str, workspace: Workspace, *, with_log: bool = False) -> None:
        """Take a snapshot, and keep it until `release`. For `with_log`, see `log_changes`."""
        with self.locked():
            self._create()
            if with_log:
                (self.folder / "kept" / f"{name}.log").write_bytes(b"")
            snapshot = self._take(workspace, _tracked_but_ignored(workspace))
            ignored = self._git(
                workspace.root, *self._list_untracked(workspace), "--ignored", "--directory"
            )
            snapshot.left_out.update(dict.fromkeys(map(_printable, names_in(ignored))))
            (self.folder / "refs/kept" / name).write_text(f"{snapshot.tree}\n")
            (self.folder / "kept" / name).write_bytes(encode(snapshot[1:]))

    def has(self, name: str) -> bool:
        return (self.folder / "kept" / name).exists()

    def release(self, name: str) -> None:
        for each in (f"kept/{name}", f"kept/{name}.log", f"refs/kept/{name}"):
            (self.folder / each).unlink(missing_ok=True)

    def changes_since(
        self, name: str, workspace: Workspace, also: Sequence[str] = ()
    ) -> tuple[list[Change], list[str]]:
        """The changes, and the changed files that cannot be saved. `also` may be ignored files."""
        with self.locked():
            before = self._kept(name)
            if not self._index(workspace.root).exists():  # Erased meanwhile.
                self._git(workspace.root, "read-tree", before.tree)
            after = self._take(workspace, also)
            raw = ("diff-tree", "-r", "-z", "--no-renames", before.tree, after.tree)
            fields = names_in(self._git(workspace.root, *raw))
            unsaved = {
                path
                for path in (*before.left_out, *after.left_out)
                if (before.left_out.get(path) or None) != after.left_out.get(path)
            }
            # A file is not new if it appears only because .gitignore has changed.
            entries = [
                (path, facts.removeprefix(":").split())
                for facts, path in zip(fields[::2], fields[1::2], strict=True)
                if path not in unsaved and (path in also or not _is_under(path, before.left_out))
            ]
            return [*self._changes(workspace.root, entries, (before, after))], sorted(unsaved)

    def check_out(self, name: str, target: Path) -> None:
        with self.locked():
            self.drop_index(target)
            self._git(target, "read-tree", (snapshot := self._kept(name)).tree)
            self._git(target, "checkout-index", "--all", "--force", "--index")
            for path in names_in(self._git(target, "ls-files", "-z")):
                mode = (target / path).lstat().st_mode
                usual = _USUAL_MODES[bool(mode & stat.S_IXUSR)]
                if stat.S_ISREG(mode) and mode != (wanted := snapshot.modes.get(path, usual)):
                    (target / path).chmod(stat.S_IMODE(wanted))

    def left_out(self, workspace: Workspace) -> list[str]:
        """The files that a snapshot of the workspace lacks, without caches and packages."""
        with self.locked():
            if not self._index(workspace.root).exists():  # Erased meanwhile.
                self._create()
                self._take(workspace)
            excludes = (f"--exclude={each}" for each in _DEFAULT_EXCLUDES)
            return names_in(self._git(workspace.root, "ls-files", "-z", "--others", *excludes))

    def log_changes(self, root: Path, changes: Sequence[Json]) -> None:
        """Log a step's changes for the commands under way, which must not take those for theirs."""
        if not changes:
            return
        for path in self.folder.glob("kept/*.log"):
            with contextlib.suppress(OSError), path.open("r+b") as file:
                file.seek(0, os.SEEK_END)
                file.write(encode([str(root), changes]) + b"\n")

    def logged_versions(self, name: str, root: Path) -> dict[str, str | None]:
        """By path, the name of the version that another step has left since the snapshot."""
        lines = map(decode, (self.folder / "kept" / f"{name}.log").read_bytes().splitlines())
        return {
            path: after for at, changes in lines if at == str(root) for path, _, after in changes
        }

    def drop_index(self, root: Path) -> None:
        for each in (self._index(root), self._index(root).with_suffix(".modes")):
            each.unlink(missing_ok=True)

    def erase(self, runs: Iterable[str] = ()) -> None:
        """Erase all but the kept snapshots of other runs than these, which are given as digests."""
        if not self.folder.exists():
            return
        with self.locked():
            for path in [*(self.folder / "refs/kept").glob("*")]:
                if path.name.partition("-")[0] in runs:
                    self.release(path.name)
            if not any((self.folder / "kept").glob("*")):
                shutil.rmtree(self.folder)
                return
            for index in self.folder.glob("index-*"):
                index.unlink()
            self._git(self.folder, "-c", "gc.packRefs=false", "gc", "--quiet", "--prune=now")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock, contextlib.ExitStack() as stack:
            lock_file(stack, self.folder.with_suffix(".lock"), wait=True)
            yield

    def _create(self) -> None:
        self.is_used = True
        if not (self.folder / "kept").exists():
            self.folder.mkdir(0o700, exist_ok=True)
            git("init", "--bare", "--quiet", "--template=", cwd=self.folder)
            (self.folder / "info").mkdir(exist_ok=True)
            (self.folder / "info/attributes").write_text(_NO_CONVERSION)
            (self.folder / "info/exclude").write_text("\n".join(_DEFAULT_EXCLUDES))
            git("hash-object", "-w", "--stdin", cwd=self.folder)
            for each in ("refs/kept", "kept"):
                (self.folder / each).mkdir(exist_ok=True)

    def _kept(self, name: str) -> Snapshot:
        tree = (self.folder / "refs/kept" / name).read_text().strip()
        return Snapshot(tree, *decode((self.folder / "kept" / name).read_bytes()))

    def _take(self, workspace: Workspace, also: Sequence[str] = ()) -> Snapshot:
        """git's index remembers each file's size and times, so only changed files are read."""
        root, run = workspace.root, partial(self._git, workspace.root)
        self._index(root).with_suffix(".lock").unlink(missing_ok=True)  # Left by a crash.
        new, nested = self._new_files(workspace)
        changed = names_in(run("diff-files", "--name-only", "-z"))
        saved, removed, left_out = _classify(workspace, dict.fromkeys([*new, *changed, *also]))
        modes = self._modes(root, saved, removed)
        if removed := [*removed, *nested]:
            run("update-index", "--force-remove", "-z", "--stdin", input=as_input(removed))
        if saved:
            # Many files go into one pack, which is quicker and smaller than a file for each.
            packing = ("-c", "core.bigFileThreshold=1") * (len(saved) > _MANY_FILES)
            adding = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
            run(*packing, *adding, input=as_input(saved))
        return Snapshot(run("write-tree").decode().strip(), left_out, modes)

    def _modes(self, root: Path, saved: dict[str, int], removed: list[str]) -> dict[str, int]:
        file = self._index(root).with_suffix(".modes")
        known: dict[str, int] = decode(file.read_bytes()) if file.exists() else {}
        modes = known | saved | dict.fromkeys(removed, 0)
        modes = {k: v for k, v in modes.items() if stat.S_ISREG(v) and v not in _USUAL_MODES}
        if modes != known:
            file.with_suffix(".new").write_bytes(encode(modes))
            file.with_suffix(".new").replace(file)
        return modes

    def _new_files(self, workspace: Workspace) -> tuple[list[str], list[str]]:
        """git lists the files of a nested repository only if its index has an entry in there."""
        run, entries = partial(self._git, workspace.root), list[str]()
        while True:
            names = names_in(run(*self._list_untracked(workspace)))
            nested = [f"{each}.covey" for each in names if each.endswith("/")]
            if not (nested := [each for each in nested if each not in entries]):
                return [each for each in names if not each.endswith("/")], entries
            entries += nested
            lines = (f"100644 {_EMPTY_BLOB}\t{each}" for each in nested)
            run("update-index", "-z", "--index-info", input=as_input(lines))

    def _list_untracked(self, workspace: Workspace) -> list[str]:
        more = (f"--exclude-from={each}" for each in _ignore_files(workspace.original))
        return ["ls-files", "-z", "--others", "--exclude-standard", *more]

    def _changes(
        self, root: Path, entries: list[tuple[str, list[str]]], snapshots: tuple[Snapshot, Snapshot]
    ) -> Iterator[Change]:
        for start in range(0, len(entries), _FILES_PER_READ):
            page = entries[start : start + _FILES_PER_READ]
            ids = [
                facts[2 + side]
                for _, facts in page
                for side in (0, 1)
                if facts[side] not in _NO_FILE
            ]
            output = self._git(root, "cat-file", "--batch", input="\n".join([*ids, ""]).encode())
            contents = _blobs_in(output)
            for path, facts in page:
                versions = (
                    None
                    if mode in _NO_FILE
                    else Version(each.modes.get(path, int(mode, 8)), next(contents))
                    for mode, each in zip(facts[:2], snapshots, strict=True)
                )
                yield Change(path, *versions)

    def _index(self, root: Path) -> Path:
        return self.folder / f"index-{digest(_printable(str(root)))}"

    def _git(self, root: Path, *words: str, input: bytes = b"") -> bytes:
        env = {"GIT_DIR": self.folder, "GIT_WORK_TREE": root, "GIT_INDEX_FILE": self._index(root)}
        return git(*words, cwd=root, input=input, env=env)


def _ignore_files(root: Path) -> list[Path]:
    """The ignore files of the user's repository that git does not find in `root` by itself."""
    folders = [root, *root.parents]
    top = next((n for n, each in enumerate(folders) if (each / ".git").exists()), 0)
    files = [folders[top] / ".git/info/exclude", *(e / ".gitignore" for e in folders[1 : top + 1])]
    # A repository of dotfiles ignores all else in the home folder.
    return [e for e in files if e.is_file() and {b"*", b"/*"}.isdisjoint(e.read_bytes().split())]


def _tracked_but_ignored(workspace: Workspace) -> list[str]:
    with contextlib.suppress(GitError):
        if (workspace.root / ".git").exists():
            listing = ("ls-files", "-z", "--cached", "--ignored", "--exclude-standard")
            return names_in(
                git(*listing, *(f"--exclude={e}" for e in _DEFAULT_EXCLUDES), cwd=workspace.root)
            )
    return []


def _classify(
    workspace: Workspace, paths: Iterable[str]
) -> tuple[dict[str, int], list[str], dict[str, Json]]:
    """The modes of the files to save, the files to drop, and unsaved files' stamps."""
    saved, removed, left_out, total = {}, [], {}, 0
    for path in paths:
        try:
            status = os.lstat(full := f"{workspace.root}/{path}")
        except OSError:
            status = None
        is_file = status and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK)
        if (
            not (status and is_file)
            or workspace.refusal(path)
            or _is_behind_a_link(workspace.root, path)
        ):
            removed.append(path)
        elif (
            status.st_size > MAX_FILE_BYTES
            or _printable(path) != path
            or not (stat.S_ISLNK(status.st_mode) or os.access(full, os.R_OK))
        ):
            removed.append(path)
            left_out[_printable(path)] = [status.st_size, status.st_mtime_ns]
        else:
            saved[path] = status.st_mode
            total += status.st_size
        if len(saved) > MAX_FILES or total > MAX_BYTES:
            raise GitError(
                f"the workspace has over {MAX_FILES:,} files or {MAX_BYTES // MB:,} MB. "
                "Name what is not source in a .gitignore"
            )
    return saved, removed, left_out


def _is_behind_a_link(root: Path, path: str) -> bool:
    while path := path.rpartition("/")[0]:
        if os.path.islink(f"{root}/{path}"):  # noqa: PTH114 (a Path for each file is slow)
            return True
    return False


def _is_under(path: str, left_out: dict[str, Json]) -> bool:
    return path in left_out or any(f"{each.as_posix()}/" in left_out for each in Path(path).parents)


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _blobs_in(output: bytes) -> Iterator[bytes]:
    """Each is a line that ends in its size, and then its content and a line feed."""
    at = 0
    while at < len(output):
        start = output.index(b"\n", at) + 1
        at = start + int(output[at:start].split()[2]) + 1
        yield output[start : at - 1]
