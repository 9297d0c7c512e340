"""The single entry point to shared state, for steps, tools and callers outside any run."""

from collections.abc import Awaitable, Mapping
from dataclasses import replace
from functools import partial

from covey.execution.context import Context, frame_of
from covey.execution.tool import Arguments, Tool
from covey.journal.store import Store
from covey.state.blackboard.api import Blackboard
from covey.state.blackboard.operations import Blackboards
from covey.state.blackboard.settings import BoardSettings
from covey.state.memory.api import Memory
from covey.state.memory.operations import Memories
from covey.state.memory.search import MemorySearch
from covey.state.operation import Operation
from covey.state.session import StateSession
from covey.types.limits import Limits
from covey.types.secrets import Secrets
from covey.types.values import Json, plain


class SharedState:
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

    def blackboard(self, ctx: Context) -> Blackboard:
        return Blackboard(partial(self._as_step, ctx))

    def memory(self, ctx: Context) -> Memory:
        return Memory(partial(self._as_step, ctx))

    async def _as_step(self, ctx: Context, operation: Operation) -> Json:
        """Code passes the same policy rules as a model, which has a tool of the same name."""

        def invoke(arguments: Arguments, step: Context) -> Awaitable[Json]:
            return self.operate(replace(operation, arguments=arguments), step)

        name, read_only = operation.name, operation.read_only
        tool = Tool(name=name, invoke=invoke, read_only=read_only, stateful=True)
        return await ctx.call_tool(tool, operation.plain_arguments())

    async def operate(self, operation: Operation, ctx: Context | None = None) -> Json:
        """`ctx` is the context of the operation's own step, or None outside a run."""
        operation = replace(operation, arguments=operation.plain_arguments())
        limits = frame_of(ctx).scope.limits if ctx else self._limits
        session = StateSession(self._store, self._secrets, limits.call_timeout, ctx)
        handler = self._handlers[operation.name.partition("_")[0]]
        return plain(await handler.perform(operation, session))
