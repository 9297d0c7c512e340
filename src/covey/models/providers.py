"""The built-in providers, and how settings and the environment change them."""

import base64
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from urllib.parse import parse_qsl, unquote, urlsplit

from covey.models.settings import Api, ModelSettings, ProviderSettings, Tier, is_address
from covey.types.errors import ConfigError
from covey.types.values import Json
from covey.types.variables import VARIABLE

CLOUDS = ("bedrock", "vertex")
CLOUD_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


@dataclass(frozen=True, slots=True)
class Provider:
    name: str
    api: Api
    url: str = field(default="", repr=False)
    url_variable: str = ""
    key_variables: tuple[str, ...] = ()
    needs_key: bool = True
    default_model: str = ""
    price_list: str = ""
    """The provider's id in genai-prices."""
    key: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    models: Mapping[str, ModelSettings] = field(default_factory=dict)
    tiers: Mapping[Tier, str] = field(default_factory=dict)
    """The model for each tier, from the user's settings."""
    extra_body: Json = None
    has_custom_url: bool = False
    """The user gave the address, so any kind of server could be there."""

    @property
    def address(self) -> str:
        """The URL without a password or a query: safe to show, and to log."""
        parts = urlsplit(self.url)
        host = parts.netloc.rpartition("@")[2]
        return f"{parts.scheme}://{host}{parts.path.rstrip('/')}" if host else ""

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.url).query))

    @property
    def login(self) -> str:
        """The URL's user and password as a Basic credential, if it has any."""
        parts = urlsplit(self.url)
        if parts.username is None:
            return ""
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        return base64.b64encode(pair.encode()).decode()

    def secrets(self) -> Iterator[str]:
        yield self.key
        for value in self.headers.values():
            yield from (value, value.rpartition(" ")[2])  # With its "Bearer", and without.
        if is_address(self.url):
            parts = urlsplit(self.url)
            password = parts.password or parts.username or ""
            yield from (password, unquote(password), self.login)
            yield from (value for name, value in self.query.items() if name != "api-version")


BUILT_IN = (
    Provider(
        "anthropic",
        "anthropic",
        "https://api.anthropic.com",
        url_variable="ANTHROPIC_BASE_URL",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        default_model="claude-sonnet-5-6",
        price_list="anthropic",
    ),
    Provider(
        "openai",
        "responses",
        "https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        key_variables=("OPENAI_API_KEY",),
        default_model="gpt-6.2-sol",
        price_list="openai",
    ),
    Provider(
        "openrouter",
        "chat",
        "https://openrouter.ai/api/v1",
        key_variables=("OPENROUTER_API_KEY",),
        default_model="anthropic/claude-sonnet-5.5",
        price_list="openrouter",
    ),
    Provider(
        "gemini",
        "chat",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        key_variables=("GEMINI_API_KEY",),
        default_model="gemini-3.8-flash",
        price_list="google",
    ),
    Provider(
        "minimax",
        "anthropic",
        "https://api.minimax.io/anthropic",
        key_variables=("MINIMAX_API_KEY",),
        default_model="MiniMax-M4",
        price_list="minimax",
    ),
    Provider(
        "azure",
        "responses",
        url_variable="AZURE_OPENAI_ENDPOINT",
        key_variables=("AZURE_OPENAI_API_KEY",),
        price_list="azure",
    ),
    Provider(
        "bedrock",
        "anthropic",
        url_variable="ANTHROPIC_BEDROCK_BASE_URL",
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        needs_key=False,
        default_model="global.anthropic.claude-sonnet-5-6",
        price_list="aws",
    ),
    Provider(
        "vertex",
        "anthropic",
        url_variable="ANTHROPIC_VERTEX_BASE_URL",
        needs_key=False,
        price_list="google",
    ),
    Provider(
        "ollama",
        "chat",
        "http://localhost:11434/v1",
        url_variable="OLLAMA_HOST",
        key_variables=("OLLAMA_API_KEY",),
        needs_key=False,
    ),
    Provider("local", "chat", needs_key=False),
)

# The SDKs would send these headers to any server. covey sends them only to OpenAI's provider.
_HEADER_VARIABLES = {"OPENAI_ORG_ID": "OpenAI-Organization", "OPENAI_PROJECT_ID": "OpenAI-Project"}


def resolve(
    settings: Mapping[str, ProviderSettings], env: Mapping[str, str], api_keys: Mapping[str, str]
) -> dict[str, Provider]:
    providers = {provider.name: provider for provider in BUILT_IN}
    for name, entry in settings.items():
        if not name or "/" in name:
            raise ConfigError(f'providers: "{name}" cannot name a provider; use a name with no "/"')
        if name in (*CLOUDS, "local") and entry.api not in (None, providers[name].api):
            raise ConfigError(f"providers.{name}.api: {name} speaks only {providers[name].api}")
        if name == "local" and entry.base_url:
            raise ConfigError(
                'providers.local: "local" is the built-in provider that starts llama-server, so it '
                'takes no base_url. Give your own server another name, such as "lab".'
            )
        if name not in providers:
            if not entry.base_url:
                raise ConfigError(
                    f"providers.{name}: base_url is required, since this is not a built-in "
                    f"provider ({', '.join(each.name for each in BUILT_IN)})"
                )
            providers[name] = Provider(name, "chat", needs_key=False)
    return {
        name: _configured(provider, settings.get(name), env, api_keys)
        for name, provider in providers.items()
    }


def _configured(
    provider: Provider,
    entry: ProviderSettings | None,
    env: Mapping[str, str],
    api_keys: Mapping[str, str],
) -> Provider:
    name = provider.name
    # `ProviderSettings()` would build a validator, which a project without providers never needs.
    entry = entry or ProviderSettings.model_construct()
    url = entry.base_url or env.get(provider.url_variable, "").strip()
    variables = (entry.api_key_env,) if entry.api_key_env else provider.key_variables
    keys = [api_keys.get(each) for each in (name, *variables)] + [env.get(v) for v in variables]
    headers = {}
    if name in ("anthropic", "openai"):
        headers = parse_headers(env.get(f"{name.upper()}_CUSTOM_HEADERS", ""))
    if name == "openai":
        headers |= {header: env[v] for v, header in _HEADER_VARIABLES.items() if env.get(v)}
    needs_key = provider.needs_key and not (entry.headers if name == "azure" else url)
    return replace(
        provider,
        api=entry.api or provider.api,
        url=_with_api_path(name, url) if url else provider.url,
        key_variables=variables,
        needs_key=needs_key or bool(entry.api_key_env),
        key=next((key.strip() for key in keys if key and key.strip()), ""),
        headers=headers
        | {key: _expand_variables(value, env) for key, value in entry.headers.items()},
        models=entry.models,
        tiers=entry.tiers,
        extra_body=entry.extra_body,
        has_custom_url=bool(url) and name != "azure",
    )


def _expand_variables(text: str, env: Mapping[str, str]) -> str:
    """A variable with neither a value nor a default stays as it is, for `lacking` to name."""
    return VARIABLE.sub(
        lambda v: env.get(v["name"]) or (v[0] if v["default"] is None else v["default"]), text
    )


def _with_api_path(name: str, url: str) -> str:
    """Azure and Ollama hand out an address without the path of their API."""
    if name == "ollama" and "://" not in url:
        url = f"http://{url}" if ":" in url else f"http://{url}:11434"
    path = {"azure": "/openai/v1", "ollama": "/v1"}.get(name)
    if path and is_address(url) and not (parts := urlsplit(url)).path.strip("/"):
        return parts._replace(path=path).geturl()
    return url


def parse_headers(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.split("\n"))
    return {name.strip(): value.strip() for name, colon, value in pairs if colon}


def aws_region(env: Mapping[str, str]) -> str | None:
    return env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or None


def google_region(env: Mapping[str, str]) -> str:
    return env.get("CLOUD_ML_REGION") or "global"


def google_project(env: Mapping[str, str]) -> str | None:
    return env.get("ANTHROPIC_VERTEX_PROJECT_ID") or env.get("GOOGLE_CLOUD_PROJECT") or None


def missing_setup(provider: Provider, env: Mapping[str, str]) -> str | None:
    """What the user must do before this provider can be called, if anything."""
    name = provider.name
    if provider.needs_key and not provider.key:
        return f"set {provider.key_variables[0]} in the environment or in .env"
    if unset := VARIABLE.search(" ".join(provider.headers.values())):
        return f"set {unset['name']} in the environment or in .env"
    if not all(v.isascii() and v.isprintable() for v in (provider.key, *provider.headers.values())):
        return "its key or a header holds a line break or a character outside ASCII; copy it again"
    if (provider.url or name == "azure") and not is_address(provider.url):
        return f"set {provider.url_variable} to an address that starts with https:// or http://"
    if name == "bedrock" and not find_spec("botocore"):
        return "install covey with its bedrock extra"
    if name == "bedrock" and not (aws_region(env) or env.get("AWS_PROFILE")):
        return "set AWS_REGION or AWS_PROFILE"
    if name == "vertex" and not (
        provider.key or (find_spec("google") and find_spec("google.auth"))
    ):
        return "install covey with its vertex extra"
    if name == "vertex" and not google_project(env):
        return "set ANTHROPIC_VERTEX_PROJECT_ID to your Google Cloud project"
    return None
