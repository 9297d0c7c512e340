"""Another framework's tool calls: those that wait for a person, and those that cannot be seen."""

from collections.abc import Mapping

from covey.adapters.base import Question
from covey.types.outcome import Answer
from covey.types.values import Json, as_text

# Under these names, clients and requests list tools for the provider to run.
_HOSTED = ("tools", "built_in_tools", "mcp_servers")


def has_hosted_tools(client: object) -> bool:
    """Whether a model client's own settings name tools, whose calls no framework sees begin."""
    settings = client if isinstance(client, Mapping) else getattr(client, "__dict__", {})
    return any(
        bool(value) if key in _HOSTED else isinstance(value, dict) and has_hosted_tools(value)
        for key, value in settings.items()
    )


def question_about(tool: str, arguments: Json, reason: str = "") -> Question:
    return Question(f"Allow {tool}? {reason}".strip(), arguments, tool)


def refusal(answer: Answer) -> str:
    """For the model, in place of the call's result."""
    return f"The call was not made. It was {answer.verdict}"


def call_again(answer: Answer) -> str:
    """For the model, if the person's corrected arguments cannot be put into its call."""
    return f"The call was not made. Make it again with these arguments: {as_text(answer.arguments)}"
