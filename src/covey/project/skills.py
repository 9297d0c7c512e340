"""A skill as a folder with a `SKILL.md`."""

import re
from collections.abc import Collection
from pathlib import Path

from covey.project.importers.frontmatter import Keys, read_frontmatter, settings_in
from covey.project.source import Source, read_text
from covey.tools.skill import Skill
from covey.types.errors import ConfigError

PROSE = ("name", "description", "when_to_use")
_OTHERS = (
    *("disable-model-invocation", "user-invocable", "allowed-tools", "metadata", "version"),
    *("author", "tags", "model", "effort", "context", "agent", "hooks", "paths"),
    *("argument-hint", "compatibility", "license"),
)
KEYS = (*PROSE, *_OTHERS, "disallowed-tools")
_KEYS = Keys(KEYS.__contains__, prose=PROSE)
# These only change how another program shows or files a skill.
_LABELS = (*PROSE, "metadata", "version", "author", "tags", "compatibility", "license")
_ADVICE = {
    "allowed-tools": "To skip questions, write `policy.allow` in covey.yaml.",
    "disallowed-tools": "Write `disallowedTools` in an agent's file.",
}
_INLINE_COMMAND = re.compile(r"(?<!\S)!`[^`\n]+`|^```!", re.MULTILINE)


def read_skill(path: Path, name: str) -> Skill:
    """A skill is only instructions: none of its keys grants an agent a tool or a permission."""
    source, body = read_frontmatter(path, name, _KEYS)
    settings = settings_in(source)
    for key in PROSE:
        if not isinstance(settings.get(key), str | None):
            raise ConfigError(f"{source.at(key)}: {key}: should be text. Put quotes around it.")
    about = " ".join(filter(None, map(settings.get, ("description", "when_to_use"))))
    return Skill(
        name=(settings.get("name") or "").strip() or path.parent.name,
        description=" ".join((about or body.strip().partition("\n")[0].lstrip("#")).split()),
        instructions=body.strip(),
        folder=path.parent,
        file=name,
        by_name_only=settings.get("disable-model-invocation") is True,
    )


def unused_in_skill(path: Path, name: str) -> list[str]:
    """Its hooks have a warning of their own, which does not depend on valid frontmatter."""
    used = ("disable-model-invocation", "user-invocable", "argument-hint", "hooks")
    return unused_in(read_frontmatter(path, name, _KEYS)[0], read_text(path, name), used)


def unused_in(source: Source, text: str, used: Collection[str]) -> list[str]:
    """Warnings about what a skill or a command asks for and covey does not do."""
    warnings = [
        f'{source.at(key)}: "{key}" has no effect in covey. {_ADVICE.get(key, "")}'.strip()
        for key in source.value or {}
        if key not in used and key not in _LABELS
    ]
    if found := _INLINE_COMMAND.search(text):
        line = text.count("\n", 0, found.start()) + 1
        problem = "covey does not run !`commands`. The model gets the command, not its output."
        warnings.append(f"{source.name}:{line}: {problem}")
    return warnings
