"""Splits text into the terms that BM25 counts, in any script."""

import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

import regex

# Scripts in which spaces do not mark where words end. Korean joins its particles to them.
_UNSPACED = "".join(
    rf"\p{{scx={script}}}"
    for script in ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar")
)
_LETTERS = r"[\p{L}\p{M}\p{N}]"
_RUNS = regex.compile(rf"(?V1)([{_LETTERS}&&[{_UNSPACED}]]+)|([{_LETTERS}--[{_UNSPACED}]]+)")
_ASCII_WORD = re.compile(r"[a-z0-9]+")
# What splits a code or a number that people also write as one word: 401(k), W-2, 1,500.
_JOINT = re.compile(r"[-(](?:(?<=[a-z].)(?=\d)|(?<=\d.)(?=[a-z]))|,(?<=\d,)(?=\d{3}\b)", re.I)
_ACCENTS = regex.compile(r"(?<=\p{Latin})\p{M}+")
_STROKES = str.maketrans("øłđ", "old")
# A stemmer's time grows faster than a word's length, and a longer word is a hash or an id.
MAX_STEMMED_LENGTH = 40
STEMS_KEPT = 200_000
# Each is so common that a match of it says nothing, and would cost a pass over most texts.
# Words that are also names, such as IT, US, WHO and May, are not among them.
_ENGLISH_STOP_WORDS = (
    "a about an and any are as at be been being but by can could did do does for from had has have "
    "how i if in into is its me might must my of on or our shall should so such than that the "
    "their them then there these they this those to was we were what when where which while "
    "whom why with would you your"
)


def words_in(text: str) -> Iterator[str]:
    """Text without spaces gives each character, and each pair of neighbours."""
    if text.isascii():  # The same result, several times as fast.
        yield from _ASCII_WORD.findall(text.lower())
        return
    for unspaced, word in _RUNS.findall(unicodedata.normalize("NFKC", text).casefold()):
        if word:
            yield word
        else:
            yield from unspaced
            yield from (unspaced[at : at + 2] for at in range(len(unspaced) - 1))


def _without_accents(word: str) -> str:
    if word.isascii():
        return word
    return _ACCENTS.sub("", unicodedata.normalize("NFD", word)).translate(_STROKES)


def languages() -> list[str]:
    import snowballstemmer

    return list(snowballstemmer.algorithms())


class Terms:
    """Counts a text's words by their stems. Any thread may call this."""

    def __init__(self, language: str = "english") -> None:
        import snowballstemmer

        self._stemmer, self._lock = snowballstemmer.stemmer(language), threading.Lock()
        self._is_english = language == "english"
        self._stop_words = {*_ENGLISH_STOP_WORDS.split()} if self._is_english else set()
        self._stem = lru_cache(STEMS_KEPT)(self._stem_of)

    def __call__(self, text: str) -> Counter[str]:
        """Stop words count only in a text that has no other word, such as "to be or not to be"."""
        words = [*words_in(text)]
        if (joined := _JOINT.sub("", text)) != text:
            known = {*words}
            words += (each for each in words_in(joined) if each not in known)
        return Counter(map(self._stem, [e for e in words if e not in self._stop_words] or words))

    def _stem_of(self, word: str) -> str:
        if len(word) > MAX_STEMMED_LENGTH or not word.isalpha():
            return word
        with self._lock:  # The stemmers of other languages go by accents.
            stem = self._stemmer.stemWord(_without_accents(word) if self._is_english else word)
        return _without_accents(stem)
