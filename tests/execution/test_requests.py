"""A request is recorded as what it adds, and can be read back whole."""

import pytest

import covey
from covey.execution import requests
from covey.execution.run_state import RunState
from covey.testing import ScriptedModel
from covey.types.messages import ToolUse


@pytest.mark.parametrize("id", ["", "call_0", "call_{}"], ids=["none", "repeated", "unique"])
async def test_each_turn_records_only_what_is_new_whatever_the_ids_of_its_calls(runtime, id):
    def answer(request):
        turn = len(request.messages) // 2
        use = ToolUse(id.format(turn), "fetch", {"n": turn})
        return covey.Reply(covey.Message("assistant", calls=(use,))) if turn < 6 else "Done."

    fetch = covey.tool(lambda n: n, name="fetch", read_only=True)
    made = runtime(covey.ModelAgent("a", tools=[fetch]), model=(model := ScriptedModel(answer)))
    outcome = await made.run("a", "Go.")

    steps = RunState(await made.events(outcome.run)).root.children.values()
    turns = [step for step in steps if step.action == "model"]
    assert max(len(turn.input["messages"]) for turn in turns) <= 2
    assert [requests.exact(turn)["messages"] for turn in turns] == [
        [message.to_json() for message in request.messages] for request in model.requests
    ]
