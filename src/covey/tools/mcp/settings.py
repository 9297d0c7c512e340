"""One entry of `mcp_servers`, and the variables in it."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from covey.types.limits import Seconds
from covey.types.schema import Options
from covey.types.values import as_text, map_text
from covey.types.variables import VARIABLE, expanded, unset

_EXPANDED = {"command", "args", "env", "cwd", "url", "headers", "oauth"}


def _scalar(value: object) -> object:
    """YAML reads `--port, 8080` and `DEBUG: true` as a number and a boolean."""
    return as_text(value) if isinstance(value, bool | int | float) else value


Text = Annotated[str, BeforeValidator(_scalar)]


def _words(value: object) -> object:
    return value.split() if isinstance(value, str) else value


class OAuthSettings(Options):
    """How to get a token. A server that lets clients register themselves needs none of this."""

    model_config = ConfigDict(hide_input_in_errors=True)

    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    """`authorization_code` needs `covey mcp login`. `client_credentials` needs no person."""
    issuer: str | None = None
    """The authorization server, which alone is sent the client's credentials."""
    client_id: Text | None = None
    """The id of the client that you registered."""
    client_secret: Text | None = Field(default=None, repr=False)
    """The secret of that client. It needs `issuer`."""
    private_key: str | None = Field(default=None, repr=False)
    """A PEM key that signs the client's assertions, in place of a secret."""
    algorithm: str = "RS256"
    """The algorithm that `private_key` signs with."""
    scopes: Annotated[list[str], BeforeValidator(_words)] | None = None
    """The scopes to ask for, instead of those that the server suggests."""
    redirect_uri: str | None = None
    """The loopback address that the client was registered with, with its port."""
    client_metadata_url: str | None = None
    """The https address of your Client ID Metadata Document."""

    @property
    def needs_person(self) -> bool:
        return self.grant == "authorization_code"

    @model_validator(mode="after")
    def _whole_client(self) -> Self:
        if self.client_secret and self.private_key:
            raise ValueError("give either client_secret or private_key")
        has_credentials = self.client_secret or self.private_key
        if has_credentials and not self.client_id:
            raise ValueError("give the client_id that these credentials belong to")
        if not (self.needs_person or has_credentials):
            raise ValueError("client_credentials needs a client_secret or a private_key")
        return self


class McpServerSettings(Options):
    """A server to start (`command`) or to reach (`url`)."""

    model_config = ConfigDict(hide_input_in_errors=True)

    command: str | None = None
    """The program to start. `python` is the interpreter that runs covey."""
    args: list[Text] = Field(default_factory=list, repr=False)
    env: dict[str, Text] = Field(default_factory=dict, repr=False)
    cwd: str | None = None
    """The program's working directory, relative to the project's folder, which is the default."""
    url: str | None = Field(default=None, repr=False)
    headers: dict[str, Text] = Field(default_factory=dict, repr=False)
    oauth: OAuthSettings | None = None
    """How to log in, if the defaults do not work."""
    type: Literal["stdio", "http", "streamable-http", "sse"] | None = None
    description: str = ""
    """A note for people who read the settings."""
    timeout: Seconds | None = None
    """Seconds for one tool call. Replaces `limits.call_timeout`."""
    trusted: bool = False
    """Set this if no outsider can write what this server's tools return."""
    raw_results: bool = False
    """Code and workflows get a tool's whole result, with its `content` and `structuredContent`."""

    @property
    def may_use_oauth(self) -> bool:
        """OAuth would replace the Authorization header, which a URL's password sets too."""
        has_header = "authorization" in map(str.lower, self.headers)
        return bool(self.url) and not (has_header or re.match(r"[^/]*//[^/?#]*@", self.url or ""))

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either command, to start a server, or url, to reach one")
        given, other = ("command", "url") if self.command else ("url", "command")
        if self.type and (self.type == "stdio") != bool(self.command):
            raise ValueError(f"type {self.type} goes with {other}, not with {given}")
        for key in ("headers", "oauth") if self.command else ("args", "env", "cwd"):
            if getattr(self, key):
                raise ValueError(f"{key} goes with {other}, not with {given}")
        if self.oauth and not self.may_use_oauth:
            raise ValueError("oauth goes with neither an Authorization header nor a url's password")
        return self

    def variables(self) -> Iterator[re.Match[str]]:
        texts = [self.command, self.cwd, self.url, *self.args]
        texts += [self.oauth.model_dump_json()] if self.oauth else []
        for text in (*texts, *self.env.values(), *self.headers.values()):
            yield from VARIABLE.finditer(text or "")

    def unset(self, env: Mapping[str, str]) -> list[str]:
        return unset(self.variables(), env)

    def expanded(self, env: Mapping[str, str]) -> Self:
        """A copy with its variables filled in. One that is `unset` becomes empty."""
        written = self.model_dump(include=_EXPANDED)
        filled = map_text(written, lambda text: expanded(text, env))
        oauth = self.oauth and self.oauth.model_copy(update=filled["oauth"])
        return self.model_copy(update=filled | {"oauth": oauth})
