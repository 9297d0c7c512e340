"""Runs today's code against a recorded run, with no model, no server and no write to the journal.

A replay, a crash test and `check_runs` all do that.
"""

import asyncio
from dataclasses import dataclass
from typing import Any, NoReturn

from covey.execution.calls import AgentCall, Call, ModelCall, Proceed, is_leaf
from covey.execution.context import call_agent
from covey.execution.execution import Execution
from covey.execution.protocols import Listener, Model, ModelLike
from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.execution.typed_results import validation_failure
from covey.execution.waits import Approver
from covey.execution.worktrees import FAILED_VALIDATION, RESULT, latest_note, latest_number
from covey.runtime.manager import RunManager
from covey.runtime.services import RuntimeServices
from covey.runtime.tool_lookup import ToolLookup
from covey.types import events as ev
from covey.types.errors import ConfigError, CoveyError
from covey.types.messages import Reply, Request
from covey.types.outcome import Answer, Outcome
from covey.types.task import Task
from covey.types.values import Json, plain

MAX_SECONDS = 60


def offline_services(manager: RunManager) -> RuntimeServices:
    services = _OfflineServices(manager.services.config, manager.run_child)
    services.tool_lookup = ToolLookup(services.registry, services.mcp, None)
    return services


class _OfflineServices(RuntimeServices):
    def choose_models(self, own: ModelLike | None, terms: ev.Terms) -> list[Model]:
        try:
            return super().choose_models(own, terms)
        except ConfigError:  # No model is called, so none has to exist.
            return [_AbsentModel()]


@dataclass(frozen=True)
class _AbsentModel:
    name = "absent/model"
    context = max_output = cache_minimum = price = None

    async def reply(self, request: Request, listener: Listener) -> Reply:
        raise AssertionError("a replay reached a model")


class NullWriter:
    def append(self, event: ev.Event) -> None:
        pass

    announce = append

    async def flush(self, *, sync: bool = False) -> None:
        pass

    async def once(self, id: str, work: object) -> NoReturn:
        raise AssertionError("a replay reached shared state")

    async def attach(self, texts: object) -> None:
        pass

    async def post(self, wait: str, answer: Answer) -> Answer:
        return answer

    async def answers(self) -> dict[str, Answer]:
        return {}


def offline_execution(
    services: RuntimeServices, state: RunState, writer: NullWriter, chain: Proceed, deps: Any
) -> Execution:
    workspace = services.config.workspace
    return Execution(
        state, writer, services, chain, workspace=workspace, approver=Approver(), deps=deps
    )


async def execute(run: Execution, task: Json) -> Outcome:
    name = run.state.started.agent
    root_task = Task.from_json(task)
    return await run.execute(lambda top: call_agent(top.child(name), name, root_task, check=False))


async def execute_with_timeout(run: Execution, task: Json) -> Outcome:
    """The outcome is `interrupted` after `MAX_SECONDS`."""
    timer = asyncio.get_running_loop().call_later(MAX_SECONDS, run.stop, "interrupted")
    try:
        return await execute(run, task)
    finally:
        timer.cancel()


def is_answered_from_record(call: Call, past: StepState) -> bool:
    """False for a call whose code runs again, so that its child steps are answered instead."""
    timed_out = past.error is not None and past.error.kind == "timeout"
    refused = past.error is not None and not past.children and call.action == "tool"
    return is_leaf(call) or timed_out or refused or bool(past.adopted) or call.action == "step"


def fail_if_unmerged(call: Call, past: StepState, result: Json) -> None:
    """No worktree is merged offline, so raise a recorded validation error or conflict again."""
    if not (past.error and isinstance(call, AgentCall)):
        return
    notes, key = past.notes or {}, f"{RESULT}{latest_number(past)}"
    has_same_result = key in notes and notes[key] == result
    is_valid_now = latest_note(past, FAILED_VALIDATION) and not validation_failure(call, result)
    if has_same_result and not is_valid_now:
        raise CoveyError(past.error.message, kind=past.error.kind, partial=past.value)


def recorded_value(call: Call, past: StepState) -> Any:
    return Reply.from_json(past.value) if isinstance(call, ModelCall) else plain(past.value)
