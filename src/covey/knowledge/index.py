"""One process's search index of a collection. The passages' texts stay in the journal."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from operator import itemgetter
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from covey.guard.workspace import Place
from covey.journal.documents import Position
from covey.knowledge.files import FileStamp
from covey.knowledge.settings import CollectionSettings, start_of
from covey.state.memory.bm25 import Bm25, Ranking
from covey.state.memory.words import Terms
from covey.types.passages import ID_PREFIX
from covey.types.values import Json, digest

if TYPE_CHECKING:
    from covey.state.memory.vectors import Matrix, Vectors

CANDIDATES = 100
# The usual constant of reciprocal rank fusion.
RANK_OFFSET = 60


@dataclass(slots=True, eq=False)
class IndexedFile:
    place: Place
    stamp: FileStamp | None
    hash: str
    """Empty if the file could not be opened."""
    problem: str | None = None
    numbers: range = range(0)
    """The numbers that its passages have in the index."""

    @property
    def key(self) -> str:
        """The start of its passages' ids."""
        return ID_PREFIX + digest([self.place.written, self.hash], 5)


@dataclass(frozen=True, slots=True)
class Hit:
    file: IndexedFile
    number: int

    @property
    def position(self) -> Position:
        return self.file.hash, self.number - self.file.numbers.start


def text_of(passage: Json) -> str:
    return f"{passage.get('heading', '')}\n{passage['text']}".strip()


class Index:
    """Any thread may use this."""

    def __init__(self, settings: CollectionSettings, vectors: "Vectors | None") -> None:
        self.files: dict[str, IndexedFile] = {}
        self.removals = 0
        """Rises whenever passages are removed."""
        # The folders that all files are in would match every passage, so they are not indexed.
        levels = zip(*map(start_of, settings.paths), strict=False)
        self._shared_depth = len([*takewhile(lambda names: len({*names}) == 1, levels)])
        self._by_number: dict[int, IndexedFile] = {}
        self._words, self._vectors = Bm25(Terms(settings.language)), vectors
        self._next_number = 1
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._by_number)

    def put(self, file: IndexedFile, passages: Sequence[Json], vectors: Mapping[int, str]) -> None:
        """Replaces the file of that path. `vectors` are by position in `passages`."""
        path = PurePosixPath(file.place.written)
        name = " ".join([*path.parent.parts[self._shared_depth :], path.stem])
        with self._lock:
            self._remove([file.place.written])
            file.numbers = numbers = range(self._next_number, self._next_number + len(passages))
            self._next_number = numbers.stop
            texts = (f"{name}\n{text_of(each)}" for each in passages)
            self._words.add(dict(zip(numbers, texts, strict=True)))
            if self._vectors is not None:
                self._vectors.add({numbers[n]: packed for n, packed in sorted(vectors.items())})
            self._by_number |= dict.fromkeys(numbers, file)
            self.files[file.place.written] = file

    def remove(self, paths: Iterable[str]) -> None:
        with self._lock:
            self._remove(paths)

    def _remove(self, paths: Iterable[str]) -> None:
        gone = [n for path in paths if path in self.files for n in self.files.pop(path).numbers]
        self.removals += bool(gone)
        for number in gone:
            del self._by_number[number]
        self._words.remove(gone)
        if self._vectors is not None:
            self._vectors.remove(gone)

    def hits(self, numbers: Iterable[int]) -> list[Hit]:
        """Passages that have been removed meanwhile are left out."""
        return [Hit(file, n) for n in numbers if (file := self._by_number.get(n))]

    def by_words(self, query: str, limit: int, is_visible: Callable[[Place], bool]) -> Ranking:
        with self._lock:
            return self._words.rank(query, max(limit, CANDIDATES), self._filter(is_visible))

    def final_ranking(
        self,
        by_words: Ranking,
        best_texts: Mapping[int, str],
        vector: "Matrix | None",
        limit: int,
        is_visible: Callable[[Place], bool],
    ) -> Ranking:
        with self._lock:
            by_words = self._words.rerank(by_words, best_texts)
            if vector is None or self._vectors is None:
                return by_words[:limit]
            count = max(limit, CANDIDATES)
            by_meaning = self._vectors.rank(vector, count, self._filter(is_visible))
        scores: defaultdict[int, float] = defaultdict(float)
        for ranking in (by_words, by_meaning):
            for rank, (number, _) in enumerate(ranking):
                scores[number] += RANK_OFFSET / (RANK_OFFSET + rank) / 2
        return sorted(scores.items(), key=itemgetter(1), reverse=True)[:limit]

    def _filter(self, is_visible: Callable[[Place], bool]) -> Callable[[int], bool]:
        of_file = cache(lambda file: is_visible(file.place))
        return lambda number: of_file(self._by_number[number])
