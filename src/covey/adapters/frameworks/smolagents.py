"""smolagents' tool-calling agents and code agents."""

from contextlib import ExitStack
from copy import copy
from io import BytesIO
from typing import Any

from PIL import Image
from smolagents import (
    ActionStep,
    AgentMaxStepsError,
    ChatMessageStreamDelta,
    CodeAgent,
    FinalAnswerStep,
    LocalPythonExecutor,
    PlanningStep,
    ToolCall,
    ToolCallingAgent,
)
from smolagents.memory import AgentMemory, CallbackRegistry
from smolagents.monitoring import Monitor

from covey.adapters.base import BuiltIn
from covey.adapters.job import Job
from covey.adapters.tool_calls import has_hosted_tools
from covey.types.errors import ConfigError, CoveyError


class SmolagentsAdapter(BuiltIn):
    file_kinds = ("text", "image")

    async def run(self, target: Any, job: Job) -> object:
        return await job.in_thread(_run, target, job)


def _run(target: Any, job: Job) -> object:
    job.may_have_effects = False
    images = [Image.open(BytesIO(file.data)) for file in job.images]
    answer = None
    with ExitStack() as executors:
        agent = _isolated_copy(target, job, executors)
        is_plain = type(agent) in (CodeAgent, ToolCallingAgent)
        job.may_have_effects = not is_plain or has_hosted_tools(agent.model)
        for event in agent.run(job.transcript, stream=True, images=images or None):
            if isinstance(event, ChatMessageStreamDelta):
                job.say(event.content or "", thinking=True)
            elif isinstance(event, ToolCall):  # Or code. Either runs when the next event is read.
                job.may_have_effects = True
            elif isinstance(event, FinalAnswerStep):
                answer = event.output
    if isinstance(answer, str):  # It may be smolagents' subclass, `AgentText`.
        answer = str(answer)
    if isinstance(getattr(agent.memory.steps[-1], "error", None), AgentMaxStepsError):
        message = f'"{job.ctx.agent}" reached its max_steps of {agent.max_steps} with no answer'
        raise CoveyError(message, partial=answer)
    return answer


def _isolated_copy(original: Any, job: Job, executors: ExitStack) -> Any:
    """An agent keeps its steps and its code's variables, so each call works on a copy."""
    agent = copy(original)
    agent.state = dict(original.state)
    agent.memory = AgentMemory(original.system_prompt)
    agent.monitor = Monitor(agent.model, agent.logger)
    agent.managed_agents = {
        name: _isolated_copy(each, job, executors) for name, each in original.managed_agents.items()
    }
    if hasattr(original, "python_executor"):
        agent.python_executor = _executor(original, executors)

    def count(step: Any) -> None:
        if usage := step.token_usage:
            job.used(usage.input_tokens, usage.output_tokens, model=agent.model.model_id)
        if job.cancelled.is_set():
            agent.interrupt()

    agent.step_callbacks = CallbackRegistry()
    for kind in (ActionStep, PlanningStep):
        agent.step_callbacks.register(kind, count)
    for kind, callbacks in original.step_callbacks._callbacks.items():
        for callback in callbacks:
            if callback == original.monitor.update_metrics:
                callback = agent.monitor.update_metrics
            agent.step_callbacks.register(kind, callback)
    return agent


def _executor(agent: Any, executors: ExitStack) -> Any:
    if isinstance(agent.python_executor, LocalPythonExecutor):
        executor = copy(agent.python_executor)
        executor.state, executor.custom_tools = dict(executor.state), dict(executor.custom_tools)
        return executor
    if agent.executor_type == "local":
        # `create_python_executor` would run the code in this process, outside the given sandbox.
        raise ConfigError(
            "a CodeAgent that was given executor= would share it between calls. Use executor_type= "
            "and executor_kwargs=, or build the agent inside a function agent."
        )
    executor = agent.create_python_executor()
    executors.callback(executor.cleanup)
    return executor
