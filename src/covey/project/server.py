"""`server`: who may use `covey serve`, and how much."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from covey.models.settings import BaseUrl
from covey.types.limits import Count
from covey.types.schema import Options
from covey.workflows.step import one_or_more

Role: TypeAlias = Literal["view", "run", "approve"]
TokenName = Annotated[str, Field(pattern=r"^\w[\w.@-]{0,99}$")]


class TokenSettings(Options):
    role: Annotated[
        list[Role], BeforeValidator(one_or_more, json_schema_input_type=Role | list[Role])
    ] = Field(min_length=1)
    """Every role can view. Neither `run` nor `approve` includes the other."""
    token_env: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
    """The name of the environment variable that holds the token."""


class ServerSettings(Options):
    tokens: dict[TokenName, TokenSettings] = Field(default_factory=dict)
    """Access tokens, by the name that the audit trail shows."""
    hosts: list[str] = Field(default_factory=list)
    """The server's host names or globs, besides localhost and IP addresses."""
    url: BaseUrl = "http://127.0.0.1:7420"
    """The address at which people reach the page, for the links in notifications."""
    max_runs: Count = 1000
    """The most runs in progress at once. A request for another run gets HTTP 429."""
    max_streams: Count = 1000
    """The most event streams open at once."""
