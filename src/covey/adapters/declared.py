"""Agents that are declared in settings. Imported at every start, so it imports no client."""

import re
from collections.abc import Callable, Iterator, Mapping
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from covey.adapters.foreign import ForeignAgent
from covey.adapters.protocols.payload import template_mistakes
from covey.execution.tool import OnInterrupt
from covey.tools.mcp.credentials import secrets_in
from covey.tools.mcp.settings import McpServerSettings, Text
from covey.types.errors import ConfigError
from covey.types.limits import MB, Budget, Limits, Seconds
from covey.types.schema import Options, invalid, schema_problem
from covey.types.secrets import Secrets
from covey.types.values import plain, texts_in
from covey.types.variables import VARIABLE, expanded, unset

KINDS = ("http", "a2a", "mcp", "command")
_URL = re.compile(r"https?://[^\s/]", re.IGNORECASE)


def _url(url: str) -> str:
    if not (_URL.match(url) or VARIABLE.match(url)):
        raise ValueError("should start with http:// or https://")
    return url


def _template(setting: Any) -> Any:
    if callable(setting):
        return setting
    try:
        template = plain(setting)
    except TypeError:
        raise ValueError("should be JSON, or a function of the task") from None
    if found := list(template_mistakes(template)):
        raise invalid(found)
    return template


def _path(setting: Any) -> Any:
    if not (setting is None or isinstance(setting, str) or callable(setting)):
        raise ValueError("should be a path such as choices.0.text, or a function")
    return setting


Template = Annotated[Any, AfterValidator(_template)]
Bytes = Annotated[int, Field(gt=0, strict=True)]


class Target(Options):
    model_config = ConfigDict(hide_input_in_errors=True)

    EXPANDED: ClassVar[tuple[str, ...]] = ()
    """The fields in which `${VAR}` is filled in."""

    def variables(self) -> list[re.Match[str]]:
        texts = texts_in([getattr(self, key) for key in self.EXPANDED])
        return [found for text in texts for found in VARIABLE.finditer(text)]

    def require_variables(self, env: Mapping[str, str]) -> None:
        if missing := unset(self.variables(), env):
            raise ConfigError(
                f"this agent needs {' and '.join(missing)}, which is not set. "
                "Set it in the environment or in the project's .env file."
            )

    def register_secrets(self, env: Mapping[str, str], secrets: Secrets) -> None:
        for secret in self._secrets(env):
            secrets.add(secret)

    def _secrets(self, env: Mapping[str, str]) -> Iterator[str]:
        yield from ()


class Remote(Target):
    EXPANDED: ClassVar[tuple[str, ...]] = ("url", "headers")

    url: Annotated[str, AfterValidator(_url)] = Field(repr=False)
    """The endpoint's address. It may hold `${VAR}`."""
    headers: dict[str, Text] = Field(default_factory=dict, repr=False)
    """Sent with every request. The values are treated as secrets."""
    timeout: Seconds | None = None
    """Seconds for one whole call."""

    def _secrets(self, env: Mapping[str, str]) -> Iterator[str]:
        yield from secrets_in(McpServerSettings(url=self.url, headers=self.headers), env)
        yield from (env.get(each["name"], "") for each in self.variables())

    def address(self, env: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        """The expanded URL and headers, validated here since a client's errors would quote them."""
        self.require_variables(env)
        url = expanded(self.url, env)
        headers = {name: expanded(value, env).strip() for name, value in self.headers.items()}
        if not _URL.match(url):
            raise ConfigError("this agent's url is not valid. Write it as https://host/path")
        for name, value in headers.items():
            if not re.fullmatch(r"[\t -~]*", name + value):
                raise ConfigError(f"the header {name} has a line break or a non-ASCII character")
        return url, headers


class HttpAgent(Remote):
    """An HTTP endpoint, which answers at once or with server-sent events."""

    EXPANDED: ClassVar[tuple[str, ...]] = ("url", "headers", "request")

    method: Literal["POST", "PUT", "PATCH", "DELETE", "GET"] = "POST"
    """The HTTP method. A `GET` has no body, so it takes no task."""
    request: Template = Field(default=None, repr=False)
    """The JSON body, with placeholders such as "{prompt}". Default: the whole task."""
    response: Annotated[Any, AfterValidator(_path), WithJsonSchema({"type": "string"})] = None
    """Where the answer, or each event, holds the result, such as choices.0.text."""
    max_bytes: Bytes = 10 * MB
    """The maximum size of the response."""

    @model_validator(mode="after")
    def _check_body(self) -> Self:
        if self.method == "GET" and self.request is not None:
            raise invalid([(("request",), "a GET has no body. Use POST, or leave this out.")])
        return self


class A2AAgent(Remote):
    """An A2A agent, by the URL of its card or the address that the card is under."""


class McpAgent(Target):
    """One tool of a server in `mcp_servers`, or a function that answers as such a tool does."""

    tool: str | None = None
    """The tool's name, as `server.tool`."""
    handler: SkipJsonSchema[Callable[..., Any] | None] = None
    """A function, sync or async, to call instead of a server's tool."""
    arguments: Template = Field(default=None, repr=False)
    """A template with placeholders such as "{prompt}". Default: the input, then the prompt."""

    @field_validator("tool")
    @classmethod
    def _check_tool_name(cls, tool: str | None) -> str | None:
        if tool is not None and not re.fullmatch(r"[^*]+\.[^*]+", tool):
            raise ValueError("should be one tool, written as server.tool")
        return tool

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if (self.tool is None) == (self.handler is None):
            raise ValueError("give tool, as server.tool, or in Python a handler, but not both")
        return self


class CommandAgent(Target):
    """A program. It runs with the project's rights, outside the sandbox."""

    EXPANDED: ClassVar[tuple[str, ...]] = ("args", "env", "cwd")

    args: list[Text] = Field(min_length=1, repr=False)
    """The program and its arguments. `python` is the interpreter that runs covey."""
    send: Literal["text", "json", "argument"] = "text"
    """How the task arrives: on stdin as text or JSON, or as a last argument."""
    receive: Literal["text", "json"] = "text"
    """How stdout is read."""
    env: dict[str, Text] = Field(default_factory=dict, repr=False)
    """Environment variables, added to those of covey's process."""
    cwd: str | None = None
    """The working directory, relative to the project's folder, which is the default."""
    timeout: Seconds | None = None
    """Seconds for one whole call."""
    max_bytes: Bytes = 10 * MB
    """The maximum size of stdout."""

    @field_validator("args", mode="before")
    @classmethod
    def _check_args(cls, args: Any) -> Any:
        if isinstance(args, str):
            raise ValueError("should be a list of words, such as [python, a.py]. No shell is used.")
        return args

    def _secrets(self, env: Mapping[str, str]) -> Iterator[str]:
        yield from secrets_in(McpServerSettings(command="-", args=self.args, env=self.env), env)


def _shorthand_for(key: str, *types: type) -> Callable[[Any], Any]:
    return lambda setting: {key: setting} if isinstance(setting, types) else setting


def _import_class(reference: str) -> Any:
    try:
        return resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"output: cannot import {reference}: {error}") from None


class Declaration(Options):
    """One entry of `agents`: an HTTP, A2A, MCP or command agent."""

    model_config = ConfigDict(hide_input_in_errors=True)

    http: Annotated[
        HttpAgent | None,
        BeforeValidator(_shorthand_for("url", str), json_schema_input_type=str | HttpAgent),
    ] = None
    """An HTTP endpoint, or just its URL."""
    a2a: Annotated[
        A2AAgent | None,
        BeforeValidator(_shorthand_for("url", str), json_schema_input_type=str | A2AAgent),
    ] = None
    """An A2A agent, or just its URL."""
    mcp: Annotated[
        McpAgent | None,
        BeforeValidator(_shorthand_for("tool", str), json_schema_input_type=str | McpAgent),
    ] = None
    """A tool of an MCP server, or just its name."""
    command: Annotated[
        CommandAgent | None,
        BeforeValidator(
            _shorthand_for("args", str, list, tuple),
            json_schema_input_type=list[str | float | bool] | CommandAgent,
        ),
    ] = None
    """A program, or just its list of words."""
    description: str | None = None
    output: Any = None
    on_interrupt: OnInterrupt | None = None
    """What to do after a call whose outcome is unknown."""
    limits: Limits | None = None
    budget: Budget | None = None

    @field_validator("output")
    @classmethod
    def _check_output(cls, output: Any) -> Any:
        if isinstance(output, str) and not re.fullmatch(r"[\w.]+:[\w.]+", output):
            raise ValueError("should be a JSON Schema, or a class written as module:Class")
        if isinstance(output, dict) and (problem := schema_problem(output)):
            raise ValueError(problem)
        return output

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            raise ValueError("give exactly one of http, a2a, mcp and command")
        return self

    def agent(self, name: str, find_class: Callable[[str], Any] = _import_class) -> ForeignAgent:
        options = {key: value for key, value in self.given().items() if value is not None}
        (target,) = (options.pop(kind) for kind in KINDS if kind in options)
        if isinstance(self.output, str):
            options["output"] = find_class(self.output)
        return ForeignAgent(target, name=name, **options)


def target_of(agent: object) -> Target | None:
    target = agent.target if isinstance(agent, ForeignAgent) else None
    return target if isinstance(target, Target) else None


def remote_tool(agent: object) -> str | None:
    """The name of the MCP server's tool that `agent` calls, or None for any other agent."""
    if not (isinstance(agent, ForeignAgent) and agent.adapter == "mcp"):
        return None
    tool = agent.target.tool if isinstance(agent.target, McpAgent) else agent.target
    return tool if isinstance(tool, str) else None
