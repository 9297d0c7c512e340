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

_lock = threading.Lock()
_users = 0
_usual = 0


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """Blocks may overlap. A higher threshold, or one that the program sets meanwhile, stays."""
    global _users, _usual
    with _lock:
        _users += 1
        if _users == 1 and 0 < (_usual := gc.get_threshold()[0]) < THRESHOLD:
            gc.set_threshold(THRESHOLD)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users and gc.get_threshold()[0] == THRESHOLD:
                gc.set_threshold(_usual)
