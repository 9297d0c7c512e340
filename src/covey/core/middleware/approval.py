"""Asks a person before a tool runs, and when nobody knows whether it did."""

from collections.abc import Awaitable, Callable
from typing import Any

from covey.core.calls import Call, Middleware, Proceed, ToolCall
from covey.core.context import frame_of
from covey.core.errors import CoveyError, Rejected
from covey.core.events import StepChanged
from covey.core.outcome import Answer
from covey.core.record import StepRecord
from covey.core.values import plain

Permit = Callable[[ToolCall], Awaitable[None]]
"""Raises if the policy refuses a call, and sets the frame's `question` if it wants a person."""

# With `on_interrupt="retry"`, a tool that timed out is repeated this often.
REPEATS_AFTER_TIMEOUT = 1


def approval(permit: Permit) -> Middleware:
    """`permit` checks arguments that change after the policy's own link has seen them."""

    async def apply(call: Call, proceed: Proceed) -> Any:
        if not isinstance(call, ToolCall):
            return await proceed(call)
        frame = frame_of(call.ctx)
        step = frame.record
        timeouts = 0
        while True:
            answer = None
            if step.in_doubt and not frame.effect_returned:
                call = call.replace(arguments=plain(step.exact_input))
                await permit(call)
                answer = await _settle_doubt(call, timeouts)
                if answer and not answer.approved:
                    return answer.data
            elif question := frame.question or _standing_question(step):
                answer = await _ask(call, question)
            if answer and answer.arguments is not None:
                call = call.replace(arguments=plain(answer.arguments))
                await permit(call)
                frame.emit(StepChanged(input=answer.arguments))
            try:
                return await proceed(call)
            except CoveyError as error:
                if error.kind != "call_timeout" or not step.in_doubt:
                    raise
                timeouts += 1

    return apply


def _standing_question(step: StepRecord) -> str | None:
    """Once a person has been asked, their answer binds, even if today's policy would not ask."""
    if not (step.answers or step.asking):
        return None
    asked = [*(approval for approval, _ in step.answers), *filter(None, [step.asking])]
    questions = [approval.question for approval in asked if approval.kind == "tool"]
    refused = any(a.kind == "tool" and not answer.approved for a, answer in step.answers)
    unused = step.asking or refused or len(questions) > step.effects
    return questions[-1] if questions and unused else None


async def _ask(call: ToolCall, question: str) -> Answer:
    frame = frame_of(call.ctx)
    answer = await frame.run.questions.ask(
        frame,
        "tool",
        question,
        call.arguments,
        # An approval covers one execution, so each further one is a new question. So is one that
        # has come to need a person, or to carry another warning, since it was answered.
        occasion=[frame.record.effects, question] if frame.needs_person else frame.record.effects,
        tool=call.name,
        expires_in=call.tool.expires_in,
    )
    if not answer.approved:
        frame.refusal = Rejected(f"the call of {call.name} was {answer.verdict}")
        raise frame.refusal
    return answer


async def _settle_doubt(call: ToolCall, timeouts: int) -> Answer | None:
    """Return if the effect may be repeated, or if a person supplied its result as `data`."""
    frame = frame_of(call.ctx)
    cut = "timed out" if timeouts else "was interrupted"
    doubt = f"{call.name} {cut}, and its outcome is unknown"
    choice = call.tool.when_in_doubt
    if choice == "retry" and timeouts <= REPEATS_AFTER_TIMEOUT:
        return None
    verdict = ""
    if choice == "ask":
        answer = await frame.run.questions.ask(
            frame,
            "unknown_outcome",
            # Worded alike for a timeout and a crash: after a resume, it must be the same question.
            f"{call.name} was cut short and may or may not have taken effect. Run it again?",
            call.arguments,
            occasion=[frame.record.effects, frame.record.reopenings],
            tool=call.name,
            expires_in=call.tool.expires_in,
        )
        if answer.approved or answer.data is not None:
            return answer
        verdict = f" Running it again was {answer.verdict}"
    raise CoveyError(
        f"{doubt}: it may or may not have taken effect.{verdict}", kind="unknown_outcome"
    )
