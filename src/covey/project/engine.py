"""The `engine` setting, which decides where runs execute."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from covey.types.limits import Count
from covey.types.schema import Options

LOCAL = "local"
SCHEME = "temporal://"


class Tls(Options):
    """Paths of PEM files. Without `ca`, the system's certificate authorities are trusted."""

    ca: str | None = None
    """The certificate authority to trust."""
    cert: str | None = None
    """The client's certificate."""
    key: str | None = None
    """The client's private key."""
    server_name: str | None = None
    """The name to expect in the server's certificate."""


class Temporal(Options):
    url: str
    """The Temporal server, as `temporal://HOST:PORT`."""
    namespace: Annotated[str, Field(min_length=1)] = "default"
    """The Temporal namespace."""
    queue: Annotated[str, Field(min_length=1)] = "covey"
    """The Temporal task queue. Each project needs its own."""
    tls: Annotated[bool, Field(strict=True)] | Tls | None = None
    """Whether to use TLS, or the files for it. On by default if there is an API key."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the API key."""
    slots: Count = 100
    """The most runs that each worker executes at once."""
    chunk: Count = 500
    """The most child runs that are scheduled together."""
    drain: Annotated[float, Field(ge=0)] = 20
    """Seconds that a stopping worker waits for its runs, before other workers take them over."""

    @field_validator("url")
    @classmethod
    def _is_temporal(cls, url: str) -> str:
        if not url.startswith((SCHEME, "${")):
            raise ValueError(f'should be "{LOCAL}" or {SCHEME}HOST:PORT')
        return url


def _expand_short_form(given: Any) -> Any:
    if given == LOCAL:
        return None
    return {"url": given} if isinstance(given, str) else given


EngineSetting = Annotated[
    Temporal | None, BeforeValidator(_expand_short_form, json_schema_input_type=str | Temporal)
]
