"""The agent loop: call the model, run its tool calls, repeat. A resume runs the same loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from covey.agents.citations import CitationCheck
from covey.agents.loop_guard import LoopGuard
from covey.agents.output import Output
from covey.agents.project_instructions import PathInstructions
from covey.agents.steering import Steering
from covey.agents.tool_execution import ToolExecutor
from covey.agents.transcript import Transcript
from covey.execution.context import Context, call_model, frame_of
from covey.execution.frame import Frame
from covey.execution.handoffs import hand_off
from covey.execution.middleware.withholding import release
from covey.execution.protocols import Model
from covey.execution.requests import call_name, turn_name
from covey.execution.tool import Tool
from covey.guard.instruction_files import Audience
from covey.tools.conversation import HANDOFF
from covey.types.errors import CoveyError, StepError
from covey.types.messages import Message, Reply, Request
from covey.types.secrets import MARK, holds_mask
from covey.types.task import Task
from covey.types.values import Json


@dataclass(frozen=True, slots=True)
class LoopConfig:
    """What the loop needs to know about an agent. `request` lacks only messages and tools."""

    request: Request
    model: Model
    tools: Sequence[Tool]
    output: Output | None
    hands_off: bool = False
    """The tool called `handoff` is covey's own, and a successful call of it ends the loop."""
    has_knowledge: bool = False
    audience: Audience | None = None


async def run_loop(config: LoopConfig, task: Task, ctx: Context) -> Any:
    frame = frame_of(ctx)
    is_held_for_hooks = frame.screened_by is frame
    answer = await _loop(config, task, ctx)
    if frame.screened_by is frame and not is_held_for_hooks:
        release(frame, answer, changed=False)
    return answer


async def _loop(config: LoopConfig, task: Task, ctx: Context) -> Any:
    frame = frame_of(ctx)
    transcript = Transcript(
        frame, config.request, config.model, task.masked(frame.run.services.secrets)
    )
    executor = ToolExecutor(frame, config.tools, transcript.excerpts, config.model.context)
    executor.load_tools_called_in(task.history)
    guard = LoopGuard(frame, transcript, typed=config.output is not None)
    steering = Steering(frame, transcript)
    path_instructions = PathInstructions(ctx, transcript, config.audience)
    citations = CitationCheck(frame, task, has_knowledge=config.has_knowledge)
    limit = frame.scope.limits.iterations

    for turn in range(1, limit + 1):
        guard.warn_of_limit(turn)
        await steering.add_before(turn)
        citations.before_turn()
        reply = await _ask(frame, transcript, executor, turn, answer_now=guard.wants_answer)
        message = transcript.add_reply(reply, turn)
        frame.partial = message.text or frame.partial

        if message.calls:
            results = await executor.run(message.calls, turn, stop=reply.stop)
            transcript.add_results(message.calls, results)
            if config.hands_off and (chosen := _handoff_in(frame, message, turn)):
                return await hand_off(
                    ctx, chosen["handed_to"], chosen["reason"], transcript.so_far()
                )
            await path_instructions.add_after(turn, message.calls)
            guard.saw_calls(message.calls, results)
        elif reply.stop == "refusal":
            guard.give_up("refusal", "the model declined to answer")
        elif reply.stop == "length":
            guard.give_up("max_output", "the answer was cut off at the limit of max_output")
        elif reply.stop == "end" and not (message.text.strip() or guard.has_acted):
            guard.saw_bad_answer("the reply is empty")
        elif reply.stop == "end" and turn < limit and steering.has_message_for(turn + 1):
            continue
        elif reply.stop == "end":
            try:
                output = config.output
                answer = _unless_masked(output.parse(message.text)) if output else message.text
                await citations.check(answer, turn)
                return answer if output else transcript.with_sources(answer)
            except ValueError as problem:
                guard.saw_bad_answer(str(problem))

    reached = f'"{ctx.agent}" reached its limit of {limit} iterations (limits.iterations)'
    raise CoveyError(reached, kind="iterations")


def _handoff_in(frame: Frame, message: Message, turn: int) -> Json:
    """The result of the reply's first `handoff` call that succeeded, or None."""
    for number, call in enumerate(message.calls, 1):
        if call.name == HANDOFF:
            step = frame.state.children[call_name(turn, number, call.name)]
            if step.status == "completed" and isinstance(step.value, dict):
                return step.value
    return None


def _unless_masked(answer: Json) -> Json:
    """Refuse a typed answer that holds a masked secret, since code will act on it."""
    if holds_mask(answer):
        raise ValueError(f"it holds {MARK}, which hides a secret from you and is no real value")
    return answer


async def _ask(
    frame: Frame, transcript: Transcript, executor: ToolExecutor, turn: int, *, answer_now: bool
) -> Reply:
    """One model turn. Recovers from an overflow, stale thinking and refused images of tools."""
    name = turn_name(turn)
    await transcript.fit(executor.specs, turn, before=name)
    recovered: set[str] = set()
    while True:
        request = transcript.request(executor.specs, answer_now=answer_now)
        try:
            return await call_model(frame.child(name), request)
        except StepError as error:
            if error.kind == "tool_image" and transcript.drop_refused_images(str(error)):
                continue
            if error.kind in recovered or error.kind not in ("context", "stale_thinking"):
                raise
            recovered.add(error.kind)
            if error.kind == "context":
                window = transcript.learn_window(error, request, turn)
                has_fewer_tools = executor.search_if_too_many(window, note=f"tool_search-{turn}")
                if not (await transcript.shrink(turn) or has_fewer_tools):
                    raise transcript.nothing_fits(str(error)) from error
            else:
                transcript.forget_native_data()
