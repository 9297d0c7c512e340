"""A skill as a folder with a `SKILL.md`."""

from pathlib import Path

from covey.project.importers.frontmatter import Keys, read_frontmatter
from covey.tools.skill import Skill
from covey.types.errors import ConfigError

_PROSE = ("name", "description", "when_to_use")
_OTHERS = (
    *("disable-model-invocation", "user-invocable", "allowed-tools", "metadata", "version"),
    *("author", "tags", "model", "effort", "context", "agent", "hooks", "paths"),
    *("argument-hint", "compatibility", "license"),
)
_KEYS = Keys({*_PROSE, *_OTHERS}.__contains__, prose=_PROSE)


def read_skill(path: Path, name: str) -> Skill:
    """A skill is only instructions: none of its keys grants an agent a tool or a permission."""
    source, body = read_frontmatter(path, name, _KEYS)
    if not isinstance(settings := source.value or {}, dict):
        raise ConfigError(f"{source.at()}: write each setting as `key: value`.")
    for key in _PROSE:
        if not isinstance(settings.get(key), str | None):
            raise ConfigError(f"{source.at(key)}: {key}: should be text. Put quotes around it.")
    about = " ".join(filter(None, map(settings.get, ("description", "when_to_use"))))
    return Skill(
        name=(settings.get("name") or "").strip() or path.parent.name,
        description=" ".join((about or body.strip().partition("\n")[0].lstrip("#")).split()),
        instructions=body.strip(),
        folder=path.parent,
        by_name_only=settings.get("disable-model-invocation") is True,
    )


def broken_name(skill: str) -> str:
    """A skill's name in a `Problem`, so that an agent or tool of the same name is not blamed."""
    return f"skill {skill}"
