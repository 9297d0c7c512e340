"""An entry under `providers:` in covey.yaml."""

import re
from typing import Annotated, Literal, Self, TypeAlias, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from covey.types.limits import Count, Dollars
from covey.types.schema import Options

Api: TypeAlias = Literal["chat", "responses", "anthropic"]
Tier: TypeAlias = Literal["strong", "standard", "fast"]
TIERS: tuple[Tier, ...] = get_args(Tier)


def is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _address(url: str) -> str:
    if not is_address(url):
        raise ValueError("should be an address that starts with http:// or https://")
    return url


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError("should name an environment variable, such as LAB_KEY, not hold a key")
    return name


BaseUrl = Annotated[str, AfterValidator(_address)]
KeyVariable = Annotated[str, AfterValidator(_variable)]


class ModelSettings(Options):
    """What covey cannot know about a model. Prices are per million tokens."""

    context: Count | None = None
    """The window, in tokens."""
    max_output: Count | None = None
    """The most tokens that one reply may have."""
    input_usd: Dollars | None = None
    output_usd: Dollars | None = None
    cached_usd: Dollars | None = None
    """For input read from the provider's cache. The default is `input_usd`."""

    @model_validator(mode="after")
    def _price_is_whole(self) -> Self:
        needed = (self.input_usd, self.output_usd)
        if None in needed and any(each is not None for each in (*needed, self.cached_usd)):
            raise ValueError("a price needs both input_usd and output_usd")
        return self


class ProviderSettings(Options):
    """A server of models. Under a built-in provider's name, it changes only what it sets."""

    api: Api | None = None
    """The wire format. A new provider's default is `chat`."""
    base_url: BaseUrl | None = Field(default=None, repr=False)
    api_key_env: KeyVariable | None = None
    """The name of the environment variable that holds the key."""
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    """Sent with every request. The values are treated as secrets."""
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    tiers: dict[Tier, str] = Field(default_factory=dict)
    """Its models for the agents that ask for a strong, a standard or a fast one."""
