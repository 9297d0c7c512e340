"""One call of a foreign agent, as its adapter sees it."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, TypeVar

from covey.adapters.task_parts import refuse_dropped
from covey.adapters.usage import UsageMeter
from covey.agents.first_message import whole_text
from covey.execution.context import Context, frame_of
from covey.execution.threads import invoke
from covey.execution.tool import OnInterrupt
from covey.types.events import TextDelta
from covey.types.messages import File
from covey.types.outcome import Answer
from covey.types.task import Task
from covey.types.usage import Usage
from covey.types.values import Json, as_text, plain

T = TypeVar("T")


class Job:
    """One call of an adapter. `say`, `used` and `may_have_effects` may be used from any thread."""

    def __init__(
        self,
        task: Task,
        ctx: Context,
        meter: UsageMeter,
        state: Json,
        answers: Mapping[str, Answer],
        shared: Collection[str],
    ) -> None:
        self.task = task
        self.ctx = ctx
        self.state = state
        """The state of the `Pause` that this call resumes, or None on the first call."""
        self.answers = answers
        self.schema: Json = None
        """The JSON Schema of the agent's `output`, if any. covey checks the result against it."""
        self.on_interrupt: OnInterrupt | None = None
        """The agent's `on_interrupt` option, for an adapter whose effects are child steps."""
        self.cancelled = threading.Event()
        """Set when nobody waits for the call any more. Code in a thread should then stop."""
        self.may_have_effects = True
        """While this is true, a call that fails is not repeated unless a person says so.

        Set it to False while the agent has certainly called no tool, and to True before a tool
        starts.
        """
        self._meter, self._shared = meter, shared
        self._loop, self._thread = asyncio.get_running_loop(), threading.current_thread()

    @cached_property
    def text(self) -> str:
        """The text files, the input, the context and the prompt, as one message for a model."""
        return whole_text(self.task)

    @property
    def transcript(self) -> str:
        """The conversation so far and then `text`, for an agent that takes only one message."""
        return self.after_history(self.text)

    def after_history(self, text: str) -> str:
        turns = (f"<{turn['role']}>\n{turn['content']}\n</{turn['role']}>" for turn in self.history)
        return "\n\n".join([*turns, text])

    @property
    def values(self) -> dict[str, Json]:
        """For templates and states: results by name, the input's keys, `input` and `prompt`."""
        task = self.task
        input = task.prompt if task.input is None else task.input
        keys = task.input if isinstance(task.input, dict) else {}
        return dict(plain({**task.context, "prompt": task.prompt, "input": input, **keys}))

    @property
    def history(self) -> list[dict[str, str]]:
        """The conversation before this task, as `role` (user or assistant) and `content`."""
        turns = (each for each in self.task.history if each.role != "tool" and each.text)
        return [{"role": each.role, "content": each.text} for each in turns]

    @property
    def media(self) -> list[File]:
        """The attached images and PDFs, which `text` leaves out."""
        return [file for file in self.task.files if file.is_media]

    @property
    def images(self) -> list[File]:
        """The attached images."""
        return [file for file in self.task.files if file.is_image]

    def refuse_dropped(self, dropped: Task, advice: str) -> None:
        """Before the agent starts, fail the call for the parts of the task that it cannot take.

        Earlier results, and what a workflow gives to all its steps, may be left out.
        """
        refuse_dropped(self.ctx.agent, dropped, self._shared, advice)

    def say(self, text: str, *, thinking: bool = False) -> None:
        """Stream a piece of the answer to the run's subscribers."""
        if text:
            delta = TextDelta(text=as_text(text), thinking=thinking)
            self._call_on_loop(partial(frame_of(self.ctx).announce, delta))

    def used(
        self,
        input_tokens: int | None,
        output_tokens: int | None,
        *,
        model: str | None = None,
        cached_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        cost_usd: float | Decimal | None = None,
    ) -> None:
        """Report usage. `input_tokens` includes `cached_tokens` and `cache_write_tokens`.

        Report each model call as it ends, so that a failure or a crash does not hide it.
        """
        counts = (input_tokens, output_tokens, cached_tokens, cache_write_tokens)
        input, output, cached, written = (max(int(each or 0), 0) for each in counts)
        cost = None if cost_usd is None else Decimal(str(cost_usd))
        usage = Usage(input, output, cached, written, cost)
        if usage.tokens or usage.cost_usd:
            self._call_on_loop(partial(self._meter.add, frame_of(self.ctx), model, usage))

    async def in_thread(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Make a blocking call off the event loop. Cancelling abandons it, and sets `cancelled`."""
        result: T = await invoke(partial(function, *args, **kwargs), name=self.ctx.key)
        return result

    def _call_on_loop(self, work: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            work()
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(work)
