import json

import pytest
from pydantic import BaseModel
from strands import Agent, ToolContext, tool
from strands.models.anthropic import AnthropicModel
from strands.session import SnapshotSessionManager
from strands.storage import LocalFileStorage
from strands.vended_interventions.hitl import HumanInTheLoop

import covey
from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    Pauses,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.support import Emulated, snippet
from tests.emulator import Say

pytestmark = pytest.mark.framework

PNG = covey.File("scan.png", b"\x89PNG\r\n\x1a\n" + bytes(32))


class Scores(BaseModel):
    city: str
    scores: list[float]


def agent(**options):
    model = AnthropicModel(model_id="claude-sonnet-5-6", max_tokens=1024)
    return Agent(model=model, name="mine", **options)


class TestAnAgent(
    Emulated, Basics, Streams, ReportsUsage, Structured, Pauses, Effects, FailsWithoutEffects
):
    def make(self, brain):
        return agent()

    def make_structured(self, brain):
        return agent(structured_output_model=Scores)

    def make_pausing(self, brain, effect):
        @tool
        def push() -> str:
            """Pushes."""
            effect()
            return "pushed"

        return agent(tools=[push], interventions=[HumanInTheLoop()])

    def say(self, seen, text):
        if "Scores" in seen.tools:
            return Say(calls=[("Scores", json.loads(text))])
        if "push" in seen.tools and seen.messages[-1].role != "tool":
            return Say(calls=[("push", {})])
        return Say(text)

    def make_with_tool(self, brain, effect):
        @tool
        def push() -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return agent(tools=[push])


async def test_a_pdf_is_refused(runtime):
    team = runtime(covey.adapt(agent(), name="it"))

    outcome = await team.run("it", "Go.", files=[covey.File("a.pdf", b"%PDF-1.4")])

    assert "cannot read a.pdf" in outcome.error.message


async def test_it_gets_history_and_images_and_is_left_as_it_was(runtime, emulator, capsys):
    emulator.script("Hello, Ada.", "A scan.")
    mine = agent(state={"visits": 0})
    handler, rt = mine.callback_handler, runtime(mine)

    await rt.run("mine", "I am Ada.", session="s")
    outcome = await rt.run("mine", "What is this?", session="s", files=[PNG])

    said = emulator.requests[1].messages
    assert [each.text for each in said] == ["I am Ada.", "Hello, Ada.", "What is this?"]
    assert (said[-1].files, outcome.result) == (["image/png"], "A scan.")
    assert (mine.messages, mine.state.get(), mine.callback_handler) == ([], {"visits": 0}, handler)
    assert capsys.readouterr().out == ""


async def test_a_tools_interrupt_gets_the_answers_data_after_another_call(runtime, emulator):
    @tool(context=True)
    def pay(tool_context: ToolContext) -> str:
        """Pays."""
        cents = tool_context.interrupt("How much?", reason={"most": 900})
        return f"{tool_context.invocation_state['deps']} paid {cents}"

    emulator.script(Say(calls=[("pay", {})]), "Something else.", "Paid.")
    rt = runtime(agent(tools=[pay]))

    (asked,) = (await rt.run("mine", "Pay this.", files=[PNG])).approvals
    between = await rt.run("mine", "Unrelated.")
    outcome = await rt.approve(asked.id, data=450, deps="ops")

    assert (asked.data, between.result) == ({"most": 900}, "Something else.")
    said = emulator.requests[-1].messages
    assert (said[0].files, said[-1].text, outcome.result) == (
        ["image/png"],
        "ops paid 450",
        "Paid.",
    )


@pytest.mark.parametrize("stop", ["length", "refusal"])
async def test_an_unfinished_answer_is_a_failure(stop, runtime, emulator):
    emulator.script(Say("Half of", stop=stop, usage=(50, 5)))

    outcome = await runtime(agent()).run("mine", "Go.")

    assert (outcome.status, outcome.usage.input_tokens) == ("failed", 50)


async def test_a_session_manager_is_refused(runtime, tmp_path):
    sessions = SnapshotSessionManager("one", storage=LocalFileStorage(str(tmp_path)))

    outcome = await runtime(agent(session_manager=sessions)).run("mine", "Go.")

    assert "has a session_manager" in outcome.error.message


def test_the_manuals_snippet(emulator):
    emulator.script("The moon pulls.")

    with covey.Runtime(journal=":memory:") as runtime:
        exec(snippet("Strands"), names := {"runtime": runtime})

    assert names["outcome"].result == "The moon pulls."
