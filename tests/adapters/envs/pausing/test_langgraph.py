import operator
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from covey.testing.conformance import (
    Basics,
    Effects,
    FailsWithoutEffects,
    Pauses,
    ReportsUsage,
    Streams,
    Structured,
)
from tests.adapters.envs.pausing.common import PICTURE, Place, Pushing, run_snippet, told
from tests.adapters.support import MODEL, Emulated
from tests.emulator import Say
from tests.support import covey_json, write_files
from tests.support.servers import stored_in

pytestmark = pytest.mark.framework


def model():
    return ChatOpenAI(model=MODEL, stream_usage=True, max_retries=0, use_responses_api=True)


def pusher(effect, allowed=True, mode="batched"):
    def push(branch: str) -> str:
        """Push a branch."""
        effect(branch)
        return f"pushed {branch}"

    review = HumanInTheLoopMiddleware({"push": allowed}, interrupt_mode=mode)
    return create_agent(model(), [push], middleware=[review])


class TestAnAgent(
    Pushing,
    Emulated,
    Basics,
    Streams,
    ReportsUsage,
    Structured,
    Pauses,
    Effects,
    FailsWithoutEffects,
):
    def make(self, brain):
        return create_agent(model(), checkpointer=InMemorySaver())

    def make_structured(self, brain):
        return create_agent(model(), response_format=Place)

    def make_pausing(self, brain, effect):
        return pusher(lambda _: effect())

    def make_with_tool(self, brain, effect):
        def push(branch: str) -> str:
            """Pushes."""
            effect()
            return "Pushed."

        return create_agent(model(), [push])


class Notes(TypedDict, total=False):
    topic: str
    log: Annotated[list, operator.add]
    held: object


def graph_of(*nodes, state=Notes, **options):
    builder = StateGraph(state).add_sequence(nodes)
    return builder.add_edge(START, nodes[0].__name__).compile(**options)


def ask(state):
    return {"log": [interrupt({"question": "Publish?", "topic": state.get("topic")})]}


@pytest.fixture
def drafts():
    return []


@pytest.fixture
def draft(drafts):
    def draft(state):
        drafts.append(state["topic"])
        return {"log": ["drafted"]}

    return draft


async def test_a_custom_state_is_filled_by_name_or_else_takes_the_text(serve, draft):
    runtime = serve(graph_of(draft))

    named = await runtime.run("it", input={"topic": "owls"})
    refused = await runtime.run("it", "Go.", input={"topic": "owls", "other": 1})
    bare = await runtime.run("it", "wrens")

    assert named.result == {"topic": "owls", "log": ["drafted"]}
    assert 'cannot take the prompt, the input key "other".' in refused.error.message
    assert bare.result["topic"] == "wrens"


async def test_deps_are_its_context(serve):
    def look(state, runtime):
        return {"log": [runtime.context["tenant"]]}

    outcome = await serve(graph_of(look)).run("it", "Go.", deps={"tenant": "acme"})

    assert outcome.result["log"] == ["acme"]


async def test_it_gets_the_conversation_and_images(serve, emulator):
    emulator.script("Hello, Ada.", "A dot.")
    runtime = serve(create_agent(model()))

    await runtime.run("it", "I am Ada.", session="s")
    outcome = await runtime.run("it", "What is this?", session="s", files=[PICTURE])

    sent = emulator.requests[-1].messages
    assert [each.text for each in sent] == ["I am Ada.", "Hello, Ada.", "What is this?"]
    assert (sent[-1].files, outcome.result) == (["image/png"], "A dot.")


@pytest.mark.parametrize(
    ("verb", "data", "resumed"),
    [("approve", None, True), ("approve", 0, 0), ("reject", None, False), ("reject", "no", False)],
)
@pytest.mark.parametrize("saver", [lambda: None, InMemorySaver], ids=["none", "memory"])
async def test_an_interrupt_gets_the_answer(serve, draft, drafts, saver, verb, data, resumed):
    first = graph_of(draft, ask, checkpointer=(own := saver()))
    (asked,) = (await serve(first).run("it", "owls")).approvals

    later = serve(graph_of(draft, ask, checkpointer=saver()))
    outcome = await getattr(later, verb)(asked.id, data=data)

    assert (asked.question, asked.data["topic"]) == ("Publish?", "owls")
    assert repr(outcome.result["log"]) == repr(["drafted", resumed])
    assert drafts == ["owls"]
    assert first.checkpointer is own
    assert not (own and own.storage)


async def test_interrupts_in_parallel_in_a_subgraph_and_in_a_row(serve, draft, drafts):
    def twice(state):
        return {"log": [interrupt("One?"), interrupt("Two?")]}

    def make():
        builder = StateGraph(Notes).add_node(twice).add_node("inner", inside)
        return builder.add_edge(START, "twice").add_edge(START, "inner").compile()

    def inside(state):
        return {"log": graph_of(draft, ask).invoke(state)["log"]}

    outcome = await serve(make()).run("it", "owls")
    assert sorted(each.question for each in outcome.approvals) == ["One?", "Publish?"]
    while outcome.approvals:
        asked = outcome.approvals[0]
        outcome = await serve(make()).approve(asked.id, data=asked.question)

    assert sorted(outcome.result["log"]) == ["One?", "Publish?", "Two?", "drafted"]
    assert drafts == ["owls"]


async def test_a_breakpoint_is_an_approval(serve, draft, drafts):
    runtime = serve(graph_of(draft, interrupt_before=["draft"]))
    (yes,), (no,) = [(await runtime.run("it", each)).approvals for each in ("owls", "wrens")]

    assert "Go on to draft?" in yes.question
    assert (await runtime.approve(yes.id)).result["log"] == ["drafted"]
    assert "stopped at a breakpoint" in (await runtime.reject(no.id)).error.message
    assert drafts == ["owls"]


@dataclass
class Leaf:
    day: date


async def test_the_checkpoint_keeps_types_and_true_values(serve, journal):
    value = [Leaf(date(2026, 1, 2)), {1: b"\xff"}, {"a"}, float("inf"), ["dict", 1], 2**63]

    def hold(state):
        return {"held": value, "topic": "key: not-a-real-key"}

    def compare(state):
        return {"log": [state["held"] == value, "not-a-real-key" in state["topic"]], "held": None}

    def make():
        return serve(graph_of(hold, ask, compare))

    outcome = await make().approve((await make().run("it")).approvals[0].id)

    assert outcome.result["log"] == [True, True, True]
    assert b"not-a-real-key" not in stored_in(journal)


@pytest.mark.parametrize("pickles", [False, True])
async def test_a_state_that_cannot_be_saved_matters_only_at_a_pause(serve, pickles):
    def hold(state):
        return {"held": range(3) if pickles else threading.Lock()}

    def drop(state):
        return {"held": None}

    saver = InMemorySaver(serde=JsonPlusSerializer(pickle_fallback=True)) if pickles else None
    finished = await serve(graph_of(hold, drop, checkpointer=saver)).run("it", "Go.")
    paused = await serve(graph_of(hold, ask, checkpointer=saver)).run("it", "Go.")

    assert finished.status == "completed"
    assert "its state cannot be saved" in paused.error.message


async def test_a_durable_checkpointer_keeps_the_thread(serve, draft, drafts):
    with closing(sqlite3.connect("graph.db", check_same_thread=False)) as connection:
        blocking = serve(graph_of(draft, ask, checkpointer=SqliteSaver(connection)))
        kept, lost = [await blocking.run("it", each) for each in ("owls", "wrens")]
        with connection:
            connection.execute("DELETE FROM checkpoints WHERE thread_id LIKE ?", [f"{lost.run}%"])

    async with AsyncSqliteSaver.from_conn_string("graph.db") as saver:
        later = serve(graph_of(draft, ask, checkpointer=saver))
        resumed, failed = [await later.approve(each.approvals[0].id) for each in (kept, lost)]

    assert (resumed.result["log"], drafts) == (["drafted", True], ["owls", "wrens"])
    assert "no longer has the thread" in failed.error.message


async def test_an_entrypoint_pauses_without_repeating_its_tasks(serve, drafts):
    @task
    def write(topic):
        drafts.append(topic)
        return topic.upper()

    @task
    def confirm():
        return interrupt("Publish?")

    @entrypoint()
    def essay(values: dict):
        return [write(values["topic"]).result(), confirm().result()]

    waiting = await serve(essay).run("it", input={"topic": "owls"})
    outcome = await serve(essay).approve(waiting.approvals[0].id)

    assert (outcome.result, drafts) == (["OWLS", True], ["owls"])


class Order(BaseModel):
    count: int


async def test_an_entrypoint_gets_what_its_annotation_asks_for(serve):
    @entrypoint()
    async def shout(text: str):
        return text.upper()

    @entrypoint()
    def double(order: "Order"):
        return order.count * 2

    assert (await serve(shout).run("it", "hi")).result == "HI"
    assert (await serve(double).run("it", input={"count": 2})).result == 4


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_each_reviewed_call_has_its_own_approval(serve, emulator, mode):
    branches, pushed = ["a", "b", "c", "d"], []
    emulator.script(Say(calls=[("push", {"branch": each}) for each in branches]), "Done.")

    def make():
        return serve(pusher(pushed.append, mode=mode))

    waiting = await make().run("it", "Go.")
    ids = {each.data["branch"]: each.id for each in waiting.approvals if each.tool == "push"}
    await make().approve(ids["a"], resume=False)
    await make().approve(ids["b"], arguments={"branch": "fixed"}, resume=False)
    await make().approve(ids["c"], data="pushed by hand", resume=False)
    outcome = await make().reject(ids["d"], note="frozen")

    assert (outcome.result, sorted(pushed)) == ("Done.", ["a", "fixed"])
    assert "pushed by hand" in told(emulator)
    assert "frozen" in told(emulator)


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("decisions", [["approve", "reject"], ["respond"]])
async def test_a_correction_that_is_not_allowed_runs_nothing(serve, emulator, mode, decisions):
    emulator.script(Say(calls=[("push", {"branch": "a"})]), "Done.")
    pushed = []
    runtime = serve(pusher(pushed.append, {"allowed_decisions": decisions}, mode))

    (asked,) = (await runtime.run("it", "Go.")).approvals
    await runtime.approve(asked.id, arguments={"branch": "fixed"})

    assert not pushed
    assert 'again with these arguments: {"branch":"fixed"}' in told(emulator)


def test_a_pause_survives_into_another_process(tmp_path):
    source = """
        from typing import TypedDict
        from langgraph.graph import START, StateGraph
        from langgraph.types import interrupt

        class State(TypedDict):
            topic: str
            agreed: bool

        def draft(state):
            with open(__file__ + ".log", "a") as log:
                log.write("drafted")

        def ask(state):
            return {"agreed": interrupt("Publish?")}

        essay = StateGraph(State).add_sequence([draft, ask]).add_edge(START, "draft").compile()
    """
    write_files(tmp_path, {"agents/essay.py": source})

    waiting = covey_json(tmp_path, "run", "lc:essay", "owls", code=3)
    done = covey_json(tmp_path, "approve", waiting["approvals"][0]["id"])

    assert done["result"] == {"topic": "owls", "agreed": True}
    assert (tmp_path / "agents/essay.py.log").read_text() == "drafted"


async def test_the_manual(serve, emulator):
    emulator.script(Say(calls=[("refund", {"order": "A1"})]), "Refunded.")
    runtime = serve(run_snippet("LangGraph")["support"])

    (asked,) = (await runtime.run("it", "Refund A1.")).approvals

    assert (await runtime.approve(asked.id)).result == "Refunded."
    assert told(emulator) == "A1 is refunded"


async def test_a_first_text_key_that_is_left_over_gets_the_prompt(serve, draft):
    outcome = await serve(graph_of(draft)).run("it", "owls", input={"held": 1})

    assert (outcome.result["topic"], outcome.result["held"]) == ("owls", 1)


async def test_with_a_durable_checkpointer_another_attempt_goes_on_where_it_was(
    serve, draft, drafts
):
    outages = [OSError("down")]

    def mail(state):
        if outages:
            raise outages.pop()
        return {"log": ["mailed"]}

    async with AsyncSqliteSaver.from_conn_string("graph.db") as saver:
        runtime = serve(graph_of(draft, mail, checkpointer=saver))
        failed = await runtime.run("it", "owls", id="r")
        (question,) = (await runtime.resume("r")).approvals
        resumed = await runtime.approve(question.id)
        await runtime.purge("r")
        anew = await runtime.run("it", "wrens", id="r")

    assert failed.status == "failed"
    assert resumed.result["log"] == anew.result["log"] == ["drafted", "mailed"]
    assert drafts == ["owls", "wrens"]
