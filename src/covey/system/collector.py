"""Makes Python's garbage collector run less often, while many objects are made that will stay.

That is so during covey's imports, while many runs are in flight, and while a long run is resumed.
With the default threshold, the collector then takes a quarter of the time, and finds next to
nothing.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

THRESHOLD = 200_000
"""How many new objects start a collection."""
LARGE_IMPORT = 2000
"""An import is large if it makes more objects than this."""

_lock = threading.Lock()
_wanted: list[int] = []
"""The thresholds of the active `with` blocks."""
_programs_own = _last_set = 0


@contextlib.contextmanager
def fewer_collections(threshold: int = THRESHOLD) -> Iterator[None]:
    """Blocks may overlap. Afterwards the program has its own threshold, even one set meanwhile."""
    with _lock:
        _wanted.append(threshold)
        _set_threshold()
    try:
        yield
    finally:
        with _lock:
            _wanted.remove(threshold)
            _set_threshold()


def _set_threshold() -> None:
    global _programs_own, _last_set
    if (current := gc.get_threshold()[0]) != _last_set:
        _programs_own = current
    _last_set = max([_programs_own, *_wanted]) if _programs_own else 0  # 0 turns collection off.
    gc.set_threshold(_last_set)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """After a large import, all objects go to the oldest generation, which saves scanning them."""
    with fewer_collections():
        before = gc.get_count()[0]
        yield
        # Not if the program has called `gc.freeze`, since `unfreeze` would undo that.
        if gc.get_count()[0] - before > LARGE_IMPORT and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
