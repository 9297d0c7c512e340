"""A provider's model: sends a request, without retries, and returns the reply or raises."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from covey.execution.protocols import Listener
from covey.models.anthropic import Messages
from covey.models.catalogue import DEFAULT_OUTPUT, profile_of, successor
from covey.models.chat import Chat
from covey.models.failures import ProviderError
from covey.models.local import LlamaServer
from covey.models.plan import plan, sampling
from covey.models.prices import price_of
from covey.models.providers import Provider, lacking
from covey.models.responses import Responses
from covey.models.transport import Transport
from covey.models.wire import PreparedRequest, Wire
from covey.types.errors import ConfigError, ModelError
from covey.types.messages import Reply, Request
from covey.types.secrets import Secrets
from covey.types.usage import Price
from covey.types.values import Json, clip

BLOCK_VARIABLE = "COVEY_BLOCK_PROVIDERS"
# The Messages format requires a cap, even for a model whose limits are unknown.
UNKNOWN_OUTPUT = 8192

logger = logging.getLogger("covey")


class ProviderModel:
    def __init__(
        self,
        name: str,
        provider: Provider,
        server: Transport | LlamaServer,
        env: Mapping[str, str],
        secrets: Secrets,
    ) -> None:
        self.name = name
        self._id = name.partition("/")[2]
        self._provider = provider
        self._server = server
        self._env = env
        self._secrets = secrets

        from_openai = provider.name in ("openai", "azure") and not provider.moved
        # A local model's name says nothing reliable about the model.
        is_local = provider.name in ("local", "ollama")
        profile = profile_of("" if is_local else self._id, from_openai=from_openai)
        self.max_output = min(DEFAULT_OUTPUT, profile.output_limit or 0) or None
        self.context = profile.context
        if given := provider.models.get(self._id):
            self.context = given.context or self.context
            if given.max_output:
                self.max_output = min(given.max_output, profile.output_limit or given.max_output)
                profile = replace(profile, output_limit=self.max_output)
        self.cache_minimum = profile.cache_minimum
        self._wire: Wire
        if provider.api == "anthropic":
            default = DEFAULT_OUTPUT if provider.name == "minimax" else UNKNOWN_OUTPUT
            self.max_output = self.max_output or default
            self._wire = Messages(name, provider, profile, env)
        else:
            self._wire = (Chat if provider.api == "chat" else Responses)(name, provider, profile)

        self._checked = False
        self._warned = False
        self._is_llama = provider.name == "local"
        self._refused_schemas: list[Json] = []
        self._refused_fields: frozenset[str] = frozenset()

    @cached_property
    def price(self) -> Price | None:
        return price_of(self._provider, self._id)

    def require(self) -> None:
        if self._checked:
            return
        provider = self._provider
        if self._id not in provider.models and (newer := successor(provider.name, self._id)):
            raise ConfigError(f"{self.name} is retired. Use {provider.name}/{newer} instead.")
        if isinstance(self._server, LlamaServer):
            self._server.command()
        elif advice := lacking(provider, self._env):
            raise ConfigError(f"{self.name} cannot be called: {advice}.")
        self._checked = True

    async def openai_client(self) -> tuple[Any, dict[str, Any]]:
        """As `OpenAISdk.client`, for the parts of OpenAI's API that the model loop does not use."""
        if self._provider.api != "responses" or not isinstance(self._server, Transport):
            raise ConfigError(f"{self.name} is not served through OpenAI's Responses API")
        self._require_callable()
        return await self._server.sdk.client()

    def _require_callable(self) -> None:
        if os.environ.get(BLOCK_VARIABLE):
            raise ConfigError(
                f"{self.name} was called, but real providers are blocked in this test "
                f"({BLOCK_VARIABLE} is set). Give the runtime a scripted model."
            )
        self.require()

    async def reply(self, request: Request, listener: Listener) -> Reply:
        self._require_callable()
        try:
            server = self._server
            transport = await server.ready(listener) if isinstance(server, LlamaServer) else server
            # Resends only after discovering a quirk of this server. Each quirk is remembered.
            while (reply := await self._exchange(transport, request, listener)) is None:
                pass
        except ProviderError as error:
            # Redact before clipping, or half a secret could be left.
            safe_message = clip(self._secrets.redact(error.message), 600)
            failure: ModelError = error.explained(self.name, self._provider, safe_message)
        else:
            return reply
        raise failure  # Outside the handler, so that not even `__context__` holds a secret.

    async def _exchange(
        self, transport: Transport, request: Request, listener: Listener
    ) -> Reply | None:
        wire, prepared = self._prepare(request)
        post = wire.post(prepared)
        try:
            response = await transport.post(post.path, post.body, post.headers)
        except ProviderError as error:
            if self._learn_from(error, wire, prepared):
                return None
            raise
        try:
            if not prepared.llama and response.headers.get("server") == "llama.cpp":
                self._is_llama = True
                ignored = prepared.constrained and not isinstance(wire, Chat)
                if ignored or request.thinking is not None:
                    return None
                prepared = replace(prepared, llama=True)
            reader = wire.reader(prepared, listener)
            await transport.read(response, reader.take)
            if reader.stop is None:
                raise ProviderError("the reply broke off before its end")
            return reader.reply(reader.stop)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ProviderError(
                f"the reply is not in the {wire.title} format ({type(error).__name__}: {error}). "
                f"Check base_url and api under providers.{self._provider.name}",
                400,
            ) from None
        finally:
            response.release()

    def _learn_from(self, error: ProviderError, wire: Wire, prepared: PreparedRequest) -> bool:
        """Whether the server rejected an optional feature. If so, later requests omit it."""
        if prepared.constrained and error.is_about_the_schema:
            # The instructions state the schema too, and the loop checks the answer against it.
            logger.info("%s will not enforce this output schema; asking without it", self.name)
            if (schema := prepared.request.output_schema) not in self._refused_schemas:
                self._refused_schemas.append(schema)
            return True
        field = error.refused_field if isinstance(wire, Chat) else None
        if field is None or field in prepared.refused:
            return False
        logger.info("%s does not take %s; asking without it", self.name, field)
        self._refused_fields |= {field}
        return True

    def _prepare(self, request: Request) -> tuple[Wire, PreparedRequest]:
        wire, llama = self._wire, self._is_llama
        constrained = wire.can_constrain(request)
        constrained = constrained and request.output_schema not in self._refused_schemas
        if constrained and llama and isinstance(wire, Messages):
            wire = self._chat_fallback
        budgets = wire.takes_budgets(llama=llama)
        fitted = wire.adjusted(
            request, plan(request, wire.profile, self.max_output, budgets=budgets)
        )
        taken = sampling(request, wire.profile, fitted)
        if request.sampling_chosen and not self._warned:
            asked = {"temperature": request.temperature, "top_p": request.top_p}
            if left := [
                key for key, value in asked.items() if value is not None and key not in taken
            ]:
                self._warned = True
                logger.warning("%s does not take %s here; left out", self.name, " or ".join(left))
        return wire, PreparedRequest(
            request, fitted, taken, constrained, llama, self._refused_fields
        )

    @cached_property
    def _chat_fallback(self) -> Wire:
        """llama.cpp ignores output schemas on its Messages endpoint, but not on Chat."""
        chat = Chat(self.name, self._provider, self._wire.profile)
        chat.path = "/v1/chat/completions"
        return chat
