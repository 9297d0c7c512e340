"""Ranks entries by the cosine of their vectors and a query's, exactly, in one product."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from covey.execution.threads import invoke
from covey.state.memory.api import Embedder
from covey.types.errors import ConfigError

Matrix = NDArray[np.float32]

# Half precision halves the stored size, and moves a score by less than 0.001.
_STORED = np.dtype("<f2")


@dataclass(frozen=True, slots=True)
class Embedding:
    """An embedder, and the width of its vectors."""

    embedder: Embedder
    width: int

    @property
    def name(self) -> str:
        """Stored with vectors. It has the width, as a model can be swapped under the same name."""
        return f"{self.embedder.name}/{self.width}"

    async def query_vector(self, query: str) -> Matrix:
        return await embed_query(self.embedder, query, self.width)

    async def packed(self, texts: list[str]) -> list[str]:
        """Each text's vectors, as the journal stores them."""
        made = await _embed(self.embedder, texts, self.width)
        return [base64.b64encode(rows.astype(_STORED).tobytes()).decode() for rows in made]


async def embed_query(embedder: Embedder, query: str, width: int | None = None) -> Matrix:
    """The vector of the query's first part."""
    (rows,) = await _embed(embedder, [query], width)
    vector: Matrix = rows[0]
    return vector


async def _embed(embedder: Embedder, texts: list[str], width: int | None) -> list[Matrix]:
    """For each text, a row of unit length for each of its parts."""
    given = await invoke(partial(embedder.embed, texts))
    try:
        made = [np.atleast_2d(np.asarray(each, np.float32)) for each in given]
    except (TypeError, ValueError):
        made = []
    if len(made) != len(texts) or not all(_is_valid(each, width) for each in made):
        raise ConfigError(
            f'the embedder "{embedder.name}" should return a vector for each text, in order, all '
            "of one length and of finite numbers. Correct its `embed`."
        )
    return [each / np.linalg.norm(each, axis=1, keepdims=True).clip(1e-30) for each in made]


def _is_valid(rows: Matrix, width: int | None) -> bool:
    shaped = rows.ndim == 2 and rows.size > 0 and width in (None, rows.shape[1])
    return shaped and bool(np.isfinite(rows).all())


class Vectors:
    """An entry has a row for each of its parts, and scores as the best of them."""

    def __init__(self, width: int) -> None:
        self._width = width
        self.clear()

    def clear(self) -> None:
        self._rows: Matrix = np.empty((0, self._width), np.float32)
        self._numbers: NDArray[np.int64] = np.empty(0, np.int64)
        self._used = 0

    def add(self, entries: Mapping[int, str]) -> None:
        """`entries` are as `Embedding.packed` made them."""
        blocks = [base64.b64decode(packed) for packed in entries.values()]
        rows = np.frombuffer(b"".join(blocks), _STORED).reshape(-1, self._width)
        if self._used + len(rows) > len(self._rows):
            self._reallocate(len(rows))
        end = self._used + len(rows)
        counts = [len(block) // (self._width * _STORED.itemsize) for block in blocks]
        self._rows[self._used : end] = rows
        self._numbers[self._used : end] = np.repeat(list(entries), counts)
        self._used = end

    def remove(self, numbers: list[int]) -> None:
        """Zero the rows, so that they match nothing. They are dropped at the next reallocation."""
        if numbers:
            gone = np.flatnonzero(np.isin(self._numbers[: self._used], numbers))
            self._rows[gone], self._numbers[gone] = 0, 0

    def rank(
        self, query: Matrix, limit: int, allows: Callable[[int], bool] | None = None
    ) -> list[tuple[int, float]]:
        scores = self._rows[: self._used] @ query
        best: dict[int, float] = {}
        count = 0
        while len(best) < limit and count < len(scores):
            count = min(4 * count or limit, len(scores))
            top = np.argpartition(scores, -count)[-count:]
            for row in top[np.lexsort((top, scores[top]))][::-1]:
                if scores[row] <= 0 or len(best) == limit:
                    return list(best.items())
                if allows is None or allows(int(self._numbers[row])):
                    best.setdefault(int(self._numbers[row]), float(scores[row]))
        return list(best.items())

    def _reallocate(self, more: int) -> None:
        live = np.flatnonzero(self._numbers[: self._used])
        size = (len(live) + more) * 3 // 2
        rows, numbers = np.empty((size, self._width), np.float32), np.empty(size, np.int64)
        # "clip" only keeps numpy from copying through a buffer.
        self._rows.take(live, axis=0, out=rows[: len(live)], mode="clip")
        numbers[: len(live)] = self._numbers[live]
        self._rows, self._numbers, self._used = rows, numbers, len(live)
