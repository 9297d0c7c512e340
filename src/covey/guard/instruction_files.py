"""Finds a project's instruction files, such as `CLAUDE.md`, and follows their `@imports`.

The guard and the reader share this code, so that the files which steer agents are the files that
are protected.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Literal, TypeAlias

from covey.guard.rules import fold
from covey.guard.safe_open import folder_of, open_in
from covey.types.limits import MB
from covey.types.text import SAVE_AS_UTF8, DecodeError, decode_text

Audience: TypeAlias = Literal["agents", "claude", "copilot", "all"]
"""Whose files an agent gets: only `AGENTS.md`, Claude Code's too, Copilot's too, or all."""

AGENTS_FILE = "AGENTS.md"
CLAUDE_RULES, COPILOT_RULES = ".claude/rules", ".github/instructions"
COPILOT_RULE_SUFFIX = ".instructions.md"
MAX_FILE_BYTES = 4 * MB
MAX_IMPORT_BYTES = 200_000
"""For all that one file imports, at any depth."""
MAX_IMPORT_DEPTH = 4
NOT_THE_PROJECTS = frozenset({"node_modules", "site-packages", ".git", ".covey"})

_CLAUDE: tuple[Audience, ...] = ("claude", "all")
_COPILOT: tuple[Audience, ...] = ("copilot", "all")
_IN_ANY_FOLDER: dict[str, tuple[Audience, ...]] = {
    AGENTS_FILE: ("agents", "claude", "copilot", "all"),
    "CLAUDE.md": ("claude", "copilot", "all"),
    "CLAUDE.local.md": _CLAUDE,
}
_AT_THE_TOP = {
    ".claude/CLAUDE.md": _IN_ANY_FOLDER["CLAUDE.md"],
    ".github/copilot-instructions.md": _COPILOT,
}
NESTED_NAMES = tuple(_IN_ANY_FOLDER)
_FOLDED_NAMES = frozenset(map(fold, NESTED_NAMES))

_FENCE = r"^[ \t]*(?P<fence>`{3,}+|~{3,}+)[^`\n]*$.*?(?:^[ \t]*(?P=fence)|\Z)"
_SPAN = r"(?<!`)(?P<ticks>`++)[^\n]*?(?<!`)(?P=ticks)(?!`)"
_COMMENT = r"(?P<comment>^ {0,3}<!--.*?(?:-->[ \t]*\n?|\Z))"
_IMPORT = r"(?<![^\s(*])@(?P<path>(?:\\ |[^\s\\`#\0])+)"
_COMMENTS = re.compile(f"{_FENCE}|{_COMMENT}", re.MULTILINE | re.DOTALL)
_IMPORTS = re.compile(f"{_FENCE}|{_COMMENT}|{_SPAN}|{_IMPORT}", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True, slots=True)
class InstructionFile:
    name: str
    """The path from the project's top, before links are followed."""
    path: Path
    """Absolute, and free of links."""
    importer: "InstructionFile | None" = None
    line: int = 1
    """The line of the import, in the importer."""
    text: str = ""

    @classmethod
    def named(cls, project: Path, name: str) -> "InstructionFile":
        return cls(name, Path(os.path.realpath(project / name)))

    @property
    def chain(self) -> list["InstructionFile"]:
        """This file, and then the files through which it was imported."""
        return [self, *(self.importer.chain if self.importer else ())]

    @property
    def is_rule(self) -> bool:
        """A rule's frontmatter says to which paths it applies."""
        return not self.importer and self.name.startswith((f"{CLAUDE_RULES}/", f"{COPILOT_RULES}/"))

    def left_out(self, reason: str) -> str:
        """The warning, which starts with a file and a line."""
        if self.importer:
            return f"{self.importer.name}:{self.line}: {self.name} is not imported: {reason}"
        return f"{self.name}:1: this file is not used: {reason}"


def at_top(project: Path, audience: Audience = "all") -> list[str]:
    """The names of the files that are not tied to a subfolder, with personal ones last."""
    fixed = {**_IN_ANY_FOLDER, **_AT_THE_TOP}
    names = [n for n, to in fixed.items() if audience in to and (project / n).is_file()]
    names += markdown_under(project, CLAUDE_RULES) if audience in _CLAUDE else ()
    if audience in _COPILOT:
        rules = markdown_under(project, COPILOT_RULES)
        names += [name for name in rules if name.endswith(COPILOT_RULE_SUFFIX)]
    return sorted(names, key=lambda name: name == "CLAUDE.local.md")


def in_folder(project: Path, folder: str, audience: Audience = "all") -> list[str]:
    """The names of a subfolder's files."""
    names = (f"{folder}/{name}" for name, to in _IN_ANY_FOLDER.items() if audience in to)
    found = [name for name in names if os.path.isfile(project / name)]  # noqa: PTH113
    return [n for n in found if is_nested(project, n) and not _is_listed_in_other_case(project / n)]


def above(project: Path, relative: str, audience: Audience = "all") -> list[str]:
    """The names of the files in the subfolders that lead to a path, outermost first."""
    folders = reversed(PurePosixPath(relative).parents[:-1])
    return [name for each in folders for name in in_folder(project, str(each), audience)]


def is_nested(project: Path, relative: str) -> bool:
    """Whether a change to this path would change a subfolder's instructions."""
    *folders, name = (each.rstrip(". ") for each in relative.split("/"))
    if not folders or fold(name) not in _FOLDED_NAMES or not NOT_THE_PROJECTS.isdisjoint(folders):
        return False
    # `docs/agents.md` is an ordinary page, unless the file system takes it for an `AGENTS.md`.
    return name in _IN_ANY_FOLDER or _is_listed_in_other_case(project / relative)


def _is_listed_in_other_case(path: Path) -> bool:
    try:
        return path.exists() and all(each.name != path.name for each in path.parent.iterdir())
    except OSError:
        return False


def markdown_under(project: Path, subfolder: str) -> list[str]:
    return [name for name in files_under(project, subfolder) if name.lower().endswith(".md")]


def files_under(project: Path, subfolder: str) -> list[str]:
    """The names of the files that are not hidden, at any depth and through links."""
    found: list[str] = []
    seen: set[str] = set()
    for parent, folders, names in os.walk(project / subfolder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if not (f[0] == "." or f in NOT_THE_PROJECTS))
        prefix = Path(parent).relative_to(project).as_posix()
        found += [f"{prefix}/{name}" for name in names if not name.startswith(".")]
    return sorted(found)


def without_comments(text: str) -> str:
    """Claude Code keeps an HTML comment that starts a line from the model, except in code."""
    return _COMMENTS.sub(lambda found: "" if found["comment"] else found[0], text)


class Reader:
    """`refusal` says why a file must not be opened. `warn` gets a line for each file left out."""

    def __init__(
        self,
        project: Path,
        refusal: Callable[[InstructionFile], str | None],
        warn: Callable[[str], object] = lambda _: None,
    ) -> None:
        self._project, self._refusal, self.warn = project, refusal, warn
        self.reached: list[InstructionFile] = []
        """The files that were asked for and not refused. An absent one counts once it is made."""

    def read(self, name: str) -> InstructionFile | None:
        file = InstructionFile.named(self._project, name)
        return self._read(
            file, MAX_FILE_BYTES, f"it is over the limit of {MAX_FILE_BYTES // MB} MB"
        )

    def with_imports(self, top: InstructionFile) -> list[InstructionFile]:
        """The file, and then each file that it imports, nearest first and once."""
        found, seen, room = [top], {top.path}, MAX_IMPORT_BYTES
        too_large = f"the imports of {top.name} are over the limit of {MAX_IMPORT_BYTES:,} bytes"
        waiting = deque(() if top.name.endswith(COPILOT_RULE_SUFFIX) else self._imports_of(top))
        while waiting:
            if (wanted := waiting.popleft()).path in seen:
                continue
            seen.add(wanted.path)
            if len(wanted.chain) > MAX_IMPORT_DEPTH + 1:
                self.warn(wanted.left_out(f"imports go at most {MAX_IMPORT_DEPTH} deep."))
            elif file := self._read(wanted, room, too_large):
                found.append(file)
                room -= len(file.text.encode())
                waiting += self._imports_of(file)
        return found

    def read_all(self, names: Iterable[str]) -> list[InstructionFile]:
        files = filter(None, map(self.read, names))
        return [each for file in files for each in self.with_imports(file)]

    def _imports_of(self, file: InstructionFile) -> Iterator[InstructionFile]:
        line, counted = 1, 0
        for found in _IMPORTS.finditer(file.text) if "@" in file.text else ():
            written = (found["path"] or "").replace("\\ ", " ").rstrip(".,;:!?)*\"'")
            at_home = written.startswith("~/") and os.path.expanduser(written)  # noqa: PTH111
            path = os.path.normpath(file.path.parent / (at_home or written))
            if written and not os.path.isdir(path):  # noqa: PTH112
                line, counted = line + file.text.count("\n", counted, found.start()), found.start()
                is_inside = Path(path).is_relative_to(self._project)
                name = Path(path).relative_to(self._project).as_posix() if is_inside else written
                yield InstructionFile(name, Path(os.path.realpath(path)), file, line)

    def _read(
        self, file: InstructionFile, max_bytes: int, too_large: str
    ) -> InstructionFile | None:
        # Most such words are no import at all, as with `@ann` or `@types/node`.
        is_mention = file.importer and not (os.path.lexists(file.path) or file.name.endswith(".md"))
        if not (problem := self._refusal(file)):
            self.reached.append(file)
            try:
                if len(data := _bytes_of(file.path, max_bytes + 1)) <= max_bytes:
                    text = re.sub(r"\r\n?", "\n", decode_text(data).lstrip("\ufeff"))
                    return replace(file, text=text)
                problem = f"{too_large}."
            except DecodeError as error:
                problem = f"{error.problem}. {SAVE_AS_UTF8}"
            except OSError as error:
                problem = f"{error.strerror}."
        if not is_mention:
            self.warn(file.left_out(problem))
        return None


def _bytes_of(path: Path, count: int) -> bytes:
    with folder_of(path) as (folder, name):
        if not stat.S_ISREG(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode):
            raise OSError(0, "it is not a regular file")
        with open(name, "rb", opener=partial(open_in, folder)) as file:
            return file.read(count)
