"""The files that decide what a project's agents may do, or that run as its code."""

import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from covey.guard.instruction_files import is_nested
from covey.guard.rules import fold

ENTRIES = (
    "covey.yaml",
    "covey.yml",
    ".mcp.json",
    "agent-config.json",
    "providers-config.json",
    "agents",
    ".claude/agents",
    ".claude/hooks",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".github/agents",
    "tools",
    "workflows",
)
SKILL_FOLDERS = ("skills", ".claude/skills", ".github/skills", ".agents/skills")
# These give no rights, but they steer the agents that have some.
INSTRUCTIONS = (
    *("AGENTS.md", "CLAUDE.md", "CLAUDE.local.md", ".claude/CLAUDE.md"),
    *(".claude/rules", ".claude/commands", *SKILL_FOLDERS),
    *(".github/copilot-instructions.md", ".github/instructions"),
)
# `python -m covey` imports these before it can take the current folder off the path.
_IMPORTED_FIRST = (
    *("covey", "collections", "contextlib", "copyreg", "enum", "functools", "importlib"),
    *("keyword", "operator", "re", "reprlib", "runpy", "types", "typing", "warnings"),
)
_MODULE_SUFFIXES = (".py", ".pyc", ".pyd", ".so")


@cache
def own_folders() -> set[Path]:
    """The Python that covey runs on, and covey itself. Either may lie in a workspace."""
    folders = (sys.prefix, sys.base_prefix, Path(__file__).parents[1])
    return {Path(each).resolve() for each in folders}


def hook_files(scripts: Iterable[Path], project: Path) -> list[Path]:
    """The paths to protect: each script, or its folder if that holds hooks or Python imports."""
    found = []
    for script in scripts:
        folder = script.parent
        is_shared = script.suffix != ".py" and "hook" not in folder.name
        found.append(script if is_shared or project.is_relative_to(folder) else folder)
    return list(dict.fromkeys(found))


def own_depth(
    relative: str, workspace: Path, project: Path | None, scripts: Sequence[Path] = ()
) -> int | None:
    """How many segments of a path a rule must spell out to allow a change to it.

    None for a file that neither configures the project nor runs as its code.
    """
    names = folded_parts(Path(relative))
    if ".git" in names:  # Hooks and settings there are commands that git will run.
        return names.index(".git") + 1
    if project is None:
        return None
    top = folded_parts(workspace)
    path = (*top, *names)
    written = [project / entry for entry in (*ENTRIES, *INSTRUCTIONS)] + [*scripts]
    entries = [form for entry in written for form in (entry, entry.resolve())]
    inside = [folder for folder in own_folders() if folder.is_relative_to(workspace)]
    for own in map(folded_parts, (*entries, *inside)):
        if path[: len(own)] == own:
            return len(own) - len(top)
    home, below = folded_parts(project), (workspace / relative).parts[len(project.parts) :]
    if path[: len(home)] == home and is_nested(project, "/".join(below)):
        return len(names)
    is_module = path[: len(home)] == home and _is_module(project, below)
    if is_module and (_is_imported_first(below[0]) or runs_python(project, scripts)):
        return len(home) + 1 - len(top)
    return None


def runs_python(project: Path, scripts: Sequence[Path]) -> bool:
    """Whether Python imports from the project folder, so that a new `json.py` there would run."""
    on_path = any(Path(entry).resolve() == project for entry in sys.path)
    on_path = on_path or any(each.suffix == ".py" and each.parent == project for each in scripts)
    return on_path or any(any((project / each).glob("*.py")) for each in ("agents", "tools"))


def modules_of(project: Path, *, every: bool) -> list[Path]:
    """The project's top-level modules and packages. Without `every`, only `_IMPORTED_FIRST`."""
    return [
        path
        for path in project.iterdir()
        if every or _is_imported_first(path.name)
        if _is_module(project, (path.name,)) or initialisers(path) or _holds_code(path)
    ]


def initialisers(folder: Path) -> list[Path]:
    """The files that make a folder a package."""
    return [path for path in folder.glob("__init__.*") if path.name.endswith(_MODULE_SUFFIXES)]


def _is_imported_first(name: str) -> bool:
    return fold(name).partition(".")[0] in _IMPORTED_FIRST


def _holds_code(folder: Path) -> bool:
    """Whether this is `__pycache__`, or has been imported as a package, even a namespace one."""
    homes = getattr(sys.modules.get(folder.name), "__dict__", {}).get("__path__", ())
    return folder.name == "__pycache__" or any(Path(each).resolve() == folder for each in homes)


def _is_module(project: Path, parts: tuple[str, ...]) -> bool:
    """Whether this is a module at the top of a project, or in a package there."""
    if not parts or not fold(parts[-1]).endswith(_MODULE_SUFFIXES):
        return False
    return (
        len(parts) == 1
        or _holds_code(project / parts[0])
        or fold(parts[1]).startswith("__init__.")
        or (project / parts[0] / "__init__.py").exists()
    )


def folded_parts(path: Path) -> tuple[str, ...]:
    return tuple(fold(name).rstrip(". ") for name in path.parts)
