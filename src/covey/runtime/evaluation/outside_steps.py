"""In a protected trial, keeps a function agent's own code from writing outside its steps."""

import contextlib
from collections.abc import Awaitable, Iterator
from typing import TYPE_CHECKING, Any

from covey.execution.calls import Call, Proceed
from covey.execution.context import frame_of
from covey.runtime.evaluation.recorded import STUB, STUBBED, agent_entry, recorded_call
from covey.types.errors import CoveyError

if TYPE_CHECKING:
    from covey.runtime.crashtest.writes import WriteWatch


def _is_protected(call: Call) -> bool:
    trial = frame_of(call.ctx).run.state.terms.trial
    return trial is not None and trial.is_protected


def allow_steps(call: Call, proceed: Proceed) -> Awaitable[Any]:
    """Middleware, just inside `record`. `serve_recorded` decides what a step may do."""
    return _as_a_step(call, proceed) if _is_protected(call) else proceed(call)


async def _as_a_step(call: Call, proceed: Proceed) -> Any:
    from covey.runtime.crashtest.writes import unwatched

    with unwatched():
        return await proceed(call)


class PreventWrites:
    """Middleware for agents, innermost. A plain function that writes is an effect as a whole."""

    def __init__(self) -> None:
        self._watch: WriteWatch | None = None
        self._users = 0

    def __call__(self, call: Call, proceed: Proceed) -> Awaitable[Any]:
        is_watched = _is_protected(call) and frame_of(call.ctx).state.is_user_code
        return self._watched(call, proceed) if is_watched else proceed(call)

    async def _watched(self, call: Call, proceed: Proceed) -> Any:
        frame, writes = frame_of(call.ctx), list[str]()
        try:
            with self._shared_watch() as watch, watch.watching(writes.append):
                return await proceed(call)
        except Exception as error:
            if not writes:
                raise
            if frame.state.children or frame.parent is frame.run.top:
                raise CoveyError(
                    f'"{call.name}" {writes[0]} outside a step, which a protected case prevents. '
                    "Move that into ctx.step, or use --tools live."
                ) from error
            recorded = recorded_call(frame, agent_entry(call.name), {})
            return recorded.get("result") if recorded else STUB
        finally:
            if writes and not frame.run.ending:
                frame.note(STUBBED, True)

    @contextlib.contextmanager
    def _shared_watch(self) -> Iterator["WriteWatch"]:
        """A watch replaces functions for the whole process, so concurrent trials share one."""
        from covey.runtime.crashtest.writes import WriteWatch

        self._watch = watch = self._watch or WriteWatch().__enter__()
        self._users += 1
        try:
            yield watch
        finally:
            self._users -= 1
            if not self._users:
                self._watch = None
                watch.close()
