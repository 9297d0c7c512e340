"""CrewAI's crews, agents and flows. Each keeps state, so each call runs a copy."""

import copy
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from crewai import Agent, Crew, CrewOutput, Flow
from crewai.crews.utils import enable_agent_streaming
from crewai.events.stream_context import add_stream_sink
from crewai.flow.async_feedback import HumanFeedbackPending
from crewai.hooks.dispatch import HookAborted, InterceptionPoint, scoped_hooks
from crewai.lite_agent_output import LiteAgentOutput
from crewai.types.usage_metrics import UsageMetrics

from covey.adapters.base import BuiltIn
from covey.adapters.inputs import bind_inputs, require_all_bound, unused_parts
from covey.adapters.job import Job
from covey.adapters.tool_calls import has_hosted_tools
from covey.agents.first_message import whole_text
from covey.types.errors import CoveyError
from covey.types.values import as_text

_PLACEHOLDER = re.compile(r"\{([A-Za-z_][A-Za-z0-9_-]*)}")
_CANCEL_POINTS = (
    InterceptionPoint.PRE_STEP,
    InterceptionPoint.PRE_MODEL_CALL,
    InterceptionPoint.PRE_TOOL_CALL,
)


class CrewAIAdapter(BuiltIn):
    async def run(self, target: Any, job: Job) -> object:
        # Even its async methods block: on SQLite, on its event bus, and on some model calls.
        return await job.in_thread(_run, target, job)


def _run(target: Any, job: Job) -> object:
    def stop_if_cancelled(_: object) -> None:
        if job.cancelled.is_set():
            raise HookAborted("covey has cancelled this call")

    def before_tool(_: object) -> None:
        job.may_have_effects = True

    hooks = {point: [stop_if_cancelled] for point in _CANCEL_POINTS}
    hooks[InterceptionPoint.PRE_TOOL_CALL].insert(0, before_tool)
    job.may_have_effects = _acts_without_tools(target)
    # The sink and the hooks belong to this thread's context, and so see no other call.
    add_stream_sink(partial(_observe, job))
    with scoped_hooks(hooks):
        if isinstance(target, Crew):
            return _unwrapped(_run_crew(target, job))
        return _unwrapped((_run_flow if isinstance(target, Flow) else _run_agent)(target, job))


def _run_crew(original: Crew, job: Job) -> object:
    crew, inputs = original.copy(), job.values
    texts = [text for task in crew.tasks for text in (task.description, task.expected_output)]
    wanted = _placeholders([*texts, *(text for each in crew.agents for text in _persona(each))])
    rest = unused_parts(job, wanted)
    if rest.prompt or rest.context or rest.files or rest.input is not None:
        inputs["crewai_trigger_payload"] = whole_text(rest)
        # CrewAI does this itself only for a sequential crew.
        if crew.tasks and crew.tasks[0].allow_crewai_trigger_context is None:
            crew.tasks[0].allow_crewai_trigger_context = True
        if "crewai_trigger_payload" not in wanted and not any(
            task.allow_crewai_trigger_context for task in crew.tasks
        ):
            advice = "Add a placeholder, or set allow_crewai_trigger_context on one of its tasks."
            job.refuse_dropped(rest, advice)
    if job.history:
        inputs["crew_chat_messages"] = as_text(job.history)
    crew.stream = False  # Or it would return an iterator. The sink gets the chunks either way.
    enable_agent_streaming(crew.agents)
    return crew.kickoff(inputs)


def _run_agent(original: Agent, job: Job) -> object:
    agent = original.copy()
    unfilled = {name: f"{{{name}}}" for name in _placeholders(_persona(agent))}
    agent.interpolate_inputs(unfilled | job.values)
    enable_agent_streaming([agent])
    return agent.kickoff([*job.history, {"role": "user", "content": job.text}])


def _run_flow(original: Flow[Any], job: Job) -> object:
    flow, inputs = _copy_of_flow(original), job.values
    inputs.pop("id", None)  # CrewAI would restore the state that another call saved under it.
    if isinstance(flow.state, dict):
        require_all_bound(job, inputs)
    else:
        fields = [name for name in type(flow.state).model_fields if name != "id"]
        inputs = bind_inputs(job, (), fields)
    result = flow.kickoff(inputs)
    if isinstance(result, HumanFeedbackPending):
        raise CoveyError(
            f'the flow "{job.ctx.agent}" paused for feedback in {result.context.method_name}, '
            "and covey cannot resume a CrewAI flow. Split it there, with a manual_review step "
            "or ctx.approve between the two halves."
        )
    return result


def _copy_of_flow(original: Flow[Any]) -> Flow[Any]:
    """Copy a flow by hand: CrewAI cannot, and a subclass's `__init__` arguments are unknown."""
    kind = type(original)
    fields = {name: getattr(original, name) for name in original.model_fields_set}
    fields |= {"stream": False, "human_feedback_history": []}
    if not kind.flow_definition().methods:
        flow = kind.from_declaration(contents=original._definition, **fields)
    else:
        flow = object.__new__(kind)
        Flow.__init__(flow, **fields)
    for name in vars(original).keys() - vars(flow).keys():
        value = vars(original)[name]
        setattr(flow, name, copy.copy(value) if isinstance(value, list | dict | set) else value)
    state = copy.deepcopy(original.state)
    if isinstance(state, dict):
        flow._state = state | {"id": flow.flow_id}
    else:
        flow._state = state.model_copy(update={"id": flow.flow_id})
    return flow


def _persona(agent: Agent) -> tuple[str, ...]:
    return agent.role, agent.goal, agent.backstory


def _placeholders(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in _PLACEHOLDER.findall(text)}


def _acts_without_tools(target: Any) -> bool:
    """Flows, callbacks, output files, remote agents and hosted tools trigger no tool hook."""
    if isinstance(target, Crew):
        callbacks = (target.task_callback, target.step_callback)
        callbacks += (*target.before_kickoff_callbacks, *target.after_kickoff_callbacks)
        members = [*target.agents, target.manager_agent, *(task.agent for task in target.tasks)]
        return (
            any(callbacks)
            or any(task.callback or task.output_file for task in target.tasks)
            or any(_acts_without_tools(each) for each in members if each is not None)
        )
    if type(target) is not Agent:
        return True
    return bool(target.a2a or target.step_callback or has_hosted_tools(target.llm))


def _observe(job: Job, _source: object, event: Any) -> None:
    if event.type == "llm_stream_chunk" and not event.tool_call:
        job.say(event.chunk)
    elif event.type == "llm_thinking_chunk":
        job.say(event.chunk, thinking=True)
    elif event.type == "llm_call_completed" and (
        usage := UsageMetrics.from_provider_dict(event.usage)
    ):
        job.used(
            usage.prompt_tokens,
            usage.completion_tokens,
            model=event.model,
            cached_tokens=usage.cached_prompt_tokens,
            cache_write_tokens=usage.cache_creation_tokens,
        )


def _unwrapped(result: object) -> object:
    if not isinstance(result, CrewOutput | LiteAgentOutput):
        return result
    structured = (result.pydantic, getattr(result, "json_dict", None))
    return next((each for each in structured if each is not None), result.raw)
