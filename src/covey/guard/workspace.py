"""Which paths tools may touch at all, and which need a person's approval to change."""

import fnmatch
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple

from covey.guard import instruction_files
from covey.guard.decisions import Refusal
from covey.guard.instruction_files import InstructionFile
from covey.guard.own_files import folded_parts, hook_files, own_depth
from covey.guard.rules import Rule, fold
from covey.types.errors import ToolError

CREDENTIAL_FILES = (
    *(".env.*", ".envrc", "*.env", "*.pem", "*.key", "*.p12", "*.pfx"),
    *(f"id_{kind}{end}" for kind in ("rsa", "dsa", "ecdsa", "ed25519") for end in ("", "_sk")),
    *(".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", ".git-credentials", ".credentials.json"),
)
CREDENTIAL_FOLDERS = frozenset({".ssh", ".aws", ".azure", ".gnupg", ".kube"})
_CREDENTIALS = re.compile("|".join(map(fnmatch.translate, CREDENTIAL_FILES)))
# The last two are lists of public certificates, without which pip cannot work.
_HARMLESS = frozenset({"example", "sample", "template", "dist", "cacert", "ca-bundle"})


def logins_folder() -> Path:
    """Where this user's logins to MCP servers are kept."""
    return Path(os.path.realpath(os.path.expanduser("~/.covey/mcp-logins")))  # noqa: PTH111


@dataclass(frozen=True, slots=True)
class Place:
    """A path in the workspace. Relative paths have forward slashes; the workspace is "."."""

    path: Path
    """Absolute, and free of links."""
    relative: str
    written: str
    """The relative path before links were followed."""

    def is_under(self, rule: Rule) -> bool:
        # The path as written can match an ask or deny rule. Allow rules see only the real path.
        by_name = rule.restricts and rule.matches_path(self.written)
        return by_name or rule.matches_path(self.relative)


class Forbidden(NamedTuple):
    """Why no tool may touch a path."""

    guard: str
    reason: str
    """Completes a sentence that starts with the path."""


class Workspace:
    def __init__(
        self,
        root: Path,
        project: Path | None = None,
        journal: Path | None = None,
        rules: Sequence[Rule] = (),
        paths: Sequence[str] = (".",),
        scripts: Iterable[Path] = (),
        original: Path | None = None,
    ) -> None:
        """With `original`, `root` is a worktree, whose files are guarded as the originals are."""
        self.root = root.resolve()
        self.original = original.resolve() if original else self.root
        self.home = project.resolve() if project else None
        self.project = self.home and self.copy_of(self.home)
        """The project's folder, `home`, or its copy if the worktree has one."""
        self.journal = journal.resolve() if journal else None
        self.rules = self.anchored(rules)
        """Strictest first. Tools such as `grep` apply these to the paths that they discover."""
        self.scripts = hook_files(map(self.copy_of, scripts), self.project) if self.project else []
        """The files and folders of the project's hooks."""
        self._journal = fold(self.journal.as_posix()) if self.journal else None
        self._paths = None if "." in paths else [f"{path}/" for path in paths]

    def anchored(self, rules: Iterable[Rule]) -> list[Rule]:
        return [found for rule in rules if (found := rule.within(self.original, self.home))]

    @cached_property
    def in_original(self) -> "Workspace":
        """The same bounds, for the folder that this is a worktree of."""
        if self.original == self.root:
            return self
        same = Workspace(self.original, self.home, self.journal)
        same.rules, same._paths = self.rules, self._paths
        same.scripts = [*map(self.original_of, self.scripts)]
        return same

    def copy_of(self, path: Path) -> Path:
        return _moved(path, self.original, self.root)

    def original_of(self, path: Path) -> Path:
        return _moved(path, self.root, self.original)

    def own_depth(self, relative: str) -> int | None:
        return own_depth(relative, self.root, self.project, self.scripts)

    def locate(self, given: str) -> Place:
        """Resolve a path. Raises `Refusal` if it is forbidden, and `ToolError` if it is invalid."""
        path = _real(self.root / given, given)
        if not path.is_relative_to(self.root) or given.startswith("~/"):
            raise Refusal(
                f"{given} is outside the workspace. Give a path inside it, relative to its top.",
                "workspace",
            )
        relative = path.relative_to(self.root).as_posix()
        written = PurePath(os.path.normpath(self.root / given))
        is_inside = written.is_relative_to(self.root)
        as_written = written.relative_to(self.root).as_posix() if is_inside else relative
        for spelling in {relative, as_written}:
            if refusal := self.refusal(spelling):
                message = f"{given} {refusal.reason}, so no tool may read or change it."
                raise Refusal(message, refusal.guard)
        return Place(path, relative, as_written)

    def may_read(self, place: Place) -> bool:
        return self.read_restriction(place) is None

    def read_restriction(self, place: Place) -> Rule | None:
        """The strictest `ask` or `deny` rule about reading this file."""
        rules = (rule for rule in self.rules if rule.restricts and rule.covers("read"))
        return next(filter(place.is_under, rules), None)

    def needs_person(self, place: Place) -> bool:
        """Whether this is one of the project's own files, and no rule spells its path out."""
        if self.in_original is not self and self.in_original.needs_person(
            replace(place, path=self.original_of(place.path))
        ):
            return True
        whole = len(place.relative.split("/"))
        if (depth := self.own_depth(place.relative)) is not None:
            depth = min(max(depth, 1), whole)
        elif self.own_depth(place.written) is not None:
            depth = whole  # Reached through a link that is the project's own.
        elif self._is_read_as_instructions(place.path):
            depth = whole
        return depth is not None and not self.allows_by_name(place, depth)

    def instruction_paths(self, nested: Iterable[str] = ()) -> set[Path]:
        """What the instruction files import or link to, present or not, and those files themselves.

        `nested` names files of subfolders. Each protects only what is below its own folder.
        """
        if (project := self.project) is None:
            return set()
        top = instruction_files.Reader(project, self.instruction_refusal)
        top.read_all(instruction_files.at_top(project))
        below = instruction_files.Reader(project, self.instruction_refusal)
        below.read_all(nested)
        files = top.reached + [
            file
            for file in below.reached
            if file.path.is_relative_to((project / file.chain[-1].name).parent)
        ]
        return {file.path for file in files}

    def instruction_refusal(self, file: InstructionFile) -> str | None:
        """Why a file is never read as instructions, whatever the policy says."""
        assert self.project is not None
        if not file.path.is_relative_to(self.project):
            # Projects share rules through links.
            is_shared = file.importer is None and file.path.suffix.lower() == ".md"
            return None if is_shared else "it is outside the project."
        for name in (file.name, file.path.relative_to(self.project).as_posix()):
            if refusal := self._whole_project.refusal(name):
                return f"it {refusal.reason}."
        return None

    @cached_property
    def _whole_project(self) -> "Workspace":
        return Workspace(self.project or self.root, journal=self.journal)

    def _is_read_as_instructions(self, path: Path) -> bool:
        if not (self.project and path.is_relative_to(self.project)):
            return False
        nested = instruction_files.above(self.project, path.relative_to(self.project).as_posix())
        return folded_parts(path) in map(folded_parts, self.instruction_paths(nested))

    def allows_by_name(self, place: Place, depth: int) -> bool:
        return any(
            rule.verdict == "allow" and rule.named_depth >= depth and place.is_under(rule)
            for rule in self.rules
            if rule.covers("edit")
        )

    def refusal(self, relative: str) -> Forbidden | None:
        """Why this path is forbidden, whatever the rules say. Links are not followed."""
        # Windows drops the dots and spaces that end a name.
        names = [each.rstrip(". ") for each in fold(relative).split("/")]
        if ".covey" in names or self._is_journal(relative) or self._is_backup(relative, names[-1]):
            return Forbidden("journal", "belongs to covey's record of runs")
        is_named = is_credentials(names[-1]) or not CREDENTIAL_FOLDERS.isdisjoint(names)
        if is_named or self._is_login(relative):
            return Forbidden("credentials", "may hold credentials")
        if not self._is_on_a_path(relative):
            return Forbidden("paths", "is outside the policy's paths")
        return None

    def _is_on_a_path(self, relative: str) -> bool:
        """The folders that lead to an allowed path count too, or it could not be listed."""
        if self._paths is None or relative == ".":
            return True
        inside = f"{relative}/"
        return any(inside.startswith(path) or path.startswith(inside) for path in self._paths)

    def _is_backup(self, relative: str, name: str) -> bool:
        """A journal backup is recognized by its key file. Other backups are encrypted."""
        if name.endswith(".db"):
            return os.path.lexists(self.root / f"{relative}-key")
        return name.endswith(".db-key")

    def _is_login(self, relative: str) -> bool:
        """The name `.covey` does not hide the logins if it is a link, or is above the workspace."""
        return f"{self._absolute(relative)}/".startswith(self._logins)

    @cached_property
    def _logins(self) -> str:
        return fold(f"{logins_folder().as_posix()}/")

    def _absolute(self, relative: str) -> str:
        return fold(f"{self.root.as_posix().rstrip('/')}/{relative}")

    def _is_journal(self, relative: str) -> bool:
        if self._journal is None:
            return False
        path = self._absolute(relative)
        # With the files that are kept beside it, such as journal.db-wal.
        return path == self._journal or path.startswith((f"{self._journal}-", f"{self._journal}."))


def _moved(path: Path, old: Path, new: Path) -> Path:
    return new / path.relative_to(old) if old != new and path.is_relative_to(old) else path


def is_credentials(name: str) -> bool:
    return bool(_CREDENTIALS.fullmatch(name)) and _HARMLESS.isdisjoint(name.split("."))


def is_template(relative: str) -> bool:
    """Whether a file is named like credentials and holds none, as `.env.example` does."""
    name = fold(relative).rpartition("/")[2]
    return bool(_CREDENTIALS.fullmatch(name)) and not is_credentials(name)


def _real(path: Path, given: str) -> Path:
    try:
        real = os.path.realpath(path)
        # At a loop of links `realpath` gives up, and leaves the links after it unresolved.
        settled = os.path.realpath(real) == real
    except (ValueError, OSError, RecursionError):
        settled = False
    # On Windows, `.env::$DATA` is another name for `.env`.
    stream = sys.platform == "win32" and any(":" in name for name in path.parts[1:])
    if not settled or stream or "\0" in given:
        raise ToolError(f"{given!r} is not a usable path.", kind="arguments")
    return Path(real)
