import pytest
from haystack import Document, Pipeline
from haystack.components.agents import Agent
from haystack.components.builders import ChatPromptBuilder
from haystack.components.generators.chat import OpenAIChatGenerator
from haystack.components.retrievers import InMemoryBM25Retriever
from haystack.dataclasses import ChatMessage
from haystack.document_stores.in_memory import InMemoryDocumentStore
from haystack.tools import tool

from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.envs.frameworks.common import MODEL, CallsPush, Report, Usual, said, team
from tests.adapters.support import Emulated
from tests.emulator import Fail, Say

pytestmark = pytest.mark.framework


@tool
def look() -> str:
    """Looks."""
    return "Nothing."


def agent(**options):
    return Agent(chat_generator=OpenAIChatGenerator(model=MODEL), **options)


def pipeline(template, **others):
    made = Pipeline()
    made.add_component("prompt", ChatPromptBuilder([ChatMessage.from_user(template)]))
    made.add_component("llm", OpenAIChatGenerator(model=MODEL))
    made.connect("prompt", "llm")
    for name, part in others.items():
        made.add_component(name, part)
    return made


class TestAnAgent(
    CallsPush, Usual, Basics, Streams, ReportsUsage, Structured, Effects, FailsWithoutEffects
):
    manual = "Haystack", "support"

    def make(self, brain):
        return agent()

    def make_structured(self, brain):
        options = {"response_format": Report}
        return Agent(chat_generator=OpenAIChatGenerator(model=MODEL, generation_kwargs=options))

    def make_with_tool(self, brain, effect):
        @tool
        def push(branch: str) -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return agent(tools=[push])


class TestAPipeline(Emulated, Basics, Streams, ReportsUsage, FailsWithoutEffects):
    def make(self, brain):
        return pipeline("Answer: {{ question }}")


async def test_a_pipelines_inputs_are_filled_by_name(runtime, emulator):
    store = InMemoryDocumentStore()
    store.write_documents([Document(content="Otters hold hands.")])
    template = "{{ documents[0].content }} {{ tone }} {{ query }}"
    rag = pipeline(template, finder=InMemoryBM25Retriever(store))
    rag.connect("finder", "prompt.documents")
    emulator.script("Yes.")

    outcome = await team(runtime, rag).run("it", "Otters?", input={"tone": "Dryly."})

    assert (outcome.result, outcome.error) == ("Yes.", None)
    assert said(emulator.requests[0]).strip() == "Otters hold hands. Dryly. Otters?"


async def test_an_agent_within_a_pipeline_gives_its_answer(runtime, emulator):
    outer = Pipeline()
    outer.add_component("agent", agent())
    emulator.script(Say("Yes.", usage=(10, 1)))

    outcome = await team(runtime, outer).run("it", "Go.")

    assert (outcome.result, outcome.usage.input_tokens) == ("Yes.", 10)


async def test_an_agents_prompt_takes_variables(runtime, emulator):
    emulator.script("Hei.")
    prompt = "{% message role='system' %}Speak {{ language }}.{% endmessage %}"

    await team(runtime, agent(system_prompt=prompt)).run("it", "Go.", input={"language": "Sami"})

    assert emulator.requests[0].system == "Speak Sami."


@pytest.mark.parametrize(("steps", "problem"), [(1, "max_agent_steps"), (2, "out of order")])
async def test_an_unfinished_agent_fails_and_is_counted(runtime, emulator, steps, problem):
    emulator.script(Say(calls=[("look", {})], usage=(10, 1)), Fail(400, "out of order"))

    outcome = await team(runtime, agent(tools=[look], max_agent_steps=steps)).run("it", "Go.")

    assert problem in outcome.error.message
    assert outcome.usage.input_tokens == 10
