"""The Claude Agent SDK, which drives the Claude Code program that comes with it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from claude_agent_sdk import (
    AssistantMessage,
    ClaudeAgentOptions,
    ClaudeSDKClient,
    ResultMessage,
    ServerToolUseBlock,
    StreamEvent,
    ToolUseBlock,
)

from covey.adapters.base import BuiltIn
from covey.adapters.job import Job
from covey.adapters.services.sdk import register_credentials, variables_with_prefix
from covey.adapters.task_parts import MODEL_FILES
from covey.guard.workspace import CREDENTIAL_FILES, CREDENTIAL_FOLDERS
from covey.types.errors import ConfigError, CoveyError
from covey.types.values import Json

_READ_ONLY_TOOLS = ("Read", "Glob", "Grep")
_UNREADABLE = (
    *(f"Read(**/{name})" for name in CREDENTIAL_FILES),
    *(f"Read(**/{name}/**)" for name in (".covey", *sorted(CREDENTIAL_FOLDERS))),
)
# Maps each token count's name in the API to its name in Claude Code's totals.
_COUNTS = {
    "input_tokens": "inputTokens",
    "output_tokens": "outputTokens",
    "cache_read_input_tokens": "cacheReadInputTokens",
    "cache_creation_input_tokens": "cacheCreationInputTokens",
}
_INTERRUPT_SECONDS = 2


class ClaudeAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    async def check(self, target: ClaudeAgentOptions | None) -> None:
        for name in ("continue_conversation", "resume", "session_id"):
            if getattr(target, name, None):
                raise ConfigError(
                    f"ClaudeAgentOptions: with {name}, every user would share one conversation. "
                    "Remove it, and run the agent with session=."
                )

    async def run(self, target: ClaudeAgentOptions, job: Job) -> Json:
        job.may_have_effects = False
        await self.check(target)
        listener = _Listener(job)
        async with ClaudeSDKClient(self._options(target, job)) as client:
            job.may_have_effects = True
            try:
                await client.query(_prompt(job))
                async for message in client.receive_response():
                    listener.handle(message)
            except asyncio.CancelledError:
                # After a mere disconnect, Claude Code would keep working for several seconds.
                with suppress(Exception):
                    await asyncio.wait_for(client.interrupt(), _INTERRUPT_SECONDS)
                raise
        return listener.answer()

    def _options(self, options: ClaudeAgentOptions, job: Job) -> ClaudeAgentOptions:
        # Claude Code keeps automatic memory per folder, so it would leak from one user to the next.
        env = variables_with_prefix(self.env, "ANTHROPIC_", "CLAUDE_CODE_")
        env |= {"CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1", **options.env}
        register_credentials(env, self.secrets)
        changes: dict[str, Any] = {
            "env": env,
            "cwd": options.cwd or job.ctx.workspace,
            "disallowed_tools": [*options.disallowed_tools, *_UNREADABLE],
            "include_partial_messages": True,
            # Otherwise an "@/path" in another agent's result would make Claude read that file.
            "verbatim_prompts": True,
        }
        if options.setting_sources is None:  # Settings in the workspace could run hooks.
            changes |= {"setting_sources": [], "strict_mcp_config": True}
        if not (options.session_store or options.enable_file_checkpointing):
            changes["extra_args"] = {"no-session-persistence": None, **options.extra_args}
        if job.schema is not None and job.schema.get("type") == "object":
            output_format = {"type": "json_schema", "schema": job.schema}
            changes["output_format"] = options.output_format or output_format
        return replace(options, **changes | _permissions(options))


def _permissions(options: ClaudeAgentOptions) -> dict[str, Any]:
    """By default, Claude may only read files and use the tools that `allowed_tools` lists."""
    if options.permission_mode:
        return {}
    if options.can_use_tool or options.permission_prompt_tool_name:
        return {"permission_mode": "default"}
    # Some tools never ask, such as those that schedule work or message other sessions.
    tools = [*_READ_ONLY_TOOLS, *(rule.partition("(")[0] for rule in options.allowed_tools)]
    if options.agents:
        tools.append("Agent")
    if options.skills:
        tools.append("Skill")
    built_in = [tool for tool in dict.fromkeys(tools) if not tool.startswith("mcp__")]
    offered = built_in if options.tools is None else options.tools
    return {"permission_mode": "dontAsk", "tools": offered}


async def _prompt(job: Job) -> AsyncIterator[dict[str, Any]]:
    media = [
        {
            "type": "image" if file.is_image else "document",
            "source": {"type": "base64", "media_type": file.media_type, "data": file.base64},
        }
        for file in job.media
    ]
    message = {"role": "user", "content": [*media, {"type": "text", "text": job.transcript}]}
    yield {"type": "user", "message": message, "parent_tool_use_id": None}


class _Listener:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._result: Any = None
        self._tools_called: set[str] = set()
        self._model = ""
        self._usage: dict[str, Any] = {}
        self._reported: Counter[str] = Counter()

    def handle(self, message: Any) -> None:
        if isinstance(message, StreamEvent) and message.parent_tool_use_id is None:
            self._stream(message.event)
        elif isinstance(message, AssistantMessage):
            calls = (b for b in message.content if isinstance(b, ToolUseBlock | ServerToolUseBlock))
            self._tools_called.update(call.name for call in calls)
        elif isinstance(message, ResultMessage):
            # Only now is every call known: the program does not wait for its output to be read.
            self._job.may_have_effects = not self._tools_called <= set(_READ_ONLY_TOOLS)
            self._result = message
            self._report_remaining(message.model_usage or {})

    def _stream(self, event: Json) -> None:
        if event["type"] == "message_start":
            self._model, self._usage = event["message"]["model"], dict(event["message"]["usage"])
        elif event["type"] == "content_block_delta":
            self._job.say(event["delta"].get("text", ""))
            self._job.say(event["delta"].get("thinking", ""), thinking=True)
        elif event["type"] == "message_delta":
            self._usage |= {name: count for name, count in event["usage"].items() if count}
        elif event["type"] == "message_stop":
            counts = {name: self._usage.get(name) or 0 for name in _COUNTS}
            self._reported.update(counts)
            self._report(self._model, counts)

    def _report_remaining(self, totals: Mapping[str, Any]) -> None:
        """The calls of sub-agents, and the program's own, show only in the totals."""
        # The stream and the totals may spell the main model differently.
        for model in sorted(totals, key=lambda name: not _same_model(name, self._model)):
            total = Counter({name: totals[model].get(key, 0) for name, key in _COUNTS.items()})
            rest, self._reported = total - self._reported, self._reported - total
            self._report(totals[model].get("canonicalModel") or model, rest)

    def _report(self, model: str, counts: Mapping[str, int]) -> None:
        uncached, output, read, written = (counts[name] for name in _COUNTS)
        self._job.used(
            uncached + read + written,
            output,
            model=model,
            cached_tokens=read,
            cache_write_tokens=written,
        )

    def answer(self) -> Json:
        result, agent = self._result, self._job.ctx.agent
        if result is None:
            raise CoveyError(f'the program of "{agent}" ended without a result')
        if result.is_error or result.subtype != "success":
            why = "; ".join(result.errors or ()) or result.result or result.subtype
            raise CoveyError(f'"{agent}" failed: {why}')
        if call := result.deferred_tool_use:
            raise CoveyError(
                f'a hook of "{agent}" deferred a call of {call.name}, and covey cannot resume '
                "that. Have the hook allow or deny it."
            )
        if result.stop_reason in ("max_tokens", "refusal"):
            raise CoveyError(f'"{agent}" stopped: {result.stop_reason}', partial=result.result)
        return result.result if result.structured_output is None else result.structured_output


def _same_model(one: str, other: str) -> bool:
    return one in other or other in one
