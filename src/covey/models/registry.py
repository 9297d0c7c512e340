"""Turns names such as `anthropic/claude-sonnet-5-6` into models."""

import re
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

from covey.execution.protocols import Model
from covey.models.catalogue import sibling
from covey.models.failures import ProviderError
from covey.models.local import INSTALL, LlamaServer, find_program
from covey.models.model import ProviderModel
from covey.models.prices import price_of
from covey.models.profiles import profile_of
from covey.models.providers import BUILT_IN, CLOUD_SECRETS, CLOUDS, Provider, missing_setup, resolve
from covey.models.settings import ProviderSettings, Tier
from covey.models.transport import Transport
from covey.types.errors import ConfigError, CoveyError, unknown
from covey.types.secrets import Secrets
from covey.types.usage import Price
from covey.types.values import Json, clip, encode

NO_MODEL = """\
no model is set. Do one of these:
  - Set a key in the environment or in .env: ANTHROPIC_API_KEY, OPENAI_API_KEY,
    OPENROUTER_API_KEY, GEMINI_API_KEY or MINIMAX_API_KEY.
  - Name a model as provider/model with --model, COVEY_MODEL, or `model:` in covey.yaml.
  - Run one on this machine for free:
      --model local/ggml-org/gpt-oss-20b-GGUF   (needs llama.cpp; downloads 12 GB once)
      --model ollama/qwen3:8b                   (needs Ollama, and `ollama pull qwen3:8b`)"""

_MAKERS = {"claude": "anthropic", "gpt": "openai", "gemini": "gemini"}


@dataclass(frozen=True, slots=True)
class ProviderState:
    """`ready` means that the local configuration is complete. The server is not contacted."""

    name: str
    ready: bool
    detail: str


class Models:
    """The models of one runtime, and so of one event loop. Nothing opens until a model is called.

    `api_keys` is keyed by provider name or by environment variable name, and overrides `env`.
    """

    def __init__(
        self,
        providers: Mapping[str, ProviderSettings],
        env: Mapping[str, str],
        api_keys: Mapping[str, str],
        secrets: Secrets,
        folder: Path,
    ) -> None:
        self._providers = resolve(providers, env, api_keys)
        self._env = {**env, **api_keys}
        self._secrets = secrets
        self._folder = folder
        self._models: dict[str, ProviderModel] = {}
        self._servers: dict[str, Transport | LlamaServer] = {}

        every = (*BUILT_IN, *self._providers.values())
        variables = {*CLOUD_SECRETS, "OPENAI_ADMIN_KEY"}.union(*(p.key_variables for p in every))
        found = [env.get(variable) for variable in variables]
        found += [secret for provider in self._providers.values() for secret in provider.secrets()]
        for secret in {*found, *api_keys.values()}:
            secrets.add(secret)

    def get(self, name: str) -> Model:
        """The model, whether or not it can be called: a replay needs only its description."""
        return self._get(name)

    def require(self, name: str) -> None:
        """Raise `ConfigError` if something that a call needs is missing. Asks no server."""
        self._get(name).require()

    async def embed(self, name: str, texts: list[str]) -> list[Json]:
        provider, model = self._provider_of(name), name.partition("/")[2]
        self.require(name)
        if not isinstance(server := self._servers.get(provider.name), Transport):
            raise ConfigError(f"{name} cannot embed. Name a model that a provider serves.")
        try:
            reply = await server.json("/embeddings", encode({"model": model, "input": texts}))
            return [each["embedding"] for each in sorted(reply["data"], key=itemgetter("index"))]
        except (ProviderError, LookupError, TypeError) as error:
            cause = self._secrets.redact(clip(repr(error), 300))
            raise CoveyError(
                f"{name} gave no embeddings: {cause}. Its provider must have OpenAI's /embeddings "
                "route. What was embedded so far is kept."
            ) from None

    def default(self) -> str | None:
        """A current model of the first provider whose key is set."""
        usable = (p for p in self._providers.values() if p.key and p.default_model)
        return next((f"{provider.name}/{provider.default_model}" for provider in usable), None)

    def of_tier(self, tier: Tier, configured: str) -> str:
        """The model of this tier from the provider of `configured`, or else `configured`."""
        provider, name = self._provider_of(configured), configured.partition("/")[2]
        return f"{provider.name}/{provider.tiers.get(tier) or sibling(provider.name, name, tier)}"

    def price(self, name: str) -> Price | None:
        """Accepts the forms of other frameworks: `model`, `provider/model`, `provider:model`."""
        head, bare = (*re.split(r"[/:]", name, maxsplit=1), name)[:2]
        for each in (name, bare):
            listing = (p for p in self._providers.values() if each in p.models)
            if price := next(filter(None, (price_of(p, each) for p in listing)), None):
                return price
        if head in self._providers and bare != name:
            return price_of(self._providers[head], bare)
        maker = _MAKERS.get(profile_of(name).family)
        return price_of(self._providers[maker], name.rpartition("/")[2]) if maker else None

    def describe(self) -> list[ProviderState]:
        return [self._state(provider) for provider in self._providers.values()]

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for server in self._servers.values():
                stack.push_async_callback(server.aclose)

    def _get(self, name: str) -> ProviderModel:
        if name not in self._models:
            provider = self._provider_of(name)
            key = name if provider.name == "local" else provider.name
            if key not in self._servers:
                self._servers[key] = self._server(provider, name.partition("/")[2])
            server = self._servers[key]
            self._models[name] = ProviderModel(name, provider, server, self._env, self._secrets)
        return self._models[name]

    def _server(self, provider: Provider, model: str) -> Transport | LlamaServer:
        if provider.name == "local":
            return LlamaServer(model, provider, self._folder, self._env, self._secrets)
        return Transport(provider, self._env, self._secrets)

    def _provider_of(self, name: str) -> Provider:
        head, _, model = name.partition("/")
        if not model.strip():
            raise ConfigError(f'model "{name}" should be provider/model. {self._guess(head)}')
        if head not in self._providers:
            problem = unknown("provider", head, self._providers)
            raise ConfigError(
                f'model "{name}": {problem} Add your own under `providers:` in covey.yaml.'
            )
        return self._providers[head]

    def _guess(self, word: str) -> str:
        if provider := self._providers.get(word):
            example = next(iter(provider.models), provider.default_model) or "<model>"
            return f'Add the model, as in "{word}/{example}".'
        owners = [each.name for each in self._providers.values() if word in each.models]
        if word.lower().endswith(".gguf"):
            owners.append("local")
        if owner := next(iter(owners), _MAKERS.get(profile_of(word).family)):
            return f'Did you mean "{owner}/{word}"?'
        return f"The providers are {', '.join(self._providers)}."

    def _state(self, provider: Provider) -> ProviderState:
        if provider.name == "local":
            program = find_program(self._env)
            return ProviderState("local", bool(program), program or INSTALL)
        if advice := missing_setup(provider, self._env):
            return ProviderState(provider.name, False, advice)
        detail = "key is set" if provider.key else "no key"
        if provider.name in CLOUDS and not provider.key:
            detail = "signs in with your cloud credentials"
        if provider.has_custom_url or not provider.needs_key:
            detail += f"; at {provider.address} (not contacted)" if provider.address else ""
        return ProviderState(provider.name, True, self._secrets.redact(detail))
