"""The single entry point to shared state, for steps, tools and callers outside any run."""

from collections.abc import Mapping
from dataclasses import replace

from covey.execution.context import Context, frame_of
from covey.execution.operation import Operation
from covey.journal.store import Store
from covey.state.blackboard.operations import Blackboards
from covey.state.blackboard.settings import BoardSettings
from covey.state.memory.operations import Memories
from covey.state.memory.search import MemorySearch
from covey.state.session import StateSession
from covey.types.limits import Limits
from covey.types.secrets import Secrets
from covey.types.values import Json, plain


class State:
    def __init__(
        self,
        store: Store,
        secrets: Secrets,
        limits: Limits,
        boards: Mapping[str, BoardSettings],
        search: MemorySearch,
    ) -> None:
        self._store = store
        self._secrets = secrets
        self._limits = limits
        self._handlers: dict[str, Blackboards | Memories] = {
            "blackboard": Blackboards(boards),
            "memory": Memories(search),
        }

    async def operate(self, operation: Operation, ctx: Context | None = None) -> Json:
        """`ctx` is the context of the operation's own step, or None outside a run."""
        operation = replace(operation, arguments=operation.plain_arguments())
        limits = frame_of(ctx).limits if ctx else self._limits
        session = StateSession(self._store, self._secrets, limits.call_timeout, ctx)
        handler = self._handlers[operation.name.partition("_")[0]]
        return plain(await handler.perform(operation, session))
