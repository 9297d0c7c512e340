"""Helpers for another framework's tool calls: approvals, and tools that the provider runs."""

from collections.abc import Mapping

from covey.adapters.base import Question
from covey.types.outcome import Answer
from covey.types.values import Json, as_text

# Under these names, clients and requests list tools for the provider to run.
_HOSTED = ("tools", "built_in_tools", "mcp_servers")


def has_hosted_tools(client: object) -> bool:
    """Whether a client's settings list hosted tools, which start without the framework knowing."""
    settings = client if isinstance(client, Mapping) else getattr(client, "__dict__", {})
    return any(
        bool(value) if key in _HOSTED else isinstance(value, dict) and has_hosted_tools(value)
        for key, value in settings.items()
    )


def question_about(tool: str, arguments: Json, reason: str = "") -> Question:
    return Question(f"Allow {tool}? {reason}".strip(), arguments, tool)


def rejection_text(answer: Answer) -> str:
    """The text that the model gets as the result of a rejected call."""
    return f"The call was not made. It was {answer.verdict}"


def correction_text(answer: Answer) -> str:
    """The text that the model gets when a person's corrected arguments cannot be applied."""
    return f"The call was not made. Make it again with these arguments: {as_text(answer.arguments)}"
