"""A taint says which untrusted and private data a value may derive from."""

from collections.abc import Iterable
from dataclasses import dataclass

from covey.types.values import clip

# Enough to explain a question. `covey trace` follows the events, and so finds every source.
MAX_SOURCES = 5
WEBHOOK = "webhook"


@dataclass(frozen=True, slots=True)
class Source:
    """Where untrusted text came in."""

    name: str
    """A tool, a remote agent or `webhook`."""
    subject: str = ""
    """The address, the file or the trigger, if there is one."""
    step: str = ""
    """The step that read the text, as `RUN/STEP`."""

    def __str__(self) -> str:
        return f"{self.name}({clip(self.subject, 200)})" if self.subject else self.name


@dataclass(frozen=True, slots=True)
class Taint:
    sources: tuple[Source, ...] = ()
    """The first untrusted sources. Empty if there are none."""
    is_private: bool = False
    """The value may derive from files, memory or other results that are not public."""
    is_exposed: bool = False
    """A model that had seen the sources took part in making the value."""

    def __bool__(self) -> bool:
        return bool(self.sources) or self.is_private

    def __or__(self, other: "Taint") -> "Taint":
        if other is CLEAN or other is self:
            return self
        if self is CLEAN:
            return other
        sources = {(each.name, each.subject): each for each in self.sources}
        for each in other.sources:
            sources.setdefault((each.name, each.subject), each)
        joined = Taint(
            tuple(sources.values())[:MAX_SOURCES],
            self.is_private or other.is_private,
            self.is_exposed or other.is_exposed,
        )
        return self if joined == self else joined

    def through_a_model(self) -> "Taint":
        is_same = self.is_exposed or not self.sources
        return self if is_same else Taint(self.sources, self.is_private, is_exposed=True)


CLEAN = Taint()
PRIVATE = Taint(is_private=True)


def joined(taints: Iterable[Taint]) -> Taint:
    total = CLEAN
    for each in taints:
        if each is not CLEAN and each is not total:
            total |= each
    return total


@dataclass(frozen=True, slots=True)
class StoredTaint:
    """The taint of a file, a memory or a blackboard's entry."""

    taint: Taint
    writer: str
    """The step that stored the value, as `RUN/STEP`."""
