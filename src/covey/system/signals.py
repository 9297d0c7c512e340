"""Handles the two signals that ask a command to stop: Ctrl-C and SIGTERM."""

import os
import signal
from collections.abc import Callable

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def on_stop_signal(stop: Callable[[int], object]) -> Callable[[], None]:
    """Call `stop(number)` for each signal. Returns a function that restores the earlier handlers.

    A third signal ends the process at once: shutdown is stuck, and the journal survives a crash.
    """
    count = 0

    def handle(number: int, _: object) -> None:
        nonlocal count
        if (count := count + 1) > 2:
            os._exit(128 + number)
        stop(number)

    before = {each: signal.signal(each, handle) for each in STOP_SIGNALS}

    def restore() -> None:
        for each, handler in before.items():
            signal.signal(each, handler)

    return restore
