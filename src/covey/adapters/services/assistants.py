"""OpenAI Assistants, rebuilt on the Responses API: hosted tools and a server-side conversation."""

from collections.abc import Mapping
from typing import Any

from pydantic import field_validator

from covey.adapters.base import BuiltIn
from covey.adapters.job import Job
from covey.adapters.task_parts import MODEL_FILES
from covey.agents.output import Output
from covey.execution.context import frame_of
from covey.models.model import ProviderModel
from covey.models.responses import file_part
from covey.models.schemas import GPT, strict
from covey.types.errors import ConfigError, CoveyError
from covey.types.schema import Options
from covey.types.values import as_text, digest

_NOTE = "openai-conversation"
_HOSTED = ("file_search", "code_interpreter", "web_search", "mcp")
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_RESERVED_KEYS = {"model", "instructions", "tools", "input", "stream", "store", "background"}
_CONVERSATION_KEYS = {"conversation", "previous_response_id"}


class OpenAIAssistant(Options):
    """A model with tools that OpenAI runs."""

    model: str
    """A model of the provider `openai`, unless written as `provider/model`."""
    instructions: str = ""
    description: str = ""
    tools: tuple[Mapping[str, Any], ...] = ()
    """In the format of the Responses API."""
    options: Mapping[str, Any] = {}
    """Further fields of each request, such as `reasoning`."""

    @field_validator("tools")
    @classmethod
    def _check_hosted(cls, tools: tuple[Mapping[str, Any], ...]) -> tuple[Mapping[str, Any], ...]:
        if any(tool.get("type") not in _HOSTED for tool in tools):
            raise ValueError(
                f"each type should be one of {', '.join(_HOSTED)}. Give functions to a ModelAgent, "
                "which can delegate to this agent."
            )
        return tools

    @field_validator("options")
    @classmethod
    def _check_not_reserved(cls, options: Mapping[str, Any]) -> Mapping[str, Any]:
        if taken := options.keys() & (_RESERVED_KEYS | _CONVERSATION_KEYS):
            raise ValueError(f"covey decides {min(taken)}. Remove that key.")
        return options


class AssistantsAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    async def run(self, target: OpenAIAssistant, job: Job) -> str:
        job.may_have_effects = False
        frame = frame_of(job.ctx)
        name = target.model if "/" in target.model else f"openai/{target.model}"
        model = frame.run.services.model(name)
        if not isinstance(model, ProviderModel):
            raise ConfigError(f'"{job.ctx.agent}" needs a provider\'s model, which {name} is not')
        for tool in target.tools:
            for secret in (tool.get("authorization"), *(tool.get("headers") or {}).values()):
                self.secrets.add(secret and secret.rpartition(" ")[2])
        client, access = await model.openai_client()
        client = client.with_options(max_retries=2)

        request = _request(target, job) | {"model": name.partition("/")[2]}
        conversation, unseen = None, job.history
        # Only the top-level agent has the session's turns, and those turns never overlap.
        if job.ctx.session is not None and frame.scope.depth == 0:
            if conversation := await _reusable_conversation(job, client, access):
                unseen = []
            else:
                conversation = (await client.conversations.create(**access)).id
        request |= {"conversation": conversation} if conversation else {"store": False}
        content = [{"type": "input_text", "text": job.text}]
        content += [file_part(file) for file in job.media]
        request["input"] = [*unseen, {"role": "user", "content": content}]

        if _has_effects(target):
            job.may_have_effects = True
            client = client.with_options(max_retries=0)  # The SDK would repeat the tools' calls.
        response = await _stream_response(job, client, request | access, name)
        answer = _answer(response, job.ctx.agent)
        if conversation:
            history_digest = digest([job.history, _as_recorded(job, answer)])
            frame.note(_NOTE, [conversation, response.output[-1].id, history_digest])
        return answer


def _has_effects(target: OpenAIAssistant) -> bool:
    """A stored prompt may have tools of its own. A container made for one call is thrown away."""
    return "prompt" in target.options or any(
        tool["type"] == "mcp" or isinstance(tool.get("container"), str) for tool in target.tools
    )


def _request(target: OpenAIAssistant, job: Job) -> dict[str, Any]:
    request: dict[str, Any] = {"extra_body": dict(target.options)}
    instructions = [target.instructions]
    if job.schema is not None:
        if schema := strict(job.schema, GPT):
            format = {"type": "json_schema", "name": "output", "schema": schema, "strict": True}
            request["extra_body"]["text"] = {**target.options.get("text", {}), "format": format}
        else:
            instructions.append(Output(job.schema, job.ctx.agent).instruction)
    # Sent as a message, the instructions would be added to the conversation again at each turn.
    fields = {"instructions": "\n\n".join(filter(None, instructions)), "tools": list(target.tools)}
    return request | {key: value for key, value in fields.items() if value}


async def _reusable_conversation(job: Job, client: Any, access: Mapping[str, Any]) -> str | None:
    """The id of the last turn's conversation, if it still matches covey's own history.

    A hook may have changed that turn's result. A turn that crashed, or that has since been erased,
    may have added to the conversation. OpenAI may have deleted it.
    """
    from openai import NotFoundError

    history = job.history
    note = await frame_of(job.ctx).run.services.last_turns_note(_NOTE, job.ctx)
    if not (note and history):
        return None
    conversation, last_item, history_digest = note
    if history_digest != digest([history[:-2], history[-1]["content"]]):
        return None
    try:
        page = await client.conversations.items.list(conversation, limit=1, order="desc", **access)
    except NotFoundError:
        return None
    return conversation if [item.id for item in page.data] == [last_item] else None


def _as_recorded(job: Job, answer: str) -> str:
    """The answer as it will appear in the next turn's history."""
    try:
        return answer if job.schema is None else as_text(Output(job.schema, "").parse(answer))
    except ValueError:
        return answer


async def _stream_response(job: Job, client: Any, request: Mapping[str, Any], model: str) -> Any:
    from openai import APIStatusError

    try:
        events = await client.responses.create(stream=True, **request)
    except APIStatusError as error:
        if error.status_code < 500:
            job.may_have_effects = False
        raise
    response = None
    async with events:
        async for event in events:
            if event.type == "response.output_text.delta":
                job.say(event.delta)
            elif event.type == "response.reasoning_summary_text.delta":
                job.say(event.delta, thinking=True)
            elif event.type == "error":
                raise CoveyError(f'"{job.ctx.agent}" failed: {event.message}')
            elif event.type in _FINAL_EVENTS:
                response = event.response
    if response is None:
        raise CoveyError(f'the reply to "{job.ctx.agent}" broke off before its end')
    if usage := response.usage:
        details = usage.input_tokens_details
        job.used(
            usage.input_tokens,
            usage.output_tokens,
            model=model,
            cached_tokens=details and details.cached_tokens,
            cache_write_tokens=details and details.cache_write_tokens,
        )
    return response


def _answer(response: Any, agent: str) -> str:
    if response.status != "completed":
        details = response.incomplete_details
        why = response.error.message if response.error else details and details.reason
        raise CoveyError(f'the reply to "{agent}" ended {response.status}: {why}')
    if any(item.type == "mcp_approval_request" for item in response.output):
        raise CoveyError(
            f'"{agent}" asked for approval of a hosted MCP tool, which covey cannot give. Put that '
            "server under mcp_servers and give it to a ModelAgent."
        )
    messages = [item for item in response.output if item.type == "message"]
    parts = messages[-1].content if messages else []
    if refusal := "".join(part.refusal for part in parts if part.type == "refusal"):
        raise CoveyError(f'the model of "{agent}" refused: {refusal}')
    if not parts:
        raise CoveyError(f'the reply to "{agent}" has no answer in it')
    return "".join(part.text for part in parts)
