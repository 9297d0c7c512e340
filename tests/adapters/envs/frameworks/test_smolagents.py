import asyncio
import json
import threading

import pytest
from smolagents import CodeAgent, LogLevel, OpenAIModel, ToolCallingAgent, tool
from smolagents.local_python_executor import CodeOutput, PythonExecutor

from covey.testing.conformance import Basics, Effects, FailsWithoutEffects, ReportsUsage, Structured
from covey.types import events as ev
from tests.adapters.envs.frameworks.common import MODEL, Usual, team
from tests.adapters.support import Emulated
from tests.emulator import Say

pytestmark = pytest.mark.framework


def agent(kind=CodeAgent, **options):
    return kind([], OpenAIModel(MODEL), verbosity_level=LogLevel.OFF, **options)


def code(text, thought=""):
    return Say(f"{thought}<code>\n{text}\n</code>", usage=(10, 1))


class TestAToolCallingAgent(Usual, Basics, ReportsUsage, Effects, FailsWithoutEffects):
    manual = "smolagents", "scout"

    def make(self, brain):
        return agent(ToolCallingAgent)

    def say(self, seen, text):
        return Say(
            calls=[("push", {}) if "push" in seen.tools else ("final_answer", {"answer": text})]
        )

    def make_with_tool(self, brain, effect):
        @tool
        def push() -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return ToolCallingAgent([push], OpenAIModel(MODEL), verbosity_level=LogLevel.OFF)


class TestACodeAgent(Emulated, Basics, ReportsUsage, Structured, FailsWithoutEffects):
    def make(self, brain):
        return agent(stream_outputs=True)

    make_structured = make

    def say(self, seen, text):
        return code(f"final_answer({text if text.startswith('{') else json.dumps(text)})")


async def test_variables_do_not_outlast_a_call(runtime, emulator):
    covey = team(runtime, agent())
    emulator.script(code("secret = 7\nfinal_answer(secret)"))
    emulator.script(code("final_answer(secret)"), code("final_answer('unknown')"))

    assert [(await covey.run("it")).result for _ in range(2)] == [7, "unknown"]


async def test_a_managed_agent_is_counted_and_left_as_it_was(runtime, emulator):
    helper = agent(name="helper", description="Helps.")
    emulator.script(code("helper('Look.')\nfinal_answer(2)"), code("final_answer(1)"))

    outcome = await team(runtime, agent(managed_agents=[helper])).run("it")

    assert (outcome.result, outcome.usage.input_tokens, helper.memory.steps) == (2, 20, [])


async def test_its_working_streams_as_thinking(runtime, emulator):
    emulator.script(code("final_answer(1)", thought="Easy."))

    events = team(runtime, agent(stream_outputs=True)).stream("it")
    deltas = [each async for each in events if isinstance(each, ev.TextDelta)]

    assert "".join(each.text for each in deltas if each.thinking).startswith("Easy.")


async def test_running_out_of_steps_is_no_result(runtime, emulator):
    emulator.script(code("print(1)"), "A guess.")

    outcome = await team(runtime, agent(max_steps=1)).run("it")

    assert (outcome.error.kind, outcome.result) == ("error", "A guess.")


class Remote(PythonExecutor):
    def __init__(self):
        self.ran, self.removed = 0, threading.Event()

    def send_tools(self, tools):
        pass

    def send_variables(self, variables):
        pass

    def __call__(self, code_action):
        self.ran += 1
        return CodeOutput(output=None, logs="", is_final_answer=False)

    def cleanup(self):
        self.removed.set()


async def test_a_cancel_stops_the_steps_and_removes_the_calls_executor(runtime, emulator):
    made, asked, go = [], threading.Event(), threading.Event()

    class Sandboxed(CodeAgent):
        def create_python_executor(self):
            made.append(Remote())
            return made[-1]

    emulator.respond = lambda seen: asked.set() or (go.wait(60) and code("print(1)"))
    covey = team(runtime, agent(Sandboxed, executor_type="docker"))
    running = await covey.start("it")
    await asyncio.to_thread(asked.wait, 60)

    await covey.cancel(running.id)
    await running
    go.set()

    assert await asyncio.to_thread(made[1].removed.wait, 60)
    assert [each.ran for each in made] == [0, 1]


async def test_a_given_executor_is_not_replaced_by_a_local_one(runtime):
    outcome = await team(runtime, agent(executor=Remote())).run("it")

    assert "Use executor_type=" in outcome.error.message
