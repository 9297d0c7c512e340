"""Runs users' blocking code off the event loop."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from covey.types.errors import ConfigError


@dataclass(slots=True)
class BlockingCall:
    """A function that runs in a thread, and how it ended."""

    thread: threading.Thread
    gives_result: bool
    """What it returns is the result of its step, and not just a part of the step's work."""
    finished: bool = False
    result: Any = None
    error: BaseException | None = None

    async def join(self) -> None:
        await invoke(self.thread.join)


abandoned_calls: contextvars.ContextVar[list[BlockingCall]] = contextvars.ContextVar("abandoned")
"""Where `invoke` leaves a call that goes on after its caller was cancelled."""


async def invoke(
    function: Callable[[], Any], *, name: str = "covey", gives_result: bool = False
) -> Any:
    """Call a function, sync or async, and return its result.

    A sync one gets a daemon thread called `name`. Nothing can stop a thread, so cancelling only
    abandons it; one from a pool would hold a worker, and keep the process from exiting.
    """
    if inspect.iscoroutinefunction(function):
        return await function()
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()

    def wake() -> None:
        if not ended.done():
            ended.set_result(None)

    def work() -> None:
        try:
            call.result = function()
        except BaseException as error:
            call.error = error
        call.finished = True
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(wake)

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(work,), name=name, daemon=True)
    call = BlockingCall(thread, gives_result)
    thread.start()
    try:
        await ended
    except asyncio.CancelledError:
        abandoned_calls.get([]).append(call)
        raise
    if call.error is not None:
        raise call.error
    return await resolved(call.result)


def require_sync(subscriber: object) -> None:
    """The coroutines of an async one would be dropped, and it would never hear a thing."""
    if inspect.iscoroutinefunction(subscriber):
        raise ConfigError("a subscriber cannot be async. Subscribe an asyncio.Queue's put_nowait.")


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
