"""One call's page or screen, which the journal cannot save, and what a resume does without it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from itertools import takewhile
from typing import Any

from covey.execution.context import Context, frame_of
from covey.execution.step_state import StepState
from covey.execution.tool import Arguments, Tool
from covey.guard.rules import NAVIGATE
from covey.types.errors import ToolError

# A note on each step that used the page or screen: the address to reopen on resume, if any.
_LAST_URL = "left-at"


class Session(ABC):
    """One call's use of a page or a screen. A resume or a replay may never need to open it."""

    def __init__(self, launch: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self._holder = _ContextHolder(launch)
        self.has_model = True
        self.notices: list[str] = []
        """Messages to include in the next action's result."""
        self._lock = asyncio.Lock()
        self._is_open = False
        self._loss_notice = ""
        self._loss_reported_after: StepState | None = None

    @abstractmethod
    async def start(self) -> None:
        """Launch the browser or open the screen. A second call does nothing."""

    async def open(self, ctx: Context, earlier: Sequence[StepState], last_url: str | None) -> bool:
        """Prepare the session, in the first action. Returns whether it reopened `last_url`."""
        return False

    async def close(self) -> None:
        await self._holder.leave()

    @abstractmethod
    def loss_notice(self, *, restored: bool) -> str:
        """The notice for an agent whose earlier steps used a session that has been lost."""

    def safe_address(self) -> str | None:
        """The current address, if loading it again would repeat no effect."""
        return None

    async def settle(self) -> None:  # noqa: B027
        """Wait for whatever the last action has triggered."""

    async def perform(self, action: Callable[[], Awaitable[object]]) -> object:
        return await action()

    def wrap(self, tool: Tool) -> Tool:
        """Wrap `tool` to open the session first, and to refuse to act on an unseen page."""

        async def invoke(arguments: Arguments, ctx: Context) -> object:
            frame = frame_of(ctx)
            earlier = _steps_before(frame.state)
            async with self._lock:
                self._frame = frame
                if not self._is_open:
                    await self._open_for(tool, ctx, earlier)
                if self.has_model:
                    self._refuse_stale_action(tool, earlier)
                try:
                    return await self.perform(lambda: tool.invoke(arguments, ctx))
                finally:
                    if not frame.run.ending:
                        frame.note(_LAST_URL, self.safe_address())

        return replace(tool, invoke=invoke)

    def take_notices(self) -> list[str]:
        notices, self.notices = self.notices, []
        return notices

    async def _open_for(self, tool: Tool, ctx: Context, earlier: list[StepState]) -> None:
        used = [step for step in earlier if step.effects or _LAST_URL in (step.notes or ())]
        addresses = [
            step.notes[_LAST_URL] for step in used if step.notes and _LAST_URL in step.notes
        ]
        await self.start()
        self._is_open, restored = True, False
        try:
            restored = await self.open(ctx, earlier, addresses[-1] if addresses else None)
        finally:
            if used:
                self._loss_notice = self.loss_notice(restored=restored)
                self.notices.insert(0, self._loss_notice)
        if self.has_model or not used:
            return
        # A fixed list of actions cannot adapt, so it continues only if just the address was lost.
        changed = any(step.effects and step.name != NAVIGATE for step in used)
        if changed or not (restored or tool.name == NAVIGATE):
            raise ToolError(
                f"{self._loss_notice} The remaining actions were not run. Start a new run.",
                kind="lost",
            )

    def _refuse_stale_action(self, tool: Tool, earlier: list[StepState]) -> None:
        """Refuse an action that the model planned before it learned of a loss or a failure."""
        turn = next((step for step in reversed(earlier) if step.action == "model"), None)
        if self._loss_notice in self.notices:  # No result has reported the loss yet.
            self._loss_reported_after = turn
        if not tool.has_effects:
            return
        if self._loss_notice and self._loss_reported_after is turn and tool.name != NAVIGATE:
            notices = " ".join(self.take_notices())
            raise ToolError(f"{notices} This was not done. Look first.".lstrip(), kind="lost")
        if any(step.error for step in takewhile(lambda step: step is not turn, reversed(earlier))):
            raise ToolError("this was not done, since an earlier action of your reply failed.")


def _steps_before(step: StepState) -> list[StepState]:
    assert step.parent is not None
    return list(takewhile(lambda each: each is not step, step.parent.children.values()))


class _ContextHolder:
    """Keeps a context manager open in a task of its own, since each step runs in another task."""

    def __init__(self, make: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self._make = make
        self._task: asyncio.Task[None] | None = None
        self._entered: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._released = asyncio.Event()

    async def enter(self) -> Any:
        task = self._task = self._task or asyncio.create_task(self._hold())
        either: list[asyncio.Future[Any]] = [self._entered, task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            self._task = None
            task.result()
        return self._entered.result()

    async def _hold(self) -> None:
        async with self._make() as value:
            self._entered.set_result(value)
            await self._released.wait()

    async def leave(self) -> None:
        task, self._task = self._task, None
        if task is None:
            return
        self._released.set()
        if not self._entered.done():
            task.cancel()
        await wait_despite_cancel(task)
        if not task.cancelled():
            task.result()


async def wait_despite_cancel(task: asyncio.Future[Any]) -> None:
    """Wait for `task` to end. A cancellation that arrives meanwhile is raised afterwards."""
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
