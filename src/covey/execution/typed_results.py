"""Turns a recorded result, which is JSON, into the type that its agent declares."""

from dataclasses import replace

from covey.execution.calls import AgentCall
from covey.execution.protocols import Agent, traits_of
from covey.types.errors import Failure
from covey.types.outcome import Outcome
from covey.types.values import Json, displayed, plain


def with_type(outcome: Outcome, agent: Agent) -> Outcome:
    """`outcome` with its result as the type that the agent declares."""
    typed = traits_of(agent).typed
    if typed is None or outcome.status != "completed":
        return outcome
    return replace(outcome, result=typed(outcome.result))


def validation_failure(call: AgentCall, result: Json) -> Failure | None:
    """Convert the result to the agent's output type, and apply the calling workflow's validator."""
    if call.validator is None:
        return None
    typed = traits_of(call.target).typed
    return call.validator(plain(typed(result) if typed else result))


def with_validated_json(outcome: Outcome, agent: Agent | None) -> Outcome:
    """`outcome` with the JSON of its typed result, which is what conditions and scripts read.

    The recorded JSON differs from it for a class whose own JSON does not validate back.
    """
    if agent is None or traits_of(agent).typed is None:
        return outcome
    try:
        return replace(outcome, result=displayed(with_type(outcome, agent).result))
    except ValueError:  # The class has changed since the result was recorded.
        return outcome
