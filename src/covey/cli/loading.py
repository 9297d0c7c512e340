"""Opens the project in the current folder.

Commands import this module at the top, so its functions import the runtime only when called.
"""

import contextlib
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from covey.cli.output import mask_output, stdout_diverted

if TYPE_CHECKING:
    from covey.runtime.runtime import Runtime

T = TypeVar("T")


def export_dotenv(prefix: str = "") -> None:
    """The project's own code may expect `.env` in the environment."""
    from covey.project.configuration import read_dotenv

    for name, value in read_dotenv(Path.cwd()).items():
        if name.startswith(prefix):
            # An ASCII locale cannot hold every value. covey itself reads them from the file.
            with contextlib.suppress(UnicodeEncodeError):
                os.environ.setdefault(name, value)


def load(**overrides: Any) -> "Runtime":
    """Load the project, which runs its Python files."""
    from covey.runtime.runtime import Runtime, config_of

    export_dotenv()
    with stdout_diverted():
        runtime = Runtime.load(**overrides)
    mask_output(config_of(runtime).secrets)
    return runtime


def from_journal(work: Callable[["Runtime"], Awaitable[T]]) -> T:
    """Use the project's journal without running any of its code."""
    import asyncio

    from covey.project.configuration import configuration
    from covey.runtime.runtime import Runtime, config_of

    async def use() -> T:
        async with Runtime(**configuration(Path.cwd(), {})) as runtime:
            mask_output(config_of(runtime).secrets)
            return await work(runtime)

    return asyncio.run(use())
