"""An entry under `providers:` in covey.yaml."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from covey.models.profiles import EVERY_EFFORT, ChatSupport, Profile, Sampling
from covey.types.limits import Count, Dollars
from covey.types.messages import Effort
from covey.types.schema import Options
from covey.types.values import plain

Api: TypeAlias = Literal["chat", "responses", "anthropic"]
Tier: TypeAlias = Literal["strong", "standard", "fast"]
TIERS: tuple[Tier, ...] = get_args(Tier)
_RESERVED = {
    *("model", "messages", "input", "system", "instructions", "stream", "tools", "mcp_servers"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_tool_calls"),
    *("n", "best_of"),
}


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


def _extra_body(fields: dict[str, Any]) -> dict[str, Any]:
    if reserved := fields.keys() & _RESERVED:
        raise ValueError(f'cannot set "{min(reserved)}", which covey\'s budgets or policy rely on')
    try:
        return dict(plain(fields))
    except TypeError as error:
        raise ValueError(f"should be JSON: {error}") from None


ExtraBody = Annotated[dict[str, Any], AfterValidator(_extra_body)]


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
    extra_body: ExtraBody | None = None
    """Fields to add to each request. They replace covey's own, and null removes one."""

    like: str | None = None
    """The name of a model that this one behaves like, such as the model behind a deployment."""
    efforts: tuple[Effort, ...] | None = None
    """The thinking efforts that the model takes."""
    always_thinks: bool | None = None
    """`thinking: off` then asks for the lowest effort."""
    sampling: Sampling | None = None
    """When the model takes `temperature` and `top_p`."""
    chat: ChatSupport | None = None
    """What the model can do in the Chat format. Its other requests use the Responses format."""
    inline_refs: bool | None = None
    """Send tools' schemas without `$ref`."""
    user_after_tool: bool | None = None
    """Whether a user message may directly follow a tool's result."""
    call_id_length: Annotated[int, Field(ge=6, le=40, strict=True)] | None = None
    """The model takes only call ids of exactly this many letters and digits."""

    def applied_to(self, profile: Profile) -> Profile:
        given = {key: value for key, value in self.given().items() if value is not None}
        facts = {key: value for key, value in given.items() if hasattr(profile, key)}
        if self.efforts is not None:
            facts["efforts"] = tuple(each for each in EVERY_EFFORT if each in self.efforts)
        if self.always_thinks is not None:
            off = "disabled" if profile.family == "claude" else "none"
            facts["off"] = None if self.always_thinks else profile.off or off
        if self.max_output:
            facts["output_limit"] = min(self.max_output, profile.output_limit or self.max_output)
        return replace(profile, **facts)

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
    extra_body: ExtraBody | None = None
    """Fields to add to each request. A model's and an agent's `extra_body` go on top."""
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    tiers: dict[Tier, str] = Field(default_factory=dict)
    """The provider's models for agents that ask for a strong, a standard or a fast model."""
