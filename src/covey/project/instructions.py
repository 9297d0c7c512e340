"""Selects the instruction files that an agent gets at its start, or for a path that it touches."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from covey.guard import instruction_files as files
from covey.guard.globs import translate
from covey.guard.instruction_files import Audience, InstructionFile, Reader
from covey.project.importers.frontmatter import Keys, settings_in, split_frontmatter
from covey.types.errors import ConfigError

_LISTS = ("paths", "applyTo", "excludeAgent")
_KEYS = Keys({*_LISTS, "name", "description"}.__contains__, ("name", "description"), _LISTS)
# Commas separate patterns, except in braces.
_PATTERN = re.compile(r"(?:\{[^{}]*\}|[^,])+")
_CODING_AGENTS = frozenset({"cloud-agent", "coding-agent"})


@dataclass(frozen=True, slots=True)
class _Rule:
    body: str
    paths: re.Pattern[str] | None
    """None if the rule applies from the start."""


def at_start(reader: Reader, names: Iterable[str]) -> list[InstructionFile]:
    """The top-level files among `names` that apply to every path, with their imports."""
    read = _read(reader, names)
    return [e for file, rule in read if not rule.paths for e in _expanded(reader, file, rule)]


def for_paths(
    reader: Reader, names: Iterable[str], paths: Collection[str]
) -> list[InstructionFile]:
    """The files among `names`, with their imports. A rule counts only if it matches a path."""
    found = []
    for file, rule in _read(reader, names):
        if not file.is_rule or (rule.paths and any(map(rule.paths.fullmatch, paths))):
            found += _expanded(reader, file, rule)
    return found


def candidates(project: Path, audience: Audience, paths: Sequence[str]) -> list[str]:
    """The names of the files that may apply to these paths: rules, and then subfolders' files."""
    top = files.at_top(project, audience)
    rules = [name for name in top if name.startswith((files.CLAUDE_RULES, files.COPILOT_RULES))]
    nested = [name for path in paths for name in files.above(project, path, audience)]
    return list(dict.fromkeys([*rules, *nested]))


def inspect(reader: Reader, names: Iterable[str]) -> None:
    """Read all of `names` and their imports, for the reader's warnings."""
    for file, _ in _read(reader, names):
        reader.with_imports(file)


def _read(reader: Reader, names: Iterable[str]) -> Iterator[tuple[InstructionFile, _Rule]]:
    for file in filter(None, map(reader.read, names)):
        try:
            if file.text.strip():
                yield file, _rule(file.name, file.text) if file.is_rule else _Rule(file.text, None)
        except ConfigError as error:
            reader.warn(str(error))


def _expanded(reader: Reader, file: InstructionFile, rule: _Rule) -> list[InstructionFile]:
    top, *imported = reader.with_imports(file)
    found = [replace(top, text=rule.body), *imported]
    if "CLAUDE." in file.name or file.name.startswith(files.CLAUDE_RULES):
        return [
            replace(each, text=files.without_comments(each.text))
            if each.name.lower().endswith(".md")
            else each
            for each in found
        ]
    return found


@lru_cache(256)  # Rules are looked at again after each turn that touches a file.
def _rule(name: str, text: str) -> _Rule:
    source, body = split_frontmatter(text, name, _KEYS)
    settings = settings_in(source)

    def listed(key: str) -> list[str]:
        given = settings.get(key) or []
        entries = given if isinstance(given, list) else [given]
        if not all(isinstance(each, str) for each in entries):
            raise ConfigError(f"{source.at(key)}: {key}: should be text, or a list of texts.")
        return [*filter(None, map(str.strip, _PATTERN.findall(",".join(entries))))]

    if name.startswith(files.CLAUDE_RULES):
        return _Rule(body, _compiled(listed("paths")))
    if not (patterns := listed("applyTo")):
        advice = 'To apply it to every file, write applyTo: "**".'
        raise ConfigError(f"{name}:1: this file is not used: it has no applyTo. {advice}")
    if not _CODING_AGENTS.isdisjoint(listed("excludeAgent")):
        where = source.at("excludeAgent")
        raise ConfigError(f"{where}: this file is not used: it is for Copilot's code review.")
    return _Rule(body, None if "**" in patterns else _compiled(patterns))


def _compiled(patterns: Sequence[str]) -> re.Pattern[str] | None:
    """Patterns are relative to the project. A trailing slash matches all of a folder's files."""
    plain = (re.sub(r"^\.?/", "", each) + "**" * each.endswith("/") for each in patterns)
    return re.compile("|".join(map(translate, plain))) if patterns else None
