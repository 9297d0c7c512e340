"""Finds whole values in text."""

import re

# The letters of the scripts that put spaces between words, digits, and `_`.
_WORD = r"[^\W\u0e00-\U0010ffff]"
# What would make a value a part of a longer word, number, address or path.
_JOINED_BEFORE = re.compile(rf"(?:{_WORD}|@|{_WORD}[-+./=?&#]|\d:)\Z")
_JOINED_AFTER = re.compile(rf"{_WORD}|@|[-+.:/=?&%#]+{_WORD}")
_WORDS = re.compile(rf"{_WORD}+|\w")


def has_whole(text: str, value: str) -> bool:
    """Whether `value` is in `text`, and is no part of a longer value there."""
    start = text.find(value)
    while start >= 0:
        before = text[max(start - 2, 0) : start]
        if not (_JOINED_BEFORE.search(before) or _JOINED_AFTER.match(text, start + len(value))):
            return True
        start = text.find(value, start + 1)
    return False


def words_of(text: str) -> set[str]:
    """A text has a value whole only if it has all of the value's words."""
    return set(_WORDS.findall(text.casefold()))


def letters_of(text: str) -> str:
    """For a loose comparison, which other spacing, punctuation or case does not defeat."""
    return re.sub(r"[\W_]+", "", text).casefold()
