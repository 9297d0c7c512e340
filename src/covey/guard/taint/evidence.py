"""Says where a value came from, by looking for it in the texts that a run has seen."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from covey.guard.taint.matching import has_whole, letters_of, words_of
from covey.guard.taint.values import values_in
from covey.types.addresses import bare_address, is_web_address
from covey.types.taint import CLEAN, Taint
from covey.types.values import Json

Kind = Literal["user", "trusted", "untrusted", "task", "composed"]
"""A `task` is an input that code built, and `composed` is text that a model may have influenced.

For both, the text's `taint` decides whether it is trusted.
"""


@dataclass(slots=True, eq=False)
class Text:
    kind: Kind
    value: Json
    where: str
    taint: Taint = CLEAN
    seq: int = 0
    """The text's position in the current run. It is negative for a text of an earlier run."""
    asked_with: tuple[str, ...] = ()
    """For a trusted result: the arguments of its call, if an exposed agent chose them."""
    is_agent_output: bool = False
    """The text is an agent's result, or was stored by one."""
    has_unread_sources: bool = False
    """Another run stored the text, and the sources that it derives from are not among the texts."""

    steered_by: "Text | None" = None
    """The untrusted text that named one of `asked_with`, and so chose this result too."""
    made_up_letters: int = 0
    """The length of the arguments in `asked_with` that came from no trusted text."""

    @property
    def is_trusted(self) -> bool:
        return self.kind != "untrusted" and not self.taint.sources

    @property
    def may_hold_injection(self) -> bool:
        return self.kind == "untrusted" or (self.has_unread_sources and not self.is_trusted)


@dataclass(slots=True)
class Texts:
    """Texts, oldest first, with an index of their strings by word."""

    earlier: "Texts | None" = None
    """The texts of earlier turns, which several runs share."""
    earlier_end: int = 0
    """The texts in `earlier` from this `seq` on were added for later turns."""
    _strings: defaultdict[str, list[tuple[Text, str]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    composed: list[tuple[Text, str]] = field(default_factory=list)
    """What models wrote once they had seen private data, each with its letters."""
    answers: list[tuple[Text, list[str]]] = field(default_factory=list)
    """The answers of exposed models, each with its strings."""

    def continued(self, end: int) -> "Texts":
        """These texts, all with a `seq` below `end`, for a run to add its own to."""
        return Texts(self, end, composed=[*self.composed], answers=[*self.answers])

    def add(self, text: Text) -> None:
        earlier = Evidence(self, float("inf"))
        for argument in text.asked_with:
            origin = earlier.origin_of(argument)
            if origin and origin.may_hold_injection:
                text.steered_by = origin
            elif not (origin and origin.is_trusted):
                text.made_up_letters += len(letters_of(argument))
        strings = [*dict.fromkeys(values_in(text.value))]
        for string in strings:
            entry = text, string
            for word in words_of(string):
                self._strings[word].append(entry)
        if text.kind == "composed" and text.taint.is_private:
            self.composed.append((text, letters_of(" ".join(strings))))
        if text.is_agent_output and text.taint.is_exposed:
            self.answers.append((text, strings))

    def with_value(self, value: str, *, exact: bool = False) -> Iterator[Text]:
        """The texts that have `value` whole, in any case unless `exact`."""
        if self.earlier:
            found = self.earlier.with_value(value, exact=exact)
            yield from (text for text in found if text.seq < self.earlier_end)
        candidates = min((self._strings.get(e, ()) for e in words_of(value)), key=len, default=())
        wanted = value if exact else value.casefold()
        for text, string in candidates:
            if has_whole(string if exact else string.casefold(), wanted):
                yield text


@dataclass(frozen=True, slots=True)
class Evidence:
    """The texts that a run had seen when one of its steps began."""

    texts: Texts
    before_seq: float

    def origin_of(self, value: str) -> Text | None:
        """None if no text has the value, so that whoever made the call made the value up.

        The user's word always counts. Otherwise, untrusted text that names the value may be why the
        value was chosen. Otherwise the first text counts, since a later one may only repeat it.
        """
        value = bare_address(value) if is_web_address(value) else value.strip()
        found = [each for each in self.texts.with_value(value) if each.seq < self.before_seq]
        if decisive := next((e for e in found if e.kind == "user"), None) or next(
            (e for e in found if e.may_hold_injection), None
        ):
            return decisive
        steered_by = None
        for text in found:
            if not text.is_trusted:
                return steered_by or text
            # A tool could have computed the value from arguments that are as long as the value.
            if not text.steered_by and text.made_up_letters < max(len(letters_of(value)), 1):
                return text
            steered_by = steered_by or text.steered_by
        return steered_by

    def has_seen(self, address: str) -> bool:
        """Whether the address was read letter for letter, and so cannot carry private data.

        A result that only repeats what a model had composed does not count.
        """
        # With the scheme first: a search for a site's name does not compose the link that it finds.
        for wanted in dict.fromkeys([address.strip().removesuffix("/"), bare_address(address)]):
            letters = letters_of(wanted)
            composed = (text for text, own in self.texts.composed if letters in own)
            first_composed = next(composed, None)
            for text in self.texts.with_value(wanted, exact=True):
                is_composed = text.kind == "composed" and text.taint.is_private
                is_earlier = first_composed is None or text.seq < first_composed.seq
                if (
                    text.seq < self.before_seq
                    and not is_composed
                    and (is_earlier or text.kind == "user")
                ):
                    return True
        return False

    def is_from_exposed_output(self, value: str) -> bool:
        """Whether `value` was taken from the answer of an exposed model, or has one in it."""
        if (origin := self.origin_of(value)) and origin.is_trusted:
            return False
        found = (each for each in self.texts.with_value(value) if each.seq < self.before_seq)
        answers = (strings for text, strings in self.texts.answers if text.seq < self.before_seq)
        return any(each.is_agent_output and each.taint.is_exposed for each in found) or any(
            has_whole(value, string.strip())
            for strings in answers
            for string in strings
            if string.strip()
        )
