"""Asks for an approval before a tool runs, and when a tool's outcome is unknown."""

from collections.abc import Awaitable, Callable
from typing import Any

from covey.execution.calls import Call, Middleware, Proceed, ToolCall
from covey.execution.context import frame_of
from covey.execution.decisions import Ask
from covey.execution.middleware.intent import await_late_result
from covey.execution.middleware.unknown_outcome import confirm_repeat, needs_settling, settle
from covey.execution.step_state import StepState
from covey.types.errors import CoveyError, Rejected
from covey.types.events import Noted, StepChanged
from covey.types.outcome import Answer, Approval
from covey.types.secrets import holds_mask
from covey.types.values import as_text, plain

Permit = Callable[[ToolCall], Awaitable[ToolCall]]
"""Returns the call with the policy's `decision`, or raises if the policy denies the call."""
_CORRECTION = "correction"


def approval(permit: Permit, veto: Callable[[Call], Awaitable[None]]) -> Middleware:
    """`permit` checks arguments that change after the policy middleware has seen them.

    `veto` does the same for users' hooks, when a person corrects a call.
    """

    async def apply(call: Call, proceed: Proceed) -> Any:
        assert isinstance(call, ToolCall)
        frame = frame_of(call.ctx)
        step = frame.state
        failures: list[CoveyError] = []
        while True:
            in_doubt = frame.in_doubt
            if in_doubt and (failure := await await_late_result(frame.run, step)):
                raise CoveyError(failure.message, kind=failure.kind)
            if step.late_result:
                return plain(step.late_result[0])
            if in_doubt:
                call = await permit(call.replace(arguments=plain(step.exact_input)))
                answer = await settle(call, failures)
            else:
                answer = await _ask_before_call(call)
            if answer and not answer.approved:
                return answer.data
            if answer and answer.arguments is not None:
                call = _corrected(call, answer)
                await veto(call)
                call = await permit(call)
                frame.emit(StepChanged(input=plain(call.arguments)))
                correction = {"arguments": call.arguments, "note": answer.note}
                if correction != (step.notes or {}).get(_CORRECTION):
                    frame.emit(Noted(name=_CORRECTION, data=plain(correction)))
            try:
                return await proceed(call)
            except CoveyError as error:
                if not (step.in_doubt and needs_settling(error)):
                    raise
                failures.append(error)

    return apply


async def _ask_before_call(call: ToolCall) -> Answer | None:
    """Ask every question that is due before a call that has no unknown outcome."""
    frame, answer = frame_of(call.ctx), None
    ask = call.decision if isinstance(call.decision, Ask) else None
    needs_person = ask is not None and ask.needs_person
    if call.target.has_effects and call.kind != "state":
        answer = await confirm_repeat(call)
        # A person has just answered about this call. Ask again only to show a warning.
        if answer and not (answer.approved and needs_person):
            return answer
    earlier = _earlier_question(frame.state)
    if earlier and not needs_person and (earlier.needs_person or not ask):
        return await _ask(call, earlier.question, needs_person=earlier.needs_person)
    return await _ask(call, ask.question, needs_person=needs_person) if ask else answer


def _corrected(call: ToolCall, answer: Answer) -> ToolCall:
    """The person saw secrets masked. An argument that they left as it was keeps its true value."""
    mask, given = frame_of(call.ctx).run.services.secrets.mask, call.arguments
    arguments = {
        name: given[name] if name in given and holds_mask(new) and mask(given[name]) == new else new
        for name, new in plain(answer.arguments).items()
    }
    return call.replace(arguments=arguments)


def correction_notice(step: StepState) -> str:
    """What a model reads before the result of a call that a person corrected. Otherwise empty."""
    if (correction := (step.notes or {}).get(_CORRECTION)) is None:
        return ""
    note = f" Their note: {correction['note']}" if correction["note"] else ""
    arguments = as_text(correction["arguments"])
    return f"[A person corrected this call. Its arguments were: {arguments}.{note}]\n"


def _earlier_question(step: StepState) -> Approval | None:
    """The question to repeat, if any. An approval stays required even if the policy has changed."""
    if not (step.answers or step.asking):
        return None
    asked = [*(approval for approval, _ in step.answers), *filter(None, [step.asking])]
    questions = [approval for approval in asked if approval.kind == "tool"]
    refused = any(a.kind == "tool" and not answer.approved for a, answer in step.answers)
    unused = step.asking or refused or len(questions) > step.effects
    return questions[-1] if questions and unused else None


async def _ask(call: ToolCall, question: str, *, needs_person: bool) -> Answer:
    frame = frame_of(call.ctx)
    answer = await frame.run.waits.ask(
        frame,
        "tool",
        question,
        call.arguments,
        # An approval covers one execution of the tool, so each further one needs a new question. So
        # does a call that has come to need a person, or has another warning, since the answer.
        occasion=[frame.state.effects, question] if needs_person else frame.state.effects,
        tool=call.name,
        expires_in=call.target.expires_in,
        needs_person=needs_person,
        risk=call.decision.risk,
    )
    if not answer.approved:
        frame.refusal = Rejected(f"the call of {call.name} was {answer.verdict}")
        raise frame.refusal
    return answer
