"""The command line. Modules here import the rest of covey only inside their commands."""

import gc
import sys
from typing import NoReturn

from covey.system.signals import on_stop_signal

__all__ = ["main"]


def main() -> NoReturn:
    # Until the command line is loaded there is nothing to tidy up, and no use for a traceback.
    on_stop_signal(lambda number: sys.exit(128 + number))
    # With many runs in flight, the default threshold spends a third of the time collecting garbage.
    gc.set_threshold(20_000)
    from covey.cli.app import execute

    sys.exit(execute())
