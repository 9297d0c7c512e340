import pytest
from pydantic import BaseModel
from semantic_kernel.agents import ChatCompletionAgent
from semantic_kernel.connectors.ai.open_ai import (
    OpenAIChatCompletion,
    OpenAIChatPromptExecutionSettings,
)
from semantic_kernel.functions import KernelArguments, kernel_function

import covey
from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.support import Emulated, snippet
from tests.emulator import Say

pytestmark = pytest.mark.framework

MODEL = "gpt-4o"  # Later ones take tools over Chat only with their reasoning off.


class Scores(BaseModel):
    city: str
    scores: list[float]


class Pond:
    @kernel_function
    def count(self, kind: str = "any") -> str:
        return f"seven of {kind}"


def agent(**options):
    service = OpenAIChatCompletion(ai_model_id=MODEL)
    return ChatCompletionAgent(service=service, name="mine", **options)


class TestAnAgent(
    Emulated, Basics, Streams, ReportsUsage, Structured, Effects, FailsWithoutEffects
):
    def make(self, brain):
        return agent(instructions="Help.")

    def make_structured(self, brain):
        settings = OpenAIChatPromptExecutionSettings(response_format=Scores)
        return agent(arguments=KernelArguments(settings))

    def make_with_tool(self, brain, effect):
        class Git:
            @kernel_function
            def push(self) -> str:
                effect()
                return "Pushed."

        return agent(plugins=[Git()])

    def say(self, seen, text):
        wanted = "Git-push" in seen.tools and seen.messages[-1].role != "tool"
        return Say(calls=[("Git-push", {})]) if wanted else Say(text)


async def test_the_result_is_what_follows_the_last_function(runtime, emulator):
    emulator.script(
        Say("Let me look.", calls=[("Pond-count", {})], usage=(100, 10)),
        Say("Seven.", usage=(200, 5)),
    )

    outcome = await runtime(agent(plugins=[Pond()])).run("mine", "Count.", input={"kind": "eel"})

    assert outcome.result == "Seven."
    assert (outcome.usage.input_tokens, outcome.usage.output_tokens) == (300, 15)
    assert emulator.requests[1].messages[-1].text == "seven of any"


async def test_a_filter_can_end_it_with_a_functions_result(runtime, emulator):
    async def stop(context, next):
        await next(context)
        context.terminate = True

    emulator.script(Say(calls=[("Pond-count", {"kind": "eel"})]))
    mine = agent(plugins=[Pond()])
    mine.kernel.add_filter("auto_function_invocation", stop)

    assert (await runtime(mine).run("mine", "Count.")).result == "seven of eel"


async def test_a_pdf_is_refused(runtime):
    team = runtime(covey.adapt(agent(), name="it"))

    outcome = await team.run("it", "Go.", files=[covey.File("a.pdf", b"%PDF-1.4")])

    assert "cannot read a.pdf" in outcome.error.message


async def test_it_gets_history_and_images(runtime, emulator):
    emulator.script("Hello, Ada.", "A scan.")
    rt, png = runtime(agent()), covey.File("scan.png", b"\x89PNG\r\n\x1a\n" + bytes(32))

    await rt.run("mine", "I am Ada.", session="s")
    await rt.run("mine", "What is this?", session="s", files=[png])

    said = emulator.requests[1].messages
    assert [each.text for each in said] == ["I am Ada.", "Hello, Ada.", "What is this?"]
    assert said[-1].files == ["image/png"]


def test_the_manuals_snippet(emulator):
    emulator.script("The earth turns.")

    with covey.Runtime(journal=":memory:") as runtime:
        exec(snippet("Semantic Kernel"), names := {"runtime": runtime})

    assert names["outcome"].result == "The earth turns."
    assert emulator.requests[0].system == "You teach tides."
