"""What is wrong with a project's files, and what is left of a value without its mistakes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from covey.types.schema import Place
from covey.types.values import Json

Severity = Literal["error", "warning"]

_LOCATED = re.compile(r'(?P<file>[^\s":][^":]*(?=:\d)|[^":]*\.\w+)(?::(?P<line>\d+))?: ')
_MEANT = re.compile(r'unknown (key|pattern) ".*"\. Did you mean "(.*)"\?')
_REPEATED = re.compile(r'two steps are called "(.*?)",')
_NEEDED_EXPRESSIONS = ("condition", "items", "findings")


@dataclass(frozen=True, slots=True)
class Problem:
    """A file, or a part of a file, that could not be loaded."""

    message: str
    """Each mistake starts a line, with its file and line."""
    names: frozenset[str] = frozenset()
    """The agents or tools that are missing as a result, as far as can be told."""

    def __str__(self) -> str:
        return self.message


def broken_skill(skill: str) -> str:
    """A skill's name in a `Problem`, so that an agent or tool of the same name is not blamed."""
    return f"skill {skill}"


@dataclass(frozen=True, slots=True)
class Diagnostic:
    file: str | None
    line: int | None
    severity: Severity
    message: str

    @property
    def where(self) -> str:
        return ":".join(str(part) for part in (self.file, self.line) if part)

    def __str__(self) -> str:
        return f"{self.where}: {self.message}" if self.file else self.message


def diagnostics_of(text: str, severity: Severity = "error") -> Iterator[Diagnostic]:
    """Splits an error's text into diagnostics. A line with no location continues the previous."""
    for part in re.split(r'\n(?=[^\s":][^":\n]*:\d+: )', text):
        if found := _LOCATED.match(part):
            line = int(found["line"]) if found["line"] else None
            yield Diagnostic(found["file"], line, severity, part[found.end() :])
        else:
            yield Diagnostic(None, None, severity, part)


class ErrorRecovery:
    """A copy of a value from which mistakes are removed, so that validation can find more."""

    def __init__(self, value: Json) -> None:
        self.lost: set[str] = set()
        """The strings in the dropped parts. A reference to such a string may be correct."""
        self._written: Json = _copy(value)
        self._keys: dict[Place, str] = {}
        self._dropped: set[Place] = set()
        self._origins: dict[Place, Place] = {}
        self.value = self._rebuilt(self._written, (), ())

    @property
    def typos(self) -> dict[Place, str]:
        """Each misspelt key as written, by the place that the correct key has."""
        return {(*place[:-1], meant): str(place[-1]) for place, meant in self._keys.items()}

    def origin(self, place: Place) -> Place:
        """Where the file has what is now at `place`, or the nearest value around it."""
        known: Place = ()
        for part in place:  # Short forms and unions add parts that no file has.
            known = (*known, part) if (*known, part) in self._origins else known
        return self._origins[known]

    def caused_by_repair(self, place: Place, message: str) -> bool:
        """Whether a validation error may be the result of an earlier repair."""
        origin = self.origin(place)
        if _REPEATED.match(message):
            return False
        named = re.findall(r'^unknown step "(.*?)"', message)
        named += str(place[-1]).split("_to_") if "handoff_rules" in place[-2:-1] else []
        emptied = any(each[: len(origin)] == origin for each in self._dropped)
        return emptied or origin in self._keys or not self.lost.isdisjoint(named)

    def repair(self, found: list[tuple[Place, str]]) -> bool:
        """Fixes or drops each mistake. Returns False if there is nothing new to validate."""
        before = self.value
        for place, message in found:
            self._repair(self.origin(place), message)
        self._origins = {}
        self.value = self._rebuilt(self._written, (), ())
        return () not in self._dropped and self.value != before

    def _repair(self, place: Place, message: str) -> None:
        around, key = self._at(place[:-1]), place[-1] if place else None
        meant, repeated = _MEANT.match(message), _REPEATED.match(message)
        if meant and meant[1] == "pattern":
            around[key] = meant[2]
        elif meant and meant[2] not in around and place not in self._keys:
            self._keys[place] = meant[2]
        elif repeated and (again := self._items_called(repeated[1], place)[1:]):
            self._dropped.add(again[-1])
        elif self._is_expression(place) and around[key] is not True:
            around[key] = True
        else:
            # Without one of these keys, the rest of the mapping would mean something else.
            if key in ("agent", "pattern") and not message.startswith("unknown key"):
                place = place[:-1]
            self._dropped.add(place)
            self.lost.update(_words(self._at(place)))

    def _is_expression(self, place: Place) -> bool:
        keys = [self._keys.get(place[: n + 1]) or part for n, part in enumerate(place)]
        return bool(keys) and (keys[-1] in _NEEDED_EXPRESSIONS or keys[-2:-1] == ["conditions"])

    def _items_called(self, name: str, within: Place) -> list[Place]:
        return [
            place
            for place in self._origins.values()
            if place[: len(within)] == within and place and isinstance(place[-1], int)
            if "receives" not in place and self._at(place) == name
        ]

    def _at(self, place: Place) -> Json:
        value = self._written
        for part in place:
            value = value[part]
        return value

    def _rebuilt(self, value: Json, old: Place, new: Place) -> Json:
        self._origins[new] = old
        if isinstance(value, list):
            kept = [n for n in range(len(value)) if (*old, n) not in self._dropped]
            return [self._rebuilt(value[n], (*old, n), (*new, m)) for m, n in enumerate(kept)]
        if isinstance(value, dict):
            left = [key for key in value if (*old, key) not in self._dropped]
            keys = {key: self._keys.get((*old, key)) or key for key in left}
            return {to: self._rebuilt(value[k], (*old, k), (*new, to)) for k, to in keys.items()}
        return value


def _copy(value: Json) -> Json:
    """Unlike `deepcopy`, this makes separate copies of values that YAML aliases share."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value


def _words(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _words(item)
