import threading

import pytest
from llama_index.core import Document, SummaryIndex
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent
from llama_index.core.chat_engine import SimpleChatEngine
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.query_engine import CustomQueryEngine
from llama_index.core.workflow import (
    HumanResponseEvent,
    InputRequiredEvent,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from llama_index.llms.openai import OpenAI

from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.envs.frameworks.common import (
    MODEL,
    CallsPush,
    Report,
    Usual,
    picture,
    said,
    team,
)
from tests.adapters.support import Emulated
from tests.emulator import Say

pytestmark = [
    pytest.mark.framework,
    # Workflows look for their steps among all the attributes of a model.
    pytest.mark.filterwarnings(
        "ignore:.*(__fields|model_fields|model_computed_fields).* deprecated"
    ),
]


def llm():
    return OpenAI(model=MODEL, additional_kwargs={"stream_options": {"include_usage": True}})


def chat_engine():
    """The default memory opens a database that nothing closes."""
    return SimpleChatEngine.from_defaults(llm=llm(), memory_cls=ChatMemoryBuffer)


class TestAnAgent(
    CallsPush, Usual, Basics, Streams, ReportsUsage, Structured, Effects, FailsWithoutEffects
):
    manual = "LlamaIndex", "librarian"

    def make(self, brain):
        return FunctionAgent(llm=llm())

    def make_structured(self, brain):
        return FunctionAgent(llm=llm(), output_cls=Report)

    def make_with_tool(self, brain, effect):
        def push(branch: str) -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return FunctionAgent(llm=llm(), tools=[push])


class TestAChatEngine(Emulated, Basics, ReportsUsage, FailsWithoutEffects):
    def make(self, brain):
        return chat_engine()


class TestAQueryEngine(Emulated, Basics, Streams, ReportsUsage):
    def make(self, brain):
        index = SummaryIndex.from_documents([Document(text="Flowers.")])
        return index.as_query_engine(llm=llm(), streaming=True)


class Order(StartEvent):
    city: str
    wish: str


class Plan(StopEvent):
    stops: list[str]


class Planner(Workflow):
    @step
    async def plan(self, ev: Order) -> Plan:
        return Plan(stops=[ev.city, ev.wish])


class Echo(Workflow):
    @step
    async def echo(self, ev: StartEvent) -> StopEvent:
        return StopEvent([ev.prompt, ev.city])


@pytest.mark.parametrize(
    ("kind", "result"), [(Planner, {"stops": ["Oslo", "Go."]}), (Echo, ["Go.", "Oslo"])]
)
async def test_a_workflows_start_event_is_filled(runtime, kind, result):
    outcome = await team(runtime, kind()).run("it", "Go.", input={"city": "Oslo"})

    assert (outcome.result, outcome.error) == (result, None)


async def test_a_workflow_that_waits_for_a_person_fails(runtime):
    class Asks(Workflow):
        @step
        async def ask(self, ev: StartEvent) -> InputRequiredEvent:
            return InputRequiredEvent()

        @step
        async def end(self, ev: HumanResponseEvent) -> StopEvent:
            return StopEvent("answered")

    assert "InputRequiredEvent" in (await team(runtime, Asks()).run("it")).error.message


async def test_agents_hand_off_within_an_agent_workflow(runtime, emulator):
    agents = [FunctionAgent(name=name, description=name, llm=llm()) for name in ("a", "b")]
    handoff = ("handoff", {"to_agent": "b", "reason": "Theirs."})
    emulator.script(Say(calls=[handoff], usage=(10, 1)), Say("42", usage=(10, 1)))

    outcome = await team(runtime, AgentWorkflow(agents, root_agent="a")).run("it", "Go.")

    assert (outcome.result, outcome.usage.input_tokens) == ("42", 20)


async def test_structured_output_that_fails_is_no_result(runtime, emulator):
    emulator.script("Oslo.", "Not JSON.")

    with pytest.warns(UserWarning, match="structured output"):
        outcome = await team(runtime, FunctionAgent(llm=llm(), output_cls=Report)).run("it", "Go.")

    assert outcome.error.kind == "output"


async def test_a_chat_engine_has_the_history_and_keeps_none(runtime, emulator):
    engine = chat_engine()
    covey = team(runtime, engine)
    emulator.script("birch", "Done.")

    for prompt in ("aspen", "cedar"):
        await covey.run("it", prompt, session="s")

    assert said(emulator.requests[-1]).split() == ["aspen", "birch", "cedar"]
    assert engine.chat_history == []


async def test_a_blocking_query_engine_runs_off_the_event_loop(runtime):
    class Where(CustomQueryEngine):
        def custom_query(self, query_str):
            return str(threading.current_thread() is threading.main_thread())

    assert (await team(runtime, Where()).run("it", "Go.")).result == "False"


async def test_an_engine_refuses_an_image(runtime):
    outcome = await team(runtime, chat_engine()).run("it", "Go.", files=[picture()])

    assert "cannot take the file dot.png" in outcome.error.message
