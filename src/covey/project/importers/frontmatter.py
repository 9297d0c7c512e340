"""Splits a Markdown file into its frontmatter and its body.

Much frontmatter is not valid YAML, since the programs that it was written for read it line by line.
So prose and lists of names are read literally. Anything that could be a restriction is never
treated as prose: it is read as a setting, or the file is refused.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import dedent

from covey.project.source import NotYaml, Source, parse_yaml, read_text
from covey.types.errors import ConfigError
from covey.types.values import Json

_COMMENTS = r"(?>\s*<!--(?s:.*?)-->)++(?=\s*^---\s*^[\w-]+:)"
_OPENING = re.compile(rf"(?:{_COMMENTS})?\s*?^---[ \t]*\n", re.MULTILINE)
_CLOSING = re.compile(r"^---[ \t]*(\n|\Z)", re.MULTILINE)
_UNDERLINE = re.compile(r"^-{4,}[ \t]*(\n|\Z)", re.MULTILINE)
_SETTING = re.compile(r"""^[^\S\n]*["']?([\w-]+)["']?[ \t]*[:=]""", re.MULTILINE)
_WRAPPER = re.compile(r"(?:\s*^`{3,}(?:chatagent|chatmode|skill)[ \t]*\n){1,3}", re.MULTILINE)
_KEY = re.compile(r"""(["']?)(?P<key>[A-Za-z_][\w-]*)\1[ \t]*:(?=\s|$)""")
_TAG = re.compile(r"<(?P<closes>/?)(?P<name>[a-z_]+)>")
_FENCED = re.compile(r"^ *```.*?(?:^ *```|\Z)", re.MULTILINE | re.DOTALL)
_BLOCK_SIGN = re.compile(r"[|>][+-]?[ \t]*\n")


@dataclass(frozen=True, slots=True)
class Keys:
    """What a kind of file may have in its frontmatter. Any other key may hold prose too."""

    ends_description: Callable[[str], bool]
    """Whether a line that starts with this word and a colon ends a description above it."""
    prose: Collection[str]
    lists: Collection[str] = ()
    structured: Collection[str] = ()
    """The keys whose values must be valid YAML."""
    restrictions: Collection[str] = ()


def read_frontmatter(path: Path, name: str, keys: Keys) -> tuple[Source, str]:
    """The settings and the body."""
    return split_frontmatter(read_text(path, name), name, keys)


def split_frontmatter(text: str, name: str, keys: Keys) -> tuple[Source, str]:
    text = _unwrapped(text)
    if not text.strip():
        raise ConfigError(f"{name}:1: this file is empty. Write the instructions in it.")
    if not (opening := _OPENING.match(text)):
        _refuse_misplaced_keys(name, _without_code(text), 1, keys.restrictions)
        return Source(name, {}), text
    first_line = opening.group().count("\n") + 1
    _refuse_misplaced_keys(name, opening.group(), 1, keys.restrictions)
    if not (closing := _closing(text, opening.end(), keys)):
        raise ConfigError(f"{name}:{first_line - 1}: the frontmatter never ends. Close it with ---")
    head, body = text[opening.end() : closing.start()], text[closing.end() :]
    source = _as_yaml(head, name, first_line, keys) or _recovered(head, name, first_line, keys)
    if isinstance(settings := source.value or {}, dict):
        unset = [key for key in keys.restrictions if key not in settings]
        for entry in _entries(head, lambda key: key in settings):
            if not isinstance(settings.get(entry.key), dict | list):
                _refuse_misplaced_keys(name, entry.text, first_line + entry.line, unset)
        # Further down, instructions may well quote the frontmatter of other agents.
        start = body.partition("\n\n")[0] if settings else body
        _refuse_misplaced_keys(name, _without_code(start), first_line + head.count("\n") + 1, unset)
    return source, body


def settings_in(source: Source) -> dict[str, Json]:
    """The frontmatter as a mapping, for files that have no model to validate them."""
    if not isinstance(settings := source.value or {}, dict):
        raise ConfigError(f"{source.at()}: write each setting as `key: value`.")
    return settings


def _closing(text: str, start: int, keys: Keys) -> re.Match[str] | None:
    """Finds the closing `---`, or a longer line of dashes that no setting follows.

    Formatters mistake the closing dashes for a heading's underline, and lengthen them.
    """
    exact = _CLOSING.search(text, start)
    end = exact.start() if exact else len(text)
    longer = _UNDERLINE.search(text, start, end)
    if longer and not any(map(keys.ends_description, _SETTING.findall(text, longer.end(), end))):
        return longer
    return exact


def _unwrapped(text: str) -> str:
    """Removes the code fence that Copilot often puts around a file, keeping line numbers."""
    if not (opening := _WRAPPER.match(text)):
        return text
    inside = text[opening.end() :]
    for fence in re.findall("`+", opening[0]):
        inside = inside.rstrip().removesuffix(f"\n{fence}") + "\n"
    return "\n" * opening[0].count("\n") + inside


@dataclass(frozen=True, slots=True)
class _Entry:
    """A key, with the lines up to the next key. `line` counts from 0."""

    key: str
    line: int
    text: str

    @property
    def written(self) -> str:
        return self.text.partition(":")[2].strip()


def _as_yaml(head: str, name: str, first_line: int, keys: Keys) -> Source | None:
    """None if the YAML is invalid or misreads prose, as it does `description: [draft]`."""
    try:
        source = parse_yaml(head, name, first_line)
    except NotYaml:
        return None
    settings = source.value if isinstance(source.value, dict) else {}
    return source if all(isinstance(settings.get(key), str | None) for key in keys.prose) else None


def _recovered(head: str, name: str, first_line: int, keys: Keys) -> Source:
    """Parses invalid YAML. Entries read literally are blanked out, which keeps line numbers."""
    parts, values = [], {}
    for entry in _entries(head, keys.ends_description):
        if (value := _read_literally(entry, name, keys)) is None:
            parts.append(entry.text)
        else:
            parts.append(f"{entry.key}:" + "\n" * entry.text.count("\n"))
            values[entry.key] = value
    source = parse_yaml("".join(parts), name, first_line)
    if not isinstance(source.value, dict):  # The caller refuses it.
        return source
    return replace(source, value=source.value | values)


def _entries(head: str, ends_description: Callable[[str], bool]) -> Iterator[_Entry]:
    """Splits frontmatter into entries. The first has no key: it holds the text before any key."""
    lines = [f"{line}\n" for line in head.split("\n")[:-1]]
    quoted = _between_tags(lines)
    key, start = "", 0
    for number, line in enumerate(lines):
        if not (found := _KEY.match(line)):
            continue
        if key != "description" or (number not in quoted and ends_description(found["key"])):
            yield _Entry(key, start, "".join(lines[start:number]))
            key, start = found["key"], number
    yield _Entry(key, start, "".join(lines[start:]))


def _between_tags(lines: list[str]) -> set[int]:
    """The lines of an `<example>` or the like, which may quote anything."""
    inside: set[int] = set()
    opened: dict[str, int] = {}
    for number, line in enumerate(lines):
        for tag in _TAG.finditer(line):
            if not tag["closes"]:
                opened[tag["name"]] = number
            elif (start := opened.pop(tag["name"], None)) is not None:
                inside.update(range(start + 1, number + 1))
                opened = {name: at for name, at in opened.items() if at < start}
    return inside


def _read_literally(entry: _Entry, name: str, keys: Keys) -> Json:
    """The entry's literal value, or None if YAML reads it correctly or only YAML may read it."""
    if not entry.key or entry.key in keys.structured:
        return None
    with suppress(NotYaml):
        parsed = parse_yaml(entry.text, name).value
        if entry.key not in keys.prose or parsed == {entry.key: None}:
            return None
        if len(parsed) == 1 and isinstance(parsed[entry.key], str):
            return None
    return _names(entry.written) if entry.key in keys.lists else _prose(entry)


def _prose(entry: _Entry) -> str:
    if _BLOCK_SIGN.match(entry.written):
        return dedent(entry.text.partition("\n")[2]).strip()
    text = "\n".join(map(str.rstrip, entry.written.split("\n")))
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if is_quoted else text


def _names(written: str) -> list[str] | None:
    """The names on one line, or on lines that each start with a dash. Comments are ignored."""
    lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in written.split("\n")]
    if not (lines := [line for line in lines if line]):
        return None
    if all(line.startswith("- ") for line in lines):
        return [line[2:].strip(" \"'") for line in lines]
    if len(lines) > 1 or lines[0].startswith("[") != lines[0].endswith("]"):
        return None
    return [each.strip(" \"'") for each in lines[0].removeprefix("[").removesuffix("]").split(",")]


def _without_code(text: str) -> str:
    """Blanks out code blocks, except one at the very top, which is often pasted frontmatter."""
    top = len(text) - len(text.lstrip())
    return _FENCED.sub(
        lambda block: block[0] if block.start() <= top else "\n" * block[0].count("\n"), text
    )


def _refuse_misplaced_keys(name: str, text: str, first_line: int, keys: Collection[str]) -> None:
    """If a misplaced `tools:` were read as prose, the agent would get every tool."""
    if keys and (found := re.search(rf"(?m)^[^\S\n]*({'|'.join(keys)})[ \t]*[:=]", text)):
        line = first_line + text.count("\n", 0, found.start())
        raise ConfigError(
            f'{name}:{line}: "{found[1]}" would be read as prose here, not as a setting. Put it, '
            "unindented, between two lines of --- at the very top of the file."
        )
