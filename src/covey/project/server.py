"""`server`: who may use `covey serve`, and how much."""

import re
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from covey.models.settings import BaseUrl
from covey.types.limits import Count
from covey.types.schema import Options, one_or_more

Role: TypeAlias = Literal["view", "run", "approve"]
TokenName = Annotated[str, Field(pattern=r"^\w[\w.@-]*$", max_length=100)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
_ORIGIN = r"^[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+$"


def _origin(text: str) -> str:
    if not re.fullmatch(_ORIGIN, text):
        raise ValueError(
            "should be one site, such as https://shop.example.com or http://localhost:3000, "
            "in lower case, with no wildcard, no path and no slash at the end"
        )
    return text


Origin = Annotated[str, Field(json_schema_extra={"pattern": _ORIGIN}), AfterValidator(_origin)]


class TokenSettings(Options):
    role: Annotated[
        list[Role], BeforeValidator(one_or_more, json_schema_input_type=Role | list[Role])
    ] = Field(min_length=1)
    """Every role can view. Neither `run` nor `approve` includes the other."""
    token_env: Variable
    """The name of the environment variable that holds the token."""


class JwtSettings(Options):
    secret_env: Variable | None = None
    """The name of the environment variable that holds the secret, for tokens signed with HS256."""
    jwks_url: BaseUrl | None = None
    """The address of the issuer's public keys."""
    audience: str = Field(min_length=1)
    """What a token's `aud` must be, or include."""
    issuer: str | None = Field(default=None, min_length=1)
    """What a token's `iss` must be."""
    claim: str = Field(default="sub", min_length=1)
    """The claim that names the user."""
    agents: list[str] = Field(default_factory=list)
    """The agents and workflows that users may run, as names or globs."""

    @model_validator(mode="after")
    def _has_one_kind_of_key(self) -> Self:
        if (self.secret_env is None) == (self.jwks_url is None):
            raise ValueError("should have either secret_env or jwks_url")
        return self


class ServerSettings(Options):
    tokens: dict[TokenName, TokenSettings] = Field(default_factory=dict)
    """Access tokens, by the name that the audit trail shows."""
    jwt: JwtSettings | None = None
    """Admits end users, each of whom reaches only their own runs."""
    origins: list[Origin] = Field(default_factory=list)
    """The sites whose pages may call with a bearer token, such as https://shop.example.com."""
    hosts: list[str] = Field(default_factory=list)
    """The server's host names or globs, besides localhost and IP addresses."""
    url: BaseUrl = "http://127.0.0.1:7420"
    """The address at which people reach the page, for the links in notifications."""
    max_runs: Count = 1000
    """The most runs in progress at once. A request for another run gets HTTP 429."""
    max_streams: Count = 1000
    """The most event streams open at once."""
