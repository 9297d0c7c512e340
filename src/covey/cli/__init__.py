"""The command line. Modules here import the rest of covey only inside their commands."""

import gc
import signal
import sys
from typing import NoReturn

__all__ = ["main"]


def main() -> NoReturn:
    # Until the command line is loaded there is nothing to tidy up, and no use for a traceback.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    # With many runs in flight, the default threshold spends a third of the time collecting garbage.
    gc.set_threshold(20_000)
    from covey.cli.app import execute

    sys.exit(execute())
