"""LangGraph's compiled graphs and entrypoints. An interrupt is a pause."""

import copy
import inspect
import uuid
from contextlib import aclosing
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, convert_to_messages
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from covey.adapters.base import BuiltIn, Pause, Question
from covey.adapters.frameworks.langchain import (
    INTERRUPT,
    Observer,
    as_argument,
    conversation,
    messages_as_text,
    stream_message,
)
from covey.adapters.frameworks.langgraph_checkpoints import export_checkpoint, restore_saver
from covey.adapters.inputs import bind_inputs, unused_parts
from covey.adapters.job import Job
from covey.adapters.task_parts import MODEL_FILES
from covey.adapters.tool_calls import correction_text, question_about, rejection_text
from covey.execution.context import frame_of
from covey.types.errors import ConfigError, CoveyError
from covey.types.outcome import Answer
from covey.types.values import Json, as_text, digest

_ROOT = "__root__"
_BREAKPOINT = "breakpoint"
_SAVER_METHODS = ("get_tuple", "put", "put_writes", "get_transcript", "get_delta_channel_history")


class LangGraphAdapter(BuiltIn):
    file_kinds = MODEL_FILES

    async def run(self, target: Any, job: Job) -> object:
        job.may_have_effects = False
        thread = job.state["thread"] if job.state else _thread_id(target, job)
        config = {"configurable": {"thread_id": thread}}
        saver, graph = target.checkpointer, copy.copy(target)
        durable = isinstance(saver, BaseCheckpointSaver) and not isinstance(saver, InMemorySaver)
        if durable:
            graph.checkpointer = await _with_async_methods(saver, config, job)
        else:
            graph.checkpointer = restore_saver(saver, job.state and job.state["checkpoint"])
        has_begun = await graph.checkpointer.aget_tuple(config) is not None
        if job.state and not has_begun:
            raise ConfigError(
                f'"{job.ctx.agent}" cannot go on: its checkpointer no longer has the thread '
                f'"{thread}". Give the graph the checkpointer that it paused with.'
            )

        if job.state:
            input = _resume_input(job)
        elif has_begun:
            input = None  # LangGraph then continues the thread that an earlier attempt began.
        else:
            input = _input(graph, job)
        job.may_have_effects = has_begun or not _is_prebuilt(graph)
        output, interrupts = await _stream(graph, input, config, job, "sync" if durable else "exit")

        if interrupts is None:
            return _result(graph, output)
        reviews = {each.id: _review(each) for each in interrupts}
        questions = {k: q for each in interrupts for k, q in _questions(each, reviews[each.id])}
        if not interrupts:
            next_nodes = ", ".join((await graph.aget_state(config)).next) or "its end"
            questions[_BREAKPOINT] = Question(
                f"The graph is at a breakpoint. Go on to {next_nodes}?"
            )
        checkpoint = None if durable else export_checkpoint(graph.checkpointer, job.ctx.agent)
        return Pause({"thread": thread, "checkpoint": checkpoint, "reviews": reviews}, questions)


def _is_prebuilt(graph: Any) -> bool:
    """Whether `create_agent` made it. The nodes of any other graph can do anything."""
    metadata = (graph.config or {}).get("metadata", {})
    return bool(metadata.get("ls_integration") == "langchain_create_agent")


class _GraphObserver(Observer):
    def on_chain_start(self, *_: Any, metadata: Any = None, **__: Any) -> None:
        """Besides its model, a prebuilt agent has nodes for its tools and for its middleware."""
        if (metadata or {}).get("langgraph_node") not in (None, "__start__", "model"):
            self._job.may_have_effects = True


def _thread_id(graph: Any, job: Job) -> str:
    """A thread id that is stable across attempts, so that a durable checkpointer can resume."""
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        # Resuming the thread would pass a breakpoint that nobody has been asked about.
        return f"{job.ctx.run}-{uuid.uuid4().hex[:12]}"
    # Include the start time, since a run's id can be reused after a purge or in another journal.
    began = frame_of(job.ctx).run.state.started.at
    return f"{job.ctx.run}-{digest([job.ctx.key, began], 6)}"


async def _with_async_methods(saver: Any, config: Json, job: Job) -> Any:
    """`SqliteSaver` and `PostgresSaver` are sync only, so return a copy that uses threads."""
    try:
        await saver.aget_tuple(config)
    except NotImplementedError:
        blocking, saver = saver, copy.copy(saver)
        for name in filter(partial(hasattr, blocking), _SAVER_METHODS):
            setattr(saver, f"a{name}", partial(job.in_thread, getattr(blocking, name)))
    return saver


async def _stream(
    graph: Any, input: object, config: Json, job: Job, durability: str
) -> tuple[Any, list[Any] | None]:
    """The last output, and the interrupts: None if it finished, and empty at a breakpoint."""
    events = graph.astream(
        input,
        config | {"callbacks": [_GraphObserver(job)]},
        context=job.ctx.deps,
        stream_mode=["messages", "updates", "values"],
        output_keys=graph.output_channels,
        subgraphs=True,
        durability=durability,
    )
    output, paused = None, False
    interrupts: dict[str, Any] = {}
    async with aclosing(events):
        async for inner, mode, data in events:
            if mode == "messages" and isinstance(data[0], AIMessage):
                stream_message(job, data[0])
            elif mode == "values" and not inner:
                output = data
            elif mode == "updates" and not inner and isinstance(data, dict) and INTERRUPT in data:
                paused = True
                interrupts |= {each.id: each for each in data[INTERRUPT]}
    return output, list(interrupts.values()) if paused else None


def _input(graph: Any, job: Job) -> object:
    history = convert_to_messages(job.history)
    if builder := getattr(graph, "builder", None):
        channels = builder.schemas[builder.input_schema]
    elif isinstance(graph.input_channels, str):
        return as_argument(_parameter_of(graph), job, history)
    else:
        channels = {name: graph.channels[name] for name in graph.input_channels}
    if _ROOT in channels:
        return as_argument(channels[_ROOT].ValueType, job, history)

    state = {name: value for name, value in job.values.items() if name in channels}
    if "messages" in channels:
        return state | {"messages": conversation(job, history)}
    texts = [name for name, each in channels.items() if getattr(each, "ValueType", None) is str]
    # A state does not mark its inputs, so its first text key is required only if the task needs it.
    needs_text = not state or unused_parts(job, state).prompt
    return bind_inputs(job, texts[:1] if needs_text else [], channels)


def _parameter_of(entrypoint: Any) -> Any:
    kind = entrypoint.channels[entrypoint.input_channels].ValueType
    if isinstance(kind, str):  # Its module postpones annotations.
        (node,) = entrypoint.nodes.values()
        signature = inspect.signature(node.bound.func or node.bound.afunc, eval_str=True)
        return next(iter(signature.parameters.values())).annotation
    return kind


def _result(graph: Any, output: Any) -> object:
    if hasattr(graph, "builder") and isinstance(output, dict):
        if output.get("structured_response") is not None:
            return output["structured_response"]
        if output.get("messages"):
            (last,) = convert_to_messages(output["messages"][-1:])
            if last.type != "human":
                return messages_as_text(last)
    return messages_as_text(output)


def _review(interrupt: Any) -> Json:
    """The tool calls that `HumanInTheLoopMiddleware` asks about. None for any other interrupt."""
    match interrupt.value:
        case {"action_requests": [*calls], "review_configs": [*configs]}:
            allowed = [each["allowed_decisions"] for each in configs]
            calls = [call | {"allowed": a} for call, a in zip(calls, allowed, strict=True)]
            return {"batched": True, "calls": calls}
        case {"type": "tool_approval", "name": _, "args": _} if interrupt.response_schema:
            schema = interrupt.response_schema
            mapping = schema.get("discriminator", {}).get("mapping")
            only = schema.get("properties", {}).get("type", {}).get("const", "edit")
            call = interrupt.value | {"allowed": list(mapping or [only])}
            return {"batched": False, "calls": [call]}
    return None


def _questions(interrupt: Any, review: Json) -> list[tuple[str, Question]]:
    if review:
        return [
            (f"{interrupt.id}.{n}", question_about(call["name"], call["args"], _reason(call)))
            for n, call in enumerate(review["calls"])
        ]
    match interrupt.value:
        case str(text) if text:
            question = Question(text)
        case {"question": str(text)}:
            question = Question(text, interrupt.value)
        case _:
            question = Question("The graph waits for an answer.", interrupt.value)
    return [(interrupt.id, question)]


def _reason(call: Json) -> str:
    """The default description ends with the arguments, which an approval shows anyway."""
    return str(call.get("description", "")).partition(f"\n\nTool: {call['name']}\n")[0]


def _resume_input(job: Job) -> object:
    if answer := job.answers.get(_BREAKPOINT):
        if not answer.approved:
            message = f'"{job.ctx.agent}" stopped at a breakpoint: {answer.verdict}'
            raise CoveyError(message, kind="rejected")
        return None
    values = {}
    for id, review in job.state["reviews"].items():
        if review:
            calls = enumerate(review["calls"])
            decisions = [_decision(call, job.answers[f"{id}.{n}"]) for n, call in calls]
            values[id] = {"decisions": decisions} if review["batched"] else decisions[0]
        else:
            answer = job.answers[id]
            # Graphs write `if interrupt(...)`, so a rejection must be falsy even if it has data.
            values[id] = answer.approved and (True if answer.data is None else answer.data)
    return Command(resume=values)


def _decision(call: Json, answer: Answer) -> Json:
    allowed = call["allowed"]
    decline = "respond" if "respond" in allowed and "reject" not in allowed else "reject"
    if not answer.approved:
        return {"type": decline, "message": rejection_text(answer)}
    if answer.arguments not in (None, call["args"]):
        if "edit" not in allowed:
            return {"type": decline, "message": correction_text(answer)}
    elif "respond" in allowed and (answer.data is not None or "approve" not in allowed):
        reply = answer.verdict if answer.data is None else as_text(answer.data)
        return {"type": "respond", "message": reply}
    elif "approve" in allowed:
        return {"type": "approve"}
    arguments = call["args"] if answer.arguments is None else answer.arguments
    return {"type": "edit", "edited_action": {"name": call["name"], "args": arguments}}
