"""Keeps the suspended executions of long runs in memory, so that a resume need not start over.

Otherwise a loop of sleeps or approvals would take quadratic time. This is only a cache: the journal
has the run as suspended, and any process may resume it.
"""

import asyncio
from dataclasses import dataclass

from covey.execution.execution import Execution
from covey.journal.leases import Lease
from covey.runtime.commands import Command, Resume
from covey.runtime.config import RuntimeConfig

# A shorter run starts over in a few milliseconds.
MIN_EVENTS = 200
MAX_RUNS = 100


@dataclass(frozen=True, slots=True)
class _Entry:
    execution: Execution
    head: tuple[int, bytes] | None
    code: list[object]


class ExecutionCache:
    def __init__(self, config: RuntimeConfig) -> None:
        self._config = config
        self._entries: dict[str, _Entry] = {}
        """The least recently suspended comes first."""

    def __contains__(self, run: object) -> bool:
        return run in self._entries

    async def add(
        self, execution: Execution, head: tuple[int, bytes] | None, code: list[object]
    ) -> None:
        """`head` is the `seq` and signature of the last entry, and `code` is as of the start."""
        self._entries[execution.id] = _Entry(execution, head, code)
        if len(self._entries) > MAX_RUNS:
            await self._entries.pop(next(iter(self._entries))).execution.close()

    async def take(self, command: Command, lease: Lease) -> Execution | None:
        """The run's execution, if a new one would be no different."""
        if (entry := self._entries.pop(command.id, None)) is None:
            return None
        execution, state = entry.execution, entry.execution.state
        if (
            entry.head == lease.head_at_claim
            and [*map(id, entry.code)] == [*map(id, self.code())]
            and execution.can_reopen
            and execution.deps is command.deps
            and state.terms.amended(command.terms) == state.terms
            and not (isinstance(command, Resume) and command.amendments)
        ):
            return execution
        await execution.close()
        return None

    def code(self) -> list[object]:
        """What a reload, or a notebook, may replace at any time."""
        registry = self._config.registry
        named = (*registry.agents.values(), *registry.own_tools.values())
        return [*named, registry.guards, *self._config.middleware]

    async def aclose(self) -> None:
        """Discard all, such as when the code has been reloaded."""
        entries, self._entries = self._entries.values(), {}
        await asyncio.gather(*(entry.execution.close() for entry in entries))
