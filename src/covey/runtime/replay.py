"""Runs today's agents against a recorded run, offline, and reports where they differ."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from covey.execution import requests
from covey.execution.calls import (
    AgentCall,
    Call,
    Middleware,
    ModelCall,
    Proceed,
    ToolCall,
    compose,
    is_leaf,
)
from covey.execution.cancelled import until_cancelled_again
from covey.execution.context import call_agent, frame_of
from covey.execution.frame import Frame
from covey.execution.middleware.hooks import hooks
from covey.execution.middleware.perform import perform
from covey.execution.middleware.record import (
    in_recorded_order,
    input_of,
    record,
    result_of,
)
from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.execution.undo import UndoFunction, with_variables_as_now
from covey.journal.export import read_run
from covey.journal.store import Store
from covey.runtime.manager import RunManager
from covey.runtime.offline import (
    NullWriter,
    execute,
    fail_if_unmerged,
    is_answered_from_record,
    offline_execution,
    offline_services,
)
from covey.runtime.replay_hooks import hook_difference, without_watchers
from covey.runtime.run_options import RUN_ID
from covey.types import events as ev
from covey.types.conversation import START_INSTRUCTIONS_NOTE
from covey.types.diff import diff
from covey.types.errors import ConfigError, Failure
from covey.types.outcome import Outcome
from covey.types.secrets import Secrets
from covey.types.shared import digest_input, mask_input
from covey.types.task import Task
from covey.types.values import Json, clip
from covey.workflows.definitions import DEFINITIONS
from covey.workflows.fan_in import WINNER


@dataclass(frozen=True, slots=True)
class Replay:
    """`differences` is empty if today's agents did what the recorded ones did."""

    outcome: Outcome
    differences: list[str]


async def recorded_events(store: Store, run: str | os.PathLike[str]) -> list[ev.Event]:
    """The events of a run in the journal, or of an exported file."""
    is_file = not isinstance(run, str) or run.endswith(".jsonl") or not RUN_ID.fullmatch(run)
    return read_run(run) if is_file else await store.verified_events(str(run))


async def replay(manager: RunManager, events: Sequence[ev.Event], deps: Any) -> Replay:
    middleware = without_watchers(manager.services.config.middleware)
    recorded = RunState(events)
    lacks_deps = recorded.started.has_deps and deps is None  # The hooks may need them.
    replayer = _Replayer(recorded, manager.services.secrets, None if lacks_deps else middleware)
    outcome = await _execute(manager, replayer, deps)
    return Replay(outcome, replayer.differences or replayer.differences_at_end(outcome))


async def undo_functions(manager: RunManager, run: str, deps: Any) -> dict[str, UndoFunction]:
    """The undo function of each step that today's code makes as it was recorded, by step."""
    events = await manager.services.store.verified_events(run)
    replayer = _Replayer(RunState(events), manager.services.secrets)
    await _execute(manager, replayer, deps)
    return replayer.undo_functions


async def _execute(manager: RunManager, replayer: "_Replayer", deps: Any) -> Outcome:
    recorded = replayer.recorded
    if recorded.terms.is_batch_or_evaluation:
        raise ConfigError(f"{recorded.started.run} only started other runs. Replay one of those.")
    started = replace(recorded.started, terms=replace(recorded.terms, budget={}))
    if started.origin:
        started.origin = replace(started.origin, definitions={})
    services = offline_services(manager)
    services.agent(started.agent)
    chain = compose(
        [replayer, record, replayer.repeat_merge_failure, hooks(services.config.middleware)],
        perform,
    )
    run = offline_execution(services, RunState([started]), NullWriter(), chain, deps)
    return await execute(run, recorded.root.input if recorded.root else started.task)


class _Replayer:
    """The first middleware in a replay. Answers model and tool calls from the recorded run."""

    def __init__(
        self,
        recorded: RunState,
        secrets: Secrets,
        middleware: Sequence[tuple[int, Middleware]] | None = None,
    ) -> None:
        """With `middleware`, what the hooks do to the answered calls is compared too."""
        self.recorded, self._middleware = recorded, middleware
        self._secrets = secrets
        self._reached: set[str] = set()
        self._served: set[str] = set()
        self.differences: list[str] = []
        self.undo_functions: dict[str, UndoFunction] = {}

    async def __call__(self, call: Call, proceed: Proceed) -> Any:
        frame = frame_of(call.ctx)
        past = self.recorded.steps.get(frame.key)
        if past is None or past.status == "new":
            await self._unrecorded(call)
        self._reached.add(frame.key)
        if not frame.keep_on_change and (changes := _input_diff(call, past)):
            await self._report(frame, f"{frame.key}: the {_input_noun(call)} changed\n{changes}")
        if isinstance(call, ToolCall) and call.target.undo:
            self.undo_functions[frame.key] = with_variables_as_now(call.target.undo)
        if past.status == "cancelled":
            await until_cancelled_again(frame, past)
            await self._report(frame, f"{frame.key}: was cancelled in the record, but not now")

        step = frame.state
        if is_answered_from_record(call, past):
            self._served.add(frame.key)
            if not past.finished:  # The recorded run ends here.
                await frame.run.block_forever(frame)
            if is_leaf(call):
                await self._compare_hooks(call, past)
                await self._replay_child_agents(frame, past)
            await in_recorded_order(frame, past)
            step.status, step.action, step.timed_out = past.status, past.action, past.timed_out
            step.value, step.error, step.notes = past.value, past.error, past.notes
            return result_of(call, same=True)
        # Decisions that depended on timing or on a model's window are reused, as on a resume.
        step.notes, step.reopenings = dict(past.notes or {}), past.reopenings
        step.notes.pop(DEFINITIONS, None)  # A replay uses today's agents.
        step.notes.pop(START_INSTRUCTIONS_NOTE, None)
        for child in past.children.values():
            expected = frame.run.state.step(child.key)
            expected.action, expected.name = child.action, child.name
        if frame.keep_on_change and isinstance(call, AgentCall):
            call = call.replace(task=Task.from_json(past.input))
        try:
            return await proceed(call)
        finally:
            if past.finished and not frame.run.ending:
                await in_recorded_order(frame, past)

    async def repeat_merge_failure(self, call: Call, proceed: Proceed) -> Any:
        """The middleware in the place of `Worktrees`."""
        result = await proceed(call)
        fail_if_unmerged(call, self.recorded.step(frame_of(call.ctx).key), result)
        return result

    async def _compare_hooks(self, call: Call, past: StepState) -> None:
        if self._middleware is not None and (
            difference := await hook_difference(self._middleware, call, past)
        ):
            await self._report(frame_of(call.ctx), f"{past.key}: {difference}")

    async def _replay_child_agents(self, frame: Frame, tool: StepState) -> None:
        """The tool is not run, but the agents that it called are, with their recorded tasks."""
        for name, past in tool.children.items():
            if past.action == "agent" and past.finished and past.name in frame.run.services.agents:
                child = Frame(frame.run, frame.scope, frame, name)
                await call_agent(child, past.name, Task.from_json(past.input), check=False)

    def differences_at_end(self, outcome: Outcome) -> list[str]:
        root = self.recorded.root
        if root is None or not root.finished:
            return []
        found = [f"{step.key}: was recorded, but is not called now" for step in self._missed(root)]
        then = _result_or_error(root.error, root.value)
        now = _result_or_error(outcome.error, outcome.result)
        if changes := diff(*map(self._secrets.mask, (then, now))):
            found.append(f"{root.key}: the result changed\n{changes}")
        return found

    def _missed(self, step: StepState) -> list[StepState]:
        if step.key not in self._reached:
            return [step] if step.finished else []
        # The losers of a race are not called.
        if step.key in self._served or WINNER in (step.notes or ()):
            return []
        return [missed for child in step.children.values() for missed in self._missed(child)]

    async def _unrecorded(self, call: Call) -> NoReturn:
        frame = frame_of(call.ctx)
        parent = self.recorded.steps.get(frame.key.rpartition("/")[0])
        siblings = parent.children.values() if parent else ()
        unreached = [each for each in siblings if each.key not in self._reached]
        if parent and not (parent.finished or unreached):  # The recorded run had not got this far.
            await frame.run.block_forever(frame)
        # An unnamed step's key holds a hash of its input, so a changed step looks like a new step.
        for past in unreached:
            is_similar = (past.action, past.name) == (call.action, call.name)
            if is_similar and (changes := _input_diff(call, past)):
                await self._report(frame, f"{past.key}: the {_input_noun(call)} changed\n{changes}")
        others = [f"{past.action} {past.name}" for past in unreached]
        instead = f"; the record has {clip(', '.join(others), 200)}" if others else ""
        await self._report(
            frame, f"{frame.key}: {call.action} {call.name} is called now, but was not{instead}"
        )

    async def _report(self, frame: Frame, difference: str) -> NoReturn:
        self.differences.append(difference)
        await frame.run.suspend_with_error(frame, Failure("changed", difference.partition("\n")[0]))


def _input_noun(call: Call) -> str:
    return {"agent": "task", "model": "request"}.get(call.action, "input")


def _result_or_error(error: Failure | None, result: Json) -> Json:
    return {"error": error.kind} if error else {"result": result}


def _input_diff(call: Call, past: StepState) -> str:
    secrets = frame_of(call.ctx).run.services.secrets
    if digest_input(now := mask_input(input_of(call), secrets)) == past.digest:
        return ""
    if isinstance(call, ModelCall) and past.action == "model":
        now = requests.joined([requests.difference(call.request)])
        return diff(_prompt(requests.whole(past)), _prompt(now))
    return diff(secrets.mask(past.input), now)


def _prompt(request: Json) -> Json:
    """What a model was told, without the model's name and its sampling settings."""
    prompt = {key: request.get(key) for key in ("instructions", "tools", "output_schema")}
    private = ("native", "thinking")
    messages = [{k: v for k, v in m.items() if k not in private} for m in request["messages"]]
    return prompt | {"messages": messages}
