"""Finds and reads the files of a collection. Everything here blocks."""

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from covey import documents
from covey.guard.rules import Rule
from covey.guard.workspace import Place, Workspace
from covey.knowledge.settings import CollectionSettings, as_rules, start_of
from covey.tools.textfile import open_regular
from covey.types.errors import ConfigError, CoveyError
from covey.types.limits import MB

MAX_FILES = 200_000
# File systems round times, so a file that changed this recently can change again unnoticed.
SETTLE_SECONDS = 2
SKIPPED = "skipped, since it is not a type of document that covey reads"

Visibility = Callable[[Place], bool]
FileStamp = tuple[int, int, int, int]
"""A file's inode, size and two times. It differs after any later write."""


class Readable:
    """The project's files, without credentials, the journal, and what a `read` rule restricts."""

    def __init__(
        self, project: Path, journal: Path | None, workspace: Path, rules: Sequence[Rule]
    ) -> None:
        about_reading = [rule for rule in rules if rule.restricts and rule.covers("read")]
        self.project = Workspace(project, project, journal, about_reading)
        self._in_project = visibility_in(self.project)
        self._in_workspace = visibility_in(Workspace(workspace, project, journal, about_reading))

    def permits(self, place: Place) -> bool:
        return self._in_project(place) and self._in_workspace(place)

    def has_moved(self, place: Place) -> bool:
        """Whether the path now leads elsewhere, as after a link was changed."""
        with suppress(CoveyError):
            return self.project.locate(f"./{place.written}") != place
        return True


def visibility_in(workspace: Workspace) -> Visibility:
    """A rule's pattern starts from the workspace, which need not be the project's folder."""
    rules = [rule for rule in workspace.rules if rule.restricts and rule.covers("read")]
    if not rules or workspace.root == workspace.project:
        return lambda place: not any(map(place.is_under, rules))
    project = Workspace(workspace.project or workspace.root, workspace.project)
    in_project = project.anchored(rules)

    def is_visible(place: Place) -> bool:
        if place.path.is_relative_to(workspace.root):
            relative = place.path.relative_to(workspace.root).as_posix()
            if any(rule.matches_path(relative) for rule in rules):
                return False
        return not any(map(place.is_under, in_project))

    return is_visible


@dataclass(frozen=True, slots=True)
class FoundFile:
    place: Place
    stamp: FileStamp | None
    """None if the file changed just now."""


def stamp_of(path: Path) -> FileStamp | None:
    with suppress(OSError):
        facts = path.stat()
        if time.time() - facts.st_ctime > SETTLE_SECONDS:
            return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
    return None


@dataclass(frozen=True, slots=True)
class Listing:
    files: dict[str, FoundFile]
    """By path."""
    problems: dict[str, str]
    """Why some paths cannot be used."""
    unmatched: dict[str, str]
    """What is wrong with each pattern of the settings that matches no file."""


def find(settings: CollectionSettings, readable: Readable) -> Listing:
    found, problems, unmatched = dict[str, FoundFile](), dict[str, str](), dict[str, str]()
    skipped: defaultdict[str, set[str]] = defaultdict(set)
    excluded = as_rules("deny", settings.exclude)
    unused = excluded + as_rules("deny", [e for entry in settings.access for e in entry.paths])
    for rule in as_rules("allow", settings.paths):
        start, has_matched = "/".join(start_of(rule.text)) or ".", False
        for place in _places(start, readable.project, problems):
            if not rule.matches_path(path := place.written):
                continue
            has_matched, unused = True, [each for each in unused if not place.is_under(each)]
            if any(map(place.is_under, excluded)) or not readable.permits(place):
                continue
            if not documents.is_supported(path):
                skipped[place.path.suffix].add(path)
            elif any(_escaped(each) != each for each in (path, place.relative)):
                problems[path] = "its path is not valid UTF-8. Rename it."
            else:
                found[path] = FoundFile(place, stamp_of(place.path))
            if len(found) > MAX_FILES:
                raise ConfigError(f"{rule.text} has over {MAX_FILES:,} files. Narrow the pattern.")
        if not has_matched:
            unmatched[rule.text] = problems.pop(start, "it matches no file")
    for rule in unused:
        unmatched[rule.text] = (
            "it matches no file of the collection, so it hides nothing. "
            "Write it from the project's folder down."
        )
    for paths in skipped.values():  # One for each type, since a folder may hold many images.
        more = f" ({len(paths) - 1:,} more like it)" if len(paths) > 1 else ""
        problems[min(paths)] = SKIPPED + more
    return Listing(found, {_escaped(k): _escaped(v) for k, v in problems.items()}, unmatched)


def _places(start: str, project: Workspace, problems: dict[str, str]) -> Iterator[Place]:
    """The files at or below `start`. Below it, hidden names and links to folders are left out."""
    try:
        top = project.locate(f"./{start}")
        top.path.stat()
    except (CoveyError, OSError) as error:
        problems[start] = _cause(error)
        return
    if not top.path.is_dir():
        yield top
        return
    folders = [top]
    for folder in folders:
        try:
            with os.scandir(folder.path) as listed:
                entries = sorted((e for e in listed if e.name[0] != "."), key=lambda e: e.name)
        except OSError as error:
            problems[folder.written] = _cause(error)
            continue
        for entry in entries:
            relative = _join(folder.relative, entry.name)
            written = _join(folder.written, entry.name)
            place = Place(folder.path / entry.name, relative, written)
            if project.refusal(relative):
                continue
            try:
                if entry.is_symlink():
                    place = project.locate(f"./{written}")
                    if place.path.is_file():
                        yield place
                elif entry.is_dir():
                    folders.append(place)
                else:
                    yield place
            except (CoveyError, OSError) as error:
                problems[written] = _cause(error)


def read(place: Place) -> bytes:
    """Raises `Unreadable`."""
    try:
        with open_regular(place.path, "it") as file:
            if os.fstat(file.fileno()).st_size <= documents.MAX_FILE_BYTES:
                return file.read(documents.MAX_FILE_BYTES + 1)
    except (CoveyError, OSError) as error:
        raise documents.Unreadable(_cause(error)) from None
    limit = documents.MAX_FILE_BYTES // MB
    raise documents.Unreadable(f"it is over the limit of {limit} MB. Split it.")


def content_hash(name: str, data: bytes, encoding: str | None) -> str:
    """A hash of everything that decides a file's passages."""
    how = f"{documents.VERSION} {Path(name).suffix.lower()} {encoding}\n".encode(errors="replace")
    return hashlib.sha256(how + hashlib.sha256(data).digest()).hexdigest()


def _escaped(text: str) -> str:
    """A name's bytes that are not UTF-8 are written out, since JSON cannot hold them."""
    return text.encode(errors="backslashreplace").decode()


def _cause(error: Exception) -> str:
    return (isinstance(error, OSError) and error.strerror) or str(error)


def _join(folder: str, name: str) -> str:
    return name if folder == "." else f"{folder}/{name}"
