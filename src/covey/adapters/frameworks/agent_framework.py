"""Agents of Microsoft's Agent Framework."""

from collections.abc import Mapping
from typing import Any

from agent_framework import (
    Agent,
    AgentSession,
    Content,
    FunctionTool,
    HistoryProvider,
    Message,
    Workflow,
    WorkflowAgent,
)

from covey.adapters.base import BuiltIn, Pause, Question
from covey.adapters.job import Job
from covey.adapters.task_parts import MODEL_FILES
from covey.adapters.usage_counter import UsageCounter
from covey.types.errors import ConfigError, CoveyError

_TOKEN_KINDS = ("input", "output", "cache_read_input", "cache_creation_input")


class AgentFrameworkAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    async def check(self, target: Any) -> None:
        if isinstance(target, Workflow | WorkflowAgent):
            raise ConfigError(
                "an Agent Framework workflow keeps its state from one run to the next, so calls "
                "would see each other. Build and run it inside a function agent."
            )

    async def run(self, target: Any, job: Job) -> object:
        job.may_have_effects = False
        await self.check(target)
        if job.state is None:
            session, messages = target.create_session(), _conversation(job)
        else:
            session = AgentSession.from_dict(job.state["session"])
            messages = _approval_responses(job)
        deps = job.ctx.deps
        options = {"function_invocation_kwargs": dict(deps)} if isinstance(deps, Mapping) else {}

        job.may_have_effects = not _reports_tool_calls(target)
        counter = UsageCounter(job)
        async with target.run(messages, stream=True, session=session, **options) as stream:
            async for update in stream:
                for content in update.contents:
                    if content.type in ("text", "text_reasoning"):
                        job.say(content.text or "", thinking=content.type == "text_reasoning")
                    elif content.type == "usage":
                        _report_usage(content, counter, target)
                    elif content.type != "error":  # Such as a call, which is shown before it runs.
                        job.may_have_effects = True
            response = await stream.get_final_response()

        if requests := response.user_input_requests:
            questions = {each.id: _question(each, job) for each in requests}
            state = {"session": session.to_dict(), "asked": [each.to_dict() for each in requests]}
            return Pause(state, questions)
        # The response's own text would include what was said before each tool call.
        text = next((each.text for each in reversed(response.messages) if each.text), "")
        errors = [c for m in response.messages[-1:] for c in m.contents if c.type == "error"]
        if errors or response.finish_reason in ("length", "content_filter"):
            problem = errors[0].message if errors else response.finish_reason
            message = f'"{job.ctx.agent}" stopped before it had finished: {problem}'
            raise CoveyError(message, partial=text)
        return text if response.value is None else response.value


def _reports_tool_calls(agent: Any) -> bool:
    """A provider runs hosted tools unseen, and a context provider may add some."""
    return (
        type(agent) is Agent
        and all(isinstance(tool, FunctionTool) for tool in agent.default_options.get("tools", ()))
        and all(isinstance(each, HistoryProvider) for each in agent.context_providers)
    )


def _conversation(job: Job) -> list[Any]:
    media = [Content.from_data(f.data, f.media_type) for f in job.media]
    earlier = [Message(turn["role"], [turn["content"]]) for turn in job.history]
    return [*earlier, Message("user", [job.text, *media])]


def _approval_responses(job: Job) -> list[Any]:
    asked = [Content.from_dict(each) for each in job.state["asked"]]
    verdicts = [each.to_function_approval_response(job.answers[each.id].approved) for each in asked]
    return [Message("user", verdicts)]


def _question(request: Any, job: Job) -> Question:
    if request.type != "function_approval_request":
        raise CoveyError(
            f'"{job.ctx.agent}" waits for {request.type}. Of Agent Framework\'s pauses, covey '
            "answers only tool approvals."
        )
    # With no `tool`, nobody can correct the arguments, which the session has already fixed.
    call = request.function_call
    return Question(f"Allow {call.name}?", call.parse_arguments() or {})


def _report_usage(content: Any, counter: UsageCounter, agent: Any) -> None:
    usage = {key: n for key, n in content.usage_details.items() if isinstance(n, int)}
    chosen = getattr(agent, "default_options", {}).get("model")
    model = chosen or getattr(getattr(agent, "client", None), "model", None)
    # With "replace", the usage is the run's total so far.
    report = counter.settle if content.merge_mode == "replace" else counter.add
    report(tuple(usage.get(f"{kind}_token_count", 0) for kind in _TOKEN_KINDS), model)
