"""The progress bar of a batch or an evaluation."""

import contextlib
import sys
from collections.abc import AsyncIterator

from rich import progress
from rich.console import Console

from covey.types import events as ev


class Bar:
    """An event subscriber that draws `Progress` events as a bar."""

    def __init__(self) -> None:
        self._display = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", style="red"),
            console=Console(file=sys.stderr),
            transient=True,
        )
        self._task = self._display.add_task("", total=None)

    def __call__(self, event: ev.Event) -> None:
        if isinstance(event, ev.Progress):
            failed = f"{event.failed:,} failed" * bool(event.failed)
            self._display.update(
                self._task, completed=event.done, total=event.total, description=failed
            )

    @contextlib.asynccontextmanager
    async def showing(self, *, keep: bool = True) -> AsyncIterator[None]:
        with self._display:
            yield
