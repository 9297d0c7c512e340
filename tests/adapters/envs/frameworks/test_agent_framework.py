import pytest
from agent_framework import Agent, FunctionInvocationContext, WorkflowBuilder, tool
from agent_framework.openai import OpenAIChatClient, OpenAIChatCompletionClient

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

pytestmark = pytest.mark.framework


def agent(**options):
    return Agent(OpenAIChatCompletionClient(model=MODEL), name="editor", **options)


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
    manual = "Microsoft Agent Framework", "editor"

    def make(self, brain):
        return agent()

    def make_structured(self, brain):
        return agent(default_options={"response_format": Report})

    def make_pausing(self, brain, effect):
        @tool(approval_mode="always_require")
        def push(branch: str) -> str:
            effect()
            return "Pushed."

        return agent(tools=[push])

    def make_with_tool(self, brain, effect):
        @tool
        def push(branch: str) -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return agent(tools=[push])


async def test_tools_have_the_deps_and_only_the_last_words_are_the_answer(runtime, emulator):
    @tool
    def look(ctx: FunctionInvocationContext) -> str:
        return ctx.kwargs["db"]

    emulator.script(Say("Looking.", [("look", {})], usage=(10, 1)), Say("Done.", usage=(10, 1)))

    outcome = await team(runtime, agent(tools=[look])).run("it", "Go.", deps={"db": "otters"})

    assert (outcome.result, outcome.usage.input_tokens) == ("Done.", 20)
    assert emulator.requests[-1].messages[-1].text == "otters"


async def test_it_works_over_responses(runtime, emulator):
    emulator.script(Say("Done.", usage=(10, 1)))

    outcome = await team(runtime, Agent(OpenAIChatClient(model=MODEL))).run("it", "Go.")

    assert (outcome.result, outcome.error, outcome.usage.input_tokens) == ("Done.", None, 10)


async def test_an_answer_that_was_cut_off_is_no_result(runtime, emulator):
    emulator.script(Say("Half", stop="length"))

    outcome = await team(runtime, agent()).run("it", "Go.")

    assert (outcome.status, outcome.result) == ("failed", "Half")


async def test_a_workflow_is_refused(runtime):
    workflow = WorkflowBuilder(start_executor=agent()).build()

    for subject in (workflow, workflow.as_agent()):
        assert "function agent" in (await team(runtime, subject).run("it")).error.message
