"""Finds the files in a folder that belong to the project, and files that seem misnamed."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from covey.guard.own_files import SKILL_FOLDERS
from covey.types.errors import ConfigError

AGENT_FOLDERS = ("agents", ".claude/agents", ".github/agents")
_SKILL_FILE = "skill.md"
# In capitals only, since `changelog.md` and `readme-writer.md` are likely to be agents.
_DOCUMENT = re.compile(
    r"(?i:readme(\.[a-z_-]{2,5})?)|README[._-].*|AGENTS|CLAUDE|CHANGELOG|CONTRIBUTING|INDEX|LICEN[CS]E"
)


def python_files(folder: Path, *, nested: bool = False) -> list[Path]:
    """The files to load. With `nested`, the files in subfolders, which only other files import."""
    return [
        path
        for subfolder in ("tools", "agents")
        for path in _files(folder, subfolder)
        if path.suffix == ".py"
        and not any(part.startswith("_") for part in path.relative_to(folder / subfolder).parts)
        and (path.parent != folder / subfolder) == nested
    ]


def agent_files(folder: Path, more_folders: Iterable[str] = ()) -> list[Path]:
    """A file that several links lead to counts once."""
    found = [path for each in (*AGENT_FOLDERS, *more_folders) for path in _files(folder, each)]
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
    found = (path for subfolder in SKILL_FOLDERS for path in _files(folder, subfolder))
    return [path for path in found if path.name.lower() == _SKILL_FILE]


def workflow_files(folder: Path) -> list[Path]:
    return [p for p in _files(folder, "workflows") if p.suffix.lower() in (".yaml", ".yml")]


def misnamed_files(folder: Path) -> Iterator[tuple[Path, str]]:
    """Yields each misnamed file with the name that would load. Notepad silently adds `.txt`."""
    markdown = {".md.txt": ".md", ".markdown": ".md"}
    endings = dict.fromkeys(AGENT_FOLDERS, markdown) | {
        **{subfolder: {"skill.md.txt": "SKILL.md"} for subfolder in SKILL_FOLDERS},
        "tools": {".py.txt": ".py"},
        "workflows": {".yaml.txt": ".yaml", ".yml.txt": ".yaml"},
    }
    for subfolder, corrections in endings.items():
        for path in _files(folder, subfolder):
            for wrong, right in corrections.items():
                if path.name.lower().endswith(wrong):
                    yield path, path.name[: -len(wrong)] + right


def _files(folder: Path, subfolder: str) -> list[Path]:
    """All files under `subfolder` that are not hidden, following symbolic links."""

    def refuse(error: OSError) -> None:
        name = Path(error.filename).relative_to(folder).as_posix()
        raise ConfigError(f"{name}: cannot read this folder: {error.strerror}")

    if not (folder / subfolder).is_dir():
        return []
    found: list[Path] = []
    seen: set[str] = set()
    for parent, folders, names in os.walk(folder / subfolder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_skipped(name))
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _is_skipped(folder: str) -> bool:
    return folder.startswith(".") or folder == "node_modules"
