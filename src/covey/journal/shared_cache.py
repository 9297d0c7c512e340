"""Keeps the shared values that were read from the journal, since the next run often needs them."""

import threading
from collections.abc import Callable

from covey.types.limits import MB
from covey.types.shared import Shared

MAX_CACHED_BYTES = 16 * MB


class SharedValueCache:
    """The shared values that were read most recently, by reference. Any thread may use this."""

    def __init__(self) -> None:
        self._values: dict[str, Shared] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, reference: str, read: Callable[[str], Shared]) -> Shared:
        with self._lock:
            if (value := self._values.pop(reference, None)) is not None:
                self._values[reference] = value
                return value
        value = read(reference)
        with self._lock:
            if reference not in self._values:
                self._values[reference] = value
                self._bytes += value.size
            while self._bytes > MAX_CACHED_BYTES and len(self._values) > 1:
                self._bytes -= self._values.pop(next(iter(self._values))).size
        return value
