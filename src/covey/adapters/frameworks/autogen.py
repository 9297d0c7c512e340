"""AutoGen's agents and teams."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from copy import copy
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import ChatAgent, TaskResult, Team, TerminationCondition
from autogen_agentchat.messages import (
    BaseChatMessage,
    HandoffMessage,
    ModelClientStreamingChunkEvent,
    MultiModalMessage,
    StopMessage,
    StructuredMessage,
    TextMessage,
)
from autogen_agentchat.teams import (
    BaseGroupChat,
    GraphFlow,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
    Swarm,
)
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import CancellationToken, Image, SingleThreadedAgentRuntime
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import ChatCompletionClient, CreateResult
from autogen_core.tools import StaticWorkbench

from covey.adapters.base import BuiltIn
from covey.adapters.job import Job
from covey.adapters.tool_calls import has_hosted_tools
from covey.types.errors import ConfigError, CoveyError

_STATEFUL = (
    ChatAgent,
    Team,
    TerminationCondition,
    ChatCompletionContext,
    StaticWorkbench,
    AgentTool,
    TeamTool,
)
# These act only when a model asks for a tool. Any other agent or team may run code of its own.
_TOOL_DRIVEN = (
    AssistantAgent,
    GraphFlow,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
    Swarm,
)


class AutoGenAdapter(BuiltIn):
    file_kinds = ("text", "image")

    async def run(self, target: Any, job: Job) -> object:
        token = CancellationToken()
        job.may_have_effects = False
        copier = _Copier(job, token)
        runner = copier.isolated(target)
        job.may_have_effects = copier.has_hidden_effects
        chat = asyncio.create_task(_run_chat(runner, job, token))
        try:
            messages = await asyncio.shield(chat)
        except asyncio.CancelledError:
            # A team that is cancelled as a task waits for its members. Only the token stops them.
            token.cancel()
            chat.cancel()
            with contextlib.suppress(Exception, asyncio.CancelledError):
                await chat
            raise
        if not messages:
            raise CoveyError(f'"{job.ctx.agent}" stopped before any of its agents had answered')
        last = messages[-1]
        if isinstance(last, HandoffMessage):
            raise CoveyError(
                f'"{job.ctx.agent}" ended by handing off to "{last.target}", and covey cannot '
                "resume an AutoGen handoff. Have it answer, and ask a person in a separate step."
            )
        return last.content if isinstance(last, StructuredMessage) else last.to_text()


async def _run_chat(runner: Any, job: Job, token: Any) -> list[Any]:
    task = [TextMessage(source=turn["role"], content=turn["content"]) for turn in job.history]
    if images := job.images:
        content = [job.text, *(Image.from_base64(file.base64) for file in images)]
        task.append(MultiModalMessage(source="user", content=content))
    else:
        task.append(TextMessage(source="user", content=job.text))

    messages = []
    events = runner.run_stream(task=task, cancellation_token=token, output_task_messages=False)
    async for event in events:
        if isinstance(event, ModelClientStreamingChunkEvent):
            job.say(event.content)
        elif isinstance(event, TaskResult):
            messages = [each for each in event.messages if isinstance(each, BaseChatMessage)]
    # A team's stop message is not its answer.
    answers = [each for each in messages if not isinstance(each, StopMessage)]
    answers = [each for each in answers if each.to_text().strip() != "TERMINATE"]
    return answers or messages


class _Copier:
    """Agents and teams keep their conversation, so each call works on a copy.

    AutoGen's own `dump_component` cannot carry closures, and `deepcopy` cannot carry clients.
    """

    def __init__(self, job: Job, token: Any) -> None:
        self.has_hidden_effects = False
        """Whether a part that was copied can act without a tool call in a model's reply."""
        self._job, self._token = job, token
        self._copies: dict[int, Any] = {}

    def isolated(self, value: Any) -> Any:
        if type(value) in (list, tuple, set):
            return type(value)(map(self.isolated, value))
        if type(value) is dict:
            return {key: self.isolated(each) for key, each in value.items()}
        if isinstance(value, ChatCompletionClient):
            self.has_hidden_effects |= has_hosted_tools(value)
            return _MeteredClient(value, self._job, self._token)
        if not isinstance(value, _STATEFUL):
            return value
        self.has_hidden_effects |= (
            isinstance(value, ChatAgent | Team) and type(value) not in _TOOL_DRIVEN
        )
        if id(value) not in self._copies:
            clone = self._copies[id(value)] = copy(value)
            vars(clone).update(self.isolated(vars(value)))
            if isinstance(clone, BaseGroupChat):
                _reset_runtime(clone)
        return self._copies[id(value)]


def _reset_runtime(team: Any) -> None:
    if not team._embedded_runtime:
        raise ConfigError(
            f'the AutoGen team "{team.name}" has a runtime of its own, in which calls would see '
            "each other. Leave out runtime=, or build the team inside a function agent."
        )
    team._runtime = SingleThreadedAgentRuntime(ignore_unhandled_exceptions=False)
    team._output_message_queue = asyncio.Queue()
    team._initialized = team._is_running = False


class _MeteredClient:
    """Wraps a model client to report usage, which messages omit for selectors and inner agents."""

    def __init__(self, client: Any, job: Job, token: Any) -> None:
        self._client, self._job, self._token = client, job, token

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def create(self, *args: Any, **options: Any) -> Any:
        return self._observed(await self._client.create(*args, **self._cancellable(options)))

    async def create_stream(self, *args: Any, **options: Any) -> AsyncIterator[Any]:
        async for piece in self._client.create_stream(*args, **self._cancellable(options)):
            yield self._observed(piece)

    def _cancellable(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"cancellation_token": options.get("cancellation_token") or self._token}

    def _observed(self, result: Any) -> Any:
        if isinstance(result, CreateResult) and not isinstance(result.content, str):
            self._job.may_have_effects = True  # The reply calls tools.
        if isinstance(result, CreateResult) and not result.cached:
            model = getattr(self._client, "_create_args", {}).get("model")
            self._job.used(result.usage.prompt_tokens, result.usage.completion_tokens, model=model)
        return result
