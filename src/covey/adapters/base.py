"""What an adapter has to do, and what it may."""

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
    """The attached files that `run` passes on. Any other fails the call before it starts."""

    @abstractmethod
    async def run(self, target: Any, job: "Job") -> object:
        """Return a value that has a JSON form, or a `Pause`.

        `target` is an object that `recognises` accepted, or else a name that was routed here.
        Calls may overlap, and none may see anything of another.
        """

    def recognises(self, target: object) -> bool:
        return False

    def agents(self) -> Mapping[str, str]:
        """The names that it is known to run, with their descriptions. This must be quick."""
        return {}

    async def setup(self) -> None:  # noqa: B027
        """Called before the first `run` on each event loop."""

    async def shutdown(self) -> None:  # noqa: B027
        """Called on that loop when the runtime closes."""

    async def check(self, target: Any) -> None:  # noqa: B027
        """Raise if `target`, or with None the adapter itself, could not be used now.

        It must cost nothing and change nothing.
        """


class BuiltIn(Adapter):
    """One of covey's own, which may use the runtime's folder, variables and secrets."""

    gets_true_values = False
    """It runs a plain program and no model, so the secrets in its task are not masked."""

    def __init__(self, folder: Path, env: Mapping[str, str], secrets: Secrets) -> None:
        self.folder = folder
        self.env = env
        """With the project's `.env`."""
        self.secrets = secrets


@dataclass(frozen=True, slots=True)
class Question:
    """With `tool`, `data` holds the arguments of a call, which the answer may correct."""

    text: str
    data: Json = None
    tool: str | None = None
    needs_person: bool = False
    """`--yes` does not answer it."""


@dataclass(frozen=True, slots=True)
class Pause:
    """The framework waits for a person.

    Once all `questions` are answered, perhaps days later in another process, `run` is called again
    with `job.state` and with `job.answers` under the same keys.
    """

    state: Json
    questions: Mapping[str, Question]
