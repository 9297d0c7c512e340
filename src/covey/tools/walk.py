"""The files below a folder that a tool may show: within bounds, policy and `.gitignore`."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from covey.guard.rules import Rule
from covey.guard.safe_open import entries_of
from covey.guard.workspace import Place, Workspace
from covey.tools.matching import Matcher, wildcard
from covey.tools.textfile import open_regular
from covey.types.errors import CoveyError
from covey.types.limits import MB
from covey.types.text import decode_lossy

SEARCH_SECONDS = 60

IGNORED = "named in .gitignore (include_ignored=true searches them)"
UNREADABLE = "that could not be read"
WITHHELD = "that the policy restricts"


@dataclass(frozen=True, slots=True)
class _Ignore:
    """One line of a `.gitignore` file."""

    base: str
    matches: Matcher
    negated: bool
    folders_only: bool


class Walk:
    """One call's view of the workspace. `skipped` counts what it left out, by reason.

    The policy checked only `start` against the agent's `scope`, and a link below it may lead out.
    """

    def __init__(
        self, workspace: Workspace, tool: str, start: Place, scope: Sequence[Rule] = ()
    ) -> None:
        self._workspace = workspace
        self._scope = scope
        self._deadline = time.monotonic() + SEARCH_SECONDS
        self.skipped: Counter[str] = Counter()
        self.timed_out = False
        self._restrictions = [
            rule
            for rule in workspace.rules
            if rule.restricts
            # Skip rules that match the start, since the call was approved under them.
            if not (rule.covers(tool) and start.is_under(rule))
            if rule.covers(tool) or (tool == "grep" and rule.covers("read"))
        ]

    def entries(self, folder: Place) -> Iterator[tuple[Place, bool]]:
        """What is in `folder`, by name, each with whether it is a folder itself."""
        for name, is_folder, is_link in entries_of(folder.path):
            written, relative = _join(folder.written, name), _join(folder.relative, name)
            place = Place(folder.path / name, relative, written)
            if self._workspace.refusal(relative):
                continue
            try:
                # Windows has junctions too, which `is_symlink` does not report.
                if is_link or (is_folder and os.name == "nt"):
                    target = self._workspace.locate(f"./{relative}")
                    place = Place(target.path, target.relative, written)
            except (CoveyError, OSError):
                continue
            if is_folder or self._permits(place):
                yield place, is_folder

    def files(self, start: Place, *, include_ignored: bool) -> Iterator[Place]:
        if not start.path.is_dir():
            start.path.stat()  # Raises if there is nothing there.
            if self._permits(start):
                yield start
            return
        # A stack and not recursion, since folders can nest deeper than Python's calls.
        stack = [(start, True, [] if include_ignored else self._inherited_ignores(start))]
        while stack and self.has_time():
            place, is_folder, ignores = stack.pop()
            if not is_folder:
                yield place
                continue
            if not include_ignored:
                ignores = [*ignores, *self._ignores_in(place.relative)]
            try:
                below = [
                    each for each in self.entries(place) if self._visits(place, *each, ignores)
                ]
            except OSError:
                self.skipped[UNREADABLE] += 1
                continue
            stack += [(*each, ignores) for each in reversed(below)]

    def has_time(self) -> bool:
        self.timed_out = time.monotonic() > self._deadline
        return not self.timed_out

    def _permits(self, place: Place) -> bool:
        outside = bool(self._scope) and not any(map(place.is_under, self._scope))
        withheld = outside or any(map(place.is_under, self._restrictions))
        self.skipped[WITHHELD] += withheld
        return not withheld

    def _visits(self, parent: Place, place: Place, is_folder: bool, ignores: list[_Ignore]) -> bool:
        name = place.written.rpartition("/")[2]
        relative = _join(parent.relative, name)
        # A link to a folder could loop, and what it leads to is found under its real name.
        if name == ".git" or (is_folder and relative != place.relative):
            return False
        ignored = _is_ignored(relative, is_folder, ignores)
        self.skipped[IGNORED] += ignored
        return not ignored

    def _inherited_ignores(self, place: Place) -> list[_Ignore]:
        """The `.gitignore` lines of parent folders, or none if the start itself is ignored."""
        ignores: list[_Ignore] = []
        start = PurePosixPath(place.relative)
        for folder in reversed([start, *start.parents][:-1]):
            ignores += self._ignores_in(str(folder.parent))
            if _is_ignored(str(folder), True, ignores):
                return []
        return ignores

    def _ignores_in(self, folder: str) -> list[_Ignore]:
        name = f"./{folder}/.gitignore"
        if not os.path.lexists(self._workspace.root / name):
            return []
        try:
            with open_regular(self._workspace.locate(name).path, name) as file:
                # Git reads bytes, so a comment in another encoding voids no other line.
                lines = [line.rstrip() for line in decode_lossy(file.read(MB)).splitlines()]
            return [_parse(line, folder) for line in lines if line and not line.startswith("#")]
        except (CoveyError, OSError):
            return []


def _parse(line: str, folder: str) -> _Ignore:
    pattern = line.removeprefix("!").rstrip("/").replace("{", r"\{")
    pattern = pattern.removeprefix("/") if "/" in pattern else f"**/{pattern}"
    if pattern.endswith("/**"):  # To git this is what the folder holds, without the folder.
        pattern += "/*"
    return _Ignore(_join(folder, ""), wildcard(pattern), line.startswith("!"), line.endswith("/"))


def _is_ignored(relative: str, is_folder: bool, ignores: list[_Ignore]) -> bool:
    for line in reversed(ignores):
        if (is_folder or not line.folders_only) and line.matches(relative[len(line.base) :]):
            return not line.negated
    return False


def _join(folder: str, name: str) -> str:
    return name if folder == "." else f"{folder}/{name}"
