"""Gemini on Vertex AI, through `google-genai`."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import Any

from pydantic import Field

from covey.adapters.base import BuiltIn
from covey.adapters.job import Job
from covey.adapters.services.sdk import import_sdk
from covey.adapters.task_parts import MODEL_FILES
from covey.adapters.tool_calls import has_hosted_tools
from covey.types.errors import ConfigError, CoveyError
from covey.types.schema import Options
from covey.types.secrets import Secrets
from covey.types.values import Json


class VertexAgent(Options):
    """One call of a Gemini model on Vertex AI."""

    model: str
    instructions: str = ""
    description: str = ""
    project: str | None = None
    """Default: `GOOGLE_CLOUD_PROJECT`."""
    location: str | None = None
    """Default: `GOOGLE_CLOUD_LOCATION`, or else `global`."""
    credentials: Any = Field(default=None, repr=False)
    """From `google.auth`. Default: the application's default credentials."""
    options: Mapping[str, Any] = {}
    """Fields of the SDK's `GenerateContentConfig`."""


class VertexAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    def __init__(self, folder: Path, env: Mapping[str, str], secrets: Secrets) -> None:
        super().__init__(folder, env, secrets)
        self._sdk = import_sdk("google.genai", "google-genai")
        secrets.add(env.get("GOOGLE_API_KEY"))
        # A client keeps its access token and its connections, which belong to one event loop.
        self._clients: dict[object, dict[object, Any]] = defaultdict(dict)

    async def check(self, target: VertexAgent | None) -> None:
        if target is not None:
            self._auth_options(target)
            self._sdk.types.GenerateContentConfig(**target.options)

    async def shutdown(self) -> None:
        async with AsyncExitStack() as stack:
            for client in self._clients.pop(asyncio.get_running_loop(), {}).values():
                stack.callback(client.close)
                stack.push_async_callback(client.aio.aclose)

    async def run(self, target: VertexAgent, job: Job) -> str:
        job.may_have_effects = False
        client = await self._client(target, job)
        job.may_have_effects = has_hosted_tools(target.options)
        chunks = await client.aio.models.generate_content_stream(
            model=target.model, contents=_contents(job), config=_config(target, job)
        )
        reply = _Reply(job)
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    reply.add(chunk)
        finally:
            reply.report(target.model)
        return reply.answer()

    async def _client(self, target: VertexAgent, job: Job) -> Any:
        auth, clients = self._auth_options(target), self._clients[asyncio.get_running_loop()]
        key = (auth.get("project"), auth.get("location"), id(target.credentials))
        if key not in clients:
            url = self.env.get("GOOGLE_VERTEX_BASE_URL")
            client = await job.in_thread(
                self._sdk.Client, vertexai=True, http_options=url and {"base_url": url}, **auth
            )
            if clients.setdefault(key, client) is not client:
                client.close()
                await client.aio.aclose()
        return clients[key]

    def _auth_options(self, target: VertexAgent) -> dict[str, Any]:
        if project := target.project or self.env.get("GOOGLE_CLOUD_PROJECT"):
            location = target.location or self.env.get("GOOGLE_CLOUD_LOCATION") or "global"
            return {"project": project, "location": location, "credentials": target.credentials}
        if target.credentials is None and (key := self.env.get("GOOGLE_API_KEY")):
            return {"api_key": key}
        raise ConfigError(
            "Vertex AI needs a project. Pass project=, or set GOOGLE_CLOUD_PROJECT (or, for "
            "express mode, GOOGLE_API_KEY) in the environment or in .env."
        )


def _contents(job: Job) -> Json:
    roles = {"user": "user", "assistant": "model"}
    earlier = [{"role": roles[t["role"]], "parts": [{"text": t["content"]}]} for t in job.history]
    media = [{"inline_data": {"mime_type": f.media_type, "data": f.data}} for f in job.media]
    return [*earlier, {"role": "user", "parts": [*media, {"text": job.text}]}]


def _config(target: VertexAgent, job: Job) -> dict[str, Any]:
    # Disable the SDK's own tool loop, which would bypass covey's policy and journal.
    config = {**target.options, "automatic_function_calling": {"disable": True}}
    if target.instructions:
        config["system_instruction"] = target.instructions
    if job.schema is not None:
        config |= {"response_mime_type": "application/json", "response_json_schema": job.schema}
    return config


class _Reply:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._texts: list[str] = []
        self._usage: Any = None
        self._finish_reason = self._problem = ""

    def add(self, chunk: Any) -> None:
        if chunk.usage_metadata and chunk.usage_metadata.prompt_token_count:
            self._usage = chunk.usage_metadata  # Each holds the totals so far.
        if chunk.prompt_feedback and (reason := chunk.prompt_feedback.block_reason):
            self._problem = f"its prompt was blocked ({reason.value})"
        if not chunk.candidates:
            return
        candidate = chunk.candidates[0]
        if candidate.finish_reason:
            self._finish_reason = candidate.finish_reason.value
        for part in (candidate.content and candidate.content.parts) or ():
            if call := part.function_call:
                self._problem = f"it called {call.name}. Give functions to a ModelAgent"
            elif part.text:
                self._job.say(part.text, thinking=bool(part.thought))
                if not part.thought:
                    self._texts.append(part.text)

    def report(self, model: str) -> None:
        if usage := self._usage:
            self._job.used(
                usage.prompt_token_count + (usage.tool_use_prompt_token_count or 0),
                (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0),
                model=f"vertex/{model.rpartition('/')[2]}",
                cached_tokens=usage.cached_content_token_count,
            )

    def answer(self) -> str:
        text, problem = "".join(self._texts), self._problem
        if self._finish_reason != "STOP":
            how = f"ended with {self._finish_reason}" if self._finish_reason else "broke off"
            problem = problem or f"its reply {how}"
        if problem or not text:
            message = f'"{self._job.ctx.agent}" has no answer: {problem or "it gave no text"}'
            raise CoveyError(message, partial=text or None)
        return text
