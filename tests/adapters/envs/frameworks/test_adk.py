import threading

import pytest
from google.adk import Workflow
from google.adk.agents import Agent
from google.adk.apps import App
from google.adk.integrations.openai import OpenAILlm
from google.adk.tools import AgentTool, FunctionTool, LongRunningFunctionTool
from google.adk.tools.base_toolset import BaseToolset

from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    Pauses,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.envs.frameworks.common import MODEL, CallsPush, Report, Usual, team
from tests.emulator import Say

pytestmark = [
    pytest.mark.framework,
    pytest.mark.filterwarnings(r"ignore:\[EXPERIMENTAL\]:UserWarning"),
]


def agent(name="planner", **options):
    return Agent(name=name, model=OpenAILlm(model=MODEL), **options)


class TestAnAgent(
    CallsPush,
    Usual,
    Basics,
    Streams,
    ReportsUsage,
    Structured,
    Pauses,
    Effects,
    FailsWithoutEffects,
):
    manual = "Google ADK", "planner"

    def make(self, brain):
        return agent()

    def make_structured(self, brain):
        return agent(output_schema=Report)

    def make_pausing(self, brain, effect):
        def push(branch: str) -> str:
            effect()
            return "Pushed."

        return agent(tools=[FunctionTool(push, require_confirmation=True)])

    def make_with_tool(self, brain, effect):
        def push(branch: str) -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return agent(tools=[push])


async def test_an_apps_instruction_reads_the_input(runtime, emulator):
    emulator.script("Done.")
    app = App(name="trips", root_agent=agent(instruction="Plan for {city}."))

    outcome = await team(runtime, app).run("it", "Go.", input={"city": "Oslo"})

    assert outcome.result == "Done."
    assert "Plan for Oslo." in emulator.requests[0].system


@pytest.mark.filterwarnings("ignore:The `plugins` argument is deprecated")  # AgentTool passes it.
async def test_an_agent_used_as_a_tool_is_counted(runtime, emulator):
    call = Say(calls=[("inner", {"request": "Look."})], usage=(10, 1))
    emulator.script(call, Say("Seen.", usage=(10, 1)), Say("Done.", usage=(10, 1)))

    outcome = await team(runtime, agent(tools=[AgentTool(agent("inner"))])).run("it", "Go.")

    assert (outcome.result, outcome.usage.input_tokens) == ("Done.", 30)


async def test_a_workflow_gives_its_last_output_and_blocks_in_a_thread(runtime, emulator):
    def measure(node_input: str):
        on_the_loop = threading.current_thread() is threading.main_thread()
        return {"length": len(node_input), "on_the_loop": on_the_loop}

    emulator.script("Oslo")
    workflow = Workflow(name="trip", edges=[("START", agent(), measure)])

    outcome = await team(runtime, workflow).run("it", "Go.")

    assert (outcome.result, outcome.error) == ({"length": 4, "on_the_loop": False}, None)


async def test_toolsets_stay_open_until_the_runtime_closes(runtime, emulator):
    closed = []

    class Tools(BaseToolset):
        async def get_tools(self, readonly_context=None):
            return []

        async def close(self):
            closed.append(self)

    emulator.script("Done.")
    covey = team(runtime, agent(tools=[Tools()]))

    assert ((await covey.run("it", "Go.")).result, closed) == ("Done.", [])
    await covey.aclose()
    assert len(closed) == 1


async def test_waiting_for_a_long_running_tool_is_no_result(runtime, emulator):
    def order() -> None:
        """Orders."""

    emulator.script(Say(calls=[("order", {})]))

    outcome = await team(runtime, agent(tools=[LongRunningFunctionTool(order)])).run("it", "Go.")

    assert "waits for the result of order" in outcome.error.message
