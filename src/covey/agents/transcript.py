"""A model agent's messages, kept within the model's context window."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from covey.agents import standing
from covey.agents.compaction import compact
from covey.agents.excerpts import MAX_BYTES, MIN_BYTES, Excerpts
from covey.agents.first_message import first_message
from covey.agents.tool_execution import Result
from covey.execution.frame import Frame
from covey.execution.protocols import Model
from covey.types.errors import CoveyError, StepError
from covey.types.limits import MB
from covey.types.messages import (
    BYTES_PER_TOKEN,
    Citation,
    Message,
    Reply,
    Request,
    ToolSpec,
    ToolUse,
    tokens_of,
)
from covey.types.task import Task
from covey.types.values import Json, digest

# Fractions of the tokens that the window leaves for input.
COMPACT_AT = 0.85
FOR_TASK = 0.4
FOR_RESULTS = 0.25
FOR_RECENT = 0.3
FOR_STANDING = 0.15
# Estimates run high, so a request is refused without sending only if it is this far over.
CLEARLY_OVER = 1.6
INPUT_BUDGET_KEY = "room"
# Tools' images are dropped several at a time, since each drop invalidates the prompt cache.
MAX_IMAGES, KEPT_IMAGES = 10, 3
MAX_IMAGE_BYTES = 12 * MB
DROPPED = "[An image was here. It was dropped to save room.]"
REFUSED = "[An image was here, but you cannot be shown it. {}]"


class Transcript:
    def __init__(self, frame: Frame, base: Request, model: Model, task: Task) -> None:
        self._frame = frame
        self._base = base
        self._task = task
        self.excerpts = Excerpts()
        self._input_budget: int | None = None
        if window := model.context:
            for_output = min(base.max_output or model.max_output or window, window // 4)
            self._set_input_budget(window - for_output)
        elif tokens := (frame.state.notes or {}).get(INPUT_BUDGET_KEY):  # A replay has no model.
            self._set_input_budget(tokens)
        self._first_input_budget = self._input_budget
        self._messages = [*task.history, self._first_message()]
        self._task_at = len(task.history)
        self._summary = ""
        # Two sizes of the next request: covey's estimate, and one from the provider's last count.
        self._estimated_tokens = tokens_of(tuple(self._messages))
        self._reported_tokens = 0
        self._citations: dict[str, Citation] = {}
        self._last_tools: tuple[ToolSpec, ...] | None = None
        self._prefix: tuple[Sequence[ToolSpec], int] | None = None

    @cached_property
    def _call_ids(self) -> set[str]:
        return {call.id for message in self._task.history for call in message.calls}

    def request(self, tools: tuple[ToolSpec, ...], *, answer_now: bool) -> Request:
        if self._first_input_budget and (self.excerpts.any or self._summary):
            # From here on, the requests depend on this number.
            self._frame.note(INPUT_BUDGET_KEY, self._first_input_budget)
        if self._last_tools is not None and tools is not self._last_tools:
            self._forget_thinking()
        self._last_tools = tools
        return replace(
            self._base,
            messages=tuple(self._messages),
            tools=tools,
            answer_now=answer_now,
            measured_tokens=self._reported_tokens,
        )

    def so_far(self) -> list[Json]:
        """What has been said and done since the task, for an agent that takes over."""
        entries: list[Json] = [{"summary": self._summary}] * bool(self._summary)
        last_reply = max(n for n, each in enumerate(self._messages) if each.role == "assistant")
        for place, message in enumerate(self._messages[self._task_at + 1 :], self._task_at + 1):
            calls = [{"tool": call.name, "arguments": call.arguments} for call in message.calls]
            entry = {message.role: message.text, "calls": calls}
            if place == last_reply and len(calls) == 1:  # Only the handoff itself is left.
                break
            if not standing.id_of(message):
                entries.append({key: value for key, value in entry.items() if value})
        return entries

    def add_notice(self, text: str) -> None:
        self._add(Message("user", text))

    def add_standing(self, message: Message) -> None:
        """Add instructions that outlast a compaction, unless an earlier turn has them already."""
        if (id := standing.id_of(message)) and id not in map(standing.id_of, self._messages):
            self._add(*self._fitted({id: message}, FOR_RESULTS))

    def _fitted(self, messages: dict[str, Message], share: float) -> list[Message]:
        whole = [(id, message.text) for id, message in messages.items()]
        return [Message("user", text) for text in self.excerpts.share(whole, self._bytes(share))]

    def add_reply(self, reply: Reply, turn: int) -> Message:
        """Add the model's message, and give each of its calls a unique id."""
        calls = []
        for number, call in enumerate(reply.message.calls, 1):
            if not call.id or call.id in self._call_ids:
                call = replace(call, id=f"call_{digest([len(self._call_ids), turn, number])}")
            self._call_ids.add(call.id)
            calls.append(call)
        message = reply.message
        if tuple(calls) != message.calls:
            message = replace(message, calls=tuple(calls))
        # With a provider's own tools, the count is the sum of several internal model calls.
        ran_tools = isinstance(message.native, dict) and "provider_tools" in message.native
        self._reported_tokens = self._reported_tokens if ran_tools else reply.usage.input_tokens
        for citation in message.citations:
            self._citations.setdefault(citation.url, citation)
        self._add(message)
        return message

    def add_results(self, calls: Sequence[ToolUse], results: Sequence[Result]) -> None:
        whole = [(call.id, result.text) for call, result in zip(calls, results, strict=True)]
        texts = self.excerpts.share(whole, self._bytes(FOR_RESULTS))
        for call, result, text in zip(calls, results, texts, strict=True):
            self._add(
                Message("tool", text, result.images, call_id=call.id, is_error=result.is_error)
            )
        if any(result.images for result in results):
            self._drop_old_images(unseen=len(results))

    def _drop_old_images(self, unseen: int) -> None:
        """This ignores the model's window, so a resume with another model drops the same images."""
        messages = self._messages
        places = [n for n, message in enumerate(messages) if message.role == "tool"]
        sizes = [len(image.data) for n in places for image in messages[n].files]
        if len(sizes) <= MAX_IMAGES and sum(sizes) <= MAX_IMAGE_BYTES:
            return
        left = KEPT_IMAGES if sum(sizes[-KEPT_IMAGES:]) <= MAX_IMAGE_BYTES else 0
        for place in reversed(places):
            old = messages[place]
            left -= len(old.files)
            if old.files and left < 0 and place < len(messages) - unseen:
                messages[place] = replace(old, text=f"{old.text}\n{DROPPED}".lstrip(), files=())
        self._after_rewriting()

    def drop_refused_images(self, refusal: str) -> bool:
        """Put a notice in place of the latest results' images, or else of all tools' images.

        Returns False if there were none left.
        """
        messages, notice = self._messages, REFUSED.format(refusal)
        places = [
            n for n, message in enumerate(messages) if message.role == "tool" and message.files
        ]
        reply = max((n for n, each in enumerate(messages) if each.role == "assistant"), default=0)
        for place in [n for n in places if n > reply] or places:
            old = messages[place]
            messages[place] = replace(old, text=f"{old.text}\n{notice}".lstrip(), files=())
        self._after_rewriting()
        return bool(places)

    def forget_native_data(self) -> None:
        """The provider refused what it had asked to be sent back, such as signed thinking."""
        self._messages = [
            replace(message, thinking="", native=None) if message.native else message
            for message in self._messages
        ]
        if self._messages[-1].role == "assistant":  # A paused reply can no longer be continued.
            self.add_notice("Continue.")

    def _forget_thinking(self) -> None:
        """For when the tools or earlier messages have changed."""
        self._messages = [
            m.without_thinking() if m.thinking_is_bound else m for m in self._messages
        ]

    def with_sources(self, answer: str) -> str:
        """`answer`, with the pages that this task's replies cite and that it does not link."""
        cited = [each for each in self._citations.values() if not _links(answer, each.url)]
        lines = [f"- {each.title}: {each.url}" if each.title else f"- {each.url}" for each in cited]
        return "\n".join([f"{answer}\n\nSources:", *lines]) if lines else answer

    async def fit(self, tools: tuple[ToolSpec, ...], turn: int, *, before: str) -> None:
        """Compact if the next request, the step called `before`, would come near the window."""
        recorded = self._frame.state.children
        name = f"compact-{turn}"
        # The recorded steps decide, since a resume may use a model with another window.
        if name not in recorded and (before in recorded or not self._over(COMPACT_AT, tools)):
            return
        await self._compact(name)
        if before not in recorded and self._over(CLEARLY_OVER, tools):
            raise self.nothing_fits(f"about {self._tokens(tools):,} tokens")

    def learn_window(self, overflow: StepError, request: Request, turn: int) -> int:
        """The provider found the request too long. Returns the new number of tokens for input."""
        budget = int(min(self._input_budget or request.tokens, request.tokens) * 0.6)
        name = f"window-{turn}"
        window = (self._frame.state.notes or {}).get(name) or self._window_that_refused(overflow)
        if window and window * 3 // 4 < budget:  # The model has only now learnt its window.
            budget = self._frame.note(name, window) * 3 // 4
        self._set_input_budget(budget)
        return budget

    async def shrink(self, turn: int) -> bool:
        """Compact after an overflow. False if the messages got no shorter."""
        size = self._estimated_tokens
        await self._compact(f"shrink-{turn}")
        return self._estimated_tokens < size

    def _window_that_refused(self, overflow: StepError) -> int | None:
        run = self._frame.run
        attempts = run.state.step(overflow.step or "").attempts
        return run.services.model(attempts[-1].model).context if attempts else None

    async def _compact(self, name: str) -> None:
        """Replace old messages with a summary. The task, skills and recent rounds stay."""
        messages, start = self._messages, self._task_at + 1
        keep = self._recent(start)
        old = [m for m in (*messages[: start - 1], *messages[start:keep]) if not standing.id_of(m)]
        first = self._first_message()
        recorded = self._frame.state.children
        if name in recorded or old:
            earlier = [Message("user", self._summary)] if self._summary else []
            self._summary, kept = await compact(
                self._frame.child(name),
                self._base,
                first,
                [*earlier, *old],
                kept=len(messages) - keep,
                capacity=self._bytes(0.5) or MAX_BYTES,
            )
            keep = len(messages) - kept
        if self._summary:
            first = replace(first, text=f"<earlier>\n{self._summary}\n</earlier>\n\n{first.text}")
        recent = messages[keep:]
        results = [(m.call_id, m.text) for m in recent if m.role == "tool"]
        texts = iter(self.excerpts.share(results, self._bytes(FOR_RECENT)))
        recent = [replace(m, text=next(texts)) if m.role == "tool" else m for m in recent]
        dropped = standing.among([*messages[: start - 1], *messages[start:keep]])
        kept_instructions = self._fitted(dropped, FOR_STANDING)
        self._messages, self._task_at = [first, *kept_instructions, *recent], 0
        self._after_rewriting()

    def _recent(self, start: int) -> int:
        """The index of the first message to keep: always a reply, so no call loses its result."""
        budget = self._input_budget or 0
        left, keep = budget * FOR_RECENT, len(self._messages)
        for place in range(len(self._messages) - 1, start - 1, -1):
            message = self._messages[place]
            left -= message.tokens
            if message.role == "assistant":
                # The latest round stays if its results, which can be cut, are what is too long.
                latest = keep == len(self._messages) and message.tokens < budget / 4
                if left < 0 and not latest:
                    break
                keep = place
        return keep

    def _after_rewriting(self) -> None:
        """Signatures and the provider's token count were for the old messages."""
        self._forget_thinking()
        self._estimated_tokens, self._reported_tokens = (
            sum(message.tokens for message in self._messages),
            0,
        )

    def _add(self, message: Message) -> None:
        self._messages.append(message)
        self._estimated_tokens += message.tokens
        self._reported_tokens += message.tokens

    def _first_message(self) -> Message:
        return first_message(self._task, self.excerpts, self._bytes(FOR_TASK))

    def _set_input_budget(self, tokens: int) -> None:
        self._input_budget = tokens
        page = self._bytes(FOR_RESULTS) or 0
        self.excerpts.page_bytes = max(MIN_BYTES, min(MAX_BYTES, page))

    def _bytes(self, share: float) -> int | None:
        if self._input_budget is None:
            return None
        return max(1, int(self._input_budget * share * BYTES_PER_TOKEN))

    def _tokens(self, tools: tuple[ToolSpec, ...]) -> int:
        if self._prefix is None or self._prefix[0] is not tools:
            self._prefix = tools, replace(self._base, tools=tools).prefix_tokens
        return max(self._prefix[1] + self._estimated_tokens, self._reported_tokens)

    def _over(self, share: float, tools: tuple[ToolSpec, ...]) -> bool:
        return self._input_budget is not None and self._tokens(tools) > self._input_budget * share

    def nothing_fits(self, detail: str) -> CoveyError:
        return CoveyError(
            f'the instructions, tools and task of "{self._frame.scope.agent}" do not fit the '
            f"context window of {self._base.model} ({detail}). Shorten them, or use a larger "
            "model.",
            kind="context",
        )


def _links(text: str, url: str) -> bool:
    """Whether `text` has this address, and not only a longer one that starts with it."""
    return bool(re.search(rf"{re.escape(url)}(?![.,;:!?]*[\w/#%&=~+-])", text))
