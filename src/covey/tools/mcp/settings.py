"""One entry of `mcp_servers`, and the variables in it."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from covey.types.limits import Seconds
from covey.types.schema import Options
from covey.types.values import as_text, map_text
from covey.types.variables import VARIABLE, expanded, unset

_EXPANDED = {"command", "args", "env", "cwd", "url", "headers"}


def _scalar(value: object) -> object:
    """YAML reads `--port, 8080` and `DEBUG: true` as a number and a boolean."""
    return as_text(value) if isinstance(value, bool | int | float) else value


Text = Annotated[str, BeforeValidator(_scalar)]


class McpServerSettings(Options):
    """A server to start (`command`) or to reach (`url`)."""

    model_config = ConfigDict(hide_input_in_errors=True)

    command: str | None = None
    """`python` is the interpreter that runs covey."""
    args: list[Text] = Field(default_factory=list, repr=False)
    env: dict[str, Text] = Field(default_factory=dict, repr=False)
    cwd: str | None = None
    """Relative to the project's folder, which is the default."""
    url: str | None = Field(default=None, repr=False)
    headers: dict[str, Text] = Field(default_factory=dict, repr=False)
    type: Literal["stdio", "http", "streamable-http", "sse"] | None = None
    description: str = ""
    timeout: Seconds | None = None
    """For one call of a tool, in place of `limits.call_timeout`."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either command, to start a server, or url, to reach one")
        given, other = ("command", "url") if self.command else ("url", "command")
        if self.type and (self.type == "stdio") != bool(self.command):
            raise ValueError(f"type {self.type} goes with {other}, not with {given}")
        for key in ("headers",) if self.command else ("args", "env", "cwd"):
            if getattr(self, key):
                raise ValueError(f"{key} goes with {other}, not with {given}")
        return self

    def variables(self) -> Iterator[re.Match[str]]:
        texts = [self.command, self.cwd, self.url, *self.args]
        for text in (*texts, *self.env.values(), *self.headers.values()):
            yield from VARIABLE.finditer(text or "")

    def unset(self, env: Mapping[str, str]) -> list[str]:
        return unset(self.variables(), env)

    def expanded(self, env: Mapping[str, str]) -> Self:
        """A copy with its variables filled in. One that is `unset` becomes empty."""
        written = self.model_dump(include=_EXPANDED)
        return self.model_copy(update=map_text(written, lambda text: expanded(text, env)))
