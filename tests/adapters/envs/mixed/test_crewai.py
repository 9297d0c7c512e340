import asyncio
import threading

import pytest
from crewai import LLM, Agent, Crew, Flow, Process, Task
from crewai.flow import human_feedback, listen, start
from crewai.flow.async_feedback import HumanFeedbackPending
from crewai.flow.persistence import SQLiteFlowPersistence, persist
from crewai.tools import tool
from pydantic import BaseModel

import covey
from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.support import Emulated, asks_before_repeating, snippet
from tests.emulator import Fail, Say
from tests.support import until

pytestmark = [
    pytest.mark.framework,
    # CrewAI reads its own deprecated fields.
    pytest.mark.filterwarnings("ignore:.*deprecated:DeprecationWarning:crewai.*"),
]

MODEL = "gpt-4o"  # Later ones take tools over Chat only with their reasoning off.


class Scores(BaseModel):
    city: str
    scores: list[float]


def agent(goal="Help", **options):
    llm = options.pop("llm", f"openai/{MODEL}")
    return Agent(role="Clerk", goal=goal, backstory="Careful.", llm=llm, **options)


def crew(description="Do as asked.", member=None, **options):
    member = member or agent()
    task = Task(description=description, expected_output="An answer", agent=member, **options)
    return Crew(agents=[member], tasks=[task])


def heard(seen):
    return "\n".join([seen.system, *(said.text for said in seen.messages)])


class TestACrew(Emulated, Basics, Streams, ReportsUsage, Structured, Effects, FailsWithoutEffects):
    def make(self, brain):
        return crew()

    def make_structured(self, brain):
        return crew(output_pydantic=Scores)

    def make_with_tool(self, brain, effect):
        @tool
        def push(branch: str) -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return crew(member=agent(tools=[push]))

    def say(self, seen, text):
        return Say(calls=[("push", {"branch": "main"})]) if "push" in seen.tools else Say(text)


class TestAnAgent(Emulated, Basics, Streams, ReportsUsage, FailsWithoutEffects):
    def make(self, brain):
        return agent()


class Asking(Flow):
    def __init__(self, llm):
        super().__init__()
        self.llm, self.said = llm, []
        self.state["notes"] = []

    @start()
    def gather(self):
        self.said.append(self.state["prompt"])
        self.state["notes"].append(self.state["prompt"])

    @listen(gather)
    def answer(self):
        return self.llm.call(f"{self.said} {self.state}")


class TestAFlow(Emulated, Basics, Streams, ReportsUsage):
    def make(self, brain):
        return Asking(LLM(f"openai/{MODEL}", stream=True))


async def test_what_placeholders_take_is_not_sent_twice(runtime, emulator):
    emulator.script("Done.", "Done.")
    mine = crew("Write on {topic}.", agent("Know {topic}"))
    rt = runtime(covey.adapt(mine, name="mine"))

    await rt.run("mine", "Keep {braces} and {topic}.", input={"topic": "tides", "tone": "dry"})
    await rt.run("mine", input={"topic": "eels"})

    first, second = map(heard, emulator.requests)
    assert ("Know tides" in first, "Write on tides." in first) == (True, True)
    assert '<input>\n{"tone":"dry"}\n</input>\n\nKeep {braces} and {topic}.' in first
    assert "Payload" not in second
    assert (mine.tasks[0].description, mine.tasks[0].output) == ("Write on {topic}.", None)
    assert not mine.agents[0].llm.stream


async def test_a_placeholder_without_a_value_is_named(runtime):
    outcome = await runtime(covey.adapt(crew("Write on {topic}."), name="mine")).run("mine", "Go.")

    assert "topic" in outcome.error.message


async def test_a_manager_gets_the_task(runtime, emulator):
    emulator.script("Managed.")
    task = Task(description="Do as asked.", expected_output="An answer")
    managed = Crew(
        agents=[agent()],
        tasks=[task],
        process=Process.hierarchical,
        manager_llm=f"openai/{MODEL}",
        stream=True,
    )

    outcome = await runtime(covey.adapt(managed, name="mine")).run("mine", "Count the eels.")

    assert outcome.result == "Managed."
    assert "Count the eels." in heard(emulator.requests[0])


@pytest.mark.parametrize("make", [crew, agent])
async def test_it_gets_the_conversation(make, runtime, emulator):
    emulator.script("Hello, Ada.", "Ada.")
    rt = runtime(covey.adapt(make(), name="mine"))

    await rt.run("mine", "I am Ada.", session="s")
    await rt.run("mine", "Who am I?", session="s")

    assert all(each in heard(emulator.requests[1]) for each in ("I am Ada.", "Hello, Ada."))


def with_a_tool(calls):
    @tool
    def count(kind: str) -> str:
        """Counts animals."""
        calls.append(kind)
        return "seven"

    return covey.adapt(crew(member=agent(tools=[count])), name="mine")


async def test_every_model_call_round_a_tool_is_counted(runtime, emulator):
    calls = []
    emulator.script(
        Say(calls=[("count", {"kind": "eel"})], usage=(100, 10)), Say("Seven.", usage=(200, 5))
    )

    outcome = await runtime(with_a_tool(calls)).run("mine", "How many?")

    assert (outcome.result, calls) == ("Seven.", ["eel"])
    assert (outcome.usage.input_tokens, outcome.usage.output_tokens) == (300, 15)
    assert outcome.usage.cost_usd > 0


async def test_a_cancelled_crew_does_nothing_more(runtime, emulator):
    calls, go = [], threading.Event()
    emulator.respond = lambda _: go.wait(60) and Say(calls=[("count", {"kind": "eel"})])
    rt = runtime(with_a_tool(calls))
    earlier = {*threading.enumerate()}  # Another test's thread of the same name may still run.
    running = await rt.start("mine", "How many?")
    await until(lambda: emulator.requests)
    (thread,) = (each for each in {*threading.enumerate()} - earlier if "call-1" in each.name)

    await rt.cancel(running.id)
    await running
    go.set()
    await asyncio.to_thread(thread.join)

    assert (calls, len(emulator.requests)) == ([], 1)


async def test_a_typed_state_gets_the_values_that_it_declares(runtime):
    class Order(BaseModel, extra="forbid"):
        count: int = 0

    class Doubling(Flow[Order]):
        @start()
        async def double(self):
            return Scores(city="Oslo", scores=[self.state.count * 2])

    rt = runtime(covey.adapt(Doubling(), name="mine"))

    outcome = await rt.run("mine", input={"count": 4})
    refused = await rt.run("mine", "Go.", input={"count": 4, "other": 1})

    assert 'cannot take the prompt, the input key "other".' in refused.error.message
    assert outcome.result == {"city": "Oslo", "scores": [8]}


async def test_a_declared_flow_runs(runtime):
    step = {"start": True, "do": {"call": "expression", "expr": "state.prompt + '!'"}}
    declared = {"schema": "crewai.flow/v1", "name": "shout", "methods": {"shout": step}}
    rt = runtime(covey.adapt(Flow.from_declaration(contents=declared), name="mine"))

    assert (await rt.run("mine", "Go")).result == "Go!"


async def test_a_flow_that_waits_for_feedback_fails(runtime):
    class Later:
        def request_feedback(self, context, flow):
            raise HumanFeedbackPending(context=context)

    class Drafting(Flow):
        @start()
        @human_feedback(message="Good?", provider=Later())
        def draft(self):
            return "A draft."

    outcome = await runtime(covey.adapt(Drafting(), name="mine")).run("mine", "Go.")

    assert 'the flow "mine" paused for feedback in draft' in outcome.error.message


def test_the_manuals_snippet(emulator):
    emulator.script("The moon pulls.")

    with covey.Runtime(journal=":memory:") as runtime:
        exec(snippet("CrewAI"), names := {"runtime": runtime})

    assert names["outcome"].result == "The moon pulls."


async def test_an_id_in_the_input_restores_no_other_calls_state(runtime, tmp_path):
    @persist(SQLiteFlowPersistence(str(tmp_path / "flows.db")))
    class Noting(Flow):
        @start()
        def note(self):
            self.state["notes"] = [*self.state.get("notes", []), self.state["prompt"]]
            return self.state["notes"]

    rt = runtime(covey.adapt(Noting(), name="mine"))

    outcomes = [await rt.run("mine", user, input={"id": "1"}, user=user) for user in ("ann", "bob")]

    assert [each.result for each in outcomes] == [["ann"], ["bob"]]


async def test_a_crew_refuses_what_none_of_its_tasks_would_get(runtime, emulator):
    rt = runtime(covey.adapt(crew(allow_crewai_trigger_context=False), name="it"))

    assert "cannot take the prompt" in (await rt.run("it", "Go.")).error.message
    assert emulator.requests == []


@pytest.mark.parametrize(
    "make", [lambda: crew(callback=print), lambda: Asking(LLM(f"openai/{MODEL}"))]
)
async def test_callbacks_and_flows_may_have_had_effects(runtime, emulator, make):
    emulator.respond = lambda seen: Fail(400)

    assert await asks_before_repeating(runtime(covey.adapt(make(), name="it")))
