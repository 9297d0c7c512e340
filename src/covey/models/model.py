"""A provider's model: sends a request, without retries, and returns the reply or raises."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, assert_never

from covey.execution.protocols import Listener
from covey.models.anthropic import Messages
from covey.models.catalogue import successor
from covey.models.chat import Chat
from covey.models.failures import ProviderError
from covey.models.local import LlamaServer
from covey.models.ollama import is_ollama, loaded_window
from covey.models.plan import plan, sampling
from covey.models.prices import price_of, window_of
from covey.models.profiles import Profile, profile_of
from covey.models.providers import Provider, missing_setup
from covey.models.responses import Responses
from covey.models.settings import Api
from covey.models.transport import Transport
from covey.models.wire import Post, PreparedRequest, Wire
from covey.types.errors import ConfigError, ModelError
from covey.types.messages import Message, Reply, Request, ToolUse
from covey.types.secrets import Secrets
from covey.types.usage import Price
from covey.types.values import Json, clip

BLOCK_VARIABLE = "COVEY_BLOCK_PROVIDERS"
# The Messages format requires a cap, even for a model whose limits are unknown.
UNKNOWN_OUTPUT = 8192
# Budgets reserve a call's whole output cap, so the default is well below the models' limits.
DEFAULT_OUTPUT = 32_000
# Features that a server may reject, beside the optional fields.
THINKING_OFF, RESPONSES_FORMAT = "thinking: off", "the Responses format"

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

        self._given = given = provider.models.get(self._id)
        self._extra_bodies = [*filter(None, [provider.extra_body, given and given.extra_body])]
        profile = self._profile(provider.api)
        self.cache_minimum = profile.cache_minimum
        self.max_output = min(DEFAULT_OUTPUT, profile.output_limit or 0) or None
        if given and given.max_output:
            self.max_output = profile.output_limit
        self._wire: Wire
        match provider.api:
            case "anthropic":
                default = DEFAULT_OUTPUT if provider.name == "minimax" else UNKNOWN_OUTPUT
                self.max_output = self.max_output or default
                self._wire = Messages(name, provider, profile, env)
            case "chat":
                self._wire = Chat(name, provider, profile)
            case "responses":
                self._wire = Responses(name, provider, profile)
            case _:
                assert_never(provider.api)

        self._checked = self._warned = False
        self._is_llama = provider.name == "local"
        self._must_ask_window = is_ollama(provider)
        self._ollama_window: int | None = None
        self._refused_schemas: list[Json] = []
        self._refused: frozenset[str] = frozenset()
        """The optional fields and the features that this server has rejected."""

    def _profile(self, api: Api) -> Profile:
        provider, given = self._provider, self._given
        # A local model's name says nothing reliable about the model.
        name = "" if provider.name in ("local", "ollama") else self._id
        is_openai = provider.name in ("openai", "azure") and not provider.has_custom_url
        if given and given.like:
            name, is_openai = given.like, False
        profile = profile_of(name, provider.name, api, is_openai=is_openai)
        return given.applied_to(profile) if given else profile

    @property
    def context(self) -> int | None:
        return min(filter(None, [self._listed_window, self._ollama_window]), default=None)

    @cached_property
    def _listed_window(self) -> int | None:
        given = self._given
        if given and given.context:
            return given.context
        name = (given and given.like) or self._id
        return window_of(self._provider, name) or self._wire.profile.context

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
        elif advice := missing_setup(provider, self._env):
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
            await self._require_fit(request)
            refused = set(self._refused)
            # Resends only after discovering a quirk of this server.
            while (reply := await self._exchange(transport, request, listener, refused)) is None:
                pass
        except ProviderError as error:
            # Redact before clipping, or half a secret could be left.
            safe_message = clip(self._secrets.redact(error.message), 600)
            if (tool := error.failed_call) is not None:
                call = ToolUse("", tool or "unknown", problem=safe_message.rstrip("."))
                return Reply(Message("assistant", calls=(call,)))
            failure: ModelError = error.explained(self.name, self._provider, safe_message)
            if error.is_about_an_image and any(
                m.role == "tool" and m.files for m in request.messages
            ):
                failure = ModelError(str(failure), kind="tool_image")
        else:
            # Remembered only now, since an error may name a field without being about it.
            self._refused |= refused
            return reply
        raise failure  # Outside the handler, so that not even `__context__` holds a secret.

    async def _require_fit(self, request: Request) -> None:
        """Refuse a prompt that Ollama would cut, as other servers do themselves."""
        if self._must_ask_window:
            window = await loaded_window(self._provider, self._id, self._env, self._secrets)
            self._must_ask_window, self._ollama_window = False, window
        if self._ollama_window and request.tokens > self._ollama_window:
            raise ProviderError(
                f"the prompt is too long: about {request.tokens:,} tokens, and Ollama runs this "
                f"model with a window of {self._ollama_window:,}. To raise that, start Ollama with "
                "OLLAMA_CONTEXT_LENGTH",
                400,
            )

    async def _exchange(
        self, transport: Transport, request: Request, listener: Listener, refused: set[str]
    ) -> Reply | None:
        """None if the request should be sent again. `refused` then has what to leave out."""
        wire, prepared = self._prepare(request, frozenset(refused))
        post = wire.post(prepared)
        try:
            response = await transport.post(post.path, post.body, post.headers)
        except ProviderError as error:
            if prepared.constrained and error.is_about_the_schema:
                # The instructions state the schema too, and the loop checks the answer against it.
                logger.info("%s will not enforce this output schema; asking without it", self.name)
                self._refused_schemas.append(request.output_schema)
                return None
            if not (more := self._refused_in(error, wire, prepared, post) - refused):
                raise
            logger.info("%s does not take %s; asking without it", self.name, ", ".join(more))
            refused |= more
            return None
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

    def _refused_in(
        self, error: ProviderError, wire: Wire, prepared: PreparedRequest, post: Post
    ) -> set[str]:
        if prepared.plan.off and error.needs_thinking:
            return {THINKING_OFF}
        if isinstance(wire, Responses) and wire is not self._wire and error.status in (404, 405):
            return set() if error.is_about_an_image else {RESPONSES_FORMAT}
        return error.refused_among(post.optional)

    def _wire_for(self, request: Request, refused: frozenset[str]) -> Wire:
        wire = self._wire
        if isinstance(wire, Chat) and RESPONSES_FORMAT not in refused:
            must_think = THINKING_OFF in refused and request.tools and wire.profile.chat != "full"
            if must_think or not wire.can_serve(request):
                wire = self._responses_fallback
        for tool in request.provider_tools:
            name = tool.name.replace("__", ".")
            if (declared := wire.provider_tool(tool)) is None:
                raise ConfigError(
                    f'{self.name} has no {name}. Take it from the tools of "{request.agent}", or '
                    "use Claude on anthropic or GPT on openai."
                )
            if any(other.name == declared.get("name") for other in request.tools):
                both = f"{declared['name']} and {name}"
                raise ConfigError(f'agent "{request.agent}" cannot have both {both}. Keep one.')
        return wire

    def _prepare(self, request: Request, refused: frozenset[str]) -> tuple[Wire, PreparedRequest]:
        wire, llama = self._wire_for(request, refused), self._is_llama
        constrained = wire.can_constrain(request)
        constrained = constrained and request.output_schema not in self._refused_schemas
        if constrained and llama and isinstance(wire, Messages):
            wire = self._chat_fallback
        profile = replace(wire.profile, off=None) if THINKING_OFF in refused else wire.profile
        budgets = wire.takes_budgets(llama=llama)
        fitted = wire.adjust_plan(request, plan(request, profile, self.max_output, budgets=budgets))
        taken = sampling(request, profile, fitted)
        asked = {"temperature": request.temperature, "top_p": request.top_p}
        left = [key for key, value in asked.items() if value is not None and key not in taken]
        if left and not self._warned:
            self._warned = True
            logger.warning("%s does not take %s here; left out", self.name, " or ".join(left))
        extras = [*self._extra_bodies, *filter(None, [request.extra_body])]
        price = self.price if request.provider_tools else None
        return wire, PreparedRequest(
            request, fitted, taken, constrained, llama, refused, extras, price
        )

    @cached_property
    def _responses_fallback(self) -> Wire:
        """For the requests that GPT refuses in the Chat format."""
        return Responses(self.name, self._provider, self._profile("responses"))

    @cached_property
    def _chat_fallback(self) -> Wire:
        """llama.cpp ignores output schemas on its Messages endpoint, but not on Chat."""
        chat = Chat(self.name, self._provider, self._wire.profile)
        chat.path = "/v1/chat/completions"
        return chat
