"""One entry of `knowledge`."""

import codecs
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from covey.guard.globs import literal_prefix
from covey.guard.rules import Rule, Verdict, fold
from covey.types.errors import unknown
from covey.types.schema import Options, invalid


def _inside(pattern: str) -> str:
    if not pattern.strip() or re.search(r"^(/|~|\w:)|\\|(^|/)\.\.(/|$)", pattern):
        raise ValueError("should be a path from the project's folder down, such as handbook/**")
    return pattern


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


_ONE_OR_MORE = BeforeValidator(_listed, json_schema_input_type=str | list[str])
Patterns = Annotated[list[Annotated[str, AfterValidator(_inside)]], _ONE_OR_MORE]


def as_rules(verdict: Verdict, patterns: Sequence[str]) -> list[Rule]:
    """Patterns match as in the policy, where one that restricts ignores case."""
    return [Rule(verdict, pattern, "read", pattern) for pattern in patterns]


def start_of(pattern: str) -> list[str]:
    """The segments of the path at or below which all matches of the pattern are."""
    return [each for each in literal_prefix(pattern) if each not in ("", ".")]


def _may_overlap(one: str, other: str) -> bool:
    return all(a == b for a, b in zip(start_of(fold(one)), start_of(fold(other)), strict=False))


class Access(Options):
    """Only runs of these users, or with all of these labels, see the documents under `paths`."""

    paths: Annotated[Patterns, Field(min_length=1)]
    """The restricted files, folders or globs."""
    users: Annotated[list[str], _ONE_OR_MORE] = []  # noqa: RUF012
    """The users who may see these documents."""
    labels: dict[str, str] = {}  # noqa: RUF012
    """A run that has all of these labels may see these documents."""

    @model_validator(mode="after")
    def _names_someone(self) -> Self:
        if not (self.users or self.labels):
            raise ValueError(
                "should have users or labels. To hide documents from all, use exclude."
            )
        return self

    def admits(self, user: str | None, labels: Mapping[str, str]) -> bool:
        return user in self.users or bool(self.labels and self.labels.items() <= labels.items())


class CollectionSettings(Options):
    paths: Annotated[Patterns, Field(min_length=1)]
    """Files, folders or globs, relative to the project's folder."""
    exclude: Patterns = []  # noqa: RUF012
    """Files, folders or globs to leave out."""
    description: str = ""
    """Tells a model what it can find here."""
    access: list[Access] = []  # noqa: RUF012
    """Restricts some documents to certain users or labels."""
    untrusted: bool = False
    """Set this if outsiders may have written these documents."""
    language: str = "english"
    """The language whose word endings a search ignores."""
    encoding: str | None = None
    """The encoding of text files that have no byte order mark. Default: UTF-8."""

    @field_validator("language")
    @classmethod
    def _has_a_stemmer(cls, language: str) -> str:
        from covey.state.memory.words import languages

        if language not in languages():
            raise ValueError(unknown("language", language, languages()))
        return language

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f'unknown encoding "{name}". Write one such as cp1252.') from None

    @model_validator(mode="after")
    def _access_is_inside(self) -> Self:
        for number, entry in enumerate(self.access):
            for path in entry.paths:
                if not any(_may_overlap(path, each) for each in self.paths):
                    example = "/".join([*start_of(self.paths[0]), path])
                    problem = (
                        f'"{path}" is outside the collection\'s paths, so it would hide nothing. '
                        f"Write it from the project's folder down, such as {example}"
                    )
                    raise invalid([(("access", number, "paths"), problem)])
        return self
