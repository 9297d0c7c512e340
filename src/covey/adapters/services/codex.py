"""OpenAI's Codex, through `openai-codex` and the program that comes with it."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from covey.adapters.base import BuiltIn
from covey.adapters.job import Job
from covey.adapters.services.sdk import import_sdk, register_credentials, variables_with_prefix
from covey.adapters.usage_counter import UsageCounter
from covey.agents.output import Output
from covey.models.schemas import GPT, strict
from covey.types.errors import CoveyError
from covey.types.messages import data_url
from covey.types.schema import Options
from covey.types.secrets import Secrets
from covey.types.values import Json

_SAFE_DEFAULTS = {
    "web_search": "disabled",
    # Memories would pass from one user to the next, and sub-agents' tokens go unreported.
    "features.memories": False,
    "agents.enabled": False,
    # Hide variables that are named like keys and tokens from the commands that Codex runs.
    "shell_environment_policy.ignore_default_excludes": False,
}
_TEXT_ITEMS = ("userMessage", "agentMessage", "reasoning")
_COUNTS = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")


class CodexAgent(Options):
    """Codex, working in the run's workspace."""

    model: str | None = None
    """Default: Codex's own."""
    instructions: str = ""
    description: str = ""
    sandbox: Literal["read-only", "workspace-write"] = "read-only"
    options: Mapping[str, Any] = Field(default={}, repr=False)
    """Keys of Codex's `config.toml`."""


class CodexAdapter(BuiltIn):
    file_kinds = ("text", "image")

    def __init__(self, folder: Path, env: Mapping[str, str], secrets: Secrets) -> None:
        super().__init__(folder, env, secrets)
        self._sdk = import_sdk("openai_codex.client", "openai-codex")
        self._variables = variables_with_prefix(env, "OPENAI_", "CODEX_")
        register_credentials(self._variables, secrets)

    async def run(self, target: CodexAgent, job: Job) -> str:
        job.may_have_effects = False
        config = self._sdk.CodexConfig(
            cwd=str(job.ctx.workspace),
            env=self._variables,
            config_overrides=self._provider_overrides(target),
        )
        # Not `AsyncCodex`, which takes no handler and accepts any request that reaches it.
        client = self._sdk.CodexClient(config, _decline)
        client.start()  # Not in the thread, where it could start after it had been closed.
        try:
            return await job.in_thread(_run_turn, client, target, job)
        finally:
            await asyncio.shield(job.in_thread(client.close))

    def _provider_overrides(self, target: CodexAgent) -> tuple[str, ...]:
        """Config overrides without which Codex ignores `OPENAI_*` and uses `codex login`."""
        key, url = self.env.get("OPENAI_API_KEY"), self.env.get("OPENAI_BASE_URL")
        if "model_provider" in target.options or not (key or url):
            return ()
        fields = {"name": "covey", "base_url": url or "https://api.openai.com/v1"}
        fields |= {"env_key": "OPENAI_API_KEY"} if key else {}
        entries = (f"model_providers.covey.{name}={json.dumps(v)}" for name, v in fields.items())
        return ('model_provider="covey"', *entries)


def _decline(method: str, _: Json) -> Json:
    is_approval = method.startswith(("item/commandExecution/", "item/fileChange/"))
    return {"decision": "decline"} if is_approval else {}


def _run_turn(client: Any, target: CodexAgent, job: Job) -> str:
    text, schema = job.transcript, strict(job.schema, GPT)
    if job.schema is not None and schema is None:
        text += "\n\n" + Output(job.schema, job.ctx.agent).instruction
    items = [{"type": "text", "text": text}]
    items += [{"type": "image", "url": data_url(image)} for image in job.images]
    client.initialize()
    started = client.thread_start(
        {
            "model": target.model,
            "developerInstructions": target.instructions or None,
            "cwd": str(job.ctx.workspace),
            "sandbox": target.sandbox,
            "approvalPolicy": "never",
            "ephemeral": True,
            "config": _SAFE_DEFAULTS | dict(target.options),
        }
    )
    job.may_have_effects = True
    turn = client.turn_start(started.thread.id, items, {"outputSchema": schema}).turn

    answer, counter, used_tools = None, UsageCounter(job), False
    while (event := client.next_turn_notification(turn.id)).method != "turn/completed":
        if event.method in ("item/started", "item/completed"):
            item = getattr(event.payload, "item", None)
            used_tools = used_tools or item is None or item.root.type not in _TEXT_ITEMS
        match event.method:
            case "item/agentMessage/delta":
                job.say(event.payload.delta)
            case "item/reasoning/summaryTextDelta":
                job.say(event.payload.delta, thinking=True)
            case "item/completed" if _is_answer(getattr(event.payload, "item", None)):
                answer = event.payload.item.root.text
            case "thread/tokenUsage/updated":  # It may be sent twice for one call.
                total = event.payload.token_usage.total
                counter.settle(tuple(getattr(total, name) or 0 for name in _COUNTS), started.model)
    # Only now is every call known: the program does not wait for its output to be read.
    job.may_have_effects = used_tools
    turn = event.payload.turn
    if turn.status.value != "completed" or answer is None:
        why = turn.error.message if turn.error else f"it ended {turn.status.value}, with no answer"
        raise CoveyError(f'"{job.ctx.agent}" failed: {why}')
    return str(answer)


def _is_answer(item: Any) -> bool:
    """An item of a kind that the SDK does not know is None."""
    if item is None or item.root.type != "agentMessage":
        return False
    return item.root.phase is None or item.root.phase.value != "commentary"
