"""all-MiniLM-L6-v2 on ONNX Runtime. Everything here blocks."""

import atexit
import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from covey.state.memory.vectors import Matrix

# The model was trained on 128 tokens at a time. Each window gets two more, which mark its ends.
WINDOW, OVERLAP, MAX_WINDOWS = 126, 16, 64
MAX_CHARACTERS = 100_000
BATCH = 32

_RUN_OPTIONS = onnxruntime.RunOptions()
_calls_ended: set[threading.Event] = set()


@atexit.register
def _stop_calls() -> None:
    """A daemon thread that returns from ONNX Runtime while Python exits aborts the process."""
    _RUN_OPTIONS.terminate = True
    for ended in [*_calls_ended]:
        ended.wait()


@contextmanager
def _delaying_exit() -> Iterator[None]:
    _calls_ended.add(ended := threading.Event())
    try:
        if _RUN_OPTIONS.terminate:
            raise RuntimeError("the process is exiting")
        yield
    finally:
        _calls_ended.remove(ended)
        ended.set()


class MiniLm:
    def __init__(self, tokenizer: Path, weights: Path) -> None:
        self._tokenizer = Tokenizer.from_file(tokenizer).compile()
        self._first, self._last = self._tokenizer.encode("", padding=None).ids
        options = onnxruntime.SessionOptions()
        # Threads that spin after a call would take the cores from the ranking that follows.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with _delaying_exit():
            self._session = onnxruntime.InferenceSession(
                str(weights), options, providers=["CPUExecutionProvider"]
            )
        self._inputs = [each.name for each in self._session.get_inputs()]
        # Named by content, so that other weights in the same folder count as another embedder.
        self.name = f"minilm-{_hash(tokenizer)}{_hash(weights)}-{WINDOW}-{OVERLAP}-{MAX_WINDOWS}"

    def embed(self, texts: list[str]) -> list[Matrix]:
        """For each text, a row for each of its windows."""
        windows = [self._windows(text) for text in texts]
        flat = [window for each in windows for window in each]
        rows = [self._pooled(flat[at : at + BATCH]) for at in range(0, len(flat), BATCH)]
        return np.split(np.concatenate(rows), np.cumsum([*map(len, windows)])[:-1])

    def _windows(self, text: str) -> list[list[int]]:
        ids = self._tokenizer.encode(
            text[:MAX_CHARACTERS], add_special_tokens=False, padding=None, truncation=None
        ).ids
        starts = range(0, max(len(ids) - OVERLAP, 1), WINDOW - OVERLAP)[:MAX_WINDOWS]
        return [[self._first, *ids[at : at + WINDOW], self._last] for at in starts]

    def _pooled(self, windows: list[list[int]]) -> Matrix:
        ids = np.zeros((len(windows), max(map(len, windows))), np.int64)
        mask = np.zeros_like(ids)
        for row, window in enumerate(windows):
            ids[row, : len(window)], mask[row, : len(window)] = window, 1
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        inputs = {name: given[name] for name in self._inputs}
        with _delaying_exit():
            states = self._session.run(None, inputs, _RUN_OPTIONS)[0]
        weights = mask[:, :, None].astype(np.float32)
        mean: Matrix = (states * weights).sum(axis=1) / weights.sum(axis=1)
        return mean


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]
