"""Reads YAML and JSON within the limits on input, and remembers the line of every value."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from covey.project.messages import json_mistake, reworded, yaml_mistake
from covey.project.problems import ErrorRecovery
from covey.project.scalars import AmbiguousValue, keep_as_written
from covey.types.errors import ConfigError
from covey.types.limits import MB
from covey.types.schema import Place, dotted, problems
from covey.types.text import SAVE_AS_UTF8, SAVE_OR_DECLARE, DecodeError, decode_text
from covey.types.values import InexactJson, Json, exact_number

if TYPE_CHECKING:
    from ruamel.yaml.nodes import Node

T = TypeVar("T")

MAX_FILE_BYTES = 4 * MB
MAX_NESTING = 100
MAX_NODES = 1_000_000
# Long text counts as several values, or aliases could repeat it until memory ran out.
CHARACTERS_PER_NODE = 64
MAX_REPAIRS = 20

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[}}\]])")
# The names that validation gives to the branches of a union.
_UNION_TAG = re.compile(r"[\[(]|^str$")


class NotYaml(ConfigError):
    """A syntax error, as opposed to an exceeded limit."""


def read_text(
    path: Path,
    name: str,
    max_bytes: int = MAX_FILE_BYTES,
    remedy: str = "Make it smaller.",
    encoding: str | None = None,
) -> str:
    """A file's text with LF line ends. Errors call the file `name`."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{name}: cannot read this file: {error.strerror}") from None
    return text_of(data, name, max_bytes, remedy, encoding)


def text_of(
    data: bytes, name: str, max_bytes: int, remedy: str, encoding: str | None = None
) -> str:
    """`remedy` is the advice if `data` is too long. `encoding` is None if users cannot set it."""
    if len(data) > max_bytes:
        size = f"{max_bytes:,} bytes" if max_bytes % MB else f"{max_bytes // MB} MB"
        raise ConfigError(f"{name}: over the limit of {size}. {remedy}")
    try:
        text = decode_text(data, encoding)
    except DecodeError as error:
        advice = SAVE_OR_DECLARE if encoding else SAVE_AS_UTF8
        raise ConfigError(error.explain(name, advice)) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@dataclass(frozen=True, slots=True)
class Source:
    """A parsed file, or a value inside the file, that can report line numbers for errors."""

    name: str
    value: Json
    tree: Callable[[], "Node | None"] = lambda: None
    first_line: int = 1
    path: Place = ()
    code: str = ""
    """The text of a Python file, which has no tree."""
    lost: frozenset[str] = frozenset()
    """The words that `without_mistakes` dropped."""
    typos: dict[Place, str] = field(default_factory=dict)
    """The original spelling of each key that `without_mistakes` corrected."""
    warnings: tuple[str, ...] = ()
    """Warnings about settings that have no effect. Each starts with its file and line."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The file's own spelling of each name that was translated."""

    def within(self, key: str | int) -> "Source":
        return replace(self, value=self.value[key], path=(*self.path, key))

    def with_warnings(self, *warnings: str) -> "Source":
        return replace(self, warnings=(*self.warnings, *warnings))

    def at(self, *place: str | int) -> str:
        """`file:line` of the value at `place`, or of its nearest existing parent."""
        return self._location(self._find(place)[1])

    def mention(self, word: str, under: Collection[str] = ()) -> str:
        """`file:line` of the first key or value that equals `word`, or else contains `word`.

        A match below one of the keys in `under` is preferred.
        """
        if self.code:
            written = re.search(rf"[\"'{{]{re.escape(word)}[\"'}}]|\b{re.escape(word)}=", self.code)
            return self._location(self.code.count("\n", 0, written.start()) if written else 0)
        word = self.spellings.get(word, word)
        node, line = self._find(())
        # A workflow inherits settings from the top level of its file, so search there too.
        blocks = [each for each in _entries(self.tree()) if self.path and each[0] != self.path[0]]
        for keys in (under, ()):
            near = [*_scalars(node, keys, set())] if node else []
            if (found := _line_mentioning(near, word)) is not None:
                return self._location(found)
            far = [
                scalar
                for key, _, block in blocks
                for scalar in _scalars(block, () if key in keys else keys, set())
            ]
            if (found := _line_mentioning(far, word)) is not None:
                return self._location(found)
        return self._location(line)

    def checked(self, validate: Callable[[Json], T]) -> T:
        """`validate(value)`, with a file and line on each validation error."""
        try:
            return validate(self.value)
        except ValidationError as error:
            found = sorted(problems(error), key=lambda each: self._find(each[0])[1])
            lines = [self._error_line(place, message, place) for place, message in found]
            raise ConfigError("\n".join(dict.fromkeys(lines))) from None

    def without_mistakes(
        self, validate: Callable[[Json], object], report: Callable[[str], object]
    ) -> "Source | None":
        """Report and remove each mistake, and return the valid rest, or None if there is none.

        Use the result only to find more mistakes. Never run it: a restriction may be missing.
        """
        recovery = ErrorRecovery(self.value)
        for _ in range(MAX_REPAIRS):
            try:
                validate(recovery.value)
            except ValidationError as error:
                found = list(problems(error))
            else:
                typos = {(*self.path, *at): key for at, key in recovery.typos.items()}
                lost = self.lost | recovery.lost
                return replace(self, value=recovery.value, lost=lost, typos=self.typos | typos)
            for place, message in found:
                if not recovery.caused_by_repair(place, message):
                    report(self._error_line(place, message, recovery.origin(place)))
            if not recovery.repair(found):
                break
        return None

    def _error_line(self, place: Place, message: str, origin: Place) -> str:
        # The message for an unknown key already names the key.
        place = place[:-1] if message.startswith("unknown key") else place
        shown = tuple(p for p in place if not (isinstance(p, str) and _UNION_TAG.search(p)))
        path = f"{dotted(shown)}: " if shown else ""
        return f"{self.at(*origin)}: {path}{reworded(message)}"

    def _location(self, line: int) -> str:
        return f"{self.name}:{line + self.first_line}"

    def _find(self, place: Place) -> tuple["Node | None", int]:
        node = self.tree()
        line = node.start_mark.line if node else 0
        whole = (*self.path, *place)
        for depth, part in enumerate(whole, 1):
            for key, label, child in _entries(node):
                if key == self.typos.get(whole[:depth], str(part)):
                    node, line = child, label.start_mark.line
                    break
        return node, line


def parse_yaml(text: str, name: str, first_line: int = 1, *, is_data: bool = False) -> Source:
    """`is_data` is for a file of input, in which no setting's type says what `0x10` means."""
    from ruamel.yaml import YAML
    from ruamel.yaml.composer import MaxDepthExceededError
    from ruamel.yaml.error import YAMLError

    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_NESTING + 1
    yaml.Constructor = _constructor()
    try:
        if _obviously_too_many_values(text):
            raise OverflowError
        node = yaml.compose(text)
        if node is not None:
            _expanded_size(node, {}, 0)
            keep_as_written(node, is_data=is_data)
        value = None if node is None else yaml.constructor.construct_document(node)
    except (MaxDepthExceededError, RecursionError):
        raise _too_deep(name) from None
    except OverflowError:
        raise ConfigError(
            f"{name}: over the limit of a million values, with aliases expanded. Make it smaller."
        ) from None
    except AmbiguousValue as error:
        raise ConfigError(f"{name}:{error.line + first_line}: {error}") from None
    except YAMLError as error:
        line, mistake = yaml_mistake(error, text)
        raise NotYaml(f"{name}:{line + first_line}: not valid YAML: {mistake}") from None
    except (ValueError, TypeError, LookupError) as error:  # Such as `!!int abc`.
        raise NotYaml(f"{name}:{first_line}: not valid YAML: {error}") from None
    return Source(name, value, lambda: node, first_line)


def parse_json(text: str, name: str) -> Source:
    def number(written: str) -> Json:
        try:
            return exact_number(written)
        except InexactJson:
            problem = f"{written} is not a number that JSON can hold. Write null."
            raise ValueError(problem, written) from None

    def mapping(pairs: list[tuple[str, Json]]) -> Json:
        if len(value := dict(pairs)) < len(pairs):
            repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
            key = json.dumps(repeated, ensure_ascii=False)
            raise ValueError(f"duplicate key {key}. Remove one.", key)
        return value

    @cache
    def tree() -> "Node | None":
        try:
            return parse_yaml(text.expandtabs(2), name).tree()
        except ConfigError:
            return None

    try:
        value = json.loads(
            text, parse_constant=number, parse_float=number, object_pairs_hook=mapping
        )
    except json.JSONDecodeError as error:
        raise ConfigError(f"{name}:{error.lineno}: not valid JSON: {json_mistake(error)}") from None
    except ValueError as error:
        problem, *written = error.args  # The hooks are not given a line number.
        line = text.count("\n", 0, max(0, text.rfind(written[0]))) + 1 if written else 1
        raise ConfigError(f"{name}:{line}: not valid JSON: {problem}") from None
    except RecursionError:
        raise _too_deep(name) from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        lists = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        level = [item for each in lists for item in each]
    if level:
        raise _too_deep(name)
    return Source(name, value, tree)


def parse_commented_json(text: str, name: str) -> Source:
    """JSON as editors keep their settings, with comments and trailing commas."""

    def blank(found: re.Match[str]) -> str:  # So that lines and columns stay where they are.
        return found[0] if found[0][0] == '"' else re.sub(r"[^\n]", " ", found[0])

    return parse_json(_TRAILING_COMMA.sub(blank, _COMMENT.sub(blank, text)), name)


def _too_deep(name: str) -> ConfigError:
    return ConfigError(f"{name}: nested deeper than the limit of {MAX_NESTING}. Flatten it.")


def _obviously_too_many_values(text: str) -> bool:
    """Parsing a million values takes most of a minute, and counting list items does not."""
    if len(text) < 2 * MAX_NODES:
        return False
    inline = sum(run.count(",") for run in re.findall(r"[\[{][^\"'#|>]*", text))
    return inline + len(re.findall(r"^ *-\s", text, re.MULTILINE)) > MAX_NODES


@cache
def _constructor() -> Any:
    from ruamel.yaml.constructor import ConstructorError, SafeConstructor

    class JsonOnly(SafeConstructor):
        """Builds only JSON values. Dates stay text."""

        def finite(self, node: "Node") -> Json:
            if not math.isfinite(value := self.construct_yaml_float(node)):
                raise ConstructorError(None, None, "a number must be finite", node.start_mark)
            # YAML 1.1, which a file can ask for, also has numbers such as 1:30.5.
            return value if ":" in node.value else exact_number(node.value.replace("_", ""))

    constructors = {
        "float": JsonOnly.finite,
        **dict.fromkeys(("timestamp", "value"), SafeConstructor.construct_yaml_str),
        **dict.fromkeys(("binary", "set", "omap", "pairs"), SafeConstructor.construct_undefined),
    }
    for tag, construct in constructors.items():
        JsonOnly.add_constructor(f"tag:yaml.org,2002:{tag}", construct)
    return JsonOnly


def _entries(node: Any) -> Iterator[tuple[object, "Node", "Node"]]:
    """Each child with its key, and the node that gives the child's line number."""
    if node is not None and node.id == "mapping":
        yield from ((key.value, key, child) for key, child in node.value)
    elif node is not None and node.id == "sequence":
        yield from ((str(index), child, child) for index, child in enumerate(node.value))


def _scalars(node: Any, under: Collection[str], seen: set[int]) -> Iterator["Node"]:
    if node.id == "scalar":
        yield from () if under else [node]
    elif id(node) not in seen:
        seen.add(id(node))
        for key, label, child in _entries(node):
            if label is not child:
                yield from _scalars(label, under, seen)
            yield from _scalars(child, () if str(key) in under else under, seen)


def _line_mentioning(scalars: list["Node"], word: str) -> int | None:
    text = re.escape(word)
    for pattern in (
        rf"\A\s*{text}\s*\Z",
        rf"\$\{{\s*{text}\s*\}}",
        rf"(?<![\w.-]){text}(?![\w.-])",
    ):
        for each in scalars:
            if word in each.value and (found := re.search(pattern, each.value)):
                literal = getattr(each, "style", None) == "|"
                below = 1 + each.value.count("\n", 0, found.start()) if literal else 0
                return int(each.start_mark.line + below)
    return None


def _expanded_size(node: "Node", known: dict[int, tuple[int, int]], depth: int) -> tuple[int, int]:
    """A node's size and height once its aliases are expanded, without expanding them."""
    if id(node) not in known and depth <= MAX_NESTING:
        below = [_expanded_size(child, known, depth + 1) for _, _, child in _entries(node)]
        height = 1 + max((height for _, height in below), default=-1)
        texts = [key for key, _, _ in _entries(node)] if below else [node.value]
        length = sum(len(text) // CHARACTERS_PER_NODE for text in texts if isinstance(text, str))
        known[id(node)] = 1 + length + sum(size for size, _ in below), height
    if id(node) not in known or depth + known[id(node)][1] > MAX_NESTING:
        raise RecursionError
    if known[id(node)][0] > MAX_NODES:
        raise OverflowError
    return known[id(node)]
