"""GitHub Copilot, through `github-copilot-sdk` and the program that it drives."""

import asyncio
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import Field

from covey.adapters.base import BuiltIn
from covey.adapters.job import Job
from covey.adapters.services.sdk import import_sdk, register_credentials, variables_with_prefix
from covey.agents.output import Output
from covey.types.errors import ConfigError, CoveyError
from covey.types.schema import Options
from covey.types.secrets import Secrets

Action: TypeAlias = Literal["generate", "review", "explain", "fix", "test", "refactor", "chat"]

_ACTIONS: Mapping[str, str] = {
    "generate": "Write the code that the task describes.",
    "review": "Review the code. List its faults, worst first, each with its place and a remedy.",
    "explain": "Explain what the code does, and how.",
    "fix": "Find the cause of the fault and fix it, changing no more than that takes.",
    "test": "Write tests for the code, including its edge cases and failures.",
    "refactor": "Make the code clearer without changing what it does.",
    "chat": "",
}
# Which of these tools a model gets depends on the model's vendor.
_TOOLS = {"read": ("view", "glob", "grep", "rg"), "write": ("create", "edit", "apply_patch")}
_TOKENS = ("COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN")
_SYSTEM = ("PATH", "HOME", "LANG", "LC_", "TMP", "TEMP", "XDG_", "SYSTEMROOT", "USERPROFILE")
_NETWORK = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_", "NODE_EXTRA_CA_CERTS", "GH_HOST")
# The SDK's default is a minute, and it has no value for "none". covey's own limits apply.
_YEAR_SECONDS = 365 * 24 * 3600


class CopilotAgent(Options):
    """GitHub Copilot, working in the run's workspace."""

    model: str | None = None
    """Default: Copilot's own."""
    instructions: str = ""
    description: str = ""
    action: Action | None = None
    """Default: the `action` in the task's input, or else `chat`."""
    allow: tuple[Literal["read", "write"], ...] = ()
    """What Copilot may do with the files in the workspace."""
    provider: Mapping[str, Any] | None = Field(default=None, repr=False)
    """The SDK's `ProviderConfig`, for a model that is not GitHub's."""


class CopilotAdapter(BuiltIn):
    file_kinds = ("text", "image")

    def __init__(self, folder: Path, env: Mapping[str, str], secrets: Secrets) -> None:
        super().__init__(folder, env, secrets)
        self._sdk = import_sdk("copilot", "github-copilot-sdk")
        self._rpc = import_sdk("copilot.rpc", "github-copilot-sdk")
        self._token = next(filter(None, map(env.get, _TOKENS)), None)
        self._variables = variables_with_prefix(
            env, "COPILOT_", *_SYSTEM, *_NETWORK, *map(str.lower, _NETWORK)
        )
        secrets.add(self._token)
        register_credentials(self._variables, secrets)

    async def check(self, target: CopilotAgent | None) -> None:
        if target is not None and not (self._token or self._provider(target)):
            raise ConfigError(
                f"GitHub Copilot needs a token. Set {_TOKENS[0]} in the environment or in .env."
            )

    async def run(self, target: CopilotAgent, job: Job) -> str:
        job.may_have_effects = False
        await self.check(target)
        attachments = [
            {"type": "blob", "data": f.base64, "mimeType": f.media_type, "displayName": f.name}
            for f in job.images
        ]
        # In empty mode, with a temporary home, Copilot keeps no memory and loads no hook or plugin.
        with tempfile.TemporaryDirectory(prefix="covey-", ignore_cleanup_errors=True) as home:
            client = await job.in_thread(  # The first time, this may download the program.
                self._sdk.CopilotClient,
                mode="empty",
                base_directory=home,
                working_directory=str(job.ctx.workspace),
                env=self._variables,
                github_token=None if self._provider(target) else self._token,
                use_logged_in_user=False,
            )
            try:
                await client.start()
                session = await client.create_session(**self._session_options(target, job))
                reply = await session.send_and_wait(
                    job.transcript, attachments=attachments or None, timeout=_YEAR_SECONDS
                )
            finally:
                await asyncio.shield(client.force_stop())
        if reply is None or not reply.data.content:
            raise CoveyError(f'"{job.ctx.agent}" ended without an answer')
        return str(reply.data.content)

    def _provider(self, target: CopilotAgent) -> dict[str, Any] | None:
        names = ("base_url", "type", "api_key", "wire_api")
        found = {name: self.env.get(f"COPILOT_PROVIDER_{name.upper()}") for name in names}
        from_env = {name: value for name, value in found.items() if value and found["base_url"]}
        provider: dict[str, Any] = dict(target.provider or from_env)
        for secret in (provider.get("api_key"), provider.get("bearer_token")):
            self.secrets.add(secret)
        return provider or None

    def _session_options(self, target: CopilotAgent, job: Job) -> dict[str, Any]:
        action = job.task.input.get("action") if isinstance(job.task.input, dict) else None
        instructions = [target.instructions, _ACTIONS.get(target.action or str(action), "")]
        if job.schema is not None:
            instructions.append(Output(job.schema, job.ctx.agent).instruction)
        content = "\n\n".join(filter(None, instructions))
        return {
            "model": target.model or self.env.get("COPILOT_MODEL"),
            "provider": self._provider(target),
            "system_message": {"mode": "append", "content": content} if content else None,
            "working_directory": str(job.ctx.workspace),
            "available_tools": [f"builtin:{t}" for kind in target.allow for t in _TOOLS[kind]],
            "on_permission_request": partial(self._decide_permission, target, job),
            "streaming": True,
            "on_event": partial(_handle_event, job),
        }

    def _decide_permission(self, target: CopilotAgent, job: Job, request: Any, _: object) -> Any:
        allowed = request.kind in target.allow and not request.managed_approval_required
        if allowed and _stays_within(job.ctx.workspace.resolve(), request):
            if request.kind == "write":  # Only writes have effects, and each one asks here.
                job.may_have_effects = True
            return self._rpc.PermissionDecisionApproveOnce()
        return self._rpc.PermissionDecisionReject(feedback="You may not do that here.")


def _stays_within(root: Path, request: Any) -> bool:
    """Whether all paths are under `root`. Hidden paths (keys, journal, git hooks) are read-only."""
    writes = request.kind == "write"
    paths = [request.file_name if writes else request.path]
    for edit in (writes and request.file_edits) or ():
        paths += [side.path for side in (edit.before, edit.after) if side]
    for resolved in ((root / Path(path).expanduser()).resolve() for path in paths):
        if not resolved.is_relative_to(root):
            return False
        if writes and any(part.startswith(".") for part in resolved.relative_to(root).parts):
            return False
    return True


def _handle_event(job: Job, event: Any) -> None:
    data = event.data
    match event.type.value:
        case "assistant.message_delta":
            job.say(data.delta_content)
        case "assistant.reasoning_delta":
            job.say(data.delta_content, thinking=True)
        case "assistant.usage":
            job.used(
                data.input_tokens,
                data.output_tokens,
                model=data.model,
                cached_tokens=data.cache_read_tokens,
                cache_write_tokens=data.cache_write_tokens,
            )
