"""The names under which a conversation's messages and handoffs are recorded."""

from typing import Final

RESERVED_PREFIX: Final = "covey:"
ANSWER: Final = "covey:answer"
"""The name of the signal that answers a question. Its data is the user's message, as a task."""
STEER: Final = "covey:steer"
"""The name of the signal that steers a run. Its data is the text."""
TRIGGER: Final = "trigger "
"""Followed by its name, this is who starts a trigger's run or sends its signal."""
STEERING_NOTE: Final = "steered-"
"""The prefix of a model agent's notes of the messages that it added before a model call."""
SUCCESSOR_NOTE: Final = "passed-on"
"""An agent's note of the agent that answered in its place, because of an earlier handoff."""
HANDOFFS_NOTE: Final = "handoffs"
"""A run's note of whom each agent had handed the conversation to when the turn began."""
SCREENED_NOTE = "screened-"
"""The prefix of the note with an answer's text as the hooks left it, if they changed the text."""
