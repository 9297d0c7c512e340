"""What a chat shows of a run: the one stream of events that every protocol encodes."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from secrets import token_hex
from typing import TypeAlias

from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.runtime.feed import Stuck, TextSoFar
from covey.server import user_views
from covey.server.access import Caller
from covey.server.run_status import get_run_status
from covey.server.screening import screens_answers
from covey.server.service import Sent, Service
from covey.types import events as ev
from covey.types.errors import CoveyError, Failure
from covey.types.outcome import Approval, Outcome, Question
from covey.types.values import Json, as_text, decode, digest, displayed


@dataclass(frozen=True, slots=True)
class Text:
    """The next piece of a block of text. A block ends at any other event but `Cited`."""

    block: str
    text: str


@dataclass(frozen=True, slots=True)
class Cited:
    """Follows the text of a result that cites documents."""

    citations: list[Json]


@dataclass(frozen=True, slots=True)
class ToolStarted:
    call: str
    name: str
    arguments: Json


@dataclass(frozen=True, slots=True)
class ToolEnded:
    """The call may have started in an earlier reply."""

    call: str
    result: Json = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Asked:
    """Follows the question's `Text`, for clients that can show a form."""

    id: str
    question: Question


@dataclass(frozen=True, slots=True)
class ApprovalNeeded:
    approval: Approval
    call: str | None
    """The tool call that the approval is about, if the chat shows that call."""


@dataclass(frozen=True, slots=True)
class Error:
    failure: Failure


@dataclass(frozen=True, slots=True)
class End:
    """The run has completed, waits, or was cancelled."""

    outcome: Outcome
    text: str
    """The reply without any intermediate text, for a client that does not stream."""


ChatEvent: TypeAlias = Text | Cited | ToolStarted | ToolEnded | Asked | ApprovalNeeded | Error | End
Reply: TypeAlias = AsyncGenerator[ChatEvent | None, None]

_CUT_OFF = Failure("closing", "the reply was cut off. Send the same request again for the rest.")

_PENDING = "This request is pending. Check back later."


async def reply(service: Service, caller: Caller, sent: Sent, *, approvals: bool = True) -> Reply:
    """The events up to one `End` or `Error`, with None as a keep-alive.

    Without `approvals`, or the role to answer them, the text only mentions the wait.
    """
    may_approve = approvals and caller.may("approve")
    shows_results = not screens_answers(service)
    run: str | None = sent.run
    said: list[str] = []
    try:
        while run:
            turn = _Turn(run, sent.after if run == sent.run else 0, caller, shows_results)
            async with contextlib.aclosing(turn.follow(service)) as events:
                async for event in events:
                    if caller.seconds_left == 0:  # The token has expired.
                        break
                    yield event
            outcome = turn.outcome
            if outcome.status not in ("completed", "waiting", "cancelled"):
                yield Error(_error_for_caller(caller, outcome.error) if outcome.error else _CUT_OFF)
                return
            for event in turn.final_events(said, may_approve=may_approve):
                yield event
            run = outcome.next_turn
        yield End(outcome, "\n\n".join(filter(None, said)))
    except CoveyError as error:
        yield Error(_error_for_caller(caller, Failure.of(error)))


class _Turn:
    """Reads a run from its start, to know its steps, and reports what follows the event `after`."""

    def __init__(self, run: str, after: int, caller: Caller, shows_results: bool) -> None:
        self.outcome: Outcome = Outcome(run, "running")
        self._run, self._after, self._shows_results = run, after, shows_results
        self._caller, self._state = caller, RunState()
        self._blocks: list[str] = []
        self._block = ""
        self._speaker: str | None = None
        """The step whose text would continue the latest block."""

    async def follow(self, service: Service) -> Reply:
        """Goes on until the run stops. Skips each `RunEnded` after which the run has resumed."""
        events = service.feed.follow(self._run, until_final=True, include_stuck=True)
        async with contextlib.aclosing(events):
            async for event in events:
                for shown in self._read(event) if event else [None]:
                    yield shown
                if isinstance(event, ev.RunEnded | Stuck):
                    now = await get_run_status(service, self._run)
                    if now.is_stuck or (now.last.seq == event.seq and now.state != "running"):
                        self.outcome = now.outcome
                        return

    def final_events(self, said: list[str], *, may_approve: bool) -> Iterator[ChatEvent]:
        """The rest of the result, or what the run waits for. Adds the whole text to `said`."""
        outcome = self.outcome
        if outcome.status == "completed":
            result = displayed(outcome.result)
            said.append("" if result is None else as_text(result))
            yield from self._unsent_text(result, said[-1])
            if cited := [each.to_json() for each in outcome.citations]:
                yield Cited(user_views.shown_citations(cited, with_text=self._shows_results))
        if outcome.status != "waiting":
            return
        offered = outcome.approvals if may_approve else []
        if asking := next((wait for wait in outcome.waits if wait.question), None):
            assert asking.question
            said.append(str(asking.question))
            yield self._say(said[-1], None)
            yield Asked(asking.id, asking.question)
        elif not offered:
            waits = ", ".join(map(str, outcome.waits))
            said.append(f"Waiting for {waits}." if self._caller.user is None else _PENDING)
            yield self._say(said[-1], None)
        yield from sorted(map(self._needed, offered), key=lambda each: each.call is None)

    def _needed(self, approval: Approval) -> ApprovalNeeded:
        step = self._state.steps.get(approval.step) if approval.run == self._run else None
        if step and approval.kind == "tool" and _is_shown(step):
            return ApprovalNeeded(approval, self._call(step))
        return ApprovalNeeded(approval, None)

    def _read(self, event: ev.Event) -> Iterator[ChatEvent]:
        if isinstance(event, ev.TextDelta | TextSoFar) and event.for_user and event.text:
            yield self._say(event.text, event.step)
        if not event.seq:
            return
        step = self._state.steps.get(event.step)
        was_open = step and step.status == "open"
        self._state.apply(event)
        if isinstance(event, ev.StepRetried | ev.StepStarted) and event.step == self._speaker:
            self._speaker, self._blocks = None, []  # The earlier attempt's text no longer counts.
        step = self._state.steps.get(event.step)
        if event.seq <= self._after or step is None or not _is_shown(step):
            return
        if self._caller.user is not None:  # As in `user_views`, an end user sees no tool call.
            return
        match event:
            case ev.StepStarted() if not was_open:
                yield ToolStarted(self._call(step), step.name, step.input)
            case ev.StepCompleted():
                is_delegation = any(each.action == "agent" for each in step.children.values())
                is_shown = self._shows_results and not is_delegation
                yield ToolEnded(self._call(step), event.value if is_shown else None)
            case ev.StepFailed():
                why = event.error
                yield ToolEnded(
                    self._call(step), error=why.message if self._shows_results else why.kind
                )
            case ev.StepCancelled():
                yield ToolEnded(self._call(step), error="cancelled")

    def _say(self, text: str, step: str | None) -> Text:
        if step is None or step != self._speaker:
            self._block, self._speaker = token_hex(8), step
            self._blocks.append("")
        self._blocks[-1] += text
        return Text(self._block, text)

    def _unsent_text(self, result: Json, text: str) -> Iterator[Text]:
        """The part of the result that the latest blocks have not given."""
        streamed = ""
        for block in reversed(self._blocks):
            streamed = block + streamed
            if streamed.strip() == text.strip() or _is_json_of(streamed, result):
                return
            if text.startswith(streamed):
                yield self._say(text.removeprefix(streamed), self._speaker)
                return
        if text:
            yield self._say(text, None)

    def _call(self, step: StepState) -> str:
        return f"call-{digest([self._run, step.key])}"


def title_of(citation: Json) -> str:
    return ", ".join(filter(None, [citation["source"], citation["location"]]))


def _error_for_caller(caller: Caller, failure: Failure) -> Failure:
    return failure if caller.user is None else user_views.failure(failure.kind)


def _is_shown(step: StepState) -> bool:
    """A tool call of an agent in the conversation. A delegate's steps lie below a tool call."""
    if step.action != "tool" or step.name == "ask_user":
        return False
    return all(above.action in ("agent", "group") for above in [*step.lineage()][1:])


def _is_json_of(text: str, value: Json) -> bool:
    try:
        return bool(decode(text.encode()) == value)
    except ValueError:
        return False
