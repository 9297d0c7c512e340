"""A value whose JSON would lose something is refused wherever it leaves a step."""

import math

import pytest

import covey
from covey.bus import Result

LOSSY = [({1: 100, "1": 200}, "appears twice"), ([math.inf], "not a finite number")]
ROUTES = {
    "step": ("result", lambda ctx, value: ctx.step("make", lambda: value)),
    "tool": ("result", lambda ctx, value: ctx.call_tool(covey.tool(lambda: value, name="make"))),
    "agent": ("result", lambda ctx, value: ctx.call(covey.agent(lambda: value, name="make"))),
    "input": ("config", lambda ctx, value: ctx.call("take", input=value)),
    "arguments": ("config", lambda ctx, value: ctx.call_tool("take", {"value": value})),
    "approval": ("config", lambda ctx, value: ctx.approve("Go on?", data=value)),
    "blackboard": ("config", lambda ctx, value: ctx.blackboard.write("key", value)),
    "message": ("config", lambda ctx, value: ctx.publish(Result(result=value))),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("value", "problem"), LOSSY)
async def test_a_lossy_value_is_refused(runtime, route, value, problem):
    kind, send = ROUTES[route]

    async def sender(task, ctx):
        await send(ctx, value)

    tool = covey.tool(lambda value: value, name="take")
    outcome = await runtime(covey.agent(lambda: None, name="take"), tools=[tool]).run(sender)

    assert outcome.error.kind == kind
    assert problem in outcome.error.message


@pytest.mark.parametrize(("value", "problem"), LOSSY)
async def test_a_lossy_input_starts_no_run(runtime, value, problem):
    with pytest.raises(covey.ConfigError, match=problem):
        await runtime().run(covey.agent(lambda: None, name="take"), input=value)
