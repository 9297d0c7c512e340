"""Finds the files of Claude Code and Copilot that covey does not read, for `covey check`."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from covey.guard import instruction_files as files, own_files
from covey.guard.sandbox.watch import is_placeholder
from covey.project.commands import COMMANDS_FOLDER

_READ_BY_COVEY = (*own_files.ENTRIES, *own_files.INSTRUCTIONS)
_COPILOT_FOLDERS = (".github/prompts", ".github/chatmodes", ".github/hooks", ".github/copilot")
_ADVICE = {
    ".claude/agent-memory": "Give agents the memory_* tools.",
    ".claude/output-styles": "Put the style in an agent's instructions.",
    ".claude/workflows": "Write workflows in YAML, under workflows/.",
    ".github/chatmodes": "Move its files to .github/agents/.",
    ".github/hooks": "Put hooks in .claude/settings.json.",
    ".github/prompts": f"For slash commands, move its files to {COMMANDS_FOLDER}/.",
}
_SUFFIXES = {
    files.CLAUDE_RULES: ".md",
    COMMANDS_FOLDER: ".md",
    files.COPILOT_RULES: files.COPILOT_RULE_SUFFIX,
}


def subfolders(project: Path) -> Iterator[str]:
    """The project's subfolders, without hidden ones and installed packages."""
    for parent, folders, _ in os.walk(project):
        folders[:] = sorted(f for f in folders if not (f[0] == "." or f in files.NOT_THE_PROJECTS))
        yield from (Path(parent, name).relative_to(project).as_posix() for name in folders)


def unused_files(project: Path, folders: Collection[str], used: Collection[Path]) -> Iterator[str]:
    """Warnings. `folders` are the `subfolders`, and `used` are imports and the hooks' scripts."""

    def is_unused(name: str) -> bool:
        path = project / name
        is_used = any(each.is_relative_to(path) for each in used)
        return os.path.lexists(path) and not (is_used or is_placeholder(path))

    in_claude = [f".claude/{each.name}" for each in sorted(project.glob(".claude/[!.]*"))]
    for name in filter(
        is_unused, [*(each for each in in_claude if each not in _READ_BY_COVEY), *_COPILOT_FOLDERS]
    ):
        yield f"{name}:1: covey does not use this. {_ADVICE.get(name, '')}".strip()
    for folder, suffix in _SUFFIXES.items():
        for name in filter(is_unused, files.files_under(project, folder)):
            if not name.lower().endswith(suffix):
                yield f"{name}:1: this file is not used: its name does not end in {suffix}."
    for name in filter(is_unused, (f"{folder}/.claude" for folder in folders)):
        yield f"{name}:1: covey does not use this. It reads .claude/ only at the project's top."
