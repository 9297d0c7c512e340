"""Which files of a folder belong to the project, and which only look as if they did."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from covey.guard.own_files import SKILL_FOLDERS
from covey.types.errors import ConfigError

AGENT_FOLDERS = ("agents", ".claude/agents", ".github/agents")
INSTRUCTIONS_FILE = "AGENTS.md"
_SKILL_FILE = "skill.md"
# In capitals only, since `changelog.md` and `readme-writer.md` are likely to be agents.
_DOCUMENT = re.compile(
    r"(?i:readme(\.[a-z_-]{2,5})?)|README[._-].*|AGENTS|CLAUDE|CHANGELOG|CONTRIBUTING|INDEX|LICEN[CS]E"
)


def python_files(folder: Path, *, nested: bool = False) -> list[Path]:
    """The `nested` ones, in subfolders, are not loaded: they are for the others to import."""
    return [
        path
        for place in ("tools", "agents")
        for path in _files(folder, place)
        if path.suffix == ".py"
        and not any(part.startswith("_") for part in path.relative_to(folder / place).parts)
        and (path.parent != folder / place) == nested
    ]


def agent_files(folder: Path, more_folders: Iterable[str] = ()) -> list[Path]:
    """A file that several links lead to counts once."""
    found = [path for place in (*AGENT_FOLDERS, *more_folders) for path in _files(folder, place)]
    skills = {path.parent for path in found if path.name.lower() == _SKILL_FILE}
    agents: dict[tuple[str, str], Path] = {}
    for path in found:
        is_agent = path.suffix.lower() == ".md" and not _DOCUMENT.fullmatch(path.stem)
        if is_agent and not (skills and skills.intersection(path.parents)):
            agents.setdefault((stem_of(path), os.path.realpath(path)), path)
    return list(agents.values())


def stem_of(path: Path) -> str:
    return re.sub(r"(?i)\.agent$", "", path.stem)


def skill_files(folder: Path) -> list[Path]:
    found = (path for place in SKILL_FOLDERS for path in _files(folder, place))
    return [path for path in found if path.name.lower() == _SKILL_FILE]


def workflow_files(folder: Path) -> list[Path]:
    return [p for p in _files(folder, "workflows") if p.suffix.lower() in (".yaml", ".yml")]


def misnamed_files(folder: Path) -> Iterator[tuple[Path, str]]:
    """Each with the name that would get it loaded. Notepad adds `.txt` unasked."""
    markdown = {".md.txt": ".md", ".markdown": ".md"}
    endings = dict.fromkeys(AGENT_FOLDERS, markdown) | {
        **{place: {"skill.md.txt": "SKILL.md"} for place in SKILL_FOLDERS},
        "tools": {".py.txt": ".py"},
        "workflows": {".yaml.txt": ".yaml", ".yml.txt": ".yaml"},
    }
    for place, corrections in endings.items():
        for path in _files(folder, place):
            for wrong, right in corrections.items():
                if path.name.lower().endswith(wrong):
                    yield path, path.name[: -len(wrong)] + right


def _files(folder: Path, place: str) -> list[Path]:
    """All but hidden ones, through links too."""

    def refuse(error: OSError) -> None:
        name = Path(error.filename).relative_to(folder).as_posix()
        raise ConfigError(f"{name}: cannot read this folder: {error.strerror}")

    if not (folder / place).is_dir():
        return []
    found: list[Path] = []
    seen: set[str] = set()
    for parent, folders, names in os.walk(folder / place, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_passed_over(name))
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _is_passed_over(folder: str) -> bool:
    return folder.startswith(".") or folder == "node_modules"
