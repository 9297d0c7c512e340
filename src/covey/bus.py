"""The types of messages: `Message` to subclass, and those that the supervisor's roles exchange."""

from covey.types.bus import Approve, Feedback, Message, Reject, Result, TaskAssign

__all__ = ["Approve", "Feedback", "Message", "Reject", "Result", "TaskAssign"]
