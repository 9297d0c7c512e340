"""The adapter interface, and the values with which an adapter pauses for a person."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.adapters.task_parts import FileKind
from covey.types.secrets import Secrets
from covey.types.values import Json

if TYPE_CHECKING:
    from covey.adapters.job import Job


class Adapter(ABC):
    """Runs the agents of one framework. Only `run` is required."""

    file_kinds: tuple[FileKind, ...] = ("text",)
    """The kinds of attached file that `run` accepts. Others fail the call before it starts."""

    @abstractmethod
    async def run(self, target: Any, job: "Job") -> object:
        """Return a value that has a JSON form, or a `Pause`.

        `target` is an object that `recognises` accepted, or else a name that was routed here.
        Calls may run concurrently, and must not share any state.
        """

    def recognises(self, target: object) -> bool:
        """Whether `target` is an agent of this adapter's framework."""
        return False

    def agents(self) -> Mapping[str, str]:
        """The names and descriptions of the agents that this adapter knows. Must be quick."""
        return {}

    async def setup(self) -> None:  # noqa: B027
        """Called before the first `run` on each event loop."""

    async def shutdown(self) -> None:  # noqa: B027
        """Called on each event loop that ran `setup`, when the runtime closes."""

    async def check(self, target: Any) -> None:  # noqa: B027
        """Raise if `target` cannot be used now. If `target` is None, check the adapter itself.

        The check must cost nothing and change nothing.
        """


class BuiltIn(Adapter):
    """An adapter that ships with covey. It gets the runtime's folder, variables and secrets."""

    gets_unmasked_task = False
    """True if the adapter runs a plain program, not a model, so secrets need no masking."""

    def __init__(self, folder: Path, env: Mapping[str, str], secrets: Secrets) -> None:
        self.folder = folder
        self.env = env
        """The environment variables, including those in the project's `.env`."""
        self.secrets = secrets


@dataclass(frozen=True, slots=True)
class Question:
    """A question for a person. If `tool` is set, `data` holds arguments that may be corrected."""

    text: str
    data: Json = None
    tool: str | None = None
    needs_person: bool = False
    """If true, `--yes` does not answer this question."""


@dataclass(frozen=True, slots=True)
class Pause:
    """Returned by `Adapter.run` when the framework waits for a person.

    Once all `questions` are answered, perhaps days later in another process, `run` is called again
    with `job.state` and with `job.answers` under the same keys.
    """

    state: Json
    questions: Mapping[str, Question]
