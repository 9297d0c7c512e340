"""The summary of a step's effect, as events store it."""

from dataclasses import dataclass
from typing import Literal

from covey.types.secrets import Secrets
from covey.types.values import Json, as_text, clip, digest


@dataclass(frozen=True, slots=True)
class TaskDigest:
    """Tells one agent's task from another's without keeping the task."""

    prompt: str
    input: str | None

    @classmethod
    def of(cls, task: Json) -> "TaskDigest":
        input = task.get("input")
        return cls(digest(task.get("prompt")), None if input is None else digest(input))


@dataclass(slots=True)
class Effect:
    """One step's effect. This summary is kept after the step's state has been dropped."""

    step: str
    name: str
    digest: str
    """The digest of the arguments that the effect ran with."""
    task: TaskDigest | None
    """The task of the agent that made the call."""
    on_interrupt: str
    function: str
    arguments: Json
    """Kept only while the outcome is unknown."""
    state: Literal["unknown", "done", "not_done"] = "unknown"
    late: bool = False
    """The effect finished after a timeout or a cancellation, so its caller never saw the result."""
    acknowledged: bool = False
    """A person has let a later effect run in spite of this effect."""
    superseded: bool = False
    """A person has let an equal effect run, which later calls are compared with instead."""

    @property
    def may_have_happened(self) -> bool:
        return self.state != "not_done"

    def show(self, secrets: Secrets) -> str:
        if self.arguments is None:
            return self.name
        return f"{self.name}({clip(as_text(secrets.mask(self.arguments)), 200)})"
