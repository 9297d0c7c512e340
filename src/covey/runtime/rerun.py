"""Runs today's code against a recorded run, for a replay, a crash test and `check_runs`."""

import asyncio
from typing import Any

from covey.execution.calls import Call, ModelCall, Proceed, is_leaf
from covey.execution.context import call_agent
from covey.execution.execution import Execution
from covey.execution.run_state import RunState
from covey.execution.step_state import StepState
from covey.execution.waits import Approver
from covey.runtime.offline import NullWriter
from covey.runtime.services import RuntimeServices
from covey.types.messages import Reply
from covey.types.outcome import Outcome
from covey.types.task import Task
from covey.types.values import Json, plain

MAX_SECONDS = 60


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


def recorded_value(call: Call, past: StepState) -> Any:
    return Reply.from_json(past.value) if isinstance(call, ModelCall) else plain(past.value)
