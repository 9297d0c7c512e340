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
    """The function's result is the result of its step, and not just a part of the step's work."""
    finished: bool = False
    result: Any = None
    error: BaseException | None = None

    async def join(self) -> None:
        await invoke(self.thread.join)


abandoned_calls: contextvars.ContextVar[list[BlockingCall]] = contextvars.ContextVar("abandoned")
"""`invoke` adds a call to this list if its thread keeps running after a cancellation."""


async def invoke(
    function: Callable[[], Any], *, name: str = "covey", gives_result: bool = False
) -> Any:
    """Call a function, sync or async, and return its result.

    A sync function runs in a new daemon thread called `name`. A thread cannot be stopped, so a
    cancellation only abandons it. In a thread pool, it would occupy a worker and block the
    process's exit.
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
    try:
        if call.error is not None:
            raise call.error
    finally:
        call.error = None  # The error's traceback refers to `call`.
    return await resolved(call.result)


def require_sync(subscriber: object) -> None:
    """Refuse an async subscriber, whose coroutines nobody would await."""
    if inspect.iscoroutinefunction(subscriber):
        raise ConfigError("a subscriber cannot be async. Subscribe an asyncio.Queue's put_nowait.")


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
