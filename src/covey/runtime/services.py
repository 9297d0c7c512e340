"""Finds agents, tools and models for runs, and holds their connections."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from fnmatch import fnmatchcase

from covey.adapters.registry import LiveAdapters
from covey.agents.model import INHERIT, PRESETS
from covey.execution.context import Context, frame_of
from covey.execution.frame import Frame
from covey.execution.protocols import Model, ModelLike
from covey.execution.run_state import RunState
from covey.execution.tool import Tool
from covey.models import NO_MODEL, Models
from covey.models.settings import TIERS, Tier
from covey.reports import conversation
from covey.runtime.checks.rules import RuleChecker
from covey.runtime.config import RuntimeConfig
from covey.state.operations import State
from covey.tools.mcp import McpServers
from covey.types.errors import ConfigError, CoveyError, Failure, StepError, unknown
from covey.types.events import Terms
from covey.types.values import Json, as_text, decode

logger = logging.getLogger("covey")


class RuntimeServices:
    def __init__(self, config: RuntimeConfig) -> None:
        settings = config.settings
        self.config = config
        self.registry = config.registry
        self.secrets = config.secrets
        self.agents = config.registry.agents
        self.agent = config.registry.agent
        self.behaviors: Mapping[str, Mapping[str, float]] = PRESETS | {
            name: behavior.given() for name, behavior in settings.behaviors.items()
        }
        self.models = Models(
            settings.providers, config.env, config.api_keys, self.secrets, config.folder
        )
        self.price = self.models.price
        self._adapters = LiveAdapters(config.registry.adapters)
        self.adapter = self._adapters.get
        self.mcp = McpServers(settings.mcp_servers, config.env, self.secrets, config.folder)
        self.rules = RuleChecker(settings.policy, config.registry, self.mcp.names)
        self.operate = State(
            config.store,
            config.secrets,
            settings.limits,
            settings.blackboards,
            config.memory_search,
        ).operate
        self._warnings: set[str] = set()

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for each in (self.models, self.mcp, self._adapters):
                stack.push_async_callback(each.aclose)

    async def last_turns_note(self, name: str, ctx: Context) -> Json:
        assert ctx.session is not None
        store = self.config.store
        runs = [info.run for info in await conversation.runs_of(store, ctx.session, ctx.user)]
        if not (place := runs.index(ctx.run)):
            return None
        last_turn = RunState(await store.verified_events(runs[place - 1]))
        notes = (step.notes or {} for step in last_turn.top.walk())
        return next((each[name] for each in notes if name in each), None)

    def model(self, name: str) -> Model:
        return self.config.own_models.get(name) or self.models.get(name)

    def choose_models(self, own: ModelLike | None, terms: Terms) -> list[Model]:
        names: list[str] = []
        for name in terms.model or model_names(own, self.config) or terms.default_model:
            if name == INHERIT:
                names += terms.default_model
            else:
                names += self._of_tier(name, terms.default_model) if name in TIERS else [name]
        if not names:
            raise ConfigError(NO_MODEL)
        return [self.model(name) for name in dict.fromkeys(names)]

    def _of_tier(self, tier: Tier, configured: list[str]) -> list[str]:
        """The configured models stay as fallbacks: an account may lack the tier's model."""
        if not configured or configured[0] in self.config.own_models:
            return configured
        return [self.models.of_tier(tier, configured[0]), *configured]

    def require(self, model: Model) -> None:
        """Raise if something that a call of `model` needs, such as a key, is missing."""
        if model.name not in self.config.own_models and not self.config.only_submits:
            self.models.require(model.name)

    def default_model(self) -> list[str]:
        return self.config.default_model or [*filter(None, [self.models.default()])]

    async def tool(self, name: str, ctx: Context) -> Tool:
        if name in self.registry.tools:
            return self.registry.tools[name]
        if (server := self._server_of(name)) is None:
            raise self.registry.missing("tool", name)
        offered = {tool.name: tool for tool in await self._offered(server, ctx)}
        if name not in offered:
            raise ConfigError(unknown("tool", name, offered))
        return offered[name]

    async def tools(
        self, wanted: Sequence[Tool | str], ctx: Context, *, optional: bool = False
    ) -> list[Tool]:
        found: list[Tool] = []
        for each in wanted:
            if isinstance(each, Tool):
                found.append(each)
            elif each in self.mcp.names and each not in self.registry.tools:
                found += await self._offered(each, ctx)
            elif "*" in each:
                found += await self._matching(each, ctx)
            elif not optional or await self._exists(each, ctx):
                found.append(await self.tool(each, ctx))
        return list(dict.fromkeys(found))

    async def _exists(self, name: str, ctx: Context) -> bool:
        """A tool in a broken file counts as existing, so that using it gives that file's error."""
        if name in self.registry.tools or self.registry.is_broken(name):
            return True
        if (server := self._server_of(name)) is None:
            return False  # The preflight check has warned of it.
        if name not in (offered := [tool.name for tool in await self._offered(server, ctx)]):
            self.warn(f'agent "{ctx.agent}": {unknown("tool", name, offered)}')
        return name in offered

    def warn(self, message: str) -> None:
        """Log a warning once, and not for each row of a batch."""
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)

    async def _matching(self, pattern: str, ctx: Context) -> list[Tool]:
        tools = list(self.registry.tools.values())
        for server in self.mcp.names:
            if server == self._server_of(pattern):
                tools += await self._offered(server, ctx)
            elif fnmatchcase(server, pattern.partition(".")[0]):
                try:
                    tools += await self._offered(server, ctx)
                except StepError as error:  # The agent did not ask for this server by name.
                    logger.warning(
                        '"%s" goes on without the tools of %s: %s', ctx.agent, server, error
                    )
        return [tool for tool in tools if fnmatchcase(tool.name, pattern)]

    async def _offered(self, server: str, ctx: Context) -> list[Tool]:
        """A server's tools. Listing them is a step, so a resume or a replay needs no server."""

        async def describe() -> str:
            return as_text(await self.mcp.describe(server))  # Text is stored once for all runs.

        frame = frame_of(ctx)
        async with frame.listing:
            if server not in frame.listings:
                described = decode(await ctx.step(f"tools-{server}", describe, read_only=True))
                frame.listings[server] = [self.mcp.tool(server, each) for each in described]
            problem = await self._unmatched_rule(server, frame)
        if problem:  # Not raised: an agent with all tools would continue without this server's.
            await frame.run.suspend_with_error(frame, Failure("config", problem))
        return frame.listings[server]

    async def _unmatched_rule(self, server: str, frame: Frame) -> str | None:
        """What is wrong with a rule that is meant for one of the server's tools, if anything."""
        names = [tool.name for tool in frame.listings[server]]
        if not self.rules.problem_on(server, names, frame.restrictions):
            return None
        with suppress(CoveyError):  # A resumed run's list may be older than the rule.
            names += [f"{server}.{each['name']}" for each in await self.mcp.describe(server)]
        return self.rules.problem_on(server, names, frame.restrictions)

    def _server_of(self, tool: str) -> str | None:
        fitting = (name for name in self.mcp.names if tool.startswith(f"{name}."))
        return max(fitting, key=len, default=None)  # A server's own name may have dots.

    def may_have_tool(self, name: str) -> bool:
        """Whether a name or a glob could match a tool, without asking any MCP server."""
        servers = (fnmatchcase(server, name.partition(".")[0]) for server in self.mcp.names)
        own = (fnmatchcase(tool, name) for tool in self.registry.tools)
        return (
            name in self.registry.tools or any(servers) or any(own) or bool(self._server_of(name))
        )


def is_relative(model: str) -> bool:
    """Whether this name stands for another model, depending on the settings or the caller."""
    return model in (*TIERS, INHERIT)


def model_names(given: ModelLike | None, config: RuntimeConfig) -> list[str]:
    """The names of these models. A model object is registered, so that its name finds it."""
    names = []
    for model in [given] if given is not None and isinstance(given, str | Model) else given or ():
        if isinstance(model, str):
            names.append(model)
        elif not isinstance(model, Model):
            raise ConfigError(f'{model!r} is not a model. Give a name such as "provider/model".')
        else:
            _keep(model, config)
            names.append(model.name)
    return names


def _keep(model: Model, config: RuntimeConfig) -> None:
    known = config.own_models.setdefault(model.name, model)
    if known is model or id(model) in config.outdated_models:
        return
    if id(known) not in config.outdated_models:
        raise ConfigError(f'there are two models called "{model.name}". Rename one.')
    config.own_models[model.name] = model
