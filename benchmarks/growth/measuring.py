"""The list of jobs, and how their figures are taken."""

import asyncio
import functools
import gc
import resource
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import covey


class Figures(dict[str, float]):
    """By what was measured, with its unit."""

    @contextmanager
    def cpu(self, what: str) -> Iterator[None]:
        gc.collect()  # Or this work could pay for the garbage of its set-up.
        start = cpu_seconds()
        yield
        self[f"{what}, CPU ms"] = 1000 * (cpu_seconds() - start)

    def journal(self, folder: Path) -> None:
        """Call this once the runtime has closed. The empty tables would hide growth."""
        stored = (folder / ".covey/journal.db").stat().st_size
        self["journal, KB"] = (stored - empty_journal_bytes()) / 1000


Work = Callable[[Path, int], Coroutine[None, None, dict[str, float]]]
"""Gets an empty folder and a size."""


@dataclass(frozen=True)
class Job:
    work: Work
    size: int
    what: str
    warm_up: bool

    @property
    def names(self) -> set[str]:
        return {self.work.__name__, self.work.__module__.rpartition(".")[2]}

    def at(self, size: int) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            return asyncio.run(self.work(Path(folder), size))

    def at_both_sizes(self) -> tuple[dict[str, float], dict[str, float]]:
        if self.warm_up:  # Imports on first use would count at the usual size, and hide growth.
            self.at(max(self.size // 10, 2))
        return self.at(self.size), self.at(10 * self.size)


JOBS: list[Job] = []


def job(size: int, what: str, *, warm_up: bool = True) -> Callable[[Work], Work]:
    def register(work: Work) -> Work:
        JOBS.append(Job(work, size, what, warm_up))
        return work

    return register


def expect(status: str, outcome: covey.Outcome) -> covey.Outcome:
    assert outcome.status == status, f"expected a run that is {status}: {outcome}"
    return outcome


def cpu_seconds() -> float:
    """Of all threads, and of the child processes that have ended, such as git."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@functools.cache
def empty_journal_bytes() -> int:
    async def create(journal: Path) -> None:
        async with covey.Runtime([nothing], journal=journal) as runtime:
            await runtime.run("nothing")

    async def nothing(task: covey.Task) -> None:
        pass

    # In a thread, since the caller's event loop is running.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, create(journal := Path(folder, "journal.db"))).result()
        return journal.stat().st_size
