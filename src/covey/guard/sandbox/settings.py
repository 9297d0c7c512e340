"""`policy.sandbox`, and the protections that a backend may lack."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from covey.types.limits import MB, Count
from covey.types.schema import Options

BackendName: TypeAlias = Literal["bubblewrap", "landlock", "seatbelt", "none"]
Gap: TypeAlias = Literal["outside", "protected", "metadata", "network", "processes"]

GAPS: dict[Gap, str] = {
    "outside": "files outside the workspace can be read and changed",
    "protected": "credentials, the journal and protected files in the workspace are open",
    "metadata": "the names, modes and times of files outside the workspace are open",
    "network": "the network can be reached",
    "processes": "a process can outlive the command, or signal others",
}


class SandboxSettings(Options):
    backend: Literal["auto"] | BackendName = "auto"
    """Which sandbox confines the commands."""
    network: Annotated[bool, Field(strict=True)] = False
    """Opens the whole network to commands, including this machine's services."""
    read: list[Annotated[str, Field(min_length=1)]] = []  # noqa: RUF012
    """Further folders that commands may read, such as a toolchain in `~/.cargo`."""
    env: list[Annotated[str, Field(pattern=r"^\w+$")]] = []  # noqa: RUF012
    """Further environment variables that commands get."""
    memory_mb: Annotated[int, Field(ge=32, strict=True)] = 2048
    """The most memory for a command, together with all that the command starts."""
    processes: Count = 512
    """The most processes for a command, together with all that the command starts."""
    output_bytes: Count = MB
    """The bytes kept of each stream: half from its start and half from its end."""
    accept: list[Gap] = []  # noqa: RUF012
    """Protections that may be missing without a person being asked."""
