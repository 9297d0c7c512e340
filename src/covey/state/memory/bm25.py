"""Ranks texts by the words that they share with a query, with BM25, in pure Python."""

import heapq
import math
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import itemgetter

Ranking = list[tuple[int, float]]
"""Entries' numbers, best first, each with a score above 0 and at most 1."""

K1, B = 1.5, 0.75
# Relevance feedback: how many of the best texts are read, and how many terms they add to a query.
FEEDBACK_TEXTS, FEEDBACK_TERMS = 10, 20


class Bm25:
    """Entries are identified by number, and are added in rising order."""

    def __init__(self, terms: Callable[[str], Counter[str]]) -> None:
        self._terms = terms
        self.clear()

    def clear(self) -> None:
        # For each term, the entries that have it and how often. A dict needs ten times the memory.
        self._numbers: defaultdict[str, array[int]] = defaultdict(partial(array, "q"))
        self._counts: defaultdict[str, array[int]] = defaultdict(partial(array, "I"))
        self._lengths: dict[int, int] = {}
        self._total_length = self._removed = 0

    def add(self, entries: Mapping[int, str]) -> None:
        for number, text in entries.items():
            terms = self._terms(text)
            self._lengths[number] = terms.total()
            self._total_length += self._lengths[number]
            for term, count in terms.items():
                self._numbers[term].append(number)
                self._counts[term].append(count)

    def remove(self, numbers: Iterable[int]) -> None:
        """An entry's terms are skipped from now on, and dropped once most entries are removed."""
        for number in numbers:
            if number in self._lengths:
                self._total_length -= self._lengths.pop(number)
                self._removed += 1
        if self._removed > len(self._lengths):
            for term in [*self._numbers]:
                kept = self._postings(term)
                del self._numbers[term], self._counts[term]
                for number, count in kept:
                    self._numbers[term].append(number)
                    self._counts[term].append(count)
            self._removed = 0

    def rank(self, query: str, limit: int, allows: Callable[[int], bool] | None = None) -> Ranking:
        scores: defaultdict[int, float] = defaultdict(float)
        lengths, highest = self._lengths, 0.0
        base, per_term = self._saturation()
        for term, weight in self._terms(query).items():
            postings = self._postings(term)
            highest += (rarity := weight * self._rarity(len(postings)))
            for number, count in postings:
                scores[number] += rarity * count / (count + base + per_term * lengths[number])
        found = ((n, score) for n, score in scores.items() if allows is None or allows(n))
        return [(n, score / highest) for n, score in heapq.nlargest(limit, found, itemgetter(1, 0))]

    def rerank(self, ranking: Ranking, best_texts: Mapping[int, str]) -> Ranking:
        """Also count the words that the best texts share, as pseudo-relevance feedback does.

        Half of the new score is for those words. No entry is added, so each matches the query.
        """
        weights: defaultdict[str, float] = defaultdict(float)
        for number, score in ranking[:FEEDBACK_TEXTS]:
            terms = self._terms(best_texts.get(number, ""))
            share = (score / ranking[0][1]) ** 2 / max(terms.total(), 1)
            for term, count in terms.items():
                weights[term] += share * count * self._rarity(len(self._numbers.get(term, ())))
        added = dict.fromkeys(dict(ranking), 0.0)
        base, per_term = self._saturation()
        for term, weight in heapq.nlargest(FEEDBACK_TERMS, weights.items(), itemgetter(1)):
            numbers, counts = self._numbers.get(term, ()), self._counts.get(term, ())
            rarity = weight * self._rarity(len(numbers))
            for number in filter(self._lengths.__contains__, added):
                if (at := bisect_left(numbers, number)) < len(numbers) and numbers[at] == number:
                    added[number] += (
                        rarity * counts[at] / (counts[at] + base + per_term * self._lengths[number])
                    )
        scale = ranking[0][1] / (max(added.values()) or 1) if ranking else 0
        mixed = [(number, (score + scale * added[number]) / 2) for number, score in ranking]
        return sorted(mixed, key=itemgetter(1, 0), reverse=True)

    def _postings(self, term: str) -> list[tuple[int, int]]:
        both = zip(self._numbers.get(term, ()), self._counts.get(term, ()), strict=True)
        return [each for each in both if each[0] in self._lengths] if self._removed else [*both]

    def _rarity(self, entries_with_term: int) -> float:
        """Above 0 even for a word that every entry has."""
        without = max(len(self._lengths) - entries_with_term, 0)
        return math.log(1 + (without + 0.5) / (entries_with_term + 0.5))

    def _saturation(self) -> tuple[float, float]:
        """BM25's denominator without the term's count: a constant, and a factor of the length."""
        return K1 * (1 - B), K1 * B * len(self._lengths) / max(self._total_length, 1)
