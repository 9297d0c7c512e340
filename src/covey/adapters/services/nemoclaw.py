"""An agent in an OpenShell sandbox, such as the OpenClaw that NemoClaw sets up."""

import math
import uuid
from typing import Annotated

from pydantic import Field

from covey.adapters.base import BuiltIn
from covey.adapters.declared import CommandAgent
from covey.adapters.job import Job
from covey.adapters.protocols.command import CommandAdapter
from covey.types.errors import ConfigError
from covey.types.limits import Seconds
from covey.types.schema import Options
from covey.types.values import Json

Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]

# The task comes on stdin, since `openshell` refuses line breaks in arguments. The shell inside
# reads only this fixed text, and is a login shell for the sandbox's proxy settings.
_OPENCLAW = 'exec openclaw agent --agent "$1" --session-id "$2" "--message=$(cat)"'
# Extra time for `openshell` to stop the command, which it cannot do once covey has killed it.
GRACE_SECONDS = 15


class NemoClawAgent(Options):
    """An OpenClaw agent in a running NemoClaw sandbox."""

    sandbox: Name
    """The name of a running sandbox."""
    agent: Name = "main"
    """Which of OpenClaw's agents answers."""
    args: Annotated[list[str], Field(min_length=1)] | None = None
    """A program to run instead of OpenClaw. The program gets the task on stdin."""
    gateway: Name | None = None
    timeout: Seconds = 600


class NemoClawAdapter(BuiltIn):
    async def run(self, target: NemoClawAgent, job: Job) -> Json:
        job.may_have_effects = False
        session = f"covey-{uuid.uuid4().hex}"
        inside = target.args or ["sh", "-lc", _OPENCLAW, "sh", target.agent, session]
        seconds = str(math.ceil(target.timeout))
        options = ["--name", target.sandbox, "--no-tty", "--timeout", seconds]
        commands, command = self._openshell(target, "exec", *options, "--", *inside)
        return await commands.run(command, job)

    async def check(self, target: NemoClawAgent | None) -> None:
        if target is not None:
            commands, command = self._openshell(target, "get", target.sandbox)
            await commands.output(command, commands.words(command), b"", "openshell")

    def _openshell(
        self, target: NemoClawAgent, verb: str, *rest: str
    ) -> tuple[CommandAdapter, CommandAgent]:
        commands = CommandAdapter(self.folder, self.env, self.secrets)
        try:
            commands.words(CommandAgent(args=["openshell"]))
        except ConfigError:
            raise ConfigError(
                "a NemoClaw agent needs the openshell command on PATH. Install NVIDIA's NemoClaw, "
                "or OpenShell by itself."
            ) from None
        gateway = ["--gateway", target.gateway] if target.gateway else []
        args = ["openshell", "sandbox", verb, *gateway, *rest]
        return commands, CommandAgent(args=args, timeout=target.timeout + GRACE_SECONDS)
