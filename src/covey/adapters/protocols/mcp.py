"""An MCP tool as an agent: a server's tool, or a local function that returns MCP results."""

import contextlib
import math
from dataclasses import replace
from functools import partial

from pydantic import ValidationError

from covey.adapters.base import BuiltIn
from covey.adapters.declared import McpAgent
from covey.adapters.inputs import unused_parts
from covey.adapters.job import Job
from covey.adapters.protocols.payload import render_template
from covey.adapters.task_parts import ALL_FILES
from covey.agents.first_message import whole_text
from covey.execution.context import Context, call_from_code, frame_of
from covey.execution.threads import invoke
from covey.execution.tool import Arguments, FunctionStep
from covey.tools.mcp.results import reason_of, value_of
from covey.tools.mcp.sdk import require_sdk
from covey.types.errors import ConfigError, CoveyError
from covey.types.schema import explain
from covey.types.task import Task
from covey.types.values import Json, decode

_ADVICE = "Pass only what it takes, or set the agent's `arguments`."


class McpAdapter(BuiltIn):
    """The tool's call is the step with the effect, so the policy and the tool's hints apply."""

    file_kinds = ALL_FILES
    gets_unmasked_task = True

    async def run(self, target: McpAgent | str, job: Job) -> Json:
        if isinstance(target, str):
            target = McpAgent.of({"tool": target}, f'agent "{job.ctx.agent}"')
        services = frame_of(job.ctx).run.services
        tool = await services.tool_lookup.tool(target.tool, job.ctx) if target.tool else None
        if tool is None:
            require_sdk(f'agent "{job.ctx.agent}"')
        if target.arguments is not None:
            arguments = await render_template(target.arguments, job, None)
        elif tool:
            arguments, dropped = _arguments(job, tool.parameters)
            known = ", ".join(tool.parameters.get("properties", {})) or "none"
            job.refuse_dropped(dropped, f"Its tool's arguments are: {known}. {_ADVICE}")
        else:
            arguments = job.values
            job.refuse_dropped(unused_parts(job, arguments), _ADVICE)
        if not isinstance(arguments, dict):
            raise ConfigError(f'the arguments of "{job.ctx.agent}" should be a mapping')
        handle = partial(_handle, target)
        called = tool or FunctionStep(name=job.ctx.agent, invoke=handle, timeout=math.inf)
        if job.on_interrupt:
            called = replace(called, on_interrupt=job.on_interrupt)
        return await call_from_code(job.ctx, called, arguments, called.name)


def _arguments(job: Job, schema: Json) -> tuple[Arguments, Task]:
    """The tool's arguments and the task's unused parts. One missing text argument gets the rest."""
    task, known = job.task, schema.get("properties", {})
    if task.input is None:
        with contextlib.suppress(ValueError):  # A model that delegates may put them in the prompt.
            if isinstance(parsed := decode(task.prompt), dict) and parsed.keys() <= known.keys():
                return parsed, replace(task, prompt="")
    keys = task.input if isinstance(task.input, dict) else {}
    missing = [name for name in schema.get("required") or known if name not in keys]
    texts = [name for name in missing if known.get(name, {}).get("type", "string") == "string"]
    undeclared = {key: value for key, value in keys.items() if key not in known}
    rest = (undeclared or None) if isinstance(task.input, dict) else task.input
    has_more = task.prompt or task.context or task.files
    if len(texts) != 1 or not (has_more or rest is not None):
        # A server may ignore the keys that its tool does not declare.
        takes_any = keys and schema.get("additionalProperties", not known) is not False
        return keys, replace(task, input=None if takes_any else rest)
    if isinstance(rest, str) and not has_more:
        return {texts[0]: rest}, Task()
    text = job.after_history(whole_text(replace(task, input=rest)))
    arguments = {key: value for key, value in keys.items() if key in known} | {texts[0]: text}
    return arguments, Task(files=tuple(job.media))


async def _handle(target: McpAgent, arguments: Arguments, ctx: Context) -> Json:
    from mcp_types import CallToolResult

    assert target.handler is not None
    answer = await invoke(partial(target.handler, arguments), name=ctx.key)
    try:
        result = CallToolResult.model_validate(answer)
    except ValidationError as error:
        raise CoveyError(
            f'the handler of "{ctx.agent}" ran, but gave no MCP result ({explain(error)}). '
            'Return {"content": [{"type": "text", "text": ...}]}.',
            kind="result",
        ) from None
    if result.is_error:
        raise CoveyError(f'"{ctx.agent}" failed: {reason_of(result)}', kind="tool")
    return value_of(result)
