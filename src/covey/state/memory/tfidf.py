"""Ranks texts by the words that they share with a query, in pure Python.

Only the query is weighted by how rare a word is (the scheme known as lnc.ltc). An entry's weights
then depend on no other entry, so adding or removing one touches nothing else.
"""

import heapq
import math
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from operator import itemgetter

import regex

# Scripts in which spaces do not mark where words end. Korean joins its particles to them.
_UNSPACED = "".join(
    rf"\p{{scx={script}}}"
    for script in ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar")
)
_LETTERS = r"[\p{L}\p{M}\p{N}]"
_RUNS = regex.compile(rf"(?V1)([{_LETTERS}&&[{_UNSPACED}]]+)|([{_LETTERS}--[{_UNSPACED}]]+)")


class TfidfIndex:
    def __init__(self) -> None:
        self._postings: dict[str, dict[int, float]] = {}
        self._terms: dict[int, tuple[str, ...]] = {}

    def add(self, entries: Mapping[int, str]) -> None:
        for number, text in entries.items():
            weights = _weights(text)
            length = math.hypot(*weights.values())
            self._terms[number] = tuple(map(sys.intern, weights))
            for term, weight in weights.items():
                self._postings.setdefault(term, {})[number] = weight / length

    def remove(self, numbers: list[int]) -> None:
        for number in numbers:
            for term in self._terms.pop(number, ()):
                del self._postings[term][number]
                if not self._postings[term]:
                    del self._postings[term]

    def clear(self) -> None:
        self._postings.clear()
        self._terms.clear()

    def rank(self, query: str, limit: int) -> list[tuple[int, float]]:
        weights = {term: weight * self._rarity(term) for term, weight in _weights(query).items()}
        length = math.hypot(*weights.values())
        scores: dict[int, float] = {}
        for term, weight in weights.items():
            for number, share in self._postings.get(term, {}).items():
                scores[number] = scores.get(number, 0) + weight * share
        best = heapq.nlargest(limit, scores.items(), key=itemgetter(1, 0))
        return [(number, score / length) for number, score in best]

    def _rarity(self, term: str) -> float:
        """Above 0 even for a word that every entry has."""
        return math.log((len(self._terms) + 1) / (len(self._postings.get(term, ())) + 0.5))


def _weights(text: str) -> dict[str, float]:
    return {term: 1 + math.log(count) for term, count in Counter(words_in(text)).items()}


def words_in(text: str) -> Iterator[str]:
    for unspaced, word in _RUNS.findall(unicodedata.normalize("NFKC", text).casefold()):
        if word:
            yield word
        else:
            yield from unspaced
            yield from (unspaced[at : at + 2] for at in range(len(unspaced) - 1))
